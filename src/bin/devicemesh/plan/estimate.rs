//! What a step costs on one mesh, with AdamW. It is pure.

use devicemesh::Result;
use devicemesh::mesh::{Layout, Parallelism};
use devicemesh::models::{Architecture, Partition, Staging};
use serde::Serialize;

/// A weight, its gradient and two moments, in `f32`.
const STATE: f64 = 16.0;
/// A shard's elements are a multiple of this.
const ALIGNMENT: u64 = 8;

#[derive(Clone, Copy, Default)]
pub struct Unit {
    /// The elements that train.
    pub trained: u64,
    pub frozen_bytes: u64,
}

#[derive(Clone)]
pub struct Job {
    pub units: Vec<Unit>,
    pub devices_per_host: usize,
    /// Of one device, in bytes.
    pub capacity: f64,
    pub activations: f64,
    pub bf16: bool,
    /// In bytes a second: of each device inside its host, and of each host to the others.
    pub speeds: [f64; 2],
    /// Whether the units are those of a rank of a pipeline, which keeps them all whole during a step.
    pub is_stage: bool,
}

/// Bytes are those that the busiest host sends in a step.
#[derive(Serialize)]
pub struct Estimate {
    pub replicas: usize,
    pub shards: usize,
    pub memory: f64,
    pub fits: bool,
    pub recommended: bool,
    pub bytes_inside: f64,
    pub bytes_between: f64,
    pub seconds: f64,
}

impl Job {
    /// A unit is padded to equal, aligned shards. The few elements between parameters are left out.
    fn padded(&self, shards: usize) -> impl Iterator<Item = f64> + Clone {
        let multiple = if shards > 1 { shards as u64 * ALIGNMENT } else { 1 };
        self.units.iter().map(move |unit| unit.trained.next_multiple_of(multiple) as f64)
    }

    fn frozen_bytes(&self) -> impl Iterator<Item = f64> {
        self.units.iter().map(|unit| unit.frozen_bytes as f64)
    }

    /// Of one rank.
    pub fn memory(&self, shards: usize) -> f64 {
        let (all, largest) =
            (self.padded(shards).sum::<f64>(), self.padded(shards).fold(0.0, f64::max));
        let whole = match (shards, self.bf16) {
            (1, false) => 0.0,
            // DDP keeps a narrow copy of the weights.
            (1, true) => 2.0 * all,
            _ if self.is_stage => {
                (if self.bf16 { 2.0 } else { 4.0 } + 4.0) * all + self.frozen_bytes().sum::<f64>()
            }
            // Two whole units, and two whole gradients.
            _ => {
                let frozen = self.frozen_bytes().fold(0.0, f64::max);
                (4.0 * largest * 2.0 + frozen) * self.units.len().min(2) as f64
            }
        };
        (STATE * all + self.frozen_bytes().sum::<f64>()) / shards as f64 + whole + self.activations
    }

    /// What is left of this whole decoder to each rank of `pp`, given the bytes of that rank's `activations`.
    pub fn stages(
        &self,
        model: &Architecture,
        (partition, mesh): (&Partition, Parallelism),
        activations: impl Fn(usize) -> usize,
    ) -> Result<Vec<Self>> {
        let whole = Partition::new(model, Parallelism::default(), Staging::default())?.units(0);
        let part = |(index, len): (usize, usize)| {
            let (Unit { trained, frozen_bytes }, share) =
                (self.units[index], len as f64 / whole[index].1 as f64);
            Unit {
                trained: (trained as f64 * share) as u64,
                frozen_bytes: (frozen_bytes as f64 * share) as u64,
            }
        };
        let stage = |rank| Self {
            units: partition.units(rank).into_iter().map(part).collect(),
            activations: activations(rank) as f64,
            is_stage: mesh.pp > 1,
            ..*self
        };
        Ok((0..mesh.pp).map(stage).collect())
    }

    pub fn fits(&self, shards: usize) -> bool {
        self.memory(shards) <= self.capacity
    }

    /// Each mesh of so many ranks. Of those that fit, the one with the least time is recommended.
    pub fn meshes(&self, ranks: usize) -> Result<Vec<Estimate>> {
        let shards = (1..=ranks).filter(|&shards| ranks.is_multiple_of(shards));
        let mut meshes = shards
            .map(|shards| self.estimate(ranks / shards, shards))
            .collect::<Result<Vec<_>>>()?;
        let fitting = meshes.iter_mut().filter(|mesh| mesh.fits);
        if let Some(best) = fitting.min_by(|a, b| a.seconds.total_cmp(&b.seconds)) {
            best.recommended = true;
        }
        Ok(meshes)
    }

    fn estimate(&self, replicas: usize, shards: usize) -> Result<Estimate> {
        let (layout, width) = (Layout::new([replicas, shards])?, if self.bf16 { 2.0 } else { 4.0 });
        let model = width * self.padded(shards).sum::<f64>();
        // The last unit of forward stays whole for backward. Which that is, the sizes do not tell.
        let gathered = 2.0 * model - width * self.padded(shards).fold(f64::MAX, f64::min)
            + 2.0 * self.frozen_bytes().sum::<f64>();
        let slice = model / shards as f64;

        let mut hosts = vec![[0.0; 2]; layout.size() / self.devices_per_host];
        layout.groups(1)?.iter().for_each(|group| self.charge(&mut hosts, group, gathered, model));
        // An all-reduce is a reduce-scatter and an all-gather.
        layout.groups(0)?.iter().for_each(|group| self.charge(&mut hosts, group, slice, slice));
        let [bytes_inside, bytes_between] =
            [0, 1].map(|at| hosts.iter().map(|host| host[at]).fold(0.0, f64::max));
        let seconds = bytes_inside / self.devices_per_host as f64 / self.speeds[0]
            + bytes_between / self.speeds[1];
        Ok(Estimate {
            replicas,
            shards,
            memory: self.memory(shards),
            fits: self.fits(shards),
            recommended: false,
            bytes_inside,
            bytes_between,
            seconds,
        })
    }

    /// Adds what each host sends, inside and out, while a group gathers and scatters so many bytes. A piece
    /// crosses to each other host once, and a host adds up its terms before it sends them.
    fn charge(&self, hosts: &mut [[f64; 2]], group: &[usize], gathered: f64, scattered: f64) {
        let residents =
            group.chunk_by(|a, b| a / self.devices_per_host == b / self.devices_per_host);
        let other_hosts = (residents.clone().count() - 1) as f64;
        for here in residents {
            let ([inside, between], share) = (
                &mut hosts[here[0] / self.devices_per_host],
                here.len() as f64 / group.len() as f64,
            );
            *inside += (here.len() - 1) as f64 * (gathered + scattered);
            *between += gathered * share * other_hosts + scattered * (1.0 - share);
        }
    }
}

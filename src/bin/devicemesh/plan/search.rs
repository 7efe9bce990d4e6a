//! What a step of a decoder costs on each mesh of five dimensions. It is pure.

use devicemesh::mesh::Parallelism;
use devicemesh::models::{Architecture, Partition, Staging};
use devicemesh::pipeline::Schedule;
use devicemesh::{DType, DeviceKind, Result};
use serde::Serialize;

use super::Job;

/// More stages on a rank save little of the bubble.
const INTERLEAVES: [usize; 3] = [1, 2, 4];

pub struct Search<'a> {
    /// The whole model, with no activations.
    pub job: Job,
    pub model: &'a Architecture,
    /// The tokens of a sequence, and the sequences of a step. A microbatch is one sequence.
    pub length: usize,
    pub batch: usize,
    pub recompute: bool,
    /// The floating-point operations of a device in a second.
    pub speed: f64,
}

/// Memory is that of the rank that needs the most.
#[derive(Serialize)]
pub struct Candidate {
    pub mesh: String,
    pub microbatches: usize,
    pub interleave: usize,
    pub memory: f64,
    pub activations: f64,
    pub fits: bool,
    pub recommended: bool,
    /// The time that a pipeline's ranks wait, over the time that they compute.
    pub bubble: f64,
    pub seconds_communicating: f64,
    pub seconds: f64,
}

impl Search<'_> {
    /// Each mesh of so many ranks that the model and the batch allow. Those that fit come first, by their time, and the
    /// others follow by their memory.
    pub fn meshes(&self, ranks: usize) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for mesh in
            factors(ranks, 5).into_iter().filter_map(|sizes| <[usize; 5]>::try_from(sizes).ok())
        {
            let mesh = Parallelism::from(mesh);
            if mesh.replicate * mesh.shard > self.batch || mesh.cp * mesh.tp > self.length {
                continue;
            }
            let interleaves =
                INTERLEAVES.into_iter().take(if mesh.pp > 1 { INTERLEAVES.len() } else { 1 });
            // The model or the schedule refuses some.
            let best = interleaves
                .filter_map(|interleave| self.estimate(mesh, interleave).ok())
                .min_by(Candidate::order);
            candidates.extend(best);
        }
        candidates.sort_by(Candidate::order);
        candidates.iter_mut().take(1).for_each(|best| best.recommended = best.fits);
        candidates
    }

    fn estimate(&self, mesh: Parallelism, interleave: usize) -> Result<Candidate> {
        let mut staging = Staging::default();
        (staging.interleave, staging.length) = (interleave, self.length);
        let partition = Partition::new(self.model, mesh, staging)?;
        let microbatches = self.batch.div_ceil(mesh.replicate * mesh.shard);
        let bubble = Schedule::new(mesh.pp, interleave, microbatches)?.bubble();

        let dtype = if self.job.bf16 { DType::BF16 } else { DType::F32 };
        let recomputed = if self.recompute { usize::MAX } else { 0 };
        let activations = |rank| {
            partition.activation_bytes(
                rank,
                [microbatches, self.length],
                recomputed,
                dtype,
                DeviceKind::Cuda,
            )
        };
        let (stages, shards) =
            (self.job.stages(self.model, (&partition, mesh), activations)?, mesh.shard * mesh.cp);
        let fullest = stages
            .iter()
            .max_by(|a, b| a.memory(shards).total_cmp(&b.memory(shards)))
            .expect("there is one");

        // The slowest rank sets the pace. Recomputing repeats a third of the work and of a layer's traffic.
        let repeats = microbatches as f64 * if self.recompute { 4.0 / 3.0 } else { 1.0 };
        let (mut seconds, mut seconds_communicating) = (0.0, 0.0);
        for (rank, stage) in stages.iter().enumerate() {
            let [over_tp, over_cp] =
                partition.traffic(rank).map(|elements| elements * dtype.size() as f64);
            let in_layers =
                repeats * (over_tp / self.link(mesh.tp, 1) + over_cp / self.link(mesh.cp, mesh.tp));
            let communicating =
                in_layers + self.outside_layers(stage, mesh, [microbatches, interleave], dtype);
            let computing = repeats * partition.operations(rank) / self.speed;
            let total = computing + communicating + bubble * (computing + in_layers);
            if total > seconds {
                (seconds, seconds_communicating) = (total, communicating);
            }
        }
        Ok(Candidate {
            mesh: mesh.to_string(),
            microbatches,
            interleave,
            memory: fullest.memory(shards),
            activations: fullest.activations,
            fits: fullest.fits(shards),
            recommended: false,
            bubble,
            seconds_communicating,
            seconds,
        })
    }

    /// The seconds in which a rank sends weights and gradients, and passes activations between stages.
    fn outside_layers(
        &self,
        stage: &Job,
        mesh: Parallelism,
        [microbatches, interleave]: [usize; 2],
        dtype: DType,
    ) -> f64 {
        let Parallelism { pp, replicate, shard, cp, tp, .. } = mesh;
        let (weights, shards) =
            (stage.units.iter().map(|unit| unit.trained as f64).sum::<f64>(), shard * cp);
        let to_others = |ranks: usize| (ranks - 1) as f64 / ranks as f64;
        // A stage is gathered and scattered once. With no pipeline, each microbatch gathers twice and scatters once.
        let moves = if pp > 1 { 2 } else { 3 * microbatches };
        let sharding = moves as f64 * weights * to_others(shards) / self.link(shards, tp);
        let replicating = 2.0 * weights / shards as f64 * to_others(replicate)
            / self.link(replicate, shards * tp);
        let crossings = if pp > 1 { 2 * interleave * microbatches } else { 0 };
        let passed =
            crossings as f64 * self.length.div_ceil(cp * tp) as f64 * self.model.width as f64;
        (sharding + replicating + passed / self.link(pp, replicate * shards * tp))
            * dtype.size() as f64
    }

    /// The bytes that a rank sends in a second, in a group whose members are `stride` ranks apart. The groups of a host share
    /// its link to the others.
    fn link(&self, members: usize, stride: usize) -> f64 {
        let (devices, [inside, between]) = (self.job.devices_per_host, self.job.speeds);
        if devices.is_multiple_of(members * stride) {
            inside
        } else {
            inside.min(between / stride.min(devices) as f64)
        }
    }
}

impl Candidate {
    fn order(&self, other: &Self) -> std::cmp::Ordering {
        let cost = |it: &Self| if it.fits { it.seconds } else { it.memory };
        other.fits.cmp(&self.fits).then(cost(self).total_cmp(&cost(other)))
    }
}

/// Each way to write `product` as so many factors, in order.
fn factors(product: usize, count: usize) -> Vec<Vec<usize>> {
    if count == 1 {
        return vec![vec![product]];
    }
    let firsts = (1..=product).filter(|&first| product.is_multiple_of(first));
    let with = |first: usize| {
        factors(product / first, count - 1)
            .into_iter()
            .map(move |rest| [vec![first], rest].concat())
    };
    firsts.flat_map(with).collect()
}

//! `devicemesh plan`: which mesh to take for a model and a cluster.

mod estimate;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::value_parser;
use devicemesh::checkpoint::Pretrained;
use devicemesh::mesh::Layout;

use self::estimate::{Estimate, Job};
use crate::Result;
use crate::amounts::{count, show, size, speed};

#[derive(clap::Args)]
pub struct Args {
    /// The model's parameters, such as 7e9 or 7B
    #[arg(long, value_name = "N", value_parser = count, required_unless_present = "model")]
    params: Option<u64>,
    /// The equal units that they are in
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u16).range(1..))]
    layers: u16,
    /// Instead, a folder or file of safetensors; each numbered block is a unit
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["params", "layers"])]
    model: Option<PathBuf>,
    /// Hosts in the job
    #[arg(long, alias = "nnodes", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    hosts: u32,
    /// Ranks on each
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    devices_per_host: u16,
    /// The memory of one device, such as 80GiB or 80GB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: u64,
    /// What a rank needs for activations
    #[arg(long, value_name = "SIZE", default_value = "8GiB", value_parser = size)]
    activations: u64,
    /// How fast a device sends inside its host
    #[arg(long, value_name = "SPEED", default_value = "200GB/s", value_parser = speed)]
    speed_inside: f64,
    /// How fast a host sends to others
    #[arg(long, value_name = "SPEED", default_value = "200Gbit/s", value_parser = speed)]
    speed_between: f64,
    /// Weights and gradients travel in bf16
    #[arg(long)]
    bf16: bool,
    /// Print one line of JSON for each mesh, in bytes and seconds
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Result<String> {
        let (hosts, devices_per_host) = (self.hosts as usize, self.devices_per_host.into());
        let ranks = Layout::new([hosts, devices_per_host])?.size();
        let units = match (&self.model, self.params.unwrap_or(0), u64::from(self.layers)) {
            (Some(path), ..) => units_of(path)?,
            (None, params, layers) => {
                (0..layers.min(params)).map(|at| (params + at) / layers.min(params)).collect()
            }
        };
        let (activations, speeds) =
            (self.activations as f64, [self.speed_inside, self.speed_between]);
        let job = Job {
            units,
            devices_per_host,
            capacity: self.memory as f64,
            activations,
            bf16: self.bf16,
            speeds,
        };
        let meshes = (1..=ranks)
            .filter(|shards| ranks % shards == 0)
            .map(|shards| job.estimate(ranks / shards, shards));
        let meshes = meshes.collect::<devicemesh::Result<Vec<_>>>()?;
        if self.json {
            return meshes.iter().map(|mesh| Ok(serde_json::to_string(mesh)? + "\n")).collect();
        }
        let fitting = meshes.iter().filter(|mesh| mesh.fits);
        let best = fitting.min_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Ok(Self::table(&job, &meshes)
            + &best.map_or_else(|| self.smallest_cluster(&job), recommend))
    }

    fn table(job: &Job, meshes: &[Estimate]) -> String {
        let row = |[mesh, memory, inside, between, time, note]: [&str; 6]| {
            format!("{mesh:>13} {memory:>13} {inside:>14} {between:>14} {time:>11}  {note}")
                .trim_end()
                .to_owned()
                + "\n"
        };
        let rows = meshes.iter().map(|mesh| {
            let [memory, inside, between] =
                [mesh.memory, mesh.bytes_inside, mesh.bytes_between].map(show);
            let (shape, time) =
                (format!("{}x{}", mesh.replicas, mesh.shards), format!("{:.3} s", mesh.seconds));
            row([
                &shape,
                &memory,
                &inside,
                &between,
                &time,
                if mesh.fits { "" } else { "does not fit" },
            ])
        });
        let [inside, between] = job.speeds.map(|speed| speed / 1e9);
        format!(
            "Estimates for {} parameters in {} units, with AdamW and {} of activations a rank.\n\
             Bytes are what a host sends in a step, and the time is theirs alone, at {inside} GB/s for a device\n\
             inside its host and {between} GB/s between hosts. Compute hides some of it.\n\n{}{}\n",
            job.units.iter().sum::<u64>(),
            job.units.len(),
            show(job.activations),
            row(["mesh", "memory a rank", "inside a host", "between hosts", "time", ""]),
            String::from_iter(rows),
        )
    }

    fn smallest_cluster(&self, job: &Job) -> String {
        let (devices, memory) = (job.devices_per_host, show(self.memory as f64));
        let hosts = Vec::from_iter(1..=Layout::MAX_RANKS / devices);
        match hosts.get(hosts.partition_point(|hosts| !job.fits(hosts * devices))) {
            Some(hosts) => format!(
                "No mesh fits in {memory}. The smallest cluster that would do has {hosts} such hosts, as 1x{}.\n",
                hosts * devices
            ),
            None => format!(
                "No cluster would do: a rank has {memory}, and needs {} for activations and whole units alone.\n\
                 Check --layers, which sets the size of a unit, and --activations.\n",
                show(job.memory(Layout::MAX_RANKS))
            ),
        }
    }
}

fn recommend(&Estimate { replicas, shards, .. }: &Estimate) -> String {
    let strategy = if shards == 1 { "Ddp" } else { "Hsdp" };
    format!(
        "Take {replicas}x{shards} with {strategy}: of those that fit, it has the least estimated time.\n\n    \
         let mesh = DeviceMesh::new(\"cuda\", [{replicas}, {shards}], [\"replicate\", \"shard\"])?;\n"
    )
}

/// `model.layers.3.mlp.weight` is in the unit `model.layers.3`, and `lm_head.weight` in `lm_head`.
fn units_of(path: &Path) -> Result<Vec<u64>> {
    let mut units = BTreeMap::<_, u64>::new();
    for (name, shape) in Pretrained::new(path).shapes()? {
        let parts = Vec::from_iter(name.split('.'));
        let last = parts
            .iter()
            .position(|part| part.parse::<u64>().is_ok())
            .unwrap_or(parts.len().saturating_sub(2));
        *units.entry(parts[..=last].join(".")).or_default() +=
            shape.iter().product::<usize>() as u64;
    }
    if units.is_empty() {
        Err(format!("{path:?} has no tensors").into())
    } else {
        Ok(units.into_values().collect())
    }
}

//! `devicemesh plan`: which mesh to take for a model and a cluster.

mod decoder;
mod estimate;
mod model;
mod search;

use std::path::PathBuf;

use clap::{ArgGroup, value_parser};
use devicemesh::mesh::Layout;

use self::estimate::Estimate;
pub use self::estimate::{Job, Unit};
use crate::Result;
use crate::amounts::{count, grouped, show, size, speed};

/// The defaults: inside a host, and between hosts.
const SPEEDS: [&str; 2] = ["200GB/s", "200Gbit/s"];

#[cfg(feature = "train")]
pub fn usual_speeds() -> Result<[f64; 2]> {
    Ok([speed(SPEEDS[0])?, speed(SPEEDS[1])?])
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("size").required(true))]
pub struct Args {
    /// The model's parameters, such as 7e9 or 7B
    #[arg(long, value_name = "N", value_parser = count, group = "size")]
    params: Option<u64>,
    /// The equal units that they are in, usually one for each layer
    #[arg(long, visible_alias = "layers", value_name = "N", default_value_t = 32, value_parser = value_parser!(u16).range(1..))]
    units: u16,
    /// Instead, a folder or file of safetensors; each numbered block is a unit
    #[arg(long, value_name = "FOLDER", group = "size", conflicts_with = "units")]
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
    #[arg(long, value_name = "SPEED", default_value = SPEEDS[0], value_parser = speed)]
    speed_inside: f64,
    /// How fast a host sends to others
    #[arg(long, value_name = "SPEED", default_value = SPEEDS[1], value_parser = speed)]
    speed_between: f64,
    /// Weights and gradients travel in bf16
    #[arg(long)]
    bf16: bool,
    /// Print one line of JSON for each mesh, in bytes and seconds
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "For a model that `devicemesh train` takes")]
    decoder: decoder::Flags,
}

impl Args {
    pub fn run(self) -> Result<String> {
        let (hosts, devices_per_host) = (self.hosts as usize, self.devices_per_host.into());
        let ranks = Layout::new([hosts, devices_per_host])?.size();
        let cluster = Job {
            units: Vec::new(),
            devices_per_host,
            capacity: self.memory as f64,
            activations: self.activations as f64,
            bf16: self.bf16,
            speeds: [self.speed_inside, self.speed_between],
            is_stage: false,
        };
        let units = match &self.model {
            Some(folder) if self.decoder.seq_len.is_some() => {
                return self.decoder.run(folder, cluster, ranks, self.json);
            }
            Some(path) => model::stored_units(path)?,
            None => model::equal_units(self.params.unwrap_or(0), self.units),
        };
        let job = Job {
            units: units.into_iter().map(|trained| Unit { trained, frozen_bytes: 0 }).collect(),
            ..cluster
        };
        let meshes = job.meshes(ranks)?;
        if self.json {
            return meshes.iter().map(|mesh| Ok(serde_json::to_string(mesh)? + "\n")).collect();
        }
        let best = meshes.iter().find(|mesh| mesh.recommended);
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
            grouped(job.units.iter().map(|unit| unit.trained).sum()),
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
                 Check --units, which sets their size, and --activations.\n",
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

//! Trains the model of the `hsdp` example with DDP. The loop is in `language/training.rs`.

mod common;
mod language;

use clap::Parser;
use devicemesh::{Ddp, DdpConfig, DeviceMesh, launch};
use language::{Network, Training};

/// Train a small byte-level language model with DDP: each rank of the mesh is one replica
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    training: Training,
    /// The size at which the first bucket is closed
    #[arg(long, default_value = "1MiB", value_name = "SIZE", value_parser = size)]
    first_bucket_cap: usize,
    /// The size at which every other bucket is closed
    #[arg(long, default_value = "25MiB", value_name = "SIZE", value_parser = size)]
    bucket_cap: usize,
    /// Run backward in one piece, and reduce all buckets at its end
    #[arg(long)]
    no_optimize_ddp: bool,
}

fn size(text: &str) -> Result<usize, parse_size::Error> {
    Ok(parse_size::Config::new().with_binary().parse_size(text)? as usize)
}

fn main() -> launch::Exit {
    let Args { training, first_bucket_cap, bucket_cap, no_optimize_ddp } = Args::parse();
    let config = DdpConfig::default()
        .first_bucket_cap(first_bucket_cap)
        .bucket_cap(bucket_cap)
        .optimize_ddp(!no_optimize_ddp)
        .param_dtype(training.param_dtype());
    let config = if training.elastic { config.divide_by_count() } else { config };
    training.launch(|world| {
        let replicas = if training.elastic { world.size() } else { training.mesh.size() };
        let mesh = DeviceMesh::new(training.device.pick(world)?, [replicas], ["replicate"])?;
        let (network, units) = Network::describe();
        let model = Ddp::new(&mesh, units, config)?;
        if mesh.rank() == 0 && !training.elastic {
            println!("{}", model.plan());
        }
        training.run(&network, &model)
    })
}

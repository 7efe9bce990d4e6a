//! Trains a small byte-level language model with HSDP. The loop is in `language/training.rs`.

mod common;
mod language;

use clap::Parser;
use devicemesh::{DeviceMesh, Hsdp, HsdpConfig, launch};
use language::{Network, Training};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// Train a small byte-level language model with HSDP: each row of the mesh shards one replica
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    training: Training,
}

fn main() -> launch::Exit {
    let Args { training } = Args::parse();
    // The library prints nothing itself. This shows its warnings about the mesh.
    let warnings = Targets::new().with_target("devicemesh::hsdp", Level::WARN);
    tracing_subscriber::registry()
        .with(fmt::layer().with_writer(std::io::stderr))
        .with(warnings)
        .init();
    training.launch(|world| {
        let (shape, config) =
            (training.mesh.as_ref(), HsdpConfig::default().param_dtype(training.param_dtype()));
        let (shape, names, config): (&[_], &[_], _) = match shape {
            // This job is one row, and the number of rows that share a batch may change.
            _ if training.elastic => (&[world.size()], &["shard"], config.divide_by_count()),
            [_] => (shape, &["shard"], config),
            [_, _] => (shape, &["replicate", "shard"], config),
            _ => {
                Err(format!("--mesh takes replicas x shards, such as 2x4, not {}", training.mesh))?
            }
        };
        let mesh = DeviceMesh::new(training.device.pick(world)?, shape, names)?;
        let (network, units) = Network::describe();
        training.run(&network, &Hsdp::new(&mesh, units, config)?)
    })
}

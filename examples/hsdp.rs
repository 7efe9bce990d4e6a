//! Trains a small byte-level language model with HSDP.

mod common;
mod language;

use std::path::PathBuf;

use clap::Parser;
use devicemesh::mesh::Shape;
use devicemesh::optim::{AdamW, AdamWOptions};
use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Optimizer, launch};
use language::{Batches, Network, Report, Text, learning_rate};

/// Train a small byte-level language model with HSDP
#[derive(Parser)]
struct Args {
    /// A UTF-8 text file [default: this project's README and docs]
    #[arg(long)]
    text: Option<PathBuf>,
    /// Replicas x shards, or shards alone
    #[arg(long, default_value = "2x4")]
    mesh: Shape,
    /// Optimizer steps
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// Samples in a step, over all ranks together
    #[arg(long, default_value_t = 384)]
    batch: usize,
    #[command(flatten)]
    device: common::DeviceFlag,
}

fn main() -> launch::Exit {
    let args = Args::parse();
    launch::run(args.mesh.size(), |world| {
        let text = Text::load(args.text.as_deref())?;
        let names: &[_] = match args.mesh.as_ref() {
            [_] => &["shard"],
            [_, _] => &["replicate", "shard"],
            _ => Err(format!("--mesh takes replicas x shards, such as 2x4, not {}", args.mesh))?,
        };
        let mesh = DeviceMesh::new(args.device.pick(world)?, &args.mesh, names)?;
        let batches = Batches::new(&text, args.batch, &mesh)?;

        let (network, units) = Network::describe();
        let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
        let mut optimizer = AdamW::new(&model, 0.0, AdamWOptions::default())?;
        let mut report = Report::new(&mesh, args.steps)?;

        for step in 1..=args.steps {
            let loss = network.forward_and_backward(&model, &batches.at(step)?)?;
            let grad_norm = model.clip_grad_norm(1.0)?;
            optimizer.set_lr(learning_rate(step))?;
            optimizer.step(&model)?;
            report.step(step, &loss, grad_norm)?;
        }
        Ok(report.finish(&network.continue_text(&model, text.opening(), 200)?)?)
    })
}

//! Slices a 2x2x2 mesh into a 2-D mesh for HSDP and a 1-D mesh for tensor parallelism.

mod common;

use clap::Parser;
use devicemesh::{DeviceMesh, launch};

/// Slice a 2x2x2 mesh by the names of its dimensions
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    device: common::DeviceFlag,
}

fn main() -> launch::Exit {
    let args = Args::parse();
    launch::run(8, |world| {
        let device = args.device.pick(world)?;
        let mesh = DeviceMesh::new(device, [2, 2, 2], ["replicate", "shard", "tp"])?;
        // Slices share their parent's groups, so neither line communicates.
        let hsdp = mesh.slice(["replicate", "shard"])?;
        let tp = mesh.slice(["tp"])?;
        println!(
            "rank {}: replicate {:?} shard {:?} tp {:?}",
            mesh.rank(),
            hsdp.group("replicate")?.ranks(),
            hsdp.group("shard")?.ranks(),
            tp.group("tp")?.ranks(),
        );
        Ok(())
    })
}

//! The groups of `2d_setup`, made by hand from lists of ranks.

mod common;

use clap::Parser;
use devicemesh::{Group, launch};

const REPLICAS: usize = 2;
const SHARDS: usize = 4;

/// Make the groups of a 2x4 mesh by hand
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    device: common::DeviceFlag,
}

fn main() -> launch::Exit {
    let args = Args::parse();
    launch::run(REPLICAS * SHARDS, |world| {
        let (rank, size, device) = (world.rank(), world.size(), args.device.pick(world)?);
        if size != REPLICAS * SHARDS {
            Err(format!("these groups need {} ranks, but this job has {size}", REPLICAS * SHARDS))?;
        }
        let (row, column) = (rank / SHARDS, rank % SHARDS);
        let replicate = Group::new(world, device, (0..REPLICAS).map(|row| row * SHARDS + column))?;
        let shard = Group::new(world, device, (0..SHARDS).map(|column| row * SHARDS + column))?;
        println!("rank {rank}: replicate {:?} shard {:?}", replicate.ranks(), shard.ranks());
        Ok(())
    })
}

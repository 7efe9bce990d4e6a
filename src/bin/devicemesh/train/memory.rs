//! What the planner makes of a run: its memory, and the mesh for `--mesh auto`.

use std::collections::HashMap;

use devicemesh::model::Units;
use devicemesh::models::Decoder;
use devicemesh::train::Dataset;
use devicemesh::{Buffer, DType, DeviceKind, DeviceMesh, ReduceOp};

use super::Args;
use super::run::{DIMENSIONS, Outcome, Report, Strategy};
use crate::amounts::show;
use crate::plan::{self, Job, Unit};

/// What the planner may fill of a device. The rest is for its libraries and for what the estimate leaves out.
const USABLE: f64 = 0.85;

/// The run as the planner sees it, on so many ranks of one host, with no limit of memory.
pub fn describe(
    args: &Args,
    (decoder, units): (&Decoder, &Units),
    data: &Dataset,
    (device, ranks): (DeviceKind, usize),
) -> Outcome<Job> {
    let mut sizes = HashMap::<_, Unit>::new();
    for param in units.params() {
        let (unit, len) = (sizes.entry(param.unit()).or_default(), param.len() as u64);
        if param.is_trainable() {
            unit.trained += len;
        } else {
            let merged = if args.merge { args.flags.dtype().size() } else { 0 };
            unit.frozen_bytes += len * (param.dtype().size() + merged) as u64;
        }
    }
    // A full microbatch that has the largest sample.
    let (summary, flags) = (data.summary()?, &args.flags);
    let others = flags.batch.div_ceil(ranks).div_ceil(flags.accumulate) - 1;
    let tokens =
        summary.largest + (others as f64 * summary.tokens as f64 / data.samples() as f64) as usize;
    Ok(Job {
        units: sizes.into_values().collect(),
        devices_per_host: ranks,
        capacity: f64::INFINITY,
        activations: decoder.activation_bytes(tokens, flags.dtype(), device) as f64,
        bf16: flags.bf16,
        speeds: plan::usual_speeds()?,
    })
}

/// The mesh that the planner recommends for the ranks of `hosts`, which has a row for each host.
pub fn plan(
    hosts: &DeviceMesh,
    args: &Args,
    model: (&Decoder, &Units),
    data: &Dataset,
    report: &Report,
) -> Outcome<DeviceMesh> {
    let (device, ranks, devices_per_host) = (hosts.device(), hosts.size(), hosts.dim_size(1)?);
    let sharing = if device.kind() == DeviceKind::Cpu { devices_per_host } else { 1 };
    let mut least = Buffer::zeros(device, DType::F64, 1)?;
    least.copy_from(&[device.memory_capacity() as f64 / sharing as f64])?;
    hosts.flatten(0..2)?.group(0)?.all_reduce(&mut least, ReduceOp::Min)?;

    let capacity = USABLE * least.to_vec::<f64>()?[0];
    let job =
        Job { devices_per_host, capacity, ..describe(args, model, data, (device.kind(), ranks))? };
    let shards = match args.flags.strategy {
        Strategy::Hsdp => job
            .meshes(ranks)?
            .iter()
            .find(|mesh| mesh.recommended)
            .map_or(ranks, |mesh| mesh.shards),
        Strategy::Ddp => 1,
    };
    let (replicas, [needed, usable]) = (ranks / shards, [job.memory(shards), capacity].map(show));
    report.note(format_args!("the planner takes {replicas}x{shards}, with about {needed} a rank"));
    if !job.fits(shards) {
        report.warn(format_args!(
            "a rank has only {usable} to use; try --accumulate, --recompute or --lora"
        ));
    }
    Ok(DeviceMesh::new(device.kind(), [replicas, shards], DIMENSIONS)?)
}

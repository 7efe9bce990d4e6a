//! What the planner makes of a run: its memory, and the mesh for `--mesh auto`.

use std::collections::HashMap;

use devicemesh::mesh::Parallelism;
use devicemesh::model::Units;
use devicemesh::models::Partition;
use devicemesh::train::Dataset;
use devicemesh::{Buffer, DType, DeviceKind, DeviceMesh, ReduceOp};

use super::run::{DIMENSIONS, Outcome, Report, Strategy};
use super::{Job, mean_length};
use crate::amounts::show;
use crate::plan::{self, Unit};

/// What the planner may fill of a device. The rest is for its libraries and for what the estimate leaves out.
const USABLE: f64 = 0.85;

impl Job<'_> {
    /// The run as the planner sees it, for the rank of `mesh` that needs the most memory. All ranks are on one host, with no
    /// limit of memory. The `units` are those of a decoder that is not split.
    pub fn describe(
        &self,
        units: &Units,
        data: &Dataset,
        device: DeviceKind,
        mesh: Parallelism,
    ) -> Outcome<plan::Job> {
        let (args, flags, model) =
            (self.args, &self.args.flags, self.folder.config().architecture());
        let (mut sizes, mut places) = (Vec::<Unit>::new(), HashMap::new());
        for param in units.params() {
            let place = *places.entry(param.unit()).or_insert(sizes.len());
            sizes.resize(places.len(), Unit::default());
            let (unit, len) = (&mut sizes[place], param.len() as u64);
            if param.is_trainable() {
                unit.trained += len;
            } else {
                let merged = if args.merge { flags.dtype().size() } else { 0 };
                unit.frozen_bytes += len * (param.dtype().size() + merged) as u64;
            }
        }
        // A full microbatch that has the largest sample.
        let share = flags.batch.div_ceil(mesh.replicate * mesh.shard);
        let microbatches = flags.microbatches(mesh.pp).min(share);
        let others = share.div_ceil(microbatches) - 1;
        let tokens = data.summary()?.largest + others * mean_length(data)?;
        let whole = plan::Job {
            units: sizes,
            devices_per_host: mesh.size(),
            capacity: f64::INFINITY,
            activations: 0.0,
            bf16: flags.bf16,
            speeds: plan::usual_speeds()?,
            is_stage: false,
        };
        let partition = Partition::new(model, mesh, args.staging(mean_length(data)?))?;
        let activations = |rank| {
            partition.activation_bytes(
                rank,
                [microbatches, tokens],
                args.recomputed_layers(),
                flags.dtype(),
                device,
            )
        };
        let (stages, shards) =
            (whole.stages(model, (&partition, mesh), activations)?, self.shards(mesh));
        let fullest =
            stages.into_iter().max_by(|a, b| a.memory(shards).total_cmp(&b.memory(shards)));
        Ok(fullest.expect("a mesh has a rank"))
    }

    /// How many ranks share each weight.
    pub fn shards(&self, mesh: Parallelism) -> usize {
        match self.args.flags.strategy {
            Strategy::Hsdp => mesh.shard * mesh.cp,
            Strategy::Ddp => 1,
        }
    }

    /// The mesh that the planner recommends for the ranks of `hosts`, which has a row for each host.
    pub fn choose_mesh(
        &self,
        hosts: &DeviceMesh,
        units: &Units,
        data: &Dataset,
        report: &Report,
    ) -> Outcome<DeviceMesh> {
        let (device, ranks, devices_per_host) = (hosts.device(), hosts.size(), hosts.dim_size(1)?);
        let sharing = if device.kind() == DeviceKind::Cpu { devices_per_host } else { 1 };
        let mut least = Buffer::zeros(device, DType::F64, 1)?;
        least.copy_from(&[device.memory_capacity() as f64 / sharing as f64])?;
        hosts.whole_group()?.all_reduce(&mut least, ReduceOp::Min)?;

        let (capacity, sharded) = (USABLE * least.to_vec::<f64>()?[0], data_parallel(1, ranks));
        let job = plan::Job {
            devices_per_host,
            capacity,
            ..self.describe(units, data, device.kind(), sharded)?
        };
        let best = job.meshes(ranks)?.into_iter().find(|mesh| mesh.recommended);
        let shards =
            self.shards(best.map_or(sharded, |mesh| data_parallel(mesh.replicas, mesh.shards)));
        let (replicas, [needed, usable]) =
            (ranks / shards, [job.memory(shards), capacity].map(show));
        report.note(format_args!(
            "the planner takes {replicas}x{shards}, with about {needed} a rank"
        ));
        if !job.fits(shards) {
            report.warn(format_args!(
                "a rank has only {usable} to use; try --accumulate, --recompute or --lora"
            ));
        }
        Ok(DeviceMesh::new(device.kind(), [replicas, shards], DIMENSIONS)?)
    }
}

pub fn data_parallel(replicas: usize, shards: usize) -> Parallelism {
    Parallelism::from([1, replicas, shards, 1, 1])
}

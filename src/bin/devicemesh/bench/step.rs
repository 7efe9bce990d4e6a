//! The time and memory of a training step.

use std::io::{self, Write};
use std::time::Instant;

use clap::value_parser;
use devicemesh::launch::{self, Exit};
use devicemesh::mesh::{Layout, Shape};
use devicemesh::model::Shard;
use devicemesh::nn::Matrix;
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{
    DType, DataParallel, Ddp, DdpConfig, DeviceMesh, Group, Hsdp, HsdpConfig, Optimizer, ReduceOp,
    World,
};
use serde::Serialize;

use super::mlp::{Mlp, Sizes};
use super::{Common, MAX_REPEATS, Result, combine, median, size};

#[derive(clap::Args)]
pub struct Args {
    /// Replicas x shards
    #[arg(long, default_value = "1x2")]
    mesh: Shape,
    #[arg(long, default_value = "hsdp")]
    strategy: Strategy,
    /// Timed steps
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..=MAX_REPEATS))]
    steps: u32,
    /// Untimed steps before those
    #[arg(long, default_value_t = 2)]
    warmup: u32,
    #[command(flatten)]
    sizes: Sizes,
    /// Under ddp, the size at which the first bucket is closed
    #[arg(long, default_value = "1MiB", value_name = "SIZE", value_parser = size)]
    first_bucket_cap: u64,
    /// Under ddp, the size at which every other bucket is closed
    #[arg(long, default_value = "25MiB", value_name = "SIZE", value_parser = size)]
    bucket_cap: u64,
    /// Under ddp, run backward in one piece, and reduce all buckets at its end
    #[arg(long)]
    no_optimize_ddp: bool,
    /// Under hsdp, shard the optimizer's work and state over the replicas too
    #[arg(long)]
    shard_optimizer: bool,
    /// Under hsdp or ddp, lend the weights and reduce the gradients in bf16
    #[arg(long)]
    bf16: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Strategy {
    /// Shard within a row of the mesh, and replicate across rows
    Hsdp,
    /// Replicate over all ranks of the mesh
    Ddp,
    /// The same work on as many ranks, with the optimizer on one shard and no communication
    Local,
}

/// Times are medians over the steps, and memory is the most that any rank had.
#[derive(Serialize)]
struct Report {
    mesh: String,
    strategy: Strategy,
    device: String,
    parameters: usize,
    step_ms: f64,
    /// By the host's clock, which on a GPU sees only the launches.
    backward_ms: f64,
    /// The part of a step in which the average rank was held up by communication.
    wait_ms: f64,
    /// With the mesh built, before the model.
    idle_mib: f64,
    /// After the first timed step.
    first_mib: f64,
    peak_mib: f64,
    first_loss: f64,
    last_loss: f64,
}

/// What the timed steps need besides the model.
struct Run {
    mlp: Mlp,
    everyone: Group,
    idle_mib: f64,
    /// The optimizer updates one of so many parts of each shard.
    parts: usize,
}

impl Args {
    pub fn run(self) -> Exit {
        launch::run(self.mesh.size(), |world| {
            let report = self.measure(world)?;
            if world.rank() == 0 {
                writeln!(io::stdout(), "{}", report.show(self.common.json)?)?;
            }
            Ok(())
        })
    }

    fn measure(&self, world: &World) -> Result<Report> {
        if self.mesh.as_ref().len() > 2 {
            Err(format!("--mesh takes 1 or 2 dimensions, such as 2x4, not {}", self.mesh))?;
        }
        let names: &[_] = match (self.mesh.as_ref(), self.strategy) {
            ([_], Strategy::Ddp) => &["replicate"],
            ([_], _) => &["shard"],
            _ => &["replicate", "shard"],
        };
        let layout = Layout::new(&self.mesh)?.named(names)?;
        let mesh = DeviceMesh::from_layout(world, self.common.device, layout)?;
        let everyone = mesh.flatten(0..mesh.ndim())?.group(0)?.clone();
        let idle_mib = mib(&everyone)?;
        let (mlp, units) = self.sizes.describe();
        let run = Run { mlp, everyone, idle_mib, parts: 1 };
        let dtype = if self.bf16 { DType::BF16 } else { DType::F32 };
        match self.strategy {
            Strategy::Hsdp => {
                let config =
                    HsdpConfig::default().shard_optimizer_over_replicas(self.shard_optimizer);
                self.time(
                    &Hsdp::new(&mesh, units, config.param_dtype(dtype).reduce_dtype(dtype))?,
                    run,
                )
            }
            Strategy::Ddp => {
                let config = DdpConfig::default()
                    .first_bucket_cap(self.first_bucket_cap as usize)
                    .bucket_cap(self.bucket_cap as usize)
                    .optimize_ddp(!self.no_optimize_ddp);
                self.time(
                    &Ddp::new(&mesh, units, config.param_dtype(dtype).reduce_dtype(dtype))?,
                    run,
                )
            }
            Strategy::Local => {
                let alone = Layout::from_ranks(&ndarray::arr1(&[world.rank()]))?;
                let alone = DeviceMesh::subset(world, self.common.device, alone)?;
                let parts = mesh.dim_size(mesh.ndim() - 1)?;
                self.time(&Hsdp::new(&alone, units, HsdpConfig::default())?, Run { parts, ..run })
            }
        }
    }

    fn time(&self, model: &impl DataParallel, run: Run) -> Result<Report> {
        let Run { mlp, everyone, idle_mib, parts } = run;
        let (mesh, device) = (model.mesh(), everyone.device());
        let parameters = model.units().params().iter().map(|param| param.len()).sum();
        let mut optimizer = AdamW::new(model, 1e-4, AdamWConfig::default())?;
        let shape = self.sizes.input_shape();
        let [input, target] = [1.0, 2.0].map(|pitch| {
            let wave = |index: usize| (pitch * (index + mesh.rank()) as f32).sin();
            Matrix::from_slice(device, shape, &Vec::from_iter((0..shape[0] * shape[1]).map(wave)))
        });
        let (input, target) = (input?, target?);

        // One column for each figure, filled beforehand so that keeping them grows nothing.
        let total = self.warmup as usize + self.steps as usize;
        let [mut times, mut backwards, mut waits, mut mibs, mut losses] =
            [(); 5].map(|()| vec![f64::NAN; self.steps as usize]);
        for step in 0..total {
            let (start, waited) = (Instant::now(), model.waited());
            let (loss, turn) = mlp.forward_and_backward(model, &input, &target)?;
            let backward = turn.elapsed();
            model.update(&mut |shard| optimizer.update(first_part(shard, parts)?))?;
            everyone.barrier()?;
            let figures = [start.elapsed(), backward, model.waited() - waited]
                .map(|time| time.as_secs_f64() * 1e3);
            let (loss, used) = (loss.value()?, mib(&everyone)?);
            if let Some(at) = step.checked_sub(self.warmup as usize) {
                ([times[at], backwards[at], waits[at]], mibs[at], losses[at]) =
                    (figures, used, loss);
            }
        }
        Ok(Report {
            mesh: self.mesh.to_string(),
            strategy: self.strategy,
            device: device.kind().to_string(),
            parameters,
            step_ms: combine(&everyone, ReduceOp::Max, median(times))?,
            backward_ms: combine(&everyone, ReduceOp::Max, median(backwards))?,
            wait_ms: combine(&everyone, ReduceOp::Avg, median(waits))?,
            idle_mib: combine(&everyone, ReduceOp::Max, idle_mib)?,
            first_mib: combine(&everyone, ReduceOp::Max, mibs[0])?,
            peak_mib: combine(&everyone, ReduceOp::Max, mibs.iter().copied().fold(0.0, f64::max))?,
            first_loss: combine(&everyone, ReduceOp::Avg, losses[0])?,
            last_loss: combine(&everyone, ReduceOp::Avg, losses[losses.len() - 1])?,
        })
    }
}

/// The memory that this rank uses. Between barriers, because a shared page's weight depends on
/// who else maps it.
pub fn mib(everyone: &Group) -> Result<f64> {
    let used = everyone.barrier().and_then(|()| everyone.device().memory_used())?;
    everyone.barrier()?;
    Ok(used as f64 / f64::from(1 << 20))
}

/// The first of so many equal parts of a shard.
fn first_part(mut shard: Shard<'_>, parts: usize) -> devicemesh::Result<Shard<'_>> {
    let len = shard.weights.len().div_ceil(parts);
    shard.weights = shard.weights.slice(0..len)?;
    shard.gradient = shard.gradient.slice(0..len)?;
    for piece in &mut *shard.pieces {
        piece.range = piece.range.start.min(len)..piece.range.end.min(len);
    }
    Ok(shard)
}

impl Report {
    fn show(&self, json: bool) -> Result<String> {
        if json {
            return Ok(serde_json::to_string(self)?);
        }
        let Self {
            mesh,
            device,
            parameters,
            step_ms,
            wait_ms,
            idle_mib,
            peak_mib,
            first_loss,
            last_loss,
            ..
        } = self;
        Ok(format!(
            "{parameters} parameters on a {mesh} {device} mesh\n\
             step    {step_ms:.1} ms, of which {wait_ms:.1} ms waiting\n\
             memory  {peak_mib:.1} MiB a rank at most, {idle_mib:.1} MiB when idle\n\
             loss    {first_loss:.6} to {last_loss:.6}"
        ))
    }
}

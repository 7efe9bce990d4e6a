//! Tensor parallelism on one dimension of a mesh, and HSDP on the other two.

mod common;

use std::ops::Range;
use std::path::PathBuf;

use clap::Parser;
use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::mesh::{Placement, Shape};
use devicemesh::model::Units;
use devicemesh::nn::{Activation::Relu, Linear, Loss, Matrix};
use devicemesh::optim::{Sgd, SgdConfig};
use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Optimizer, ReduceOp, Result, launch};

const WIDTH: usize = 16;
const HIDDEN: usize = 50;
const BATCH: usize = 24;

/// Train a block of a column-parallel and a row-parallel linear layer, sharded with HSDP
#[derive(Parser)]
struct Args {
    /// Replicas x shards x tensor-parallel ranks
    #[arg(long, default_value = "2x2x2")]
    mesh: Shape,
    /// Optimizer steps
    #[arg(long, default_value_t = 5)]
    steps: u32,
    /// Resume from this folder if it has a checkpoint, of any mesh, and save there at the end
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    #[command(flatten)]
    device: common::DeviceFlag,
}

fn main() -> launch::Exit {
    let args = Args::parse();
    launch::run(args.mesh.size(), |world| {
        let mesh =
            DeviceMesh::new(args.device.pick(world)?, &args.mesh, ["replicate", "shard", "tp"])?;
        if !BATCH.is_multiple_of(mesh.size() / mesh.dim_size("tp")?) {
            Err(format!("replicas x shards must divide {BATCH}"))?;
        }
        Ok(train(&mesh, args.steps.into(), args.checkpoint.as_ref().map(Checkpoints::new))?)
    })
}

fn train(mesh: &DeviceMesh, steps: u64, checkpoints: Option<Checkpoints>) -> Result<()> {
    let (data, tp) = (mesh.slice(["replicate", "shard"])?, mesh.group("tp")?);

    // Every tp rank has all of `input`, some outputs of `up`, and the matching inputs of `down`.
    let mut units = Units::new();
    let (first, block) = (units.add_unit("input"), units.add_unit("block"));
    let input = Linear::new(&mut units, first, "input", WIDTH, WIDTH);
    let up = Linear::new(&mut units, block, "up", WIDTH, HIDDEN);
    let down = Linear::no_bias(&mut units, block, "down", HIDDEN, WIDTH);
    for param in [up.weight()].into_iter().chain(up.bias()) {
        units.place(param, Placement::split(0), tp);
    }
    units.place(down.weight(), Placement::split(1), tp);
    let model = Hsdp::new(&data, units, HsdpConfig::default())?;
    let mut optimizer = Sgd::new(&model, 2.0, SgdConfig::default().momentum(0.5))?;
    let mut done = 0;
    if let Some(checkpoints) = &checkpoints {
        let loaded = checkpoints.resume(State::of(&model).optimizer(&mut optimizer))?;
        done = loaded.map_or(0, |loaded| loaded.step());
        if done < steps {
            checkpoints.claim(&model)?;
        }
    }

    // The ranks of a tp group have the same samples.
    let everyone = data.flatten([0, 1])?.group(0)?.clone();
    let rows = share(BATCH, everyone.rank(), everyone.size());
    let batch =
        |seed| Matrix::from_slice(mesh.device(), [rows.len(), WIDTH], &wave(seed, rows.clone()));
    let (x, target) = (batch(4)?, batch(5)?);

    for step in done + 1..=steps {
        let embedded = model.forward(first, |params| input.forward(params, &x))?;
        let (hidden, mut y) = model.forward(block, |params| {
            let hidden = Relu.forward(&up.forward(params, &embedded)?)?;
            down.forward(params, &hidden).map(|y| (hidden, y))
        })?;
        tp.all_reduce(&mut y, ReduceOp::Sum)?;
        let loss = Loss::mean_squared_error(&y, &target)?;

        let mut slope = model.backward(block, |params, grads| {
            let slope = down.backward(params, grads, &hidden, loss.gradient())?;
            up.backward(params, grads, &embedded, &Relu.backward(&hidden, &slope)?)
        })?;
        tp.all_reduce(&mut slope, ReduceOp::Sum)?;
        model.backward(first, |_, grads| input.backward_params(grads, &x, &slope))?;
        let grad_norm = model.clip_grad_norm(0.02)?;
        optimizer.step(&model)?;

        let mut mean = [loss.value()?];
        everyone.all_reduce(&mut mean, ReduceOp::Avg)?;
        if mesh.rank() == 0 {
            println!("step {step} loss {:.7} grad_norm {grad_norm:.7}", mean[0]);
        }
    }
    if let Some(checkpoints) = checkpoints.filter(|_| steps > done) {
        checkpoints.save(steps, State::of(&model).optimizer(&mut optimizer))?;
    }
    Ok(())
}

fn share(len: usize, index: usize, parts: usize) -> Range<usize> {
    index * len / parts..(index + 1) * len / parts
}

/// Some rows of an arbitrary matrix.
fn wave(seed: usize, rows: Range<usize>) -> Vec<f32> {
    let value =
        |row, column| 0.4 * ((seed + 3 * row * row + 7 * row * column + column) as f32).sin();
    rows.flat_map(|row| (0..WIDTH).map(move |column| value(row, column))).collect()
}

//! Tensor parallelism on one dimension of a mesh, and HSDP on the other two.

mod common;

use std::ops::Range;

use clap::Parser;
use devicemesh::mesh::Shape;
use devicemesh::model::Units;
use devicemesh::nn::{Activation::Relu, Linear, Loss, Matrix};
use devicemesh::optim::{Sgd, SgdConfig};
use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Optimizer, ReduceOp, Result, launch};

const WIDTH: usize = 16;
const HIDDEN: usize = 48;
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
    #[command(flatten)]
    device: common::DeviceFlag,
}

fn main() -> launch::Exit {
    let args = Args::parse();
    launch::run(args.mesh.size(), |world| {
        let mesh =
            DeviceMesh::new(args.device.pick(world)?, &args.mesh, ["replicate", "shard", "tp"])?;
        let parts = mesh.dim_size("tp")?;
        if !HIDDEN.is_multiple_of(parts) || !BATCH.is_multiple_of(mesh.size() / parts) {
            Err(format!("tp must divide {HIDDEN}, and replicas x shards must divide {BATCH}"))?;
        }
        Ok(train(&mesh, args.steps)?)
    })
}

fn train(mesh: &DeviceMesh, steps: u32) -> Result<()> {
    let (data, tp) = (mesh.slice(["replicate", "shard"])?, mesh.group("tp")?);
    let mine = share(HIDDEN, tp.rank(), tp.size());

    // Every tp rank has all of `input`, some outputs of `up`, and the matching inputs of `down`.
    let mut units = Units::new();
    let (first, block) = (units.add_unit("input"), units.add_unit("block"));
    let input = Linear::new(&mut units, first, "input", WIDTH, WIDTH);
    let up = Linear::new(&mut units, block, "up", WIDTH, mine.len());
    let down = Linear::no_bias(&mut units, block, "down", mine.len(), WIDTH);
    for param in [up.weight(), down.weight()].into_iter().chain(up.bias()) {
        units.split(param, tp);
    }
    let model = Hsdp::new(&data, units, HsdpConfig::default())?;
    // Parts of the same whole weights on any mesh, so that runs can be compared.
    model.write(up.weight(), wave(1, mine.clone(), 0..WIDTH).as_slice().into())?;
    model.write(model.units().find("up.bias")?, wave(2, mine.clone(), 0..1).as_slice().into())?;
    model.write(down.weight(), wave(3, 0..WIDTH, mine).as_slice().into())?;
    let mut optimizer = Sgd::new(&model, 2.0, SgdConfig::default())?;

    // The ranks of a tp group have the same samples.
    let everyone = data.flatten([0, 1])?.group(0)?.clone();
    let rows = share(BATCH, everyone.rank(), everyone.size());
    let batch = |seed| {
        Matrix::from_slice(mesh.device(), [rows.len(), WIDTH], &wave(seed, rows.clone(), 0..WIDTH))
    };
    let (x, target) = (batch(4)?, batch(5)?);

    for step in 1..=steps {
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
        let grad_norm = model.clip_grad_norm(0.1)?;
        optimizer.step(&model)?;

        let mut mean = [loss.value()?];
        everyone.all_reduce(&mut mean, ReduceOp::Avg)?;
        if mesh.rank() == 0 {
            println!("step {step} loss {:.7} grad_norm {grad_norm:.7}", mean[0]);
        }
    }
    Ok(())
}

fn share(len: usize, index: usize, parts: usize) -> Range<usize> {
    index * len / parts..(index + 1) * len / parts
}

/// A part of an arbitrary matrix, row by row.
fn wave(seed: usize, rows: Range<usize>, columns: Range<usize>) -> Vec<f32> {
    let value =
        |row, column| 0.4 * ((seed + 3 * row * row + 7 * row * column + column) as f32).sin();
    rows.flat_map(|row| columns.clone().map(move |column| value(row, column))).collect()
}

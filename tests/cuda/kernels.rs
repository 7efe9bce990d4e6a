//! Each kernel against its twin on the CPU.

use devicemesh::device::Element;
use devicemesh::half::{bf16, f16};
use devicemesh::model::{Init, Units};
use devicemesh::nn::{Activation, Embedding, Linear, Loss, Matrix, Tokens};
use devicemesh::optim::{AdamW, AdamWConfig, Sgd, SgdConfig};
use devicemesh::{
    Buffer, DataParallel, DeviceMesh, Group, Hsdp, HsdpConfig, Optimizer, ReduceOp, Result,
};

use crate::common::on_processes;

fn noise(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|index| ((index % 977 * (index % 983) + 131 * seed + 1) as f32).sin()).collect()
}

/// Asserts that `work` gives the same on both devices, within a share of its largest value.
#[track_caller]
fn assert_twins(tolerance: f32, work: impl Fn(&DeviceMesh) -> Result<Vec<f32>>) {
    let [cpu, gpu] = ["cpu", "cuda"].map(|device| work(&DeviceMesh::new(device, [1], ["shard"])?));
    let (cpu, gpu) = (cpu.unwrap(), gpu.unwrap());
    let largest = cpu.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
    assert!(cpu.len() == gpu.len() && largest > 0.0);
    for (index, (cpu, gpu)) in cpu.iter().zip(gpu).enumerate() {
        assert!(
            (cpu - gpu).abs() <= tolerance * largest,
            "[{index}] is {gpu}, and {cpu} on the CPU"
        );
    }
}

fn weights(model: &Hsdp) -> Result<Vec<f32>> {
    let each = model.units().params().iter().map(|param| model.read(param.id()));
    Ok(each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// Two parameters that fill no whole block, so that the second is misaligned.
fn vectors(mesh: &DeviceMesh, init: Init) -> Result<Hsdp> {
    let mut units = Units::new();
    let unit = units.add_unit("only");
    units.add_param(unit, "short", [3], init);
    units.add_param(unit, "long", [100_003], init);
    Hsdp::new(mesh, units, HsdpConfig::default().seed(7))
}

fn set_gradients(model: &Hsdp, seed: usize) -> Result<()> {
    let params = model.units().params();
    model.backward(params[0].unit(), |_, grads| {
        params.iter().try_for_each(|param| {
            grads.overwrite(param.id())?.0.copy_from(&noise(param.len(), seed))
        })
    })
}

/// The average of two ranks' values goes through the casts, and must have the CPU's bits.
fn average_alike<T: Element>(groups: &[Group; 2], values: &[T]) -> Result<()> {
    let [cpu, gpu] = groups.each_ref().map(|group| {
        let mut buffer = Buffer::from_slice(group.device(), values)?;
        group.all_reduce(&mut buffer, ReduceOp::Avg).and_then(|()| buffer.to_vec::<T>())
    });
    let same =
        |a: &T, b: &T| bytemuck::bytes_of(a) == bytemuck::bytes_of(b) || (a.ne(a) && b.ne(b));
    assert_eq!(cpu?.into_iter().zip(gpu?).find(|(cpu, gpu)| !same(cpu, gpu)), None);
    Ok(())
}

gpu_tests! {
    fn initial_values() {
        let normal = Init::Normal { std: 2.0 };
        for (init, tolerance) in [(Init::Constant(3.0), 0.0), (Init::Uniform { bound: 0.3 }, 0.0), (normal, 1e-6)] {
            assert_twins(tolerance, |mesh| weights(&vectors(mesh, init)?));
        }
    }

    fn optimizers_bit_for_bit() {
        let sgd = SgdConfig::default().weight_decay(0.1);
        for sgd in [None, Some(sgd), Some(sgd.momentum(0.9)), Some(sgd.momentum(0.9).nesterov(true))] {
            assert_twins(0.0, |mesh| {
                let model = vectors(mesh, Init::Uniform { bound: 1.0 })?;
                let mut optimizer: Box<dyn Optimizer> = match sgd {
                    Some(config) => Box::new(Sgd::new(&model, 0.1, config)?),
                    None => Box::new(AdamW::new(&model, 0.1, AdamWConfig::default())?),
                };
                (0..3).try_for_each(|step| set_gradients(&model, step).and_then(|()| optimizer.step(&model)))?;
                weights(&model)
            });
        }
    }

    fn sum_of_squares() {
        assert_twins(1e-7, |mesh| {
            let model = vectors(mesh, Init::Constant(0.0))?;
            set_gradients(&model, 0)?;
            Ok(vec![model.clip_grad_norm(1.0)?])
        });
    }

    fn add_and_scale_bit_for_bit() {
        assert_twins(0.0, |mesh| {
            let mut sum = Matrix::from_slice(mesh.device(), [7, 999], &noise(6993, 0))?;
            sum.add(&Matrix::from_slice(mesh.device(), [7, 999], &noise(6993, 1))?)?;
            sum.scale(0.3)?;
            Ok(sum.to_array()?.into_iter().collect())
        });
    }

    fn layers_and_losses() {
        // More rows and more columns than a block has threads.
        let (rows, tokens, width) = (270, 300, 17);
        for (function, classify) in [(Activation::Relu, false), (Activation::Silu, true)] {
            assert_twins(2e-5, |mesh| {
                let mut units = Units::new();
                let unit = units.add_unit("only");
                let embedding = Embedding::new(&mut units, unit, "embedding", [tokens, width], Init::Uniform { bound: 1.0 });
                let linear = Linear::new(&mut units, unit, "linear", width, tokens);
                let model = Hsdp::new(mesh, units, HsdpConfig::default())?;
                let ids = |step| Tokens::new(mesh.device(), (0..rows).map(|row| (row * row * step % tokens) as u32));
                let (inputs, targets) = (ids(1)?, ids(7)?);
                let loss = model.backward(unit, |params, grads| {
                    let x = embedding.forward(params, &inputs)?;
                    let active = function.forward(&x)?;
                    let y = linear.forward(params, &active)?;
                    let mut target = Matrix::from_slice(mesh.device(), y.shape(), &noise(rows * tokens, 2))?;
                    target.scale(3.0)?;
                    let loss = if classify { Loss::cross_entropy(&y, &targets) } else { Loss::mean_squared_error(&y, &target) }?;
                    let dx = function.backward(&x, &linear.backward(params, grads, &active, loss.gradient())?)?;
                    embedding.backward(grads, &inputs, &dx).and_then(|()| loss.value())
                })?;
                // A large step, so that the gradients dominate the weights.
                Sgd::new(&model, 300.0, SgdConfig::default())?.step(&model)?;
                Ok([weights(&model)?, vec![loss as f32]].concat())
            });
        }
    }

    fn casts_of_every_16_bit_float_bit_for_bit() -> Result<()> {
        on_processes(2, |world| {
            let groups = [Group::new(world, "cpu", [0, 1])?, Group::new(world, "cuda", [0, 1])?];
            // Itself, its neighbour, which makes a tie, and a value far away.
            for offset in [0, 1, 12_345] {
                let bits = (0..=u16::MAX).map(|bits| bits.wrapping_add(offset * world.rank() as u16));
                average_alike(&groups, &Vec::from_iter(bits.clone().map(f16::from_bits)))?;
                average_alike(&groups, &Vec::from_iter(bits.map(bf16::from_bits)))?;
            }
            Ok(())
        })
    }
}

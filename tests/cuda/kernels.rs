//! Each GPU kernel against the same kernel on the CPU.

use devicemesh::ErrorKind::Invalid;
use devicemesh::device::Element;
use devicemesh::half::{bf16, f16};
use devicemesh::model::{Init, Units};
use devicemesh::nn::{Activation, Embedding, Linear, Loss, Matrix, Tokens};
use devicemesh::optim::{AdamW, AdamWConfig, Sgd, SgdConfig};
use devicemesh::{
    Buffer, DataParallel, Device, DeviceMesh, Group, Hsdp, HsdpConfig, Optimizer, ReduceOp, Result,
};

use crate::common::{assert_error, on_processes};
use crate::training::layers::sums_of_rows;

fn noise(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|index| ((index % 977 * (index % 983) + 131 * seed + 1) as f32).sin()).collect()
}

/// Asserts that `work` gives the same on both devices, within a share of its largest value.
#[track_caller]
fn assert_as_on_cpu(tolerance: f32, work: impl Fn(&DeviceMesh) -> Result<Vec<f32>>) {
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

/// Two parameters that fill no whole block.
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

/// Lengths around those at which a kernel starts to use vectors, and to need more blocks.
const LENGTHS: [usize; 7] = [1, 3, 255, 256, 259, 2051, 4700];

/// Averages each part of `values` that starts at one of the first elements, and must leave the rest alone.
fn average_parts_alike<T: Element>(groups: &[Group; 2], value: impl Fn(usize) -> T) -> Result<()> {
    for (start, len) in [(0, 2051), (1, 600), (2, 600), (4, 259)] {
        let [cpu, gpu] = groups.each_ref().map(|group| {
            let values =
                Vec::from_iter((0..start + len + 5).map(|index| value(index + 3 * group.rank())));
            let mut buffer = Buffer::from_slice(group.device(), &values)?;
            group.all_reduce(&mut buffer.view_mut().slice(start..start + len)?, ReduceOp::Avg)?;
            buffer.to_vec::<T>()
        });
        assert_eq!(cpu?, gpu?);
    }
    Ok(())
}

gpu_tests! {
    fn optimizers_at_any_length_and_alignment_bit_for_bit() {
        // Where the weights and the gradient start, and where in both the update does.
        for (weights_at, gradient_at, start) in [(0, 0, 0), (0, 0, 1), (0, 0, 2), (0, 0, 3), (1, 0, 0), (0, 2, 1)] {
            assert_as_on_cpu(0.0, |mesh| {
                let mut units = Units::new();
                let unit = units.add_unit("only");
                units.add_param(unit, "long", [5000], Init::Uniform { bound: 1.0 });
                let model = Hsdp::new(mesh, units, HsdpConfig::default())?;
                let optimizers: [&mut dyn Optimizer; 3] = [
                    &mut AdamW::new(&model, 0.1, AdamWConfig::default())?,
                    &mut Sgd::new(&model, 0.1, SgdConfig::default())?,
                    &mut Sgd::new(&model, 0.1, SgdConfig::default().momentum(0.9))?,
                ];
                for optimizer in optimizers {
                    for len in LENGTHS {
                        set_gradients(&model, len)?;
                        model.update(&mut |mut shard| {
                            shard.weights = shard.weights.slice(weights_at..weights_at + 4990)?;
                            shard.gradient = shard.gradient.slice(gradient_at..gradient_at + 4990)?;
                            shard.pieces[0].range = start..start + len;
                            optimizer.update(shard)
                        })?;
                    }
                }
                weights(&model)
            });
        }
    }

    fn rows_of_any_length_and_alignment() {
        for width in LENGTHS {
            assert_as_on_cpu(2e-6, |mesh| {
                let mut units = Units::new();
                let unit = units.add_unit("only");
                let table = Embedding::new(&mut units, unit, "table", [5, width], Init::Uniform { bound: 1.0 });
                let linear = Linear::new(&mut units, unit, "linear", 1, width);
                let model = Hsdp::new(mesh, units, HsdpConfig::default())?;
                let (tokens, targets) = (Tokens::new(mesh.device(), [0, 1, 2, 3, 1])?, Tokens::new(mesh.device(), [width - 1; 5])?);
                let x = Matrix::from_slice(mesh.device(), [5, 1], &noise(5, 0))?;
                let mut y = model.evaluate(unit, |params| table.forward(params, &tokens))?;
                y.add(&model.evaluate(unit, |params| linear.forward(params, &x))?)?;
                y.add(Loss::cross_entropy(&y, &targets)?.gradient())?;
                for function in [Activation::Relu, Activation::Silu] {
                    y.add(&function.backward(&y, &function.forward(&y)?)?)?;
                }
                Ok(y.to_array()?.into_iter().collect())
            });
        }
    }

    fn casts_of_each_type_at_any_alignment_bit_for_bit() -> Result<()> {
        on_processes(2, |world| {
            let groups = [Group::new(world, "cpu", [0, 1])?, Group::new(world, "cuda", [0, 1])?];
            average_parts_alike(&groups, |index| index as f32)?;
            average_parts_alike(&groups, |index| index as f64)?;
            average_parts_alike(&groups, |index| bf16::from_f32(index as f32))?;
            average_parts_alike(&groups, |index| f16::from_f32(index as f32))?;
            average_parts_alike(&groups, |index| index as i32 - 99)?;
            average_parts_alike(&groups, |index| index as i64 - 99)?;
            Ok(average_parts_alike(&groups, |index| index as u8)?)
        })
    }

    fn gradients_of_embeddings_and_biases_however_often_a_token_comes() {
        let mesh = DeviceMesh::new("cuda", [1], ["shard"]).unwrap();
        assert_eq!(sums_of_rows(&mesh, &[], 4, &[]).unwrap(), [0.0; 51 * 4]);
        // One launch sums 32 rows, so token 7 needs up to three, tokens 1 and 2 two, and the others one.
        let token = |row: usize| match row % 10 {
            0 => 1 + row / 10 % 2,
            5 => row / 10 % 50,
            _ => 7,
        };
        for (rows, width) in [(1, 4), (32, 3), (33, 1028), (41, 8), (1500, 8), (1500, 7)] {
            let tokens = Vec::from_iter((0..rows).map(token));
            let dy = noise(rows * width, 1);
            assert_as_on_cpu(0.0, |mesh| sums_of_rows(mesh, &tokens, width, &dy));
            // Sums of small integers are exact in any order, so a plain loop gives them too.
            let whole = Vec::from_iter(dy.iter().map(|value| (100.0 * value).round()));
            let mut expected = vec![0.0; 51 * width];
            for (at, value) in whole.iter().enumerate() {
                expected[tokens[at / width] * width + at % width] += 2.0 * value;
                expected[50 * width + at % width] += 2.0 * value;
            }
            assert_eq!(sums_of_rows(&mesh, &tokens, width, &whole).unwrap(), expected);
            let [first, second] = [(); 2].map(|()| sums_of_rows(&mesh, &tokens, width, &dy).unwrap());
            assert_eq!(first, second);
        }
    }

    fn a_clip_and_its_step_bit_for_bit() {
        assert_as_on_cpu(0.0, |mesh| {
            let model = vectors(mesh, Init::Constant(0.0))?;
            let params = model.units().params();
            // Their squares add up exactly, in any order.
            let gradient = |len| Vec::from_iter(noise(len, 0).iter().map(|value| (100.0 * value).round()));
            model.backward(params[0].unit(), |_, grads| {
                params.iter().try_for_each(|param| grads.add_to(param.id())?.copy_from(&gradient(param.len())))
            })?;
            let norms = [model.clip_grad_norm_deferred(77.7)?, model.clip_grad_norm_deferred(0.3)?];
            Sgd::new(&model, 1.0, SgdConfig::default())?.step(&model)?;
            Ok([weights(&model)?, vec![norms[0].value()?, norms[1].value()?]].concat())
        });
    }

    fn initial_values() {
        let normal = Init::Normal { std: 2.0 };
        for (init, tolerance) in [(Init::Constant(3.0), 0.0), (Init::Uniform { bound: 0.3 }, 0.0), (normal, 1e-6)] {
            assert_as_on_cpu(tolerance, |mesh| weights(&vectors(mesh, init)?));
        }
    }

    fn optimizers_bit_for_bit() {
        let sgd = SgdConfig::default().weight_decay(0.1);
        for sgd in [None, Some(sgd), Some(sgd.momentum(0.9)), Some(sgd.momentum(0.9).nesterov(true))] {
            assert_as_on_cpu(0.0, |mesh| {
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
        assert_as_on_cpu(1e-7, |mesh| {
            let model = vectors(mesh, Init::Constant(0.0))?;
            set_gradients(&model, 0)?;
            Ok(vec![model.clip_grad_norm(1.0)?])
        });
    }

    fn add_and_scale_bit_for_bit() {
        assert_as_on_cpu(0.0, |mesh| {
            let mut sum = Matrix::from_slice(mesh.device(), [7, 999], &noise(6993, 0))?;
            sum.add(&Matrix::from_slice(mesh.device(), [7, 999], &noise(6993, 1))?)?;
            sum.scale(0.3)?;
            Ok(sum.to_array()?.into_iter().collect())
        });
    }

    fn a_product_across_devices_is_refused() -> Result<()> {
        let mesh = DeviceMesh::new("cuda", [1], ["shard"])?;
        for (here, there) in [(mesh.device(), &Device::CPU), (&Device::CPU, mesh.device())] {
            let (mut near, far) = (Matrix::zeros(here, [2, 2])?, Matrix::zeros(there, [2, 2])?);
            let devices = format!("a matrix on {here} by one on {there}");
            assert_error(Matrix::product(&near, far.t()), Invalid, &devices);
            assert_error(near.add_product(&far, &far), Invalid, &format!("to Matrix([2, 2] on {here})"));
        }
        Ok(())
    }

    fn layers_and_losses() {
        // More rows and more columns than a block has threads.
        let (rows, tokens, width) = (270, 300, 17);
        for (function, classify) in [(Activation::Relu, false), (Activation::Silu, true)] {
            assert_as_on_cpu(2e-5, |mesh| {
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

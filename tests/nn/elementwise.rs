//! Activations, sums, the rotary embedding and dropout.

use std::f64::consts::PI;

use devicemesh::model::Units;
use devicemesh::nn::{Activation, Dropout, Matrix, Randomness, Rotary, Sequences, SwiGlu};
use devicemesh::{DataParallel, Device, DeviceMesh, Hsdp, HsdpConfig, Result, World};

use super::tape::Number;
use super::{Operands, trials, values};
use crate::training::support::{backward, descend, on_mesh, vectors};

fn silu(x: Number) -> Number {
    x / ((x * -1.0).exp() + 1.0)
}

fn formula(function: Activation, x: Number) -> Number {
    let at = x.value;
    match function {
        Activation::Relu => x.apply(at.max(0.0), (at > 0.0).into()),
        Activation::Silu => silu(x),
        Activation::Gelu => {
            let density = (-at * at / 2.0).exp() / (2.0 * PI).sqrt();
            x * x.apply(0.5 * (1.0 + libm::erf(at / 2_f64.sqrt())), density)
        }
        Activation::GeluTanh => {
            let inner = (x + x * x * x * 0.044_715) * (2.0 / PI).sqrt();
            x * (inner.apply(inner.value.tanh(), inner.value.cosh().powi(-2)) + 1.0) * 0.5
        }
        _ => unreachable!(),
    }
}

#[test]
fn activations_match_their_formulas() {
    trials(8, |mut trial, seed| {
        let function =
            [Activation::Relu, Activation::Silu, Activation::Gelu, Activation::GeluTanh][seed % 4];
        let shape = [trial.size(9), trial.size(301)];
        // The tails matter too.
        let spread = if seed < 4 { 1.0 } else { 16.0 };
        let ours = |Operands { inputs: [x], dy, .. }: Operands<'_, '_, 1>| {
            let mut x = x.try_clone()?;
            x.scale(spread)?;
            let mut dx = function.backward(&x, dy)?;
            dx.scale(spread)?;
            Ok((values(&function.forward(&x)?)?, [dx]))
        };
        trial.compare([shape], shape, ours, |[x], _| {
            x.iter().map(|&x| formula(function, x * f64::from(spread))).collect()
        })
    });
}

#[test]
fn swiglu_with_a_residual_matches_its_formula() {
    trials(4, |mut trial, _| {
        let shape = [trial.size(9), trial.size(301)];
        let ours = |Operands { inputs: [gate, up], dy, .. }: Operands<'_, '_, 2>| {
            let (mut y, [d_gate, mut d_up]) =
                (SwiGlu.forward(gate, up)?, SwiGlu.backward(gate, up, dy)?);
            y.add(up)?;
            d_up.add(dy)?;
            Ok((values(&y)?, [d_gate, d_up]))
        };
        trial.compare([shape; 2], shape, ours, |[gate, up], _| {
            gate.iter().zip(up).map(|(&gate, &up)| silu(gate) * up + up).collect()
        })
    });
}

#[test]
fn the_rotary_embedding_matches_its_formula() {
    trials(4, |mut trial, _| {
        let (heads, pairs) = (trial.size(5), trial.size(41));
        let positions = Vec::from_iter((0..trial.size(13)).map(|_| trial.size(100_000)));
        let (frequencies, shape) =
            (Rotary::frequencies(2 * pairs, 1e4), [positions.len(), heads * 2 * pairs]);
        let rotary = Rotary::new(trial.mesh.device(), &frequencies, positions.iter().copied())?;
        let ours = |Operands { inputs: [x], dy, .. }: Operands<'_, '_, 1>| {
            Ok((values(&rotary.forward(x.try_clone()?)?)?, [rotary.backward(dy.try_clone()?)?]))
        };
        trial.compare([shape], shape, ours, |[x], _| {
            let turned = |at: usize| {
                let angle = f64::from(positions[at / shape[1]] as f32 * frequencies[at % pairs]);
                let partner =
                    if at % (2 * pairs) < pairs { x[at + pairs] * -1.0 } else { x[at - pairs] };
                x[at] * angle.cos() + partner * angle.sin()
            };
            (0..x.len()).map(turned).collect()
        })
    });
}

/// The factors of a layer's mask, for sequences of these lengths and numbers, with 50 columns.
fn mask(model: &Hsdp, name: &str, sequences: &Sequences, samples: &[usize]) -> Result<Vec<f32>> {
    let rows = sequences.queries();
    let ones = Matrix::from_slice(model.mesh().device(), [rows, 50], &vec![1.0; rows * 50])?;
    values(&Dropout::new(name, 0.2)?.forward(&ones, &Randomness::new(model, sequences, samples)?)?)
}

#[test]
fn dropout_applies_one_mask_forward_and_backward() {
    trials(2, |mut trial, _| {
        let sequences = Sequences::new([trial.size(9), trial.size(9)])?;
        let (shape, factors) = ([sequences.tokens(), 50], std::cell::OnceCell::new());
        let ours = |Operands { model, inputs: [x], dy, .. }: Operands<'_, '_, 1>| {
            factors.set(mask(model, "drop", &sequences, &[4, 9])?).unwrap();
            let (dropout, randomness) =
                (Dropout::new("drop", 0.2)?, Randomness::new(model, &sequences, &[4, 9])?);
            Ok((values(&dropout.forward(x, &randomness)?)?, [dropout.backward(dy, &randomness)?]))
        };
        trial.compare([shape], shape, ours, |[x], _| {
            x.iter()
                .zip(factors.get().unwrap())
                .map(|(&x, &factor)| x * f64::from(factor))
                .collect()
        })
    });
}

#[test]
fn a_mask_depends_on_the_seed_the_step_the_name_and_the_place_alone() {
    on_mesh(&[1], |mesh| {
        let (units, [param]) = vectors([1]);
        let build = |mesh, units: &Units, seed| {
            Hsdp::new(mesh, units.clone(), HsdpConfig::default().seed(seed))
        };
        let (model, both) = (build(mesh, &units, 0)?, Sequences::new([30, 50])?);
        let usual = mask(&model, "a", &both, &[7, 3])?;
        let dropped = usual.iter().filter(|&&factor| factor == 0.0).count();
        assert!(
            (720..880).contains(&dropped)
                && usual.iter().all(|&factor| [0.0, 1.25].contains(&factor))
        );

        assert_eq!(mask(&model, "a", &Sequences::new([50])?, &[3])?, usual[30 * 50..]);
        assert_eq!(
            mask(&model, "a", &both.clone().with_queries(Some(20..40))?, &[7, 3])?,
            usual[20 * 50..40 * 50]
        );
        let on_cpu = World::on_threads(1, |world| {
            let mesh = DeviceMesh::from_layout(
                &world,
                Device::CPU.kind(),
                devicemesh::mesh::Layout::new([1])?,
            )?;
            mask(&Hsdp::new(&mesh, units.clone(), HsdpConfig::default())?, "a", &both, &[7, 3])
        })?;
        assert_eq!(on_cpu, [Ok(usual.clone())]);

        let mut others = vec![
            mask(&model, "b", &both, &[7, 3])?,
            mask(&model, "a", &both, &[8, 4])?,
            mask(&build(mesh, &units, 1)?, "a", &both, &[7, 3])?,
        ];
        backward(&model, param, &[1.0]).and_then(|()| descend(&model))?;
        others.push(mask(&model, "a", &both, &[7, 3])?);
        for other in others {
            // Independent masks differ in 2 x 0.2 x 0.8 of their 4,000 places.
            let differing =
                usual.iter().zip(other).filter(|&(&usual, other)| usual != other).count();
            assert!((1180..1380).contains(&differing), "{differing}");
        }
        Ok(())
    });
}

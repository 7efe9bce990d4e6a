//! The head that is fused with its loss.

use devicemesh::model::{Init, Units};
use devicemesh::nn::{HeadLoss, Linear, Matrix, Targets};
use devicemesh::{DataParallel, DeviceKind};

use super::linear::affine;
use super::tape::{Number, log_sum};
use super::{Operands, trials, values};
use crate::training::support::{hsdp, on_mesh};

#[test]
fn the_losses_of_weighted_and_ignored_tokens_match_their_formula() {
    trials(5, |mut trial, seed| {
        // More rows than two chunks have, which on the stand-ins would take minutes.
        let many = if trial.mesh.device().kind() == DeviceKind::Cpu { 1600 } else { 50 };
        let [rows, width, vocabulary] =
            if seed == 4 { [many, 3, 7] } else { [12, 9, 600].map(|most| trial.size(most)) };
        let (bias, z_loss) =
            ((seed & 1 > 0).then_some(Init::Constant(0.0)), if seed & 2 > 0 { 0.125 } else { 0.0 });
        let layer = Linear::with_init(
            &mut trial.units,
            trial.unit,
            "head",
            [width, vocabulary],
            Init::Constant(0.0),
            bias,
        );
        let head = HeadLoss::new(layer).with_z_loss(z_loss);
        let ids = Vec::from_iter(
            (0..rows).map(|_| (trial.size(4) > 1).then(|| trial.size(vocabulary) as u32 - 1)),
        );
        let ours = |Operands { params, grads, inputs: [x], dy, .. }: Operands<'_, '_, 1>| {
            let targets = Targets::new(x.device(), ids.clone())?.with_weights(&values(dy)?)?;
            let (losses, dx) = head.backward(params, grads, x, &targets)?;
            assert_eq!(head.forward(params, x, &targets)?.to_vec()?, losses.to_vec()?);
            Ok((losses.to_vec()?, [dx]))
        };
        trial.compare([[rows, width]], [rows, 1], ours, |[x], weights| {
            let loss = |(scores, id): (&[Number], &Option<u32>)| {
                let total = log_sum(scores);
                id.map_or(Number::new(0.0), |id| {
                    total - scores[id as usize] + total * total * f64::from(z_loss)
                })
            };
            affine(x, &weights[0], weights.get(1), width)
                .chunks(vocabulary)
                .zip(&ids)
                .map(loss)
                .collect()
        })
    });
}

#[test]
fn an_ignored_row_is_never_read() {
    on_mesh(&[1], |mesh| {
        let mut units = Units::new();
        let unit = units.add_unit("only");
        let head = HeadLoss::new(Linear::with_init(
            &mut units,
            unit,
            "head",
            [1, 2],
            Init::Constant(1.0),
            None,
        ));
        let (model, x) =
            (hsdp(mesh, units)?, Matrix::from_slice(mesh.device(), [2, 1], &[f32::NAN, 2.0])?);
        for (ids, loss, norm) in
            [([None, Some(0)], 2_f32.ln(), 2_f32.sqrt()), ([None, None], 0.0, 0.0)]
        {
            let targets = Targets::new(mesh.device(), ids)?;
            let (losses, dx) =
                model.backward(unit, |params, grads| head.backward(params, grads, &x, &targets))?;
            assert_eq!((losses.to_vec()?, values(&dx)?), (vec![0.0, loss], vec![0.0; 2]));
            assert_eq!(model.clip_grad_norm(f32::INFINITY)?, norm);
            model.zero_grad()?;
        }
        Ok(())
    });
}

#[test]
fn a_vocabulary_of_262144_keeps_its_small_terms() {
    const VOCABULARY: usize = 1 << 18;

    on_mesh(&[1], |mesh| {
        let mut units = Units::new();
        let unit = units.add_unit("only");
        let layer = Linear::no_bias(&mut units, unit, "head", 1, VOCABULARY);
        let model = hsdp(mesh, units)?;
        // The target's score is 0, and the others lie between -x and -x / 2.
        let weights = Vec::from_iter(
            (0..VOCABULARY).map(|at| if at == 5 { 0.0 } else { -0.5 - (at % 129) as f32 / 256.0 }),
        );
        model.write(layer.weight(), weights.as_slice().into())?;
        let inputs = [0.0, 1.0, 32.0, 64.0];
        let (x, targets) = (
            Matrix::from_slice(mesh.device(), [4, 1], &inputs)?,
            Targets::new(mesh.device(), [Some(5); 4])?,
        );
        let (losses, dx) = model.backward(unit, |params, grads| {
            HeadLoss::new(layer).backward(params, grads, &x, &targets)
        })?;
        for ((x, loss), slope) in inputs.into_iter().zip(losses.to_vec()?).zip(values(&dx)?) {
            let terms = || {
                weights
                    .iter()
                    .filter(|&&w| w != 0.0)
                    .map(|&w| (f64::from(w), f64::from(w * x).exp()))
            };
            let others: f64 = terms().map(|(_, term)| term).sum();
            let expected_slope = terms().map(|(w, term)| w * term).sum::<f64>() / (1.0 + others);
            assert!((f64::from(loss) / others.ln_1p() - 1.0).abs() < 1e-6, "{loss} at {x}");
            assert!(
                (f64::from(slope) / expected_slope - 1.0).abs() < 1e-4,
                "{slope} at {x}, not {expected_slope}"
            );
        }
        Ok(())
    });
}

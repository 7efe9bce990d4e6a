//! Checking gradients against finite differences.

use std::collections::HashMap;

use candle_core::{DType, Result, Tensor, bail};

use super::Trainer;
use crate::hash::random;
use crate::model::ParamId;

/// Each gradient is checked along this many random directions, since its error may be at right angles to one.
const DIRECTIONS: u64 = 4;

pub(super) fn gradients(
    trainer: &Trainer,
    loss: &dyn Fn(&Trainer) -> Result<Tensor>,
) -> Result<()> {
    let model = trainer.model();
    if model.mesh().size() > 1 || trainer.dtype() != DType::F32 {
        bail!(
            "gradients are checked in f32 on a mesh of one rank, not in {:?} on {:?}",
            trainer.dtype(),
            model.mesh()
        );
    }

    // The differences come first. Backward changes the buffers, and reading its gradients counts as a
    // step, which changes dropout's masks.
    let mut measured = Vec::new();
    for param in model.units().params().iter().filter(|param| param.is_trainable()) {
        let weights = Vec::from_iter(model.read(param.id())?);
        let slopes = slopes(&weights, |weights| {
            model.write(param.id(), weights.into())?;
            let loss = loss(&trainer.restarting_dropout().forward_only())?;
            loss.to_dtype(DType::F64)?.sum_all()?.to_scalar()
        });
        model.write(param.id(), weights.as_slice().into())?;
        measured.push((param, slopes?));
    }
    let gradients = backward(&trainer.restarting_dropout(), loss)?;

    let mut wrong = Vec::new();
    for (param, slopes) in measured {
        let gradient = gradients.get(&param.id()).map_or(&[][..], Vec::as_slice);
        if let Some(error) = relative_error(&slopes, gradient) {
            wrong.push(format!("{:?} by {:.0}%", param.name(), 100.0 * error));
        }
    }
    if !wrong.is_empty() {
        bail!(
            "gradients differ from finite differences: {}. Unless the loss is random or detaches on purpose, an \
             operation between these parameters and the loss has a wrong backward, or none. Look first at what \
             follows the last of them. devicemesh::candle::ops lists the known cases in candle, and replaces them",
            wrong.join(", ")
        );
    }
    Ok(())
}

/// Each parameter's gradient, as backward finds it.
fn backward(
    trainer: &Trainer,
    loss: &dyn Fn(&Trainer) -> Result<Tensor>,
) -> Result<HashMap<ParamId, Vec<f32>>> {
    let (model, mut gradients) = (trainer.model(), HashMap::new());
    model.zero_grad()?;
    trainer.backward(&loss(trainer)?)?;
    // A model with `divide_by_count` needs a count, and any other refuses it. Its value does not matter,
    // since the gradients are read unscaled.
    let _ = model.count_samples(1);
    model.update(&mut |shard| {
        for piece in &*shard.pieces {
            gradients.insert(piece.param, shard.gradient.slice(piece.range.clone())?.to_vec()?);
        }
        Ok(())
    })?;
    Ok(gradients)
}

/// The loss's derivative along one direction, by a central difference.
struct Slope {
    value: f64,
    /// An estimate of the error from truncation and rounding.
    uncertainty: f64,
}

/// An element of a random direction: 1 or -1.
fn sign(direction: u64, index: usize) -> f32 {
    if random(direction, index as u64) & 1 == 0 { 1.0 } else { -1.0 }
}

/// The slope along each direction, at one parameter's `weights`.
fn slopes(weights: &[f32], loss_at: impl Fn(&[f32]) -> Result<f64>) -> Result<Vec<Slope>> {
    let squares: f32 = weights.iter().map(|weight| weight * weight).sum();
    let step = 0.01 * (squares / weights.len().max(1) as f32).sqrt().max(0.1);
    let slope = |direction| {
        let moved = |by: f32| {
            let weights = weights.iter().enumerate();
            loss_at(&Vec::from_iter(weights.map(|(at, weight)| weight + by * sign(direction, at))))
        };
        let (far, near) =
            ([moved(2.0 * step)?, moved(-2.0 * step)?], [moved(step)?, moved(-step)?]);
        let width = f64::from(2.0 * step);
        let (value, coarse) = ((near[0] - near[1]) / width, (far[0] - far[1]) / (2.0 * width));
        let rounding = 4.0 * f64::from(f32::EPSILON) * near[0].abs() / width;
        Ok(Slope { value, uncertainty: (value - coarse).abs() + rounding })
    };
    (0..DIRECTIONS).map(slope).collect()
}

/// How far `gradient` is from the slopes, if that is more than their uncertainty explains.
fn relative_error(slopes: &[Slope], gradient: &[f32]) -> Option<f64> {
    // Each is a sum of squares over the directions.
    let [mut size, mut difference, mut uncertainty] = [0.0_f64; 3];
    for (direction, slope) in (0..).zip(slopes) {
        let terms = gradient.iter().enumerate();
        let claimed: f64 = terms.map(|(at, value)| f64::from(value * sign(direction, at))).sum();
        size += slope.value.abs().max(claimed.abs()).powi(2);
        difference += (slope.value - claimed).powi(2);
        uncertainty += slope.uncertainty.powi(2);
    }
    let agrees = difference.sqrt() <= 0.02 * size.sqrt() + 2.0 * uncertainty.sqrt();
    (!agrees).then(|| (difference / size).sqrt())
}

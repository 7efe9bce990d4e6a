//! Checking gradients against finite differences.

use std::collections::HashMap;

use candle_core::{DType, Result, Tensor, bail};

use super::{LOST_GRADIENT, Trainer};
use crate::hash::random;
use crate::model::Param;

/// Along so many random directions, so that a wrong gradient cannot be at right angles to all.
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
    model.zero_grad()?;
    trainer.backward(&loss(trainer)?)?;
    // A config that divides by a count needs one. The sums are taken as they are.
    let _ = model.count_samples(1);
    let mut gradients = HashMap::new();
    model.update(&mut |shard| {
        for piece in &*shard.pieces {
            gradients
                .insert(piece.param, shard.gradient.slice(piece.range.clone())?.to_vec::<f32>()?);
        }
        Ok(())
    })?;

    let (evaluating, mut wrong) = (trainer.evaluating(), Vec::new());
    for param in model.units().params().iter().filter(|param| param.is_trainable()) {
        let weights = Vec::from_iter(model.read(param.id())?);
        let loss_at = |weights: &[f32]| {
            model.write(param.id(), weights.into())?;
            loss(&evaluating)?.to_dtype(DType::F64)?.sum_all()?.to_scalar::<f64>()
        };
        let fault =
            fault(param, &weights, gradients.get(&param.id()).map_or(&[], Vec::as_slice), &loss_at);
        model.write(param.id(), weights.as_slice().into())?;
        wrong.extend(fault?);
    }
    if !wrong.is_empty() {
        bail!("gradients differ from finite differences: {}; {LOST_GRADIENT}", wrong.join(", "));
    }
    Ok(())
}

/// Says by how much a gradient is off, if the error of the differences cannot explain that.
fn fault(
    param: &Param,
    weights: &[f32],
    gradient: &[f32],
    loss_at: &dyn Fn(&[f32]) -> Result<f64>,
) -> Result<Option<String>> {
    let size = (weights.iter().map(|weight| weight * weight).sum::<f32>()
        / weights.len().max(1) as f32)
        .sqrt();
    let step = 0.01 * size.max(0.1);
    // Each is a sum of squares over the directions.
    let [mut slopes, mut difference, mut doubt] = [0.0_f64; 3];
    for direction in 0..DIRECTIONS {
        let sign =
            |index: usize| if random(direction, index as u64) & 1 == 0 { 1.0 } else { -1.0_f32 };
        let moved = |by: f32| {
            loss_at(&Vec::from_iter(
                weights.iter().enumerate().map(|(index, weight)| weight + by * sign(index)),
            ))
        };
        let (far, near) =
            ([moved(2.0 * step)?, moved(-2.0 * step)?], [moved(step)?, moved(-step)?]);
        let width = f64::from(2.0 * step);
        let (slope, coarse) = ((near[0] - near[1]) / width, (far[0] - far[1]) / (2.0 * width));
        let rounding = 4.0 * f64::from(f32::EPSILON) * near[0].abs() / width;
        let claimed: f64 =
            gradient.iter().enumerate().map(|(index, value)| f64::from(value * sign(index))).sum();
        slopes += slope.abs().max(claimed.abs()).powi(2);
        difference += (slope - claimed).powi(2);
        doubt += ((slope - coarse).abs() + rounding).powi(2);
    }
    let agrees = difference.sqrt() <= 0.02 * slopes.sqrt() + 2.0 * doubt.sqrt();
    Ok((!agrees)
        .then(|| format!("{:?} by {:.0}%", param.name(), 100.0 * (difference / slopes).sqrt())))
}

//! The layers' kernels on the CPU. Their operands have been checked.

use super::Activation;
use crate::device::vectorised;

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-x))
}

fn row(id: i32, width: usize) -> std::ops::Range<usize> {
    let start = id.cast_unsigned() as usize * width;
    start..start + width
}

pub(super) fn fill_rows(y: &mut [f32], row: &[f32]) {
    y.chunks_exact_mut(row.len().max(1)).for_each(|y| y.copy_from_slice(row));
}

pub(super) fn look_up(y: &mut [f32], table: &[f32], ids: &[i32], width: usize) {
    for (y, &id) in y.chunks_exact_mut(width).zip(ids) {
        y.copy_from_slice(&table[row(id, width)]);
    }
}

vectorised! {
    pub(super) fn add_to_table(table: &mut [f32], dy: &[f32], ids: &[i32], width: usize) {
        for (dy, &id) in dy.chunks_exact(width).zip(ids) {
            table[row(id, width)].iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy);
        }
    }

    pub(super) fn add_rows(sum: &mut [f32], x: &[f32]) {
        for x in x.chunks_exact(sum.len().max(1)) {
            sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += x);
        }
    }

    pub(super) fn activate(function: Activation, y: &mut [f32], x: &[f32]) {
        for (y, &x) in y.iter_mut().zip(x) {
            *y = match function {
                // Unlike `max`, this passes a NaN on.
                Activation::Relu => if x < 0.0 { 0.0 } else { x },
                Activation::Silu => x * sigmoid(x),
            };
        }
    }

    pub(super) fn activate_backward(function: Activation, dx: &mut [f32], x: &[f32], dy: &[f32]) {
        for ((dx, &x), &dy) in dx.iter_mut().zip(x).zip(dy) {
            *dx = match function {
                Activation::Relu => if x <= 0.0 { 0.0 } else { dy },
                Activation::Silu => {
                    let s = sigmoid(x);
                    dy * s * (1.0 + x * (1.0 - s))
                }
            };
        }
    }
}

pub(super) fn squared_error(
    shares: &mut [f32],
    dy: &mut [f32],
    y: &[f32],
    target: &[f32],
    columns: usize,
) {
    let weight = 1.0 / y.len() as f32;
    let rows = dy.chunks_exact_mut(columns).zip(y.chunks_exact(columns));
    for ((share, (dy, y)), target) in shares.iter_mut().zip(rows).zip(target.chunks_exact(columns))
    {
        let mut sum = 0.0;
        for ((dy, y), target) in dy.iter_mut().zip(y).zip(target) {
            sum += (y - target) * (y - target);
            *dy = 2.0 * (y - target) * weight;
        }
        *share = sum * weight;
    }
}

pub(super) fn cross_entropy(
    shares: &mut [f32],
    dy: &mut [f32],
    scores: &[f32],
    targets: &[i32],
    columns: usize,
) {
    let weight = 1.0 / shares.len() as f32;
    let rows = dy.chunks_exact_mut(columns).zip(scores.chunks_exact(columns));
    for ((share, (dy, scores)), &target) in shares.iter_mut().zip(rows).zip(targets) {
        let target = target.cast_unsigned() as usize;
        // Scores are taken from the highest, so that no exponential overflows.
        let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        dy.iter_mut().zip(scores).for_each(|(dy, score)| *dy = libm::expf(score - highest));
        let sum: f32 = dy.iter().sum();
        dy.iter_mut().for_each(|dy| *dy *= weight / sum);
        dy[target] -= weight;
        *share = (libm::logf(sum) + (highest - scores[target])) * weight;
    }
}

//! The kernels on the CPU, each compiled for several vector widths and chosen at run time.
//!
//! Rust never fuses a multiply with an add, so every width and every loop's tail round alike.

use std::f32::consts::TAU;

use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::kernels::{AdamWStep, Distribution, GradientStats, SgdStep};
use super::vectorised;
use crate::hash::random;

/// The elements that a cast takes at a time, so that they stay in the L1 cache between its two passes.
const PIECE: usize = 1024;

/// The low 24 bits as a number in (0, 1].
fn unit(bits: u64) -> f32 {
    ((bits as i32 & 0xff_ffff) + 1) as f32 / (1 << 24) as f32
}

pub(super) fn clip(stats: &mut GradientStats, max_norm: f32) {
    stats.norm = stats.squares.sqrt() * stats.scale;
    if stats.norm.is_finite() {
        stats.scale *= (f64::from(max_norm) / (stats.norm + 1e-6)).min(1.0);
    } else {
        stats.scale = f64::NAN;
    }
}

pub(super) fn mark_non_finite(stats: &mut [f64], gradient: &[f32], pieces: &[[i64; 3]]) {
    let head: &GradientStats = &bytemuck::cast_slice(&stats[..GradientStats::LEN])[0];
    if head.squares.is_finite() {
        return;
    }
    for piece in pieces {
        // A negative number becomes one that is out of range.
        let [start, end, slot] = piece.map(|index| index as usize);
        if (GradientStats::LEN..stats.len()).contains(&slot)
            && let Some(values) = gradient.get(start..end)
            && values.iter().any(|value| !value.is_finite())
        {
            stats[slot] = 1.0;
        }
    }
}

vectorised! {
    pub(super) fn draw(values: &mut [f32], distribution: Distribution, key: u64, first: u64) {
        let bits = (first..).map(|index| random(key, index));
        match distribution {
            Distribution::Constant(value) => values.fill(value),
            Distribution::Uniform { bound } => {
                for (value, bits) in values.iter_mut().zip(bits) {
                    *value = (2.0 * unit(bits) - 1.0) * bound;
                }
            }
            // Box-Muller. The system's logarithm and cosine can differ between hosts; libm's cannot.
            Distribution::Normal { std } => {
                for (value, bits) in values.iter_mut().zip(bits) {
                    let radius = (-2.0 * libm::logf(unit(bits))).sqrt();
                    *value = radius * libm::cosf(TAU * unit(bits >> 32)) * std;
                }
            }
        }
    }

    pub(super) fn add(sum: &mut [f32], term: &[f32]) {
        for (sum, term) in sum.iter_mut().zip(term) {
            *sum += term;
        }
    }

    pub(super) fn scale(values: &mut [f32], factor: f32) {
        values.iter_mut().for_each(|value| *value *= factor);
    }

    pub(super) fn add_bf16(sum: &mut [bf16], term: &[bf16]) {
        sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
    }

    pub(super) fn scale_bf16(values: &mut [bf16], factor: f32) {
        values.iter_mut().for_each(|value| *value = bf16::from_f32(value.to_f32() * factor));
    }

    pub(super) fn narrow<T>(to: &mut [T], from: &[f32], divisor: f32) where [T]: HalfFloatSliceExt {
        let mut divided = [0.0; PIECE];
        for (to, from) in to.chunks_mut(PIECE).zip(from.chunks(PIECE)) {
            divided.iter_mut().zip(from).for_each(|(divided, value)| *divided = value / divisor);
            to.convert_from_f32_slice(&divided[..from.len()]);
        }
    }

    pub(super) fn widen<T>(to: &mut [f32], from: &[T], divisor: f32) where [T]: HalfFloatSliceExt {
        for (to, from) in to.chunks_mut(PIECE).zip(from.chunks(PIECE)) {
            from.convert_to_f32_slice(to);
            to.iter_mut().for_each(|value| *value /= divisor);
        }
    }

    pub(super) fn sum_of_squares(values: &[f32]) -> f64 {
        // A fixed number of partial sums, so that the order does not depend on the vector width.
        let mut sums = [0.0f64; 32];
        let (chunks, tail) = values.as_chunks::<32>();
        let mut add = |chunk: &[f32]| {
            for (sum, &value) in sums.iter_mut().zip(chunk) {
                *sum += f64::from(value) * f64::from(value);
            }
        };
        for chunk in chunks {
            add(chunk);
        }
        add(tail);
        sums.iter().sum()
    }

    pub(super) fn adamw(weights: &mut [f32], gradient: &[f32], mean: &mut [f32], variance: &mut [f32], s: AdamWStep) {
        for (((w, g), m), v) in weights.iter_mut().zip(gradient).zip(mean).zip(variance) {
            let g = g * s.gradient_scale;
            *m += (g - *m) * s.one_minus_beta1;
            *v = *v * s.beta2 + g * g * s.one_minus_beta2;
            *w = *w * s.decay - s.step_size * *m / (v.sqrt() * s.correction + s.eps);
        }
    }

    pub(super) fn sgd(weights: &mut [f32], gradient: &[f32], velocity: Option<&mut [f32]>, s: SgdStep) {
        let slope = |w: f32, g: f32| g * s.gradient_scale + w * s.weight_decay;
        let Some(velocity) = velocity else {
            for (w, &g) in weights.iter_mut().zip(gradient) {
                *w -= s.lr * slope(*w, g);
            }
            return;
        };
        for ((w, &g), v) in weights.iter_mut().zip(gradient).zip(velocity) {
            let g = slope(*w, g);
            *v = *v * s.momentum + g * s.intake;
            *w -= s.lr * if s.nesterov { g + *v * s.momentum } else { *v };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_have_the_asked_spread_wherever_they_start() {
        let cases =
            [(Distribution::Uniform { bound: 3.0 }, 3.0), (Distribution::Normal { std: 2.0 }, 4.0)];
        for (distribution, variance) in cases {
            let (mut all, mut tail) = (vec![0.0; 100_000], vec![0.0; 77]);
            draw(&mut all, distribution, 5, 0);
            draw(&mut tail, distribution, 5, 100_000 - 77);
            assert!(all.ends_with(&tail));
            assert!((all.iter().sum::<f32>() / 1e5).abs() < 0.03);
            assert!((sum_of_squares(&all) / 1e5 / variance - 1.0).abs() < 0.02);
        }
    }
}

//! RMS norm, also for each head, and layer norm.

use devicemesh::nn::{LayerNorm, RmsNorm};

use super::tape::{Number, dot};
use super::{Operands, trials, values};

const EPS: f32 = 0.01;

fn scaled(row: &[Number], weight: &[Number]) -> Vec<Number> {
    let root = (dot(row, row) / row.len() as f64 + f64::from(EPS)).sqrt();
    row.iter().zip(weight).map(|(&x, &weight)| x / root * weight).collect()
}

#[test]
fn rms_norm_matches_its_formula() {
    trials(4, |mut trial, seed| {
        let (heads, width) = (1 + 2 * (seed % 2), trial.size(77));
        let shape = [trial.size(80), heads * width];
        let norm = RmsNorm::new(&mut trial.units, trial.unit, "norm", width, EPS);
        let norm = if heads > 1 { norm.per_head() } else { norm };
        let ours = |Operands { params, grads, inputs: [x], dy, .. }: Operands<'_, '_, 1>| {
            Ok((values(&norm.forward(params, x)?)?, [norm.backward(params, grads, x, dy)?]))
        };
        trial.compare([shape], shape, ours, |[x], weights| {
            x.chunks(width).flat_map(|row| scaled(row, &weights[0])).collect()
        })
    });
}

#[test]
fn layer_norm_matches_its_formula() {
    trials(4, |mut trial, _| {
        let shape @ [_, width] = [trial.size(80), trial.size(77)];
        let norm = LayerNorm::new(&mut trial.units, trial.unit, "norm", width, EPS);
        let ours = |Operands { params, grads, inputs: [x], dy, .. }: Operands<'_, '_, 1>| {
            Ok((values(&norm.forward(params, x)?)?, [norm.backward(params, grads, x, dy)?]))
        };
        trial.compare([shape], shape, ours, |[x], weights| {
            let normalised = |row: &[Number]| {
                let mean = row.iter().copied().sum::<Number>() / width as f64;
                let centred = Vec::from_iter(row.iter().map(|&x| x - mean));
                scaled(&centred, &weights[0])
                    .into_iter()
                    .zip(&weights[1])
                    .map(|(y, &bias)| y + bias)
            };
            x.chunks(width).flat_map(normalised).collect()
        })
    });
}

//! Mixing sources by weight, as pure arithmetic on the place in the stream of samples.

use crate::error::{Result, ensure};

/// Weights are rounded to so many parts of the largest. The number has many divisors, so simple ratios stay exact.
const PARTS: f64 = 720_720_000.0;

#[derive(Clone, Debug)]
pub(super) struct Mix(Vec<u64>);

impl Mix {
    pub fn new(weights: &[f64]) -> Result<Self> {
        let is_usable = |weight: &f64| weight.is_finite() && *weight > 0.0;
        ensure!(weights.iter().all(is_usable), "weights must be above 0, not {weights:?}");
        let largest = weights.iter().copied().fold(0.0, f64::max);
        Ok(Self(
            weights
                .iter()
                .map(|weight| (weight / largest * PARTS).round().max(1.0) as u64)
                .collect(),
        ))
    }

    /// The source of the sample at this `place`, and how many samples that source has given before. Checkpoints depend on it,
    /// so it must never change.
    pub fn source_at(&self, mut place: u64) -> (usize, u64) {
        let (mut first, mut weights) = (0, &self.0[..]);
        while weights.len() > 1 {
            let (left, right) = weights.split_at(weights.len() / 2);
            let before = in_first_half(weights, place);
            if in_first_half(weights, place + 1) > before {
                (weights, place) = (left, before);
            } else {
                (first, weights, place) = (first + left.len(), right, place - before);
            }
        }
        (first, place)
    }

    /// How many of the first `places` each source has.
    pub fn counts(&self, places: u64) -> Vec<u64> {
        fn among(weights: &[u64], places: u64) -> Vec<u64> {
            let (left, right) = weights.split_at(weights.len() / 2);
            if left.is_empty() {
                return vec![places];
            }
            let first = in_first_half(weights, places);
            [among(left, first), among(right, places - first)].concat()
        }
        among(&self.0, places)
    }
}

/// The first half of the sources takes its share of the places, evenly spread, and each half does the same within.
fn in_first_half(weights: &[u64], places: u64) -> u64 {
    let [share, whole] =
        [&weights[..weights.len() / 2], weights].map(|part| u128::from(part.iter().sum::<u64>()));
    ((u128::from(places) * share + whole / 2) / whole) as u64
}

#[test]
fn each_source_is_drawn_in_order_and_keeps_close_to_its_share() -> Result<()> {
    for weights in [&[1.0][..], &[3.0, 1.0], &[0.5, 0.3, 0.2], &[1e-3, 7.0, 1.0, 2.5, 0.1]] {
        let (mix, mut drawn) = (Mix::new(weights)?, vec![0; weights.len()]);
        for place in 0..20_000 {
            let (source, before) = mix.source_at(place);
            assert_eq!((before, &mix.counts(place)), (drawn[source], &drawn));
            drawn[source] += 1;
            let due = (place + 1) as f64 * weights[source] / weights.iter().sum::<f64>();
            assert!((drawn[source] as f64 - due).abs() < 1.5, "{weights:?} at {place}: {drawn:?}");
        }
    }
    Ok(())
}

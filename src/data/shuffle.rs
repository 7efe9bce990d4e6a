//! A shuffle that can be entered anywhere, and takes no memory.

use crate::hash::random;

const ROUNDS: u64 = 8;

/// The sample at one place of an epoch. Checkpoints store only the place, so this must never change.
pub(crate) fn sample_at(place: u64, samples: u64, seed: u64, epoch: u64) -> u64 {
    // A Feistel network permutes a power of four, poorly if that is tiny. Values past the last sample
    // pass through it again, which leaves a permutation of the rest.
    let half = (u64::BITS - samples.leading_zeros()).div_ceil(2).max(4);
    let (mask, key) = ((1 << half) - 1, random(seed, epoch));
    let mut value = place;
    loop {
        for round in 0..ROUNDS {
            let (left, right) = (value >> half, value & mask);
            value = right << half | (left ^ random(random(key, round), right)) & mask;
        }
        if value < samples {
            return value;
        }
    }
}

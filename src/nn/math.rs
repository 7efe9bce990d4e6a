//! Functions for the CPU's kernels, with no branch or call, so that loops over them vectorise.
//!
//! Each gives the same bits at every vector width.

use std::f32::consts::LOG2_E;

/// The partial results of a reduction along a row. A fixed number, so that the order does not depend on the processor.
const LANES: usize = 16;

/// `e^x`, within two units of the last place. Below -60 it is 0, so that no product with it becomes
/// subnormal, which many processors handle slowly.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    exp_of_small(if x > 89.0 { 89.0 } else { x })
}

/// [`exp`] of a number that is at most 89, such as a score less the highest.
#[inline(always)]
pub(super) fn exp_of_small(x: f32) -> f32 {
    /// Adding this rounds to a whole number, which is left in the low bits.
    const ROUND: f32 = (3 << 22) as f32;
    /// `ln 2` in two parts. The first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let rounded = x.mul_add(LOG2_E, ROUND);
    let doublings = rounded - ROUND;
    let rest = doublings.mul_add(-LN_2[1], doublings.mul_add(-LN_2[0], x));
    // The Taylor series, since the rest is below 0.35. Its even and its odd terms do not wait for each other.
    let square = rest * rest;
    let even = square.mul_add(1.0 / 720.0, 1.0 / 24.0).mul_add(square, 0.5);
    let odd = square.mul_add(1.0 / 5040.0, 1.0 / 120.0).mul_add(square, 1.0 / 6.0);
    let series = odd.mul_add(rest, even).mul_add(square, rest) + 1.0;
    let power_of_two = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { series * power_of_two }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The greater of two values. A NaN as the second is passed over.
#[inline(always)]
pub(super) fn max(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// The greatest value that is not NaN.
#[inline(always)]
pub(super) fn highest(values: &[f32]) -> f32 {
    let (mut lanes, (chunks, rest)) = ([f32::NEG_INFINITY; LANES], values.as_chunks::<LANES>());
    for chunk in chunks {
        lanes.iter_mut().zip(chunk).for_each(|(lane, &value)| *lane = max(*lane, value));
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, max)
}

/// The sum of `term` over the elements that the `rows`, of one length, have at each index.
#[inline(always)]
pub(super) fn sum<const N: usize>(rows: [&[f32]; N], term: impl Fn([f32; N]) -> f32) -> f32 {
    let (mut lanes, len) = ([0.0; LANES], rows[0].len());
    let whole = len / LANES * LANES;
    for first in (0..whole).step_by(LANES) {
        let mut chunks = [[0.0; LANES]; N];
        for (chunk, row) in chunks.iter_mut().zip(rows) {
            chunk.copy_from_slice(&row[first..first + LANES]);
        }
        for (index, lane) in lanes.iter_mut().enumerate() {
            *lane += term(std::array::from_fn(|row| chunks[row][index]));
        }
    }
    for (index, lane) in (whole..len).zip(&mut lanes) {
        *lane += term(std::array::from_fn(|row| rows[row][index]));
    }
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|lane| lanes[lane] += lanes[lane + half]);
    }
    lanes[0]
}

#[test]
fn exp_is_accurate_and_keeps_the_special_values() {
    for x in (-60_000..88_000).map(|thousandths| thousandths as f32 / 1000.0) {
        let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
        assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "{x}: {error}");
    }
    let special = [0.0, -61.0, f32::MIN, f32::NEG_INFINITY, 89.0, f32::INFINITY];
    assert_eq!(special.map(exp), [1.0, 0.0, 0.0, 0.0, f32::INFINITY, f32::INFINITY]);
    assert!(exp(f32::NAN).is_nan());
}

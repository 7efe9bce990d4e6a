//! The reduction kernel: many sources to many targets, in one pass over each.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::region::{Source, Target};
use crate::comm::ReduceOp;
use crate::device::{DType, vectorised, with_element};

/// The most sources, and so the most members of a CPU group.
pub(super) const MAX_MEMBERS: usize = 1024;

/// The elements that are combined at a time, which fit in vector registers.
const LANES: usize = 32;

/// Combines equally long `sources` and writes the result to every target, which may be a source
/// too. An average is divided by `members`, since a source may be the sum of several.
pub(super) fn reduce(
    dtype: DType,
    op: ReduceOp,
    members: usize,
    sources: &[Source<'_>],
    targets: &[Target<'_>],
) {
    with_element!(dtype, T => tree::<T>(op, members, sources, targets));
}

vectorised! {
    /// Combines adjacent pairs, then adjacent pairs of those, and so on. The tail is a chunk like
    /// any other, padded with zeros, so an element's result does not depend on where it lies.
    fn tree<T: Reducible>(op: ReduceOp, members: usize, sources: &[Source<'_>], targets: &[Target<'_>]) {
        // The commonest cases get loops of their own, which keep more cache misses in flight.
        match (op, sources, targets) {
            (ReduceOp::Sum, &[a, b], &[to]) => return add_pair::<T, 1>([a, b], [to]),
            (ReduceOp::Sum, &[a, b], &[one, other]) => return add_pair::<T, 2>([a, b], [one, other]),
            _ => {}
        }
        // Subtrees that wait for their right-hand neighbour, largest first.
        let mut waiting = [[T::Wide::default(); LANES]; MAX_MEMBERS.ilog2() as usize];
        let (pairs, last) = sources.split_at((sources.len() - 1) & !1);
        for at in (0..sources[0].len()).step_by(size_of::<[T; LANES]>()) {
            let mut depth = 0;
            for (index, pair) in pairs.chunks_exact(2).enumerate() {
                let mut value = leaves::<T>(op, pair, at);
                for _ in 0..index.trailing_ones() {
                    depth -= 1;
                    value = combine(op, waiting[depth], value);
                }
                waiting[depth] = value;
                depth += 1;
            }
            let mut value = leaves::<T>(op, last, at);
            for left in waiting[..depth].iter().rev() {
                value = combine(op, *left, value);
            }
            if op == ReduceOp::Avg {
                for lane in &mut value {
                    *lane = lane.over(members);
                }
            }
            let result = T::narrow(value);
            for target in targets {
                target.store(at, result);
            }
        }
    }
}

#[inline(always)]
fn add_pair<T: Reducible, const N: usize>(pair: [Source<'_>; 2], targets: [Target<'_>; N]) {
    for at in (0..pair[0].len()).step_by(size_of::<[T; LANES]>()) {
        let sum = T::narrow(leaves::<T>(ReduceOp::Sum, &pair, at));
        for target in targets {
            target.store(at, sum);
        }
    }
}

/// One or two sources' chunks, combined.
#[inline(always)]
fn leaves<T: Reducible>(op: ReduceOp, sources: &[Source<'_>], at: usize) -> [T::Wide; LANES] {
    let left = T::widen(sources[0].load(at));
    match sources.get(1) {
        Some(right) => combine(op, left, T::widen(right.load(at))),
        None => left,
    }
}

#[inline(always)]
fn combine<W: Wide>(op: ReduceOp, left: [W; LANES], right: [W; LANES]) -> [W; LANES] {
    match op {
        ReduceOp::Sum | ReduceOp::Avg => lanewise(|i| left[i].plus(right[i])),
        ReduceOp::Product => lanewise(|i| left[i].times(right[i])),
        ReduceOp::Min => {
            lanewise(|i| if left[i] < right[i] || left[i].is_nan() { left[i] } else { right[i] })
        }
        ReduceOp::Max => {
            lanewise(|i| if left[i] > right[i] || left[i].is_nan() { left[i] } else { right[i] })
        }
    }
}

/// `array::from_fn`, but sure to be inlined into the caller's instruction set.
#[inline(always)]
fn lanewise<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut lanes = [T::default(); LANES];
    for (index, lane) in lanes.iter_mut().enumerate() {
        *lane = value(index);
    }
    lanes
}

/// A type that arithmetic is done in.
trait Wide: Copy + Default + PartialOrd {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, count: usize) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! wide {
    ($($type:ty: $plus:path, $times:path;)+) => {$(
        impl Wide for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { $plus(self, other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { $times(self, other) }
            #[inline(always)]
            fn over(self, count: usize) -> Self { self / count as Self }
        }
    )+};
}

wide! {
    f32: std::ops::Add::add, std::ops::Mul::mul;
    f64: std::ops::Add::add, std::ops::Mul::mul;
    i32: i32::wrapping_add, i32::wrapping_mul;
    i64: i64::wrapping_add, i64::wrapping_mul;
}

/// An element, and the type in which a sum of many of them keeps its precision.
trait Reducible: Pod {
    type Wide: Wide;

    fn widen(lanes: [Self; LANES]) -> [Self::Wide; LANES];
    fn narrow(lanes: [Self::Wide; LANES]) -> [Self; LANES];
}

macro_rules! reducible {
    ($($type:ty as $wide:ty: |$x:ident| $widen:expr, $narrow:expr;)+) => {$(
        impl Reducible for $type {
            type Wide = $wide;

            #[inline(always)]
            fn widen(lanes: [Self; LANES]) -> [$wide; LANES] {
                lanewise(|i| { let $x = lanes[i]; $widen })
            }

            #[inline(always)]
            fn narrow(lanes: [$wide; LANES]) -> [Self; LANES] {
                lanewise(|i| { let $x = lanes[i]; $narrow })
            }
        }
    )+};
}

reducible! {
    f32 as f32: |x| x, x;
    f64 as f64: |x| x, x;
    bf16 as f32: |x| f32::from_bits(u32::from(x.to_bits()) << 16), bf16::from_f32(x);
    i32 as i64: |x| x.into(), x as i32;
    i64 as i64: |x| x, x;
    u8 as i32: |x| x.into(), x as u8;
}

/// Only conversions of whole slices use the processor's f16 vector instructions.
impl Reducible for f16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(lanes: [Self; LANES]) -> [f32; LANES] {
        let mut wide = [0.0; LANES];
        lanes.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn narrow(lanes: [f32; LANES]) -> [Self; LANES] {
        let mut narrow = [Self::ZERO; LANES];
        narrow.convert_from_f32_slice(&lanes);
        narrow
    }
}

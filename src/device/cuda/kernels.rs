//! Launching the kernels of `kernels.cu`. Every operand's type, length and device is checked here.

#![allow(unsafe_code)]

use half::bf16;

use super::Grid::{Blocks, Elements, Threads};
use super::stream::BLOCK;
use super::{GpuSlice, Stream};
use crate::device::kernels::{AdamWStep, Distribution, GradientStats, SgdStep};
use crate::device::{DType, Scratch, View, ViewMut};
use crate::error::{Result, error};

/// Enough blocks to fill the largest GPU.
const FULL_GRID: usize = 2048;

impl Stream<'_> {
    /// The addresses of `f32` operands of one length, and that length.
    pub fn floats<const N: usize>(self, operands: [View<'_>; N]) -> Result<([u64; N], usize)> {
        let (mut addresses, len) = ([0; N], operands[0].len());
        for (address, operand) in addresses.iter_mut().zip(operands) {
            assert_eq!(operand.len(), len);
            *address = self.address::<f32>(operand)?;
        }
        Ok((addresses, len))
    }

    pub fn draw(
        self,
        data: ViewMut<'_>,
        distribution: Distribution,
        key: u64,
        first: usize,
    ) -> Result<()> {
        let ([data], n) = self.floats([data.view()])?;
        let (kernel, spread) = match distribution {
            Distribution::Constant(value) => ("draw_constant", value),
            Distribution::Uniform { bound } => ("draw_uniform", bound),
            Distribution::Normal { std } => ("draw_normal", std),
        };
        // SAFETY: All three kernels take these parameters, and write `n` floats.
        unsafe { self.launch(kernel, Threads(n), &[&data, &n, &spread, &key, &first]) }
    }

    pub fn add(self, sum: ViewMut<'_>, term: View<'_>) -> Result<()> {
        if term.dtype() == DType::BF16 {
            let n = term.len().min(sum.len());
            let (sum, term) = (self.address::<bf16>(sum.view())?, self.address::<bf16>(term)?);
            // SAFETY: The kernel accesses `n` elements of each operand.
            return unsafe { self.launch("add_bf16", Elements(n.div_ceil(2)), &[&sum, &term, &n]) };
        }
        let ([sum, term], n) = self.floats([sum.view(), term])?;
        // SAFETY: The kernel accesses `n` floats of each operand.
        unsafe { self.launch("add", Elements(n), &[&sum, &term, &n]) }
    }

    pub fn scale(self, data: ViewMut<'_>, factor: f32) -> Result<()> {
        if data.dtype() == DType::BF16 {
            let (n, data) = (data.len(), self.address::<bf16>(data.view())?);
            // SAFETY: The kernel accesses `n` elements.
            return unsafe {
                self.launch("scale_bf16", Elements(n.div_ceil(2)), &[&data, &n, &factor])
            };
        }
        let ([data], n) = self.floats([data.view()])?;
        // SAFETY: The kernel accesses `n` floats.
        unsafe { self.launch("scale", Elements(n), &[&data, &n, &factor]) }
    }

    /// Only for the main stream, whose order is what makes scratch buffers safe to reuse.
    pub(in crate::device) fn add_squares(self, total: ViewMut<'_>, values: View<'_>) -> Result<()> {
        let scratch = Scratch::new(&values.device(), DType::F64, FULL_GRID)?;
        let (total, sums) =
            (self.address::<f64>(total.view().slice(0..1)?)?, self.address::<f64>(scratch.view())?);
        let ([values], n) = self.floats([values])?;
        let blocks = n.div_ceil(16 * BLOCK).min(FULL_GRID);
        // SAFETY: The first kernel reads `n` floats and writes a sum for each block. The second reads those sums.
        unsafe {
            self.launch("sum_squares", Blocks(blocks), &[&sums, &values, &n])?;
            self.launch("add_sums", Blocks(1), &[&total, &sums, &blocks])
        }
    }

    fn stats(self, stats: ViewMut<'_>) -> Result<u64> {
        self.address::<f64>(stats.view().slice(0..GradientStats::LEN)?)
    }

    pub fn average_over_samples(self, stats: ViewMut<'_>) -> Result<()> {
        // SAFETY: The kernel accesses one `GradientStats`, which is laid out alike in Rust and C++.
        unsafe { self.launch("average_over_samples", Threads(1), &[&self.stats(stats)?]) }
    }

    pub fn clip(self, stats: ViewMut<'_>, max_norm: f32) -> Result<()> {
        // SAFETY: The kernel accesses one `GradientStats`, which is laid out alike in Rust and C++.
        unsafe { self.launch("clip", Threads(1), &[&self.stats(stats)?, &max_norm]) }
    }

    pub fn mark_non_finite(
        self,
        stats: ViewMut<'_>,
        gradient: View<'_>,
        pieces: View<'_>,
    ) -> Result<()> {
        let (slots, count) = (stats.len(), pieces.len() / 3);
        let (stats, pieces) = (self.stats(stats)?, self.address::<i64>(pieces)?);
        let ([gradient], n) = self.floats([gradient])?;
        let grid = Blocks(count.min(FULL_GRID));
        // SAFETY: The kernel reads one `GradientStats` and `count` triples, and checks each against `n` and `slots`.
        unsafe {
            self.launch("mark_non_finite", grid, &[&stats, &slots, &gradient, &n, &pieces, &count])
        }
    }

    /// The address of one `f64`, or null.
    fn stored_scale(self, scale: Option<View<'_>>) -> Result<u64> {
        scale.map_or(Ok(0), |scale| self.address::<f64>(scale.slice(0..1)?))
    }

    pub fn adamw(
        self,
        weights: ViewMut<'_>,
        gradient: View<'_>,
        mean: ViewMut<'_>,
        variance: ViewMut<'_>,
        step: AdamWStep,
        stored_scale: Option<View<'_>>,
    ) -> Result<()> {
        let scale = self.stored_scale(stored_scale)?;
        let ([w, g, m, v], n) =
            self.floats([weights.view(), gradient, mean.view(), variance.view()])?;
        // SAFETY: The kernel accesses `n` floats of each operand, and `AdamWStep` is laid out alike in C++.
        unsafe { self.launch("adamw", Elements(n), &[&w, &g, &m, &v, &n, &step, &scale]) }
    }

    pub fn sgd(
        self,
        weights: ViewMut<'_>,
        gradient: View<'_>,
        velocity: Option<ViewMut<'_>>,
        step: SgdStep,
        stored_scale: Option<View<'_>>,
    ) -> Result<()> {
        let scale = self.stored_scale(stored_scale)?;
        let ([w, g], n) = self.floats([weights.view(), gradient])?;
        let v = match velocity {
            Some(velocity) => self.floats([velocity.view(), gradient])?.0[0],
            None => 0,
        };
        // SAFETY: The kernel accesses `n` floats of each operand that is not null, and `SgdStep`
        // is laid out alike in C++.
        unsafe { self.launch("sgd", Elements(n), &[&w, &g, &v, &n, &step, &scale]) }
    }

    /// `to = from / divisor`, between a type and its [widened](DType::widened) one. If the two types are
    /// the same, the cast may be in place.
    pub fn cast(
        self,
        to: (GpuSlice<'_>, DType),
        from: (GpuSlice<'_>, DType),
        divisor: f64,
    ) -> Result<()> {
        let ((to, to_type), (from, from_type)) = (to, from);
        let n = to.len / to_type.size();
        assert!(n == from.len / from_type.size() && to.gpu == self.gpu && from.gpu == self.gpu);
        let kernel = cast_kernel(from_type, to_type)?;
        // `Elements` counts in `f32`, and a 64-bit element takes the room of two.
        let grid = Elements(to.len.max(from.len) / size_of::<f32>());
        // SAFETY: The kernel accesses `n` elements of each operand, of the types in its name.
        unsafe { self.launch(kernel, grid, &[&to.address, &from.address, &n, &divisor]) }
    }
}

fn cast_kernel(from: DType, to: DType) -> Result<&'static str> {
    use DType::{BF16, F16, F32, F64, I32, I64, U8};
    Ok(match (from, to) {
        (F32, F32) => "cast_f32_f32",
        (F64, F64) => "cast_f64_f64",
        (I64, I64) => "cast_i64_i64",
        (BF16, F32) => "cast_bf16_f32",
        (F32, BF16) => "cast_f32_bf16",
        (F16, F32) => "cast_f16_f32",
        (F32, F16) => "cast_f32_f16",
        (I32, I64) => "cast_i32_i64",
        (I64, I32) => "cast_i64_i32",
        (U8, I64) => "cast_u8_i64",
        (I64, U8) => "cast_i64_u8",
        _ => return Err(error!(Invalid, "cannot cast {from} to {to}")),
    })
}

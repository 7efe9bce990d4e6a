//! Launching the kernels of `kernels.cu`. Every operand's type, length and place is checked here.

#![allow(unsafe_code)]

use super::Grid::{Blocks, Threads};
use super::lane::BLOCK;
use super::{Lane, Program, Span};
use crate::device::kernels::{AdamWStep, Distribution, SgdStep};
use crate::device::{DType, Scratch, View, ViewMut};
use crate::error::Result;

pub(crate) static KERNELS: Program =
    Program { name: "device.cu", source: include_str!("kernels.cu") };

/// Enough blocks to fill the largest GPU.
const MAX_PARTIAL_SUMS: usize = 2048;

impl Lane<'_> {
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
        // SAFETY: All three take these parameters, and write `n` floats.
        unsafe { self.launch(&KERNELS, kernel, Threads(n), &[&data, &n, &spread, &key, &first]) }
    }

    pub fn add(self, sum: ViewMut<'_>, term: View<'_>) -> Result<()> {
        let ([sum, term], n) = self.floats([sum.view(), term])?;
        // SAFETY: It reaches `n` floats of each.
        unsafe { self.launch(&KERNELS, "add", Threads(n), &[&sum, &term, &n]) }
    }

    pub fn scale(self, data: ViewMut<'_>, factor: f32) -> Result<()> {
        let ([data], n) = self.floats([data.view()])?;
        // SAFETY: It reaches `n` floats.
        unsafe { self.launch(&KERNELS, "scale", Threads(n), &[&data, &n, &factor]) }
    }

    /// On the main lane alone, because it borrows from the scratch pool.
    pub(in crate::device) fn add_squares(self, total: ViewMut<'_>, values: View<'_>) -> Result<()> {
        let scratch = Scratch::new(&values.device(), DType::F64, MAX_PARTIAL_SUMS)?;
        let (total, sums) =
            (self.address::<f64>(total.view().slice(0..1)?)?, self.address::<f64>(scratch.view())?);
        let ([values], n) = self.floats([values])?;
        let blocks = n.div_ceil(16 * BLOCK).min(MAX_PARTIAL_SUMS);
        // SAFETY: The first reads `n` floats and writes a sum for each block, which the second reads.
        unsafe {
            self.launch(&KERNELS, "sum_squares", Blocks(blocks), &[&sums, &values, &n])?;
            self.launch(&KERNELS, "add_sums", Blocks(1), &[&total, &sums, &blocks])
        }
    }

    pub fn adamw(
        self,
        weights: ViewMut<'_>,
        gradient: View<'_>,
        mean: ViewMut<'_>,
        variance: ViewMut<'_>,
        step: AdamWStep,
    ) -> Result<()> {
        let ([w, g, m, v], n) =
            self.floats([weights.view(), gradient, mean.view(), variance.view()])?;
        // SAFETY: It reaches `n` floats of each, and the two `AdamWStep`s have one layout.
        unsafe { self.launch(&KERNELS, "adamw", Threads(n), &[&w, &g, &m, &v, &n, &step]) }
    }

    pub fn sgd(
        self,
        weights: ViewMut<'_>,
        gradient: View<'_>,
        velocity: Option<ViewMut<'_>>,
        step: SgdStep,
    ) -> Result<()> {
        let ([w, g], n) = self.floats([weights.view(), gradient])?;
        let v = match velocity {
            Some(velocity) => self.floats([velocity.view(), gradient])?.0[0],
            None => 0,
        };
        // SAFETY: It reaches `n` floats of each that is not null, and the two `SgdStep`s have one layout.
        unsafe { self.launch(&KERNELS, "sgd", Threads(n), &[&w, &g, &v, &n, &step]) }
    }

    /// `to = from / divisor`, between a type and its [widened](DType::widened) one. If those are the
    /// same, the spans may be too.
    pub fn cast(self, to: (Span<'_>, DType), from: (Span<'_>, DType), divisor: f64) -> Result<()> {
        let ((to, to_type), (from, from_type)) = (to, from);
        let n = to.len / to_type.size();
        assert!(n == from.len / from_type.size() && to.gpu == self.gpu && from.gpu == self.gpu);
        let kernel = format!("cast_{from_type}_{to_type}");
        // SAFETY: It reaches `n` elements of each, of the types in its name.
        unsafe {
            self.launch(&KERNELS, &kernel, Threads(n), &[&to.address, &from.address, &n, &divisor])
        }
    }
}

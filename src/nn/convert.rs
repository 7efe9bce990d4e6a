//! Operands in the type that a kernel needs. One of another type is cast to a scratch buffer.
//!
//! The CPU's kernels are written for `f32` alone, so there bf16 is a type in which values are stored.

use crate::device::{DType, Device, Scratch, View, ViewMut, kernels};
use crate::error::{Result, ensure};
use crate::model::Write;

/// Fails unless the layers compute in this type.
pub(super) fn expect_float(dtype: DType) -> Result<()> {
    ensure!(
        matches!(dtype, DType::F32 | DType::BF16),
        "a matrix is of f32 or bf16, not of {dtype}"
    );
    Ok(())
}

/// Copies elements, and casts them if the types differ.
pub(crate) fn convert(to: ViewMut<'_>, from: View<'_>) -> Result<()> {
    if to.dtype() == from.dtype() { kernels::copy(to, from) } else { kernels::cast(to, from, 1.0) }
}

/// Values to read, in a chosen type.
pub(crate) enum Converted<'a> {
    Lent(View<'a>),
    Copied(Scratch),
}

impl<'a> Converted<'a> {
    pub fn new(lent: View<'a>, dtype: DType) -> Result<Self> {
        if lent.dtype() == dtype {
            return Ok(Self::Lent(lent));
        }
        let mut copy = Scratch::new(&lent.device(), dtype, lent.len())?;
        kernels::cast(copy.view_mut(), lent, 1.0)?;
        Ok(Self::Copied(copy))
    }

    /// A factor of products with factors of `dtype`. Only a GPU needs both in one type.
    pub fn for_products(lent: View<'a>, dtype: DType) -> Result<Self> {
        if lent.device() == Device::CPU { Ok(Self::Lent(lent)) } else { Self::new(lent, dtype) }
    }

    pub fn view(&self) -> View<'_> {
        match self {
            Self::Lent(view) => *view,
            Self::Copied(copy) => copy.view(),
        }
    }
}

/// Lends operands on the CPU to `kernel` as `f32`, and rounds what it writes to the outputs' own types. With
/// [`Write::Add`] the kernel also sees what the outputs held.
pub(super) fn in_f32<const OUTPUTS: usize, const INPUTS: usize>(
    (mut outputs, write): ([ViewMut<'_>; OUTPUTS], Write),
    inputs: [View<'_>; INPUTS],
    kernel: impl FnOnce([&mut [f32]; OUTPUTS], [&[f32]; INPUTS]) -> Result<()>,
) -> Result<()> {
    let inputs = all(inputs.map(|input| Converted::new(input, DType::F32)))?;
    let mut copies = all(outputs.each_ref().map(|output| wide_copy(output.view(), write)))?;
    let mut pairs = outputs.iter_mut().zip(&mut copies);
    let slices =
        all([(); OUTPUTS].map(|()| match pairs.next().expect("the arrays are as long") {
            (_, Some(copy)) => copy.as_slice_mut(),
            (output, None) => output.view_mut().into_slice(),
        }))?;
    kernel(slices, all(inputs.each_ref().map(|input| input.view().as_slice()))?)?;
    for (output, copy) in outputs.into_iter().zip(copies) {
        if let Some(copy) = copy {
            kernels::cast(output, copy.view(), 1.0)?;
        }
    }
    Ok(())
}

/// What stands in for an output that is not of `f32`.
fn wide_copy(output: View<'_>, write: Write) -> Result<Option<Scratch>> {
    if output.dtype() == DType::F32 {
        return Ok(None);
    }
    let mut copy = Scratch::new(&output.device(), DType::F32, output.len())?;
    if write == Write::Add {
        kernels::cast(copy.view_mut(), output, 1.0)?;
    }
    Ok(Some(copy))
}

/// All the values, or the first error.
pub(crate) fn all<T, const N: usize>(results: [Result<T>; N]) -> Result<[T; N]> {
    match results.iter().find_map(|result| result.as_ref().err()) {
        Some(error) => Err(error.clone()),
        None => Ok(results.map(|result| result.expect("none has failed"))),
    }
}

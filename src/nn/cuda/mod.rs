//! Launching the layers' kernels. The callers, in `nn`, have checked the operands' shapes and the tokens' range. Types
//! and devices are checked here.

#![allow(unsafe_code)]

mod attention;
mod elementwise;
mod rows;
mod transformer;

use half::bf16;

pub(super) use self::attention::{ScoreBlock, softmax, softmax_backward, swap_axes};
pub(super) use self::elementwise::{activate, activate_backward, swiglu, swiglu_backward};
pub(super) use self::rows::{
    add_rows, add_to_table, cross_entropy, fill_rows, look_up, squared_error,
};
pub(super) use self::transformer::{
    dropout, norm, norm_backward, rotary_table, rotate, summarize_scores, token_losses,
};
use super::convert::all;
use crate::device::cuda::Stream;
use crate::device::{DType, View};
use crate::error::Result;

/// The name of the kernel that `TYPED(name)` declares for elements of `dtype`.
macro_rules! typed {
    ($name:literal, $dtype:expr) => {
        if $dtype == crate::DType::BF16 { concat!($name, "_bf16") } else { $name }
    };
}

use typed;

/// The addresses of operands that are all bf16 or all `f32`, and that type.
fn addresses<const N: usize>(
    stream: Stream<'_>,
    operands: [View<'_>; N],
) -> Result<([u64; N], DType)> {
    let dtype = operands[0].dtype();
    let address = |view| match dtype {
        DType::BF16 => stream.address::<bf16>(view),
        _ => stream.address::<f32>(view),
    };
    Ok((all(operands.map(address))?, dtype))
}

/// The address of an `f32` operand, or null.
fn optional(stream: Stream<'_>, operand: Option<View<'_>>) -> Result<u64> {
    operand.map_or(Ok(0), |view| stream.address::<f32>(view))
}

//! The operations of a reduction.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::device::DType;

/// How a reduction combines the ranks' elements.
///
/// On the CPU, adjacent pairs are combined in a tree, in the group's order, so every rank gets the
/// same bits on every run. `bf16` and `f16` are combined in `f32` and rounded once.
///
/// On GPUs the order is NCCL's. It rounds `bf16` and `f16` at every step, except in an average, and
/// its minimum and maximum ignore a NaN. Over MPI the order, and what becomes of a NaN, are MPI's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The sum divided by the group's size. Integers are summed in 64 bits and round toward zero.
    Avg,
    /// The product. Integers wrap.
    Product,
    /// The least, or NaN if any is.
    Min,
    /// The greatest, or NaN if any is.
    Max,
}

impl ReduceOp {
    /// Whether the result over some of the ranks can be stored as `dtype` with no loss.
    pub(super) fn keeps_partial_results(self, dtype: DType) -> bool {
        match dtype {
            DType::BF16 | DType::F16 => matches!(self, Self::Min | Self::Max),
            DType::I32 | DType::U8 => self != Self::Avg,
            _ => true,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Avg => "avg",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
        })
    }
}

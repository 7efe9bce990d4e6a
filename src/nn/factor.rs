//! The operands of a matrix product.

use std::fmt;

use super::{Matrix, kernels};
use crate::device::View;
use crate::error::{Result, ensure};

/// One side of a [matrix product](Matrix::product): a borrowed [`Matrix`], or [its transpose](Matrix::t).
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub(crate) values: View<'a>,
    /// The rows and columns after any transposing.
    pub(crate) shape: [usize; 2],
    /// Whether the values lie column by column.
    pub(super) transposed: bool,
}

impl<'a> Factor<'a> {
    /// Row-major `values` as a matrix of this shape.
    pub(crate) fn new(values: View<'a>, shape: [usize; 2]) -> Result<Self> {
        kernels::holds(values, shape).map(|()| Self { values, shape, transposed: false })
    }

    pub(crate) fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], transposed: !self.transposed, ..self }
    }

    /// The shape of `self * right`, or why the two cannot be multiplied.
    pub(super) fn product_shape(self, right: Factor<'_>) -> Result<[usize; 2]> {
        let ([rows, inner], [right_rows, columns]) = (self.shape, right.shape);
        ensure!(inner == right_rows, "cannot multiply {:?} by {:?}", self.shape, right.shape);
        let (here, there) = (self.values.device(), right.values.device());
        ensure!(here == there, "cannot multiply a matrix on {here} by one on {there}");
        Ok([rows, columns])
    }
}

impl<'a> From<&'a Matrix> for Factor<'a> {
    fn from(matrix: &'a Matrix) -> Self {
        Self { values: matrix.view(), shape: matrix.shape(), transposed: false }
    }
}

impl fmt::Debug for Factor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Factor({:?} on {})", self.shape, self.values.device())
    }
}

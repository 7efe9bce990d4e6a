//! Functions of one element at a time.

use super::{Matrix, kernels};
use crate::error::Result;

/// A non-linearity with no parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`
    Relu,
    /// `x * sigmoid(x)`
    Silu,
}

impl Activation {
    /// Applies the function to each value.
    pub fn forward(self, x: &Matrix) -> Result<Matrix> {
        let mut y = Matrix::blank(x.device(), x.shape())?;
        kernels::activate(self, &mut y, x)?;
        Ok(y)
    }

    /// Returns the gradient of `x`.
    pub fn backward(self, x: &Matrix, dy: &Matrix) -> Result<Matrix> {
        let mut dx = Matrix::blank(x.device(), x.shape())?;
        kernels::activate_backward(self, &mut dx, x, dy)?;
        Ok(dx)
    }
}

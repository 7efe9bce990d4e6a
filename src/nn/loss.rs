//! Losses, each computed together with its gradient.

use super::{Matrix, Tokens, kernels};
use crate::device::DType;
use crate::error::Result;

/// The mean loss of a batch, and its gradient.
#[derive(Debug)]
pub struct Loss {
    /// Each row's part of the mean, so that they add up to the loss. They stay on the device until
    /// [`value`](Self::value) is called.
    pub(crate) row_losses: Matrix,
    gradient: Matrix,
}

impl Loss {
    /// The mean over all elements of `(y - target)²`.
    pub fn mean_squared_error(y: &Matrix, target: &Matrix) -> Result<Self> {
        let widened = target.widened()?;
        let target = widened.as_ref().unwrap_or(target);
        Self::of(y, |row_losses, dy, y| kernels::squared_error(row_losses, dy, y, target))
    }

    /// The mean over rows of `-log softmax(scores)[target]`. For a large vocabulary, [`HeadLoss`](super::HeadLoss) is
    /// faster, and needs far less memory.
    pub fn cross_entropy(scores: &Matrix, targets: &Tokens) -> Result<Self> {
        Self::of(scores, |row_losses, dy, scores| {
            kernels::cross_entropy(row_losses, dy, scores, targets)
        })
    }

    /// Copies the loss to the host.
    pub fn value(&self) -> Result<f64> {
        // Not `sum`, which gives -0 for a batch with no rows.
        Ok(self.row_losses.to_array()?.fold(0.0, |sum, &loss| sum + f64::from(loss)))
    }

    /// The gradient of the loss with respect to its first argument.
    pub fn gradient(&self) -> &Matrix {
        &self.gradient
    }

    /// As [`gradient`](Self::gradient), to keep or to change.
    pub fn into_gradient(self) -> Matrix {
        self.gradient
    }

    /// Runs a kernel that takes the rows' losses, the gradient and `y`, all in `f32`.
    fn of(
        y: &Matrix,
        kernel: impl FnOnce(&mut Matrix, &mut Matrix, &Matrix) -> Result<()>,
    ) -> Result<Self> {
        let mut row_losses = Matrix::blank(y.device(), DType::F32, [y.shape()[0], 1])?;
        let mut gradient = Matrix::blank(y.device(), DType::F32, y.shape())?;
        kernel(&mut row_losses, &mut gradient, y.widened()?.as_ref().unwrap_or(y))?;
        Ok(Self { row_losses, gradient: gradient.into_dtype(y.dtype())? })
    }
}

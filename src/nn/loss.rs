//! Losses, each computed together with its gradient.

use super::{Matrix, Tokens, kernels};
use crate::error::Result;

/// The mean loss of a batch, and its gradient.
#[derive(Debug)]
pub struct Loss {
    /// Each row's part of the mean, so that they add up to the loss. They stay on the device until
    /// [`value`](Self::value) is called.
    row_losses: Matrix,
    gradient: Matrix,
}

impl Loss {
    /// The mean over all elements of `(y - target)²`.
    pub fn mean_squared_error(y: &Matrix, target: &Matrix) -> Result<Self> {
        let mut loss = Self::blank(y)?;
        kernels::squared_error(&mut loss.row_losses, &mut loss.gradient, y, target)?;
        Ok(loss)
    }

    /// The mean over rows of `-log softmax(scores)[target]`.
    pub fn cross_entropy(scores: &Matrix, targets: &Tokens) -> Result<Self> {
        let mut loss = Self::blank(scores)?;
        kernels::cross_entropy(&mut loss.row_losses, &mut loss.gradient, scores, targets)?;
        Ok(loss)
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

    fn blank(y: &Matrix) -> Result<Self> {
        let row_losses = Matrix::blank(y.device(), [y.shape()[0], 1])?;
        Ok(Self { row_losses, gradient: Matrix::blank(y.device(), y.shape())? })
    }
}

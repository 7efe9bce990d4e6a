//! A table with one row for each token.

use super::weight::Weight;
use super::{Linear, Matrix, Tokens, kernels};
use crate::error::{Result, ensure};
use crate::model::{Grads, Init, Param, ParamId, Params, UnitId, Units};

/// A lookup table, as `torch.nn.Embedding`.
#[derive(Clone, Copy, Debug)]
pub struct Embedding {
    weight: ParamId,
}

impl Embedding {
    /// Declares `{name}.weight`, of shape `[tokens, width]`.
    pub fn new(units: &mut Units, unit: UnitId, name: &str, shape: [usize; 2], init: Init) -> Self {
        Self { weight: units.add_param(unit, format!("{name}.weight"), shape, init) }
    }

    /// The table's id.
    pub fn weight(&self) -> ParamId {
        self.weight
    }

    /// A layer from `width` values to a score for each token, whose weight is tied to this table.
    pub fn head(&self) -> Linear {
        Linear::tied(self.weight)
    }

    /// The row of each token.
    pub fn forward(&self, params: &Params, tokens: &Tokens) -> Result<Matrix> {
        let width = width_of(params.param(self.weight)?)?;
        let mut y = Matrix::blank(tokens.device(), [tokens.len(), width])?;
        kernels::look_up(&mut y, Weight::of(params, self.weight)?.view(), tokens)?;
        Ok(y)
    }

    /// Adds each row of `dy` to the gradient of its token's row.
    pub fn backward(&self, grads: &mut Grads<'_>, tokens: &Tokens, dy: &Matrix) -> Result<()> {
        let width = width_of(grads.param(self.weight)?)?;
        dy.expect([tokens.len(), width], "the gradient of an embedding's output")?;
        if grads.wants(self.weight)? {
            kernels::add_to_table(grads.add_to(self.weight)?, dy, tokens)?;
        }
        Ok(())
    }
}

/// The width of this rank's part of a table, which must have a row for every token.
fn width_of(table: &Param) -> Result<usize> {
    ensure!(
        table.shape()[0] == table.global_shape()[0],
        "the embedding {:?} is split by tokens, and can only be split by its width",
        table.name()
    );
    Ok(table.shape()[1])
}

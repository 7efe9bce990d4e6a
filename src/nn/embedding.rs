//! A table with one row for each token.

use super::{Linear, Matrix, Tokens, kernels};
use crate::device::DType;
use crate::error::{Result, ensure};
use crate::model::{Grads, Init, Param, ParamId, Params, UnitId, Units};

/// A lookup table, as `torch.nn.Embedding`.
#[derive(Clone, Copy, Debug)]
pub struct Embedding {
    weight: ParamId,
    padding: Option<u32>,
}

impl Embedding {
    /// Declares `{name}.weight`, of shape `[tokens, width]`.
    pub fn new(units: &mut Units, unit: UnitId, name: &str, shape: [usize; 2], init: Init) -> Self {
        Self { weight: units.add_param(unit, format!("{name}.weight"), shape, init), padding: None }
    }

    /// Makes `token` the padding, as PyTorch's `padding_idx`: its row starts as zeros, and looking it up gives the row no
    /// gradient.
    pub fn with_padding(self, units: &mut Units, token: u32) -> Result<Self> {
        let (table, row) = (units.param(self.weight)?, token as usize);
        let [tokens, width] = [0, 1].map(|axis| table.global_shape()[axis]);
        ensure!(
            row < tokens,
            "the padding {token} is not among the {tokens} tokens of {:?}",
            table.name()
        );
        units
            .start_at_zero(self.weight, row.saturating_mul(width)..(row + 1).saturating_mul(width));
        Ok(Self { padding: Some(token), ..self })
    }

    /// The table's id.
    pub fn weight(&self) -> ParamId {
        self.weight
    }

    /// A layer from `width` values to a score for each token, whose weight is tied to this table.
    pub fn head(&self) -> Linear {
        Linear::tied(self.weight)
    }

    /// The row of each token, in `f32`.
    pub fn forward(&self, params: &Params, tokens: &Tokens) -> Result<Matrix> {
        self.forward_as(params, tokens, DType::F32)
    }

    /// The row of each token, as `F32` or `BF16`. The layers that follow then compute in that type.
    pub fn forward_as(&self, params: &Params, tokens: &Tokens, dtype: DType) -> Result<Matrix> {
        let width = width_of(params.param(self.weight)?)?;
        kernels::rows_of(params.get(self.weight)?, width, tokens)?.into_dtype(dtype)
    }

    /// Adds each row of `dy` to the gradient of its token's row.
    pub fn backward(&self, grads: &mut Grads<'_>, tokens: &Tokens, dy: &Matrix) -> Result<()> {
        let width = width_of(grads.param(self.weight)?)?;
        dy.expect([tokens.len(), width], "the gradient of an embedding's output")?;
        if grads.wants(self.weight)? {
            kernels::add_to_table(grads.add_to(self.weight)?, dy.into(), tokens, self.padding)?;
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

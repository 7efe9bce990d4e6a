//! A table with one row for each token.

use super::{Linear, Matrix, Targets, Tokens, kernels};
use crate::device::DType;
use crate::error::{Result, ensure};
use crate::model::{Grads, Init, Param, ParamId, Params, UnitId, Units};

/// A lookup table, as `torch.nn.Embedding`.
#[derive(Clone, Copy, Debug)]
pub struct Embedding {
    pub(super) weight: ParamId,
    pub(super) padding: Option<u32>,
    /// Whether other ranks have the rows of other tokens, and add those to this rank's result.
    pub(super) is_split_by_tokens: bool,
}

impl Embedding {
    /// Declares `{name}.weight`, of shape `[tokens, width]`.
    pub fn new(units: &mut Units, unit: UnitId, name: &str, shape: [usize; 2], init: Init) -> Self {
        let weight = units.add_param(unit, format!("{name}.weight"), shape, init);
        Self { weight, padding: None, is_split_by_tokens: false }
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
        Linear::of_params(self.weight, None)
    }

    /// The row of each token, in `f32`.
    pub fn forward(&self, params: &Params, tokens: &Tokens) -> Result<Matrix> {
        self.forward_as(params, tokens, DType::F32)
    }

    /// The row of each token, as `F32` or `BF16`. The layers that follow then compute in that type.
    pub fn forward_as(&self, params: &Params, tokens: &Tokens, dtype: DType) -> Result<Matrix> {
        let (table, values) = (params.param(self.weight)?, params.get(self.weight)?);
        let width = self.width_of(table)?;
        if !self.is_split_by_tokens {
            return kernels::rows_of(values, width, tokens)?.into_dtype(dtype);
        }
        let own = own_tokens(table, tokens)?;
        let zeros = Matrix::zeros(tokens.device(), [1, width])?.into_dtype(dtype)?;
        let rows = kernels::rows_of(values, width, &own.ids)?.into_dtype(dtype)?.stack(&zeros)?;
        kernels::rows_of(rows.view(), width, &own.places)
    }

    /// Adds each row of `dy` to the gradient of its token's row.
    pub fn backward(&self, grads: &mut Grads<'_>, tokens: &Tokens, dy: &Matrix) -> Result<()> {
        let table = grads.param(self.weight)?;
        let width = self.width_of(table)?;
        dy.expect([tokens.len(), width], "the gradient of an embedding's output")?;
        if !grads.wants(self.weight)? {
            return Ok(());
        }
        if !self.is_split_by_tokens {
            return kernels::add_to_table(
                grads.add_to(self.weight)?,
                dy.into(),
                tokens,
                self.padding,
            );
        }
        let (own, padding) =
            (own_tokens(table, tokens)?, self.padding.and_then(|token| own_row(table, token)));
        let dy = kernels::rows_of(
            dy.view(),
            width,
            &Tokens::new(tokens.device(), own.rows.iter().copied())?,
        )?;
        kernels::add_to_table(grads.add_to(self.weight)?, (&dy).into(), &own.ids, padding)
    }

    /// The width of this rank's part of the table.
    fn width_of(&self, table: &Param) -> Result<usize> {
        ensure!(
            self.is_split_by_tokens || table.shape()[0] == table.global_shape()[0],
            "the embedding {:?} is split by tokens, which only `TensorParallel::embedding` can do",
            table.name()
        );
        Ok(table.shape()[1])
    }
}

/// Those of the `tokens` that this rank's part of the table has, and their rows there.
fn own_tokens(table: &Param, tokens: &Tokens) -> Result<Targets> {
    tokens.below(table.global_shape()[0], "rows of the embedding")?;
    Targets::new(tokens.device(), tokens.on_host().iter().map(|&token| own_row(table, token)))
}

fn own_row(table: &Param, token: u32) -> Option<u32> {
    let own = table.part().axis_range(0).filter(|own| own.contains(&(token as usize)))?;
    Some(token - own.start as u32)
}

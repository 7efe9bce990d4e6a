//! An embedding that reads its table in the strategy's memory.

use std::fmt;

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use super::bridge;
use super::node::node;
use super::weight::Weight;
use crate::device::kernels;
use crate::model::Write;
use crate::nn::Factor;
use crate::nn::raw::{add_to_table, rows_of};

/// As `candle_nn::Embedding`, but under a [`Trainer`](super::Trainer) it neither copies its table nor
/// makes a gradient of that size. With any other builder it is the stock layer.
///
/// Under a trainer the ids may be on the CPU although the model is on a GPU, and the host then need not wait for them.
#[derive(Clone)]
pub struct Embedding {
    table: Weight,
    width: usize,
}

impl Embedding {
    /// As `candle_nn::embedding`.
    pub fn new(tokens: usize, width: usize, builder: VarBuilder<'_>) -> Result<Self> {
        Ok(Self {
            table: Weight::of(&builder, (tokens, width), Init::Randn { mean: 0.0, stdev: 1.0 })?,
            width,
        })
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let table = match &self.table {
            Weight::Lent(table) => table,
            Weight::Owned(table) => {
                return candle_nn::Embedding::new(table.clone(), self.width).forward(ids);
            }
        };
        table.expect_whole("an embedding")?;
        let trainer = &table.scope.trainer;
        let (device, shape) =
            (trainer.model().mesh().device(), [ids.dims(), &[self.width]].concat());
        let (tokens, width) = (bridge::tokens(ids, device)?, self.width);
        let rows = table.read(|values| {
            let rows = rows_of(values, width, &tokens)?;
            bridge::copy_as(trainer.device(), rows.view(), trainer.engine().param_dtype())
        })?;
        let Some(anchor) = table.register_use()? else { return Ok(bridge::tensor(rows, &shape)) };
        let table = table.clone();
        node([anchor; 2], rows, &shape, move |_, dy| {
            table.write_gradient(|mut sum, mode| {
                if mode == Write::Fill {
                    kernels::zero(sum.view_mut())?;
                }
                bridge::lend([dy], |[dy]| {
                    Ok(add_to_table(sum, Factor::new(dy, [tokens.len(), width])?, &tokens, None)?)
                })
            })?;
            Ok(None)
        })
    }
}

impl fmt::Debug for Embedding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedding").field("width", &self.width).finish_non_exhaustive()
    }
}

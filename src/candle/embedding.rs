//! A table with one row for each token, read where it is lent.

use std::fmt;

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use super::bridge;
use super::node::{node, storage_of};
use super::scope::Weight;
use crate::device::kernels;
use crate::model::Write;
use crate::nn::{self, Matrix};

/// As `candle_nn::Embedding`, but under a [`Trainer`](super::Trainer) it neither copies its table nor
/// makes a gradient of that size. With any other builder it is the stock layer.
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
        let trainer = &table.scope.trainer;
        let (device, shape) =
            (trainer.model().mesh().device(), [ids.dims(), &[self.width]].concat());
        let (tokens, mut rows) =
            (bridge::tokens(ids, device)?, Matrix::blank(device, [ids.elem_count(), self.width])?);
        table.read(|values| {
            Ok(nn::look_up(&mut rows, nn::Weight::widened(values)?.view(), &tokens)?)
        })?;
        let rows = bridge::tensor(bridge::copy_of(trainer.device(), rows.view())?, &shape)
            .to_dtype(trainer.dtype())?;
        let Some(anchor) = table.register_use()? else { return Ok(rows) };
        let table = table.clone();
        node([anchor; 2], storage_of(&rows)?, &shape, move |_, dy| {
            let dy = bridge::matrix(dy)?;
            table.write(|mut sum, mode| {
                if mode == Write::Fill {
                    kernels::zero(sum.view_mut())?;
                }
                Ok(nn::add_to_table(sum, &dy, &tokens)?)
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

//! An embedding that reads its table in the strategy's memory.

use std::fmt;

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};

use super::bridge;
use super::node::{node, storage_of};
use super::weight::Weight;
use crate::device::{DType, View, kernels};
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
            // On a GPU a kernel for each row would be too slow.
            if values.dtype() == DType::BF16 && trainer.device().is_cpu() {
                return widen_rows(&mut rows, values, ids);
            }
            Ok(nn::look_up(&mut rows, nn::Weight::widened(values)?.view(), &tokens)?)
        })?;
        let rows =
            bridge::tensor(bridge::copy_as(trainer.device(), rows.view(), DType::F32)?, &shape)
                .to_dtype(trainer.dtype())?;
        let Some(anchor) = table.register_use()? else { return Ok(rows) };
        let table = table.clone();
        node([anchor; 2], storage_of(&rows)?, &shape, move |_, dy| {
            let dy = bridge::matrix(dy)?;
            table.write_gradient(|mut sum, mode| {
                if mode == Write::Fill {
                    kernels::zero(sum.view_mut())?;
                }
                Ok(nn::add_to_table(sum, &dy, &tokens)?)
            })?;
            Ok(None)
        })
    }
}

/// Widens each id's row of a `bf16` table into `rows`. The table may be the model's largest weight, so
/// this does not widen all of it.
fn widen_rows(rows: &mut Matrix, table: View<'_>, ids: &Tensor) -> Result<()> {
    let width = rows.shape()[1];
    let count = table.len() / width.max(1);
    let row = |index: usize| index * width..(index + 1) * width;
    for (index, id) in bridge::ids_on_host(ids)?.into_iter().enumerate() {
        let Some(id) = usize::try_from(id).ok().filter(|&id| id < count) else {
            bail!("there is no token {id} among {count} rows of the embedding")
        };
        bridge::convert(rows.view_mut().slice(row(index))?, table.slice(row(id))?)?;
    }
    Ok(())
}

impl fmt::Debug for Embedding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedding").field("width", &self.width).finish_non_exhaustive()
    }
}

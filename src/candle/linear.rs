//! `y = x Wᵀ + b`, computed on the weight in the strategy's memory.

use std::fmt;

use candle_core::{D, DType, Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder, init};

use super::bridge;
use super::node::{node, storage_of};
use super::weight::{ParamRef, Weight};
use crate::device::{self, View, ViewMut};
use crate::model::Write;
use crate::nn::{Factor, multiply_on};

/// As `candle_nn::Linear`, but faster and leaner under a [`Trainer`](super::Trainer): it keeps no copy of
/// its weight, and writes the gradient straight into the buffer that is reduced. With any other builder
/// it is the stock layer.
#[derive(Clone)]
pub struct Linear {
    weight: Weight,
    bias: Option<Tensor>,
}

impl Linear {
    /// As `candle_nn::linear`.
    pub fn new(inputs: usize, outputs: usize, builder: VarBuilder<'_>) -> Result<Self> {
        let bound = (inputs.max(1) as f64).sqrt().recip();
        let bias = Init::Uniform { lo: -bound, up: bound };
        Self::with_init(inputs, outputs, init::DEFAULT_KAIMING_NORMAL, Some(bias), builder)
    }

    /// As `candle_nn::linear_no_bias`. Given an embedding's builder, it is a head tied to that embedding.
    pub fn no_bias(inputs: usize, outputs: usize, builder: VarBuilder<'_>) -> Result<Self> {
        Self::with_init(inputs, outputs, init::DEFAULT_KAIMING_NORMAL, None, builder)
    }

    /// A layer whose weight, and bias if it has one, start as given. LoRA's second matrix, for one,
    /// starts as `Init::Const(0.0)`. A tied weight starts as the first layer that names it asks.
    pub fn with_init(
        inputs: usize,
        outputs: usize,
        weight: Init,
        bias: Option<Init>,
        builder: VarBuilder<'_>,
    ) -> Result<Self> {
        Ok(Self {
            weight: Weight::of(&builder, (outputs, inputs), weight)?,
            bias: bias.map(|init| builder.get_with_hints(outputs, "bias", init)).transpose()?,
        })
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = match &self.weight {
            Weight::Lent(weight) => forward(weight, x),
            // The stock layer's result is wrong for a transposed input; see `ops::matmul`.
            Weight::Owned(weight) => {
                candle_nn::Linear::new(weight.clone(), None).forward(&x.contiguous()?)
            }
        }?;
        self.bias.as_ref().map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))
    }
}

fn forward(weight: &ParamRef, x: &Tensor) -> Result<Tensor> {
    let ((outputs, inputs), dtype) = (weight.shape.dims2()?, weight.scope.trainer.dtype());
    if (x.dim(D::Minus1)?, x.dtype()) != (inputs, dtype) {
        bail!(
            "a linear layer of {inputs} {dtype:?} inputs cannot take {:?} of shape {:?}",
            x.dtype(),
            x.dims()
        );
    }
    let leading = &x.dims()[..x.rank() - 1];
    let rows = x.detach().reshape((leading.iter().product::<usize>(), inputs))?;
    let (y, anchor) = (times(&rows, weight, true)?, weight.register_use()?);
    let (trained, tracked, shape, weight) =
        (anchor.is_some(), x.track_op(), x.shape().clone(), weight.clone());
    node([x, anchor.unwrap_or(x)], y, &[leading, &[outputs]].concat(), move |_, dy| {
        let dy = dy.reshape((rows.dim(0)?, outputs))?;
        let dx = tracked.then(|| times(&dy, &weight, false)).transpose()?;
        match (trained, dtype) {
            (true, DType::F32) => weight.write_gradient(|sum, mode| {
                factor(&dy, |dy| factor(&rows, |x| multiply((sum, mode), dy.transposed(), x)))
            })?,
            (true, _) => weight.add_gradient(&dy.t()?.matmul(&rows)?)?,
            (false, _) => {}
        }
        Ok(dx.map(|dx| bridge::tensor(dx, shape.dims())))
    })
}

/// A matrix times the weight, or times the weight's transpose.
fn times(left: &Tensor, weight: &ParamRef, transposed: bool) -> Result<candle_core::Storage> {
    if left.dtype() != DType::F32 {
        // The library multiplies only f32, so candle does this product, on a copy that lasts no longer.
        let copy = weight.copy_as(device::DType::BF16)?;
        return storage_of(&left.matmul(&if transposed { copy.t()? } else { copy })?);
    }
    let product_with = |values: View<'_>| {
        let right = Factor::new(values, weight.shape.dims2()?.into())?;
        let right = if transposed { right.transposed() } else { right };
        bridge::storage(
            left.device(),
            (device::DType::F32, left.dim(0)? * right.shape[1]),
            |product| factor(left, |left| multiply((product, Write::Fill), left, right)),
        )
    };
    if weight.lent_dtype()? == device::DType::F32 {
        weight.read(product_with)
    } else {
        // A frozen weight that is stored in bf16 is widened for this product only.
        bridge::read(&weight.copy_as(device::DType::F32)?, product_with)
    }
}

fn factor<T>(matrix: &Tensor, lend: impl FnOnce(Factor<'_>) -> Result<T>) -> Result<T> {
    bridge::read(matrix, |values| lend(Factor::new(values, matrix.dims2()?.into())?))
}

fn multiply(product: (ViewMut<'_>, Write), left: Factor<'_>, right: Factor<'_>) -> Result<()> {
    Ok(multiply_on(candle_core::utils::get_num_threads(), product, left, right)?)
}

impl fmt::Debug for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Linear").finish_non_exhaustive()
    }
}

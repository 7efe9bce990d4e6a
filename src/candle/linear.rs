//! `y = x Wᵀ + b`, computed on the weight in the strategy's memory.

use std::fmt;

use candle_core::{D, Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder, init};

use super::bridge;
use super::node::node;
use super::weight::{ParamRef, Weight};
use crate::model::Write;
use crate::nn::Factor;
use crate::nn::raw::multiply;

/// As `candle_nn::Linear`, but faster and leaner under a [`Trainer`](super::Trainer): it keeps no copy of
/// its weight, and writes the gradient straight into the buffer that is reduced. With any other builder
/// it is the stock layer.
#[derive(Clone)]
pub struct Linear {
    pub(super) weight: Weight,
    pub(super) bias: Option<Tensor>,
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
        match &self.bias {
            None => Ok(y),
            // candle's sum with an empty tensor leaves the other out of the graph, and the bias needs its zero gradient.
            Some(bias) if y.elem_count() == 0 => {
                Tensor::cat(&[&y.flatten_all()?, bias], 0)?.narrow(0, 0, 0)?.reshape(y.shape())
            }
            Some(bias) => y.broadcast_add(bias),
        }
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
    let count = leading.iter().product();
    let rows = x.detach().reshape((count, inputs))?;
    let (y, anchor) = (times(&rows, weight, true)?, weight.register_use()?);
    let (trained, tracked, shape, weight) =
        (anchor.is_some(), x.track_op(), x.shape().clone(), weight.clone());
    node([x, anchor.unwrap_or(x)], y, &[leading, &[outputs]].concat(), move |_, dy| {
        let dy = dy.reshape((count, outputs))?;
        let dx = tracked.then(|| times(&dy, &weight, false)).transpose()?;
        if trained {
            weight.write_gradient(|sum, mode| {
                bridge::lend([&dy, &rows], |[dy, x]| {
                    let (dy, x) =
                        (Factor::new(dy, [count, outputs])?, Factor::new(x, [count, inputs])?);
                    Ok(multiply((sum, mode), dy.transposed(), x)?)
                })
            })?;
        }
        Ok(dx.map(|dx| bridge::tensor(dx, shape.dims())))
    })
}

/// A matrix times the weight, or times the weight's transpose.
fn times(left: &Tensor, weight: &ParamRef, transposed: bool) -> Result<candle_core::Storage> {
    weight.read(|right| {
        let right = Factor::new(right, weight.shape.dims2()?.into())?;
        let right = if transposed { right.transposed() } else { right };
        bridge::lend([left], |[values]| {
            let shape @ [rows, _] = left.dims2()?.into();
            bridge::storage(left.device(), (values.dtype(), rows * right.shape[1]), |product| {
                Ok(multiply((product, Write::Fill), Factor::new(values, shape)?, right)?)
            })
        })
    })
}

impl fmt::Debug for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Linear").finish_non_exhaustive()
    }
}

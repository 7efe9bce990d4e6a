//! `y = x Wᵀ + b`

use super::weight::Weight;
use super::{Factor, Matrix, kernels};
use crate::error::Result;
use crate::model::{Grads, Init, Param, ParamId, Params, UnitId, Units, Write};

/// A fully connected layer, laid out and initialised as `torch.nn.Linear`.
///
/// If its parameters are [placed](Units::place) on several ranks, it computes with this rank's part of them.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    weight: ParamId,
    bias: Option<ParamId>,
}

impl Linear {
    /// Declares `{name}.weight`, of shape `[outputs, inputs]`, and `{name}.bias`.
    pub fn new(units: &mut Units, unit: UnitId, name: &str, inputs: usize, outputs: usize) -> Self {
        let layer = Self::no_bias(units, unit, name, inputs, outputs);
        Self {
            bias: Some(units.add_param(unit, format!("{name}.bias"), [outputs], init(inputs))),
            ..layer
        }
    }

    /// Declares `{name}.weight` alone.
    pub fn no_bias(
        units: &mut Units,
        unit: UnitId,
        name: &str,
        inputs: usize,
        outputs: usize,
    ) -> Self {
        Self::tied(units.add_param(unit, format!("{name}.weight"), [outputs, inputs], init(inputs)))
    }

    pub(super) fn tied(weight: ParamId) -> Self {
        Self { weight, bias: None }
    }

    /// The weight's id.
    pub fn weight(&self) -> ParamId {
        self.weight
    }

    /// The bias's id, if it has one.
    pub fn bias(&self) -> Option<ParamId> {
        self.bias
    }

    /// Maps `[rows, inputs]` to `[rows, outputs]`.
    pub fn forward(&self, params: &Params, x: &Matrix) -> Result<Matrix> {
        let shape = shape_of(params.param(self.weight)?);
        let mut y = Matrix::blank(x.device(), output_shape(x, shape)?)?;
        let write = match self.bias {
            Some(bias) => {
                kernels::fill_rows(&mut y, Weight::of(params, bias)?.view()).map(|()| Write::Add)?
            }
            None => Write::Fill,
        };
        let weight = Weight::of(params, self.weight)?;
        let weight = Factor::new(weight.view(), shape)?;
        kernels::multiply((y.view_mut(), write), x.into(), weight.transposed())?;
        Ok(y)
    }

    /// Writes the parameters' gradients, and returns the gradient of `x`.
    pub fn backward(
        &self,
        params: &Params,
        grads: &mut Grads<'_>,
        x: &Matrix,
        dy: &Matrix,
    ) -> Result<Matrix> {
        self.backward_params(grads, x, dy)?;
        let mut dx = Matrix::blank(x.device(), x.shape())?;
        let weight = Weight::of(params, self.weight)?;
        let weight = Factor::new(weight.view(), shape_of(params.param(self.weight)?))?;
        kernels::multiply((dx.view_mut(), Write::Fill), dy.into(), weight)?;
        Ok(dx)
    }

    /// Writes the parameters' gradients alone, which is all that a model's first layer needs.
    pub fn backward_params(&self, grads: &mut Grads<'_>, x: &Matrix, dy: &Matrix) -> Result<()> {
        let shape = output_shape(x, shape_of(grads.param(self.weight)?))?;
        dy.expect(shape, "the gradient of a linear layer's output")?;
        if grads.wants(self.weight)? {
            let dy = Factor::from(dy).transposed();
            kernels::multiply(grads.overwrite(self.weight)?, dy, x.into())?;
        }
        match self.bias {
            Some(bias) if grads.wants(bias)? => kernels::add_rows(grads.add_to(bias)?, dy),
            _ => Ok(()),
        }
    }
}

/// Outputs, then inputs.
fn shape_of(weight: &Param) -> [usize; 2] {
    [weight.shape()[0], weight.shape()[1]]
}

fn output_shape(x: &Matrix, [outputs, inputs]: [usize; 2]) -> Result<[usize; 2]> {
    let [rows, _] = x.shape();
    x.expect([rows, inputs], "the input of a linear layer").map(|()| [rows, outputs])
}

fn init(inputs: usize) -> Init {
    Init::Uniform { bound: (inputs.max(1) as f32).sqrt().recip() }
}

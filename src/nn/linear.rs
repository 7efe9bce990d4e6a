//! `y = x Wᵀ + b`

use super::{Factor, Matrix, kernels, multiply};
use crate::device::View;
use crate::error::Result;
use crate::model::{Grads, Init, Param, ParamId, Params, UnitId, Units, Write};

/// A fully connected layer, laid out and initialised as `torch.nn.Linear`.
///
/// If its parameters are [split](super::TensorParallel) over several ranks, it computes with this rank's part of them.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    weight: ParamId,
    bias: Option<ParamId>,
}

impl Linear {
    /// Declares `{name}.weight`, of shape `[outputs, inputs]`, and `{name}.bias`.
    pub fn new(units: &mut Units, unit: UnitId, name: &str, inputs: usize, outputs: usize) -> Self {
        Self::with_init(units, unit, name, [inputs, outputs], init(inputs), Some(init(inputs)))
    }

    /// Declares `{name}.weight` alone.
    pub fn no_bias(
        units: &mut Units,
        unit: UnitId,
        name: &str,
        inputs: usize,
        outputs: usize,
    ) -> Self {
        Self::with_init(units, unit, name, [inputs, outputs], init(inputs), None)
    }

    /// A layer whose weight, and bias if it has one, start as given.
    pub fn with_init(
        units: &mut Units,
        unit: UnitId,
        name: &str,
        [inputs, outputs]: [usize; 2],
        weight: Init,
        bias: Option<Init>,
    ) -> Self {
        Self {
            weight: units.add_param(unit, format!("{name}.weight"), [outputs, inputs], weight),
            bias: bias.map(|init| units.add_param(unit, format!("{name}.bias"), [outputs], init)),
        }
    }

    pub(crate) fn of_params(weight: ParamId, bias: Option<ParamId>) -> Self {
        Self { weight, bias }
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
        let weight = self.factor(params)?;
        let mut y = Matrix::blank(x.device(), x.dtype(), output_shape(x, weight.shape)?)?;
        affine(&mut y, x, weight, self.lent_bias(params)?).map(|()| y)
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
        Matrix::product(dy, self.factor(params)?)
    }

    /// As [`backward`](Self::backward), but adds the gradient of `x` to `dx`, for an input that several layers share.
    pub(crate) fn backward_adding(
        &self,
        params: &Params,
        grads: &mut Grads<'_>,
        x: &Matrix,
        dy: &Matrix,
        dx: &mut Matrix,
    ) -> Result<()> {
        dx.expect_like(x, "the gradient of a linear layer's input")?;
        self.backward_params(grads, x, dy)?;
        dx.add_product(dy, self.factor(params)?)
    }

    /// Writes the parameters' gradients alone, which is all that a model's first layer needs.
    pub fn backward_params(&self, grads: &mut Grads<'_>, x: &Matrix, dy: &Matrix) -> Result<()> {
        let shape = output_shape(x, shape_of(grads.param(self.weight)?))?;
        let role = "the gradient of a linear layer's output";
        dy.expect(shape, role).and_then(|()| dy.expect_dtype(x.dtype(), role))?;
        if grads.wants(self.weight)? {
            multiply(grads.overwrite(self.weight)?, dy.t(), x.into())?;
        }
        match self.bias {
            Some(bias) if grads.wants(bias)? && !grads.param(bias)?.is_left_out => {
                kernels::add_rows(grads.add_to(bias)?, dy.into())
            }
            _ => Ok(()),
        }
    }

    /// The bias, if this rank adds one.
    pub(super) fn lent_bias<'a>(&self, params: &'a Params) -> Result<Option<View<'a>>> {
        match self.bias {
            Some(bias) if !params.param(bias)?.is_left_out => params.get(bias).map(Some),
            _ => Ok(None),
        }
    }

    /// The weight, in the type in which it is lent.
    pub(super) fn factor<'a>(&self, params: &'a Params) -> Result<Factor<'a>> {
        Factor::new(params.get(self.weight)?, shape_of(params.param(self.weight)?))
    }
}

/// `y = x weightᵀ + bias`
pub(super) fn affine(
    y: &mut Matrix,
    x: &Matrix,
    weight: Factor<'_>,
    bias: Option<View<'_>>,
) -> Result<()> {
    let write = match bias {
        Some(bias) => kernels::fill_rows(y, bias).map(|()| Write::Add)?,
        None => Write::Fill,
    };
    multiply((y.view_mut(), write), x.into(), weight.transposed())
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

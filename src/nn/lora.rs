//! A linear layer with a low-rank adapter.

use super::{Dropout, Linear, Matrix, Randomness};
use crate::error::{Result, ensure, error};
use crate::mesh::Placement;
use crate::model::{Grads, Init, Params, Units};

/// `base(x) + scale * B(A(dropout(x)))`, named and initialised as PEFT's LoRA. It starts equal to its base.
#[derive(Clone, Copy, Debug)]
pub struct LoraLinear {
    base: Linear,
    /// `A`, from the inputs to the rank, and `B`, from there to the outputs.
    down: Linear,
    up: Linear,
    scale: f32,
    dropout: Option<Dropout>,
    /// The first of the whole layer's inputs that this rank takes.
    first_input: usize,
}

impl LoraLinear {
    /// Declares `{name}.lora_A.weight` and `{name}.lora_B.weight` in the unit of `base`, and freezes `base`. The scale
    /// is `alpha / rank`. To store the base in bf16, also call [`Units::freeze_as`].
    pub fn new(
        units: &mut Units,
        name: &str,
        base: Linear,
        rank: usize,
        alpha: f32,
    ) -> Result<Self> {
        let (weight, group) = (units.param(base.weight())?, units.layer_group().cloned());
        ensure!(
            !weight.is_split || weight.is_placed() && group.is_some(),
            "the adapter {name:?} cannot take a base that is split over ranks, unless `TensorParallel` has split it"
        );
        let (unit, [outputs, inputs]) =
            (weight.unit(), [0, 1].map(|axis| weight.global_shape()[axis]));
        let (placement, first_input) =
            (weight.placement(), weight.part().axis_range(1).map_or(0, |own| own.start));
        let scale = Some(alpha / rank as f32).filter(|scale| scale.is_finite()).ok_or_else(|| {
            error!(Invalid, "the adapter {name:?} needs a rank above 0 and a finite alpha, not {rank} and {alpha}")
        })?;
        for param in [base.weight()].into_iter().chain(base.bias()) {
            units.freeze(param);
        }
        let down = Linear::no_bias(units, unit, &format!("{name}.lora_A"), inputs, rank);
        let (name, zeros) = (format!("{name}.lora_B"), Init::Constant(0.0));
        let up = Linear::with_init(units, unit, &name, [rank, outputs], zeros, None);
        // The half that has the split axis is split alike. Each rank has a term of the other half's gradient.
        if let (Placement::Split { axis, .. }, Some(group)) = (placement, group) {
            units.place(if axis == 0 { up } else { down }.weight(), placement, &group);
        }
        Ok(Self { base, down, up, scale, dropout: None, first_input })
    }

    /// The same layer, with dropout on the adapter's input.
    #[must_use]
    pub fn with_dropout(self, dropout: Dropout) -> Self {
        Self { dropout: Some(dropout.with_first_column(self.first_input)), ..self }
    }

    /// The layers `A` and `B`.
    pub fn adapter(&self) -> [Linear; 2] {
        [self.down, self.up]
    }

    /// The factor on the adapter's output.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// Maps `[rows, inputs]` to `[rows, outputs]`. With no `randomness` nothing is dropped, as for evaluating.
    pub fn forward(
        &self,
        params: &Params,
        x: &Matrix,
        randomness: Option<&Randomness>,
    ) -> Result<Matrix> {
        let dropped = self.dropped(x, randomness)?;
        let low = self.low_rank(params, dropped.as_ref().unwrap_or(x))?;
        let mut y = self.base.forward(params, x)?;
        y.add_product(&low, self.up.factor(params)?.transposed()).map(|()| y)
    }

    /// Writes the adapter's gradients, and returns the gradient of `x`. It takes the `randomness` that `forward` had.
    pub fn backward(
        &self,
        params: &Params,
        grads: &mut Grads<'_>,
        x: &Matrix,
        dy: &Matrix,
        randomness: Option<&Randomness>,
    ) -> Result<Matrix> {
        let mut dx = Matrix::zeros(x.device(), x.shape())?.into_dtype(x.dtype())?;
        self.backward_adding(params, grads, x, dy, &mut dx, randomness).map(|()| dx)
    }

    /// As [`backward`](Self::backward), but adds the gradient of `x` to `dx`, for an input that several layers share.
    pub(crate) fn backward_adding(
        &self,
        params: &Params,
        grads: &mut Grads<'_>,
        x: &Matrix,
        dy: &Matrix,
        dx: &mut Matrix,
        randomness: Option<&Randomness>,
    ) -> Result<()> {
        let dropped = self.dropped(x, randomness)?;
        let input = dropped.as_ref().unwrap_or(x);
        let mut d_low = self.up.backward(params, grads, &self.low_rank(params, input)?, dy)?;
        d_low.scale(self.scale)?;
        match self.dropout.zip(randomness) {
            Some((dropout, randomness)) => {
                dx.add(
                    &dropout
                        .backward(&self.down.backward(params, grads, input, &d_low)?, randomness)?,
                )?;
            }
            None => self.down.backward_adding(params, grads, x, &d_low, dx)?,
        }
        self.base.backward_adding(params, grads, x, dy, dx)
    }

    fn low_rank(&self, params: &Params, input: &Matrix) -> Result<Matrix> {
        let mut low = self.down.forward(params, input)?;
        low.scale(self.scale).map(|()| low)
    }

    /// `x` under the mask, if there is one.
    fn dropped(&self, x: &Matrix, randomness: Option<&Randomness>) -> Result<Option<Matrix>> {
        self.dropout
            .zip(randomness)
            .map(|(dropout, randomness)| dropout.forward(x, randomness))
            .transpose()
    }
}

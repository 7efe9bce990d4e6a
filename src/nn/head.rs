//! A language model's head, fused with its cross-entropy.
//!
//! The scores of all rows would be the model's largest tensor. So the rows that have a target go through the head in
//! chunks, and each chunk's scores are turned into their own gradient and used up before the next.

use super::convert::Converted;
use super::token_loss::{ScoredRows, token_losses};
use super::{Factor, Linear, Matrix, Targets, TokenLosses, Tokens, kernels, multiply};
use crate::comm::Group;
use crate::device::{DType, DeviceKind, View, ViewMut};
use crate::error::{Result, ensure, error};
use crate::mesh::Placement;
use crate::model::{Grads, Params, Write};

/// A linear layer that gives a score for each token of the vocabulary, and the loss `-log softmax(scores)[target]`.
///
/// The scores are in `f32` whatever the input's type, and exist for at most 512 rows at a time, or 2,048 on a GPU.
/// With a [column-parallel](super::TensorParallel::column) head, each rank has only its own part of those.
#[derive(Clone, Copy, Debug)]
pub struct HeadLoss {
    head: Linear,
    z_loss: f32,
}

impl HeadLoss {
    /// The loss of this layer's scores. For a tied head, pass [`Embedding::head`](super::Embedding::head).
    pub fn new(head: Linear) -> Self {
        Self { head, z_loss: 0.0 }
    }

    /// Adds `factor * log(sum(exp(scores)))²` to each loss, which keeps the scores from drifting.
    #[must_use]
    pub fn with_z_loss(self, factor: f32) -> Self {
        Self { z_loss: factor, ..self }
    }

    /// The losses alone, for evaluating.
    pub fn forward(&self, params: &Params, x: &Matrix, targets: &Targets) -> Result<TokenLosses> {
        self.lend(params)?.run(x.into(), targets, None)
    }

    /// Both passes at once, so training needs no `forward`. It writes the parameters' gradients, and returns the
    /// losses and the gradient of `x`. The gradients are those of the *sum* of the losses, each times its
    /// [weight](Targets::with_weights).
    pub fn backward(
        &self,
        params: &Params,
        grads: &mut Grads<'_>,
        x: &Matrix,
        targets: &Targets,
    ) -> Result<(TokenLosses, Matrix)> {
        let mut dx = x.blank_like()?;
        let backward = HeadBackward {
            dx: dx.view_mut(),
            weights: targets.weights.as_ref().map(Matrix::view),
            write_gradients: &mut |x, d_scores| self.head.backward_params(grads, x, d_scores),
        };
        Ok((self.lend(params)?.run(x.into(), targets, Some(backward))?, dx))
    }

    fn lend<'a>(&self, params: &'a Params) -> Result<Head<'a>> {
        let weight = params.param(self.head.weight())?;
        let mut part = None;
        if weight.is_split {
            let by_tokens = matches!(weight.placement(), Placement::Split { axis: 0, .. });
            let group = params.described().layer_group().filter(|_| by_tokens).ok_or_else(|| {
                error!(
                    Invalid,
                    "the head {:?} is split, and its loss needs it whole, or split by `TensorParallel::column`",
                    weight.name()
                )
            })?;
            let first = weight.part().axis_range(0).map_or(0, |own| own.start);
            part = Some(VocabularyPart { group, first, vocabulary: weight.global_shape()[0] });
        }
        Ok(Head {
            weight: self.head.factor(params)?,
            bias: self.head.lent_bias(params)?,
            z_loss: self.z_loss,
            part,
        })
    }
}

/// A head's values.
pub(crate) struct Head<'a> {
    /// Of shape `[vocabulary, width]`.
    pub weight: Factor<'a>,
    pub bias: Option<View<'a>>,
    pub z_loss: f32,
    /// If other ranks have the rows of other tokens.
    pub part: Option<VocabularyPart<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct VocabularyPart<'a> {
    group: &'a Group,
    /// The token of this rank's first row.
    first: usize,
    /// The rows of all ranks.
    vocabulary: usize,
}

/// Where the gradients go.
pub(crate) struct HeadBackward<'a> {
    pub dx: ViewMut<'a>,
    /// The `f32` gradient of each row's loss, if it is not 1.
    pub weights: Option<View<'a>>,
    /// Takes a chunk of the input and the gradient of its scores, at least once.
    pub write_gradients: &'a mut dyn FnMut(&Matrix, &Matrix) -> Result<()>,
}

impl Head<'_> {
    pub fn run(
        &self,
        x: Factor<'_>,
        targets: &Targets,
        mut backward: Option<HeadBackward<'_>>,
    ) -> Result<TokenLosses> {
        let ([vocabulary, width], z_loss) = (self.weight.shape, self.z_loss);
        let (device, dtype, rows) = (&x.values.device(), x.values.dtype(), targets.places.len());
        ensure!(
            x.shape == [rows, width],
            "a head of width {width} with {rows} targets cannot take {x:?}"
        );
        ensure!(vocabulary > 0, "a head needs at least one score");
        ensure!(
            z_loss >= 0.0 && z_loss.is_finite(),
            "the z-loss must be finite and at least 0, not {z_loss}"
        );
        let ids = targets
            .ids
            .below(self.part.map_or(vocabulary, |part| part.vocabulary), "classes of the loss")?;
        let weight = Converted::for_products(self.weight.values, dtype)?;
        let weight = Factor::new(weight.view(), self.weight.shape)?;

        // These have a row for each target, and then a row of zeros, which the ignored rows take in the end.
        let count = targets.count();
        let with_zeros = |dtype, width| {
            let mut matrix = Matrix::blank(device, dtype, [count + 1, width])?;
            crate::device::kernels::zero(matrix.rows_mut(count..count + 1)?).map(|()| matrix)
        };
        let mut losses = with_zeros(DType::F32, 1)?;
        let mut dx = backward.as_ref().map(|_| with_zeros(dtype, width)).transpose()?;

        let chunks = count.div_ceil(most_rows(device.kind())).max(1);
        for chunk in (0..chunks).map(|index| index * count / chunks..(index + 1) * count / chunks) {
            let chosen = Tokens::new(device, targets.rows[chunk.clone()].iter().copied())?;
            let x = kernels::rows_of(x.values, width, &chosen)?;
            let weights = backward.as_ref().and_then(|backward| backward.weights);
            let weights =
                weights.map(|weights| kernels::rows_of(weights, 1, &chosen)).transpose()?;
            let mut scores = Matrix::blank(device, DType::F32, [chunk.len(), vocabulary])?;
            super::linear::affine(&mut scores, &x, weight, self.bias)?;
            let rows = ScoredRows {
                targets: ids.slice(chunk.clone())?,
                weights: weights.as_ref().map(Matrix::view),
                z_loss,
                first: self.part.map_or(0, |part| part.first),
                group: self.part.map(|part| part.group),
            };
            token_losses(losses.rows_mut(chunk.clone())?, &mut scores, rows)?;
            if let Some((backward, dx)) = backward.as_mut().zip(dx.as_mut()) {
                let d_scores = scores.into_dtype(dtype)?;
                (backward.write_gradients)(&x, &d_scores)?;
                multiply((dx.rows_mut(chunk)?, Write::Fill), (&d_scores).into(), weight)?;
            }
        }
        if let Some((backward, dx)) = backward.zip(dx) {
            kernels::look_up(backward.dx, dx.view(), width, &targets.places)?;
        }
        kernels::rows_of(losses.view(), 1, &targets.places).map(TokenLosses)
    }
}

/// The rows of a chunk. Each chunk reads the weight twice and updates its gradient, so it must have enough rows for
/// the products to take far longer than that.
pub(crate) fn most_rows(device: DeviceKind) -> usize {
    if device == DeviceKind::Cpu { 512 } else { 2048 }
}

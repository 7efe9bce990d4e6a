//! Operations that run as one kernel, with a backward of our own.

use candle_core::{D, DType, Result, Tensor, bail};
use candle_nn::rotary_emb;

use crate::candle::bridge;
use crate::candle::node::{node, storage_of};
use crate::nn::{Loss, Matrix};

/// The softmax along the last dimension.
pub fn softmax_last_dim(x: &Tensor) -> Result<Tensor> {
    let y = candle_nn::ops::softmax_last_dim(&x.detach().contiguous()?)?;
    node([x; 2], storage_of(&y)?, y.dims(), |y, dy| {
        Ok(Some((dy.broadcast_sub(&(y * dy)?.sum_keepdim(D::Minus1)?)? * y)?))
    })
}

/// The rotary embedding of `[batch, heads, positions, width]` that pairs the halves of the width.
/// `cos` and `sin` get no gradient.
pub fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(rotary_emb::rope, x, cos, sin)
}

/// As [`rope`], but it pairs neighbouring elements.
pub fn rope_i(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(rotary_emb::rope_i, x, cos, sin)
}

/// As [`rope`], for an input of `[batch, positions, heads, width]`.
pub fn rope_thd(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(rotary_emb::rope_thd, x, cos, sin)
}

fn rotate(
    fused: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    x: &Tensor,
    cos: &Tensor,
    sin: &Tensor,
) -> Result<Tensor> {
    let (cos, sin) = (cos.detach(), sin.detach());
    let y = fused(&x.detach().contiguous()?, &cos, &sin)?;
    // The transpose of a rotation is the rotation by the opposite angle.
    node([x; 2], storage_of(&y)?, y.dims(), move |_, dy| {
        fused(&dy.contiguous()?, &cos, &sin.neg()?).map(Some)
    })
}

/// The mean of `-log softmax(scores)[target]`, in `f32`, where `targets` lacks the last dimension of
/// `scores`. It makes one pass over the scores and keeps one tensor of their size, where candle's needs
/// several of each. For a language model, [`head_loss`](super::head_loss) keeps none.
pub fn cross_entropy(scores: &Tensor, targets: &Tensor) -> Result<Tensor> {
    if scores.dims().split_last().is_none_or(|(_, leading)| leading != targets.dims()) {
        bail!(
            "scores of shape {:?} do not fit targets of shape {:?}",
            scores.dims(),
            targets.dims()
        );
    }
    let matrix = bridge::matrix(scores)?;
    let loss = Loss::cross_entropy(&matrix, &bridge::tokens(targets, matrix.device())?)?;
    let (device, shape, dtype) = (scores.device().clone(), scores.shape().clone(), scores.dtype());
    let copy = move |matrix: &Matrix| {
        bridge::copy_as(&device, matrix.view(), matrix.dtype())
            .map(|it| bridge::tensor(it, &matrix.shape()))
    };
    let value = copy(&loss.row_losses)?.to_dtype(DType::F64)?.sum_all()?.to_dtype(DType::F32)?;
    node([scores; 2], storage_of(&value)?, &[], move |_, weight| {
        // The weight stays on the device, where reading it would make the host wait.
        copy(loss.gradient())?.broadcast_mul(weight)?.reshape(&shape)?.to_dtype(dtype).map(Some)
    })
}

//! Operations that pick or place elements, built on `gather` and `index_select`, whose backward is right.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor, bail};

use crate::candle::node::{node, storage_of};

/// The largest elements along `dim`. Of several equal ones, only one gets the gradient.
pub fn max_keepdim(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "max")?;
    x.contiguous()?.gather(&x.argmax_keepdim(dim)?, dim)
}

/// The smallest elements along `dim`. Of several equal ones, only one gets the gradient.
pub fn min_keepdim(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "min")?;
    x.contiguous()?.gather(&x.argmin_keepdim(dim)?, dim)
}

/// As [`max_keepdim`], with `dim` removed from the shape.
pub fn max(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "max")?;
    max_keepdim(x, dim)?.squeeze(dim)
}

/// As [`min_keepdim`], with `dim` removed from the shape.
pub fn min(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "min")?;
    min_keepdim(x, dim)?.squeeze(dim)
}

/// As [`Tensor::scatter`], which gives a gradient even to the elements that were overwritten.
pub fn scatter(x: &Tensor, indexes: &Tensor, source: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "scatter")?;
    let (len, added) = (x.dim(dim)?, source.dim(dim)?);
    // Scattering positions tells, for each element of the result, where it lies in `x` and `source` joined.
    let positions = |first: usize, like: &Tensor| {
        let mut shape = vec![1; like.rank()];
        shape[dim] = like.dim(dim)?;
        let line = Tensor::arange(first as u32, (first + shape[dim]) as u32, like.device())?;
        line.reshape(shape)?.broadcast_as(like.shape())?.contiguous()
    };
    if u32::try_from(len + added).is_err() {
        bail!("cannot scatter {added} elements into {len}: together they are 2^32 or more");
    }
    let origins = positions(0, x)?.scatter(indexes, &positions(len, source)?, dim)?;
    Tensor::cat(&[x, source], dim)?.contiguous()?.gather(&origins, dim)
}

/// As [`Tensor::scatter_add`], which gives no gradient to the elements of `x` that were added to.
pub fn scatter_add(x: &Tensor, indexes: &Tensor, source: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let (dim, indexes) = (dim.to_index(x.shape(), "scatter-add")?, indexes.contiguous()?);
    let sums = x.zeros_like()?.scatter_add(&indexes, &source.detach().contiguous()?, dim)?;
    x + node([source; 2], storage_of(&sums)?, sums.dims(), move |_, dy| {
        dy.contiguous()?.gather(&indexes, dim).map(Some)
    })?
}

/// As [`Tensor::unfold`], whose backward takes it for a reshape. The result is a copy, not a view.
pub fn unfold(x: &Tensor, dim: impl Dim, size: usize, step: usize) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "unfold")?;
    let len = x.dim(dim)?;
    if size > len || step == 0 {
        bail!("cannot take windows of {size} with a step of {step} from {len} elements");
    }
    let windows = (len - size) / step + 1;
    let positions = (0..windows).flat_map(|window| window * step..window * step + size);
    let picked = select(x, dim, positions)?;
    let split = [&x.dims()[..dim], &[windows, size], &x.dims()[dim + 1..]].concat();
    let window_last = Vec::from_iter((0..=dim).chain(dim + 2..split.len()).chain([dim + 1]));
    picked.reshape(split)?.permute(window_last)
}

/// The slices of `x` at these positions along `dim`.
pub(super) fn select(
    x: &Tensor,
    dim: usize,
    positions: impl Iterator<Item = usize>,
) -> Result<Tensor> {
    let positions = Tensor::from_iter(positions.map(|position| position as i64), x.device())?;
    x.contiguous()?.index_select(&positions, dim)
}

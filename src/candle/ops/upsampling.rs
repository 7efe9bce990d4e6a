//! Resizing signals and images.

use candle_core::{DType, Result, Tensor, bail};

use super::indexing::select;
use crate::candle::node::{node, storage_of};

/// As [`Tensor::upsample_nearest1d`], which is also called `interpolate1d`. Its backward discards the
/// gradient from other uses of `x`, and fails unless the factor is whole.
pub fn upsample_nearest1d(x: &Tensor, len: usize) -> Result<Tensor> {
    x.dims3()?;
    nearest(x, 2, len)
}

/// As [`Tensor::upsample_nearest2d`], which is also called `interpolate2d`. Its backward discards the
/// gradient from other uses of `x`, such as a skip connection, and fails unless both sides grow by the
/// same whole factor.
pub fn upsample_nearest2d(x: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    x.dims4()?;
    nearest(&nearest(x, 3, width)?, 2, height)
}

fn nearest(x: &Tensor, dim: usize, new_len: usize) -> Result<Tensor> {
    let Some(last) = x.dim(dim)?.checked_sub(1) else {
        bail!("cannot upsample dimension {dim} of shape {:?}, which is empty", x.dims())
    };
    // This rounds as candle does.
    let scale = (last + 1) as f64 / new_len as f64;
    select(x, dim, (0..new_len).map(|at| last.min((at as f64 * scale) as usize)))
}

/// As [`Tensor::upsample_bilinear2d`], whose backward is an error.
pub fn upsample_bilinear2d(
    x: &Tensor,
    height: usize,
    width: usize,
    align_corners: bool,
) -> Result<Tensor> {
    let y = x.detach().upsample_bilinear2d(height, width, align_corners)?;
    with_bilinear_backward(x, &y, [height, width], |columns, len| {
        columns.upsample_bilinear2d(len, 1, align_corners)
    })
}

/// As [`Tensor::upsample_bilinear2d_with_scale`], whose backward is an error.
pub fn upsample_bilinear2d_with_scale(
    x: &Tensor,
    height_scale: f64,
    width_scale: f64,
    align_corners: bool,
) -> Result<Tensor> {
    let y = x.detach().upsample_bilinear2d_with_scale(height_scale, width_scale, align_corners)?;
    with_bilinear_backward(x, &y, [height_scale, width_scale], |columns, scale| {
        // The width must change too: candle returns its input if neither side does, whatever the scale.
        columns.upsample_bilinear2d_with_scale(scale, 2.0, align_corners)?.narrow(3, 0, 1)
    })
}

/// Makes `y`, the bilinear resizing of `x`, differentiable. `resize_columns` resizes the height of
/// images that are one pixel wide, and `sides` has its argument for the height and for the width.
///
/// Resizing multiplies by one matrix along each side. Resizing the identity gives that matrix.
fn with_bilinear_backward<S>(
    x: &Tensor,
    y: &Tensor,
    sides: [S; 2],
    resize_columns: impl Fn(&Tensor, S) -> Result<Tensor>,
) -> Result<Tensor> {
    if y.dims() == x.dims() {
        return Ok(x.clone());
    }
    // [old length, new length]
    let matrix = |len: usize, side: S| {
        let identity = Tensor::eye(len, DType::F32, x.device())?.reshape((1, len, len, 1))?;
        resize_columns(&identity, side)?.squeeze(3)?.squeeze(0)?.contiguous()?.to_dtype(x.dtype())
    };
    let [height, width] = sides;
    let (vertical, horizontal) = (matrix(x.dim(2)?, height)?, matrix(x.dim(3)?, width)?);
    node([x; 2], storage_of(y)?, y.dims(), move |_, dy| {
        vertical.broadcast_matmul(&dy.broadcast_matmul(&horizontal.t()?)?).map(Some)
    })
}

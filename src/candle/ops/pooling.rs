//! Pooling of `[batch, channels, height, width]`, as a reduction over each window's elements.

use candle_core::{Result, Tensor, ToUsize2};

use super::{even_if_empty, max, unfold};

/// As [`Tensor::max_pool2d`], whose gradient is too small by the area of the window. Of several equal
/// elements in a window, only one gets the gradient.
pub fn max_pool2d(x: &Tensor, size: impl ToUsize2) -> Result<Tensor> {
    let size = size.to_usize2();
    max_pool2d_with_stride(x, size, size)
}

/// As [`Tensor::max_pool2d_with_stride`], whose backward fails unless the stride is the window's size.
pub fn max_pool2d_with_stride<T: ToUsize2>(x: &Tensor, size: T, stride: T) -> Result<Tensor> {
    even_if_empty(x, |x| max(&windows(x, size.to_usize2(), stride.to_usize2())?, 4))
}

/// As [`Tensor::avg_pool2d`], whose gradient is wrong when the window's size does not divide the image's.
pub fn avg_pool2d(x: &Tensor, size: impl ToUsize2) -> Result<Tensor> {
    let size = size.to_usize2();
    avg_pool2d_with_stride(x, size, size)
}

/// As [`Tensor::avg_pool2d_with_stride`], whose backward fails unless the stride is the window's size.
pub fn avg_pool2d_with_stride<T: ToUsize2>(x: &Tensor, size: T, stride: T) -> Result<Tensor> {
    windows(x, size.to_usize2(), stride.to_usize2())?.mean(4)
}

/// `[batch, channels, rows of windows, columns of windows, elements of a window]`
fn windows(x: &Tensor, size: (usize, usize), stride: (usize, usize)) -> Result<Tensor> {
    x.dims4()?;
    unfold(&unfold(x, 2, size.0, stride.0)?, 3, size.1, stride.1)?.flatten_from(4)
}

//! The matrix product and convolutions, each reduced to a case that candle gets right.

use candle_core::{Result, Tensor, bail};

use super::even_if_empty;

/// As [`Tensor::matmul`], whose result is wrong on the CPU when `left` is a batch of transposed matrices
/// and `right` is one matrix broadcast over that batch. `candle_nn::Linear` makes that product for a
/// transposed input.
pub fn matmul(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    left.contiguous()?.matmul(right)
}

/// As [`Tensor::conv1d`], whose gradients are wrong on the CPU when a batch has several samples.
pub fn conv1d(
    x: &Tensor,
    kernel: &Tensor,
    padding: usize,
    stride: usize,
    dilation: usize,
    groups: usize,
) -> Result<Tensor> {
    x.dims3().and(kernel.dims3())?;
    let image = x.pad_with_zeros(2, padding, padding)?.unsqueeze(2)?;
    conv2d(&image, &kernel.unsqueeze(2)?, 0, stride, dilation, groups)?.squeeze(2)
}

/// As [`Tensor::conv2d`], whose backward fails when the stride leaves different numbers of rows and of
/// columns unused.
pub fn conv2d(
    x: &Tensor,
    kernel: &Tensor,
    padding: usize,
    stride: usize,
    dilation: usize,
    groups: usize,
) -> Result<Tensor> {
    x.dims4().and(kernel.dims4())?;
    expect_positive(kernel, stride, dilation, groups)?;
    // Pads, and then cuts off what no window covers.
    let mut covered = x.clone();
    for dim in [2, 3] {
        let window = dilation * (kernel.dim(dim)? - 1) + 1;
        let len = x.dim(dim)? + 2 * padding;
        if window > len {
            bail!(
                "a kernel of shape {:?} with dilation {dilation} does not fit an input of shape {:?} with padding {padding}",
                kernel.dims(),
                x.dims()
            );
        }
        let padded = covered.pad_with_zeros(dim, padding, padding)?;
        covered = padded.narrow(dim, 0, len - (len - window) % stride)?;
    }
    even_if_empty(&covered, |x| x.conv2d(kernel, 0, stride, dilation, groups))
}

/// As [`Tensor::conv_transpose1d`], whose backward is an error. On the CPU its result is wrong too, for
/// several samples with no padding and no dilation.
pub fn conv_transpose1d(
    x: &Tensor,
    kernel: &Tensor,
    padding: usize,
    output_padding: usize,
    stride: usize,
    dilation: usize,
    groups: usize,
) -> Result<Tensor> {
    let ((_, channels, _), (kernel_channels, _, _)) = (x.dims3()?, kernel.dims3()?);
    expect_positive(kernel, stride, dilation, groups)?;
    if channels != kernel_channels || !channels.is_multiple_of(groups) {
        bail!(
            "an input of {channels} channels does not fit a kernel for {kernel_channels} in {groups} groups"
        );
    }
    let uncropped = even_if_empty(x, |x| {
        let mut outputs = Vec::new();
        for (x, kernel) in x.chunk(groups, 1)?.iter().zip(kernel.chunk(groups, 0)?) {
            let image =
                x.unsqueeze(2)?.conv_transpose2d(&kernel.unsqueeze(2)?, 0, 0, stride, dilation)?;
            outputs.push(image.squeeze(2)?);
        }
        Tensor::cat(&outputs, 1)?.pad_with_zeros(2, 0, output_padding)
    })?;
    let Some(len) = uncropped.dim(2)?.checked_sub(2 * padding) else {
        bail!("a padding of {padding} is more than half of the output, {:?}", uncropped.dims())
    };
    uncropped.narrow(2, padding, len)
}

fn expect_positive(kernel: &Tensor, stride: usize, dilation: usize, groups: usize) -> Result<()> {
    if [kernel.elem_count(), stride, dilation, groups].contains(&0) {
        bail!(
            "a convolution cannot have a kernel of shape {:?}, stride {stride}, dilation {dilation} and {groups} groups; none may be 0",
            kernel.dims()
        );
    }
    Ok(())
}

//! Replacements for those of candle's operations whose backward is missing, wrong or an error.
//!
//! Each takes the arguments of its namesake in candle, with a method's receiver first.
//! As of candle 0.11, use:
//!
//! | Because candle's backward | These |
//! |---|---|
//! | passes no gradient on, and reports nothing | [`rms_norm`], [`layer_norm`], [`softmax_last_dim`], [`rope`], [`rope_i`], [`rope_thd`] |
//! | gives wrong numbers, at least for some shapes | [`conv1d`], [`max_pool2d`], [`avg_pool2d`], [`upsample_nearest1d`], [`upsample_nearest2d`], [`scatter`], [`scatter_add`], [`unfold`] |
//! | counts the gradient once for each tied element | [`max`], [`min`], [`max_keepdim`], [`min_keepdim`] |
//! | gives NaN for inputs above 88 | [`mish`], [`selu`] |
//! | fails, at least for some shapes | [`conv2d`], [`conv_transpose1d`], [`max_pool2d_with_stride`], [`avg_pool2d_with_stride`], [`upsample_bilinear2d`], [`upsample_bilinear2d_with_scale`] |
//!
//! On the CPU, even the result of candle's [`matmul`] and [`conv_transpose1d`] is wrong in some cases.
//! [`cross_entropy`] is here only because it is faster than candle's.
//!
//! [`attention`], [`swiglu`], [`head_loss`] and the two norms run the kernels of [`nn`](crate::nn), on the tensors' own memory.
//! [`all_gather`], [`reduce_scatter`] and [`all_reduce`] are collectives that have a backward.

mod activation;
mod collectives;
mod fused;
mod head;
mod indexing;
mod pooling;
mod products;
mod transformer;
mod upsampling;

use candle_core::{Result, Tensor};

pub use self::activation::{mish, selu};
pub use self::collectives::{all_gather, all_reduce, reduce_scatter};
pub use self::fused::{cross_entropy, rope, rope_i, rope_thd, softmax_last_dim};
pub use self::head::head_loss;
pub use self::indexing::{max, max_keepdim, min, min_keepdim, scatter, scatter_add, unfold};
pub use self::pooling::{avg_pool2d, avg_pool2d_with_stride, max_pool2d, max_pool2d_with_stride};
pub use self::products::{conv_transpose1d, conv1d, conv2d, matmul};
pub use self::transformer::{attention, layer_norm, rms_norm, swiglu};
pub use self::upsampling::{
    upsample_bilinear2d, upsample_bilinear2d_with_scale, upsample_nearest1d, upsample_nearest2d,
};

/// Applies `operation` to a batch, which may be empty as a rank's share can be. Some of candle's kernels
/// fail or panic on an empty batch, so they get one sample of zeros, whose result is dropped.
fn even_if_empty(
    batch: &Tensor,
    operation: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    match batch.dim(0)? {
        0 => operation(&batch.pad_with_zeros(0, 0, 1)?)?.narrow(0, 0, 0),
        _ => operation(batch),
    }
}

//! Activations whose `exp` overflows in candle, which leaves the result right and makes the gradient NaN.

use candle_core::{Result, Tensor};

/// `x tanh(softplus(x))`, with a finite gradient for large `x`.
pub fn mish(x: &Tensor) -> Result<Tensor> {
    // From 20 on, the tanh is 1 even in f64.
    x * (x.minimum(20.0)?.exp()? + 1.0)?.log()?.tanh()?
}

/// The scaled exponential linear unit, with a finite gradient for large `x`.
pub fn selu(x: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    x.gt(0.0)?.where_cond(x, &x.minimum(1.0)?.exp()?.affine(alpha.into(), (-alpha).into())?)?
        * f64::from(gamma)
}

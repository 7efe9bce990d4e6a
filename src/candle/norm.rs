//! Normalisation layers that have a backward.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use super::ops;

/// Replaces `candle_nn::RmsNorm`, which has no backward.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Tensor,
    eps: f32,
}

impl RmsNorm {
    /// As `candle_nn::rms_norm`.
    pub fn new(size: usize, eps: f64, builder: VarBuilder<'_>) -> Result<Self> {
        Ok(Self {
            weight: builder.get_with_hints(size, "weight", Init::Const(1.0))?,
            eps: eps as f32,
        })
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::rms_norm(x, &self.weight, self.eps)
    }
}

/// Replaces `candle_nn::LayerNorm`, which has no backward.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
    eps: f32,
}

impl LayerNorm {
    /// As `candle_nn::layer_norm`.
    pub fn new(size: usize, eps: f64, builder: VarBuilder<'_>) -> Result<Self> {
        let weight = builder.get_with_hints(size, "weight", Init::Const(1.0))?;
        Ok(Self {
            weight,
            bias: builder.get_with_hints(size, "bias", Init::Const(0.0))?,
            eps: eps as f32,
        })
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::layer_norm(x, &self.weight, &self.bias, self.eps)
    }
}

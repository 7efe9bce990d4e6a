//! Llama, under the names that `transformers` gives its weights. Every operation here has a backward.

use devicemesh::candle::candle_core::{DType, Module, Result, Tensor};
use devicemesh::candle::candle_nn::VarBuilder;
use devicemesh::candle::{Block, Blueprint, Embedding, Linear, RmsNorm, Trainer, ops};
use devicemesh::model::Units;

use crate::config::Config;

pub struct Llama {
    config: Config,
    embedding: Block<Embedding>,
    layers: Vec<Block<Layer>>,
    head: Block<(RmsNorm, Linear)>,
}

/// What all layers need to know about the positions of a window.
pub struct Positions {
    cos: Tensor,
    sin: Tensor,
    /// Zero where the row's position may see the column's, and minus infinity elsewhere.
    mask: Tensor,
}

impl Llama {
    pub fn describe(config: Config) -> Result<(Self, Units)> {
        let (Config { vocabulary, width, eps, .. }, mut blueprint) = (config, Blueprint::new());
        let table = "model.embed_tokens";
        let embedding = blueprint
            .block("embedding", move |vb| Embedding::new(vocabulary, width, vb.pp(table)))?;
        let layer = |index| {
            let name = format!("model.layers.{index}");
            blueprint.block(name.clone(), move |vb| Layer::new(config, vb.pp(&name)))
        };
        let layers = (0..config.layers).map(layer).collect::<Result<_>>()?;
        let head = blueprint.block("head", move |vb| {
            let weight = vb.pp(if config.tied { table } else { "lm_head" });
            Ok((
                RmsNorm::new(width, eps, vb.pp("model.norm"))?,
                Linear::no_bias(width, vocabulary, weight)?,
            ))
        })?;
        Ok((Self { config, embedding, layers, head }, blueprint.units()))
    }

    pub fn positions(&self, trainer: &Trainer, len: usize) -> Result<Positions> {
        let (device, dtype) = (trainer.device(), trainer.dtype());
        let positions =
            Tensor::arange(0, len as u32, device)?.to_dtype(DType::F32)?.unsqueeze(1)?;
        let angles =
            positions.broadcast_mul(&Tensor::from_iter(self.config.frequencies(), device)?)?;
        Ok(Positions {
            cos: angles.cos()?.to_dtype(dtype)?,
            sin: angles.sin()?.to_dtype(dtype)?,
            mask: Tensor::tril2(len, DType::F32, device)?.log()?,
        })
    }

    /// The mean loss of predicting `next` from `tokens`, which are both `[windows, positions]`.
    pub fn loss(
        &self,
        trainer: &Trainer,
        positions: &Positions,
        tokens: &Tensor,
        next: &Tensor,
    ) -> Result<Tensor> {
        let mut x = trainer.forward(&self.embedding, tokens)?;
        if let Some(padding) = self.config.padding {
            // As in `transformers`, looking up the padding token gives its row no gradient.
            let is_padding = tokens.eq(padding)?.unsqueeze(2)?.broadcast_as(x.shape())?;
            x = is_padding.where_cond(&x.detach(), &x)?;
        }
        let Positions { cos, sin, mask } = positions;
        for layer in &self.layers {
            x = trainer.run(layer, [&x, cos, sin, mask], Layer::forward)?;
        }
        // The scores are the largest tensor. With the loss inside the block, they are not copied out of it.
        trainer.run(&self.head, [&x, next], |(norm, head), [x, next]| {
            ops::cross_entropy(&x.apply(norm)?.apply(head)?, next)
        })
    }
}

struct Layer {
    attention_norm: RmsNorm,
    attention: Attention,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn new(config: Config, vb: VarBuilder<'_>) -> Result<Self> {
        let Config { width, mlp_width, eps, mlp_bias, .. } = config;
        Ok(Self {
            attention_norm: RmsNorm::new(width, eps, vb.pp("input_layernorm"))?,
            attention: Attention::new(config, vb.pp("self_attn"))?,
            mlp_norm: RmsNorm::new(width, eps, vb.pp("post_attention_layernorm"))?,
            gate: linear(width, mlp_width, mlp_bias, vb.pp("mlp.gate_proj"))?,
            up: linear(width, mlp_width, mlp_bias, vb.pp("mlp.up_proj"))?,
            down: linear(mlp_width, width, mlp_bias, vb.pp("mlp.down_proj"))?,
        })
    }

    fn forward(&self, [x, cos, sin, mask]: &[Tensor; 4]) -> Result<Tensor> {
        let x = (x + self.attention.forward(&x.apply(&self.attention_norm)?, cos, sin, mask)?)?;
        let normed = x.apply(&self.mlp_norm)?;
        x + self.down.forward(&(normed.apply(&self.gate)?.silu()? * normed.apply(&self.up)?)?)?
    }
}

struct Attention {
    config: Config,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
}

impl Attention {
    fn new(config: Config, vb: VarBuilder<'_>) -> Result<Self> {
        let Config { width, heads, key_heads, head_width, attention_bias: bias, .. } = config;
        Ok(Self {
            config,
            query: linear(width, heads * head_width, bias, vb.pp("q_proj"))?,
            key: linear(width, key_heads * head_width, bias, vb.pp("k_proj"))?,
            value: linear(width, key_heads * head_width, bias, vb.pp("v_proj"))?,
            output: linear(heads * head_width, width, bias, vb.pp("o_proj"))?,
        })
    }

    fn forward(&self, x: &Tensor, cos: &Tensor, sin: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (Config { heads, key_heads, head_width, .. }, (windows, len, _)) =
            (self.config, x.dims3()?);
        // [windows, heads, len, head_width]
        let split =
            |layer| x.apply(layer)?.reshape((windows, len, (), head_width))?.transpose(1, 2);
        let query = (ops::rope(&split(&self.query)?, cos, sin)? / (head_width as f64).sqrt())?;
        let key = ops::rope(&split(&self.key)?, cos, sin)?;

        // The heads that share a key are stacked as rows, so that no key is repeated.
        let grouped = |x: Tensor| x.reshape((windows, key_heads, heads / key_heads * len, ()));
        let scores = grouped(query)?.matmul(&key.t()?)?.reshape((windows, heads, len, len))?;
        let weights = ops::softmax_last_dim(&scores.to_dtype(DType::F32)?.broadcast_add(mask)?)?;
        let mixed =
            grouped(weights.to_dtype(x.dtype())?)?.matmul(&split(&self.value)?.contiguous()?)?;
        let mixed = mixed.reshape((windows, heads, len, head_width))?.transpose(1, 2)?;
        mixed.reshape((windows, len, ()))?.apply(&self.output)
    }
}

fn linear(inputs: usize, outputs: usize, bias: bool, vb: VarBuilder<'_>) -> Result<Linear> {
    if bias { Linear::new(inputs, outputs, vb) } else { Linear::no_bias(inputs, outputs, vb) }
}

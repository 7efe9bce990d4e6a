//! The Llama family, under the names that `transformers` gives its weights. Every operation here has a backward.

use devicemesh::candle::candle_core::{DType, Device, Result, Tensor};
use devicemesh::candle::candle_nn::VarBuilder;
use devicemesh::candle::{Block, Blueprint, Embedding, Linear, RmsNorm, Trainer, ops};
use devicemesh::model::Units;
use devicemesh::models::{Architecture, LayerKind};
use devicemesh::nn::Sequences;

pub struct Llama {
    architecture: Architecture,
    embedding: Block<Embedding>,
    layers: Vec<Block<Layer>>,
    head: Block<(RmsNorm, Linear)>,
}

impl Llama {
    pub fn describe(architecture: &Architecture) -> Result<(Self, Units)> {
        let (&Architecture { vocabulary, width, eps, tied, .. }, mut blueprint) =
            (architecture, Blueprint::new());
        let table = "model.embed_tokens";
        let embedding = blueprint
            .block("embedding", move |vb| Embedding::new(vocabulary, width, vb.pp(table)))?;
        let layer = |(index, &kind)| {
            let (name, architecture) = (format!("model.layers.{index}"), architecture.clone());
            blueprint.block(name.clone(), move |vb| Layer::new(&architecture, kind, vb.pp(&name)))
        };
        let layers = architecture.layers.iter().enumerate().map(layer).collect::<Result<_>>()?;
        let head = blueprint.block("head", move |vb| {
            let weight = vb.pp(if tied { table } else { "lm_head" });
            Ok((
                RmsNorm::new(width, eps.into(), vb.pp("model.norm"))?,
                Linear::no_bias(width, vocabulary, weight)?,
            ))
        })?;
        Ok((
            Self { architecture: architecture.clone(), embedding, layers, head },
            blueprint.units(),
        ))
    }

    /// The cosines and sines of the rotary embedding, for `len` positions.
    pub fn angles(&self, trainer: &Trainer, len: usize) -> Result<[Tensor; 2]> {
        let (device, dtype) = (trainer.device(), trainer.dtype());
        let positions =
            Tensor::arange(0, len as u32, device)?.to_dtype(DType::F32)?.unsqueeze(1)?;
        let angles =
            positions.broadcast_mul(&Tensor::new(&*self.architecture.frequencies, device)?)?;
        Ok([angles.cos()?.to_dtype(dtype)?, angles.sin()?.to_dtype(dtype)?])
    }

    /// The loss of each of `len` predictions in each window of `len + 1` tokens.
    pub fn losses(
        &self,
        trainer: &Trainer,
        [cos, sin]: &[Tensor; 2],
        windows: &[u32],
        len: usize,
    ) -> Result<Tensor> {
        // The ids stay on the host, which checks their range and would otherwise wait for a GPU to give them back.
        let windows = Tensor::from_slice(windows, ((), len + 1), &Device::Cpu)?;
        let (tokens, next) = (windows.narrow(1, 0, len)?, windows.narrow(1, 1, len)?);
        let mut x = trainer.forward(&self.embedding, &tokens)?;
        if let Some(padding) = self.architecture.padding {
            // As in `transformers`, looking up the padding token gives its row no gradient.
            let is_padding = tokens.eq(padding)?.to_device(x.device())?.unsqueeze(2)?;
            x = is_padding.broadcast_as(x.shape())?.where_cond(&x.detach(), &x)?;
        }
        for layer in &self.layers {
            x = trainer.run(layer, [&x, cos, sin], Layer::forward)?;
        }
        trainer.run(&self.head, [&x, &next], |(norm, head), [x, next]| {
            ops::head_loss(head, &x.apply(norm)?, next, 0.0)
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
    fn new(architecture: &Architecture, kind: LayerKind, vb: VarBuilder<'_>) -> Result<Self> {
        let &Architecture { width, mlp_width, eps, mlp_bias, .. } = architecture;
        Ok(Self {
            attention_norm: RmsNorm::new(width, eps.into(), vb.pp("input_layernorm"))?,
            attention: Attention::new(architecture, kind, vb.pp("self_attn"))?,
            mlp_norm: RmsNorm::new(width, eps.into(), vb.pp("post_attention_layernorm"))?,
            gate: linear(width, mlp_width, mlp_bias, vb.pp("mlp.gate_proj"))?,
            up: linear(width, mlp_width, mlp_bias, vb.pp("mlp.up_proj"))?,
            down: linear(mlp_width, width, mlp_bias, vb.pp("mlp.down_proj"))?,
        })
    }

    fn forward(&self, [x, cos, sin]: &[Tensor; 3]) -> Result<Tensor> {
        let x = (x + self.attention.forward(&x.apply(&self.attention_norm)?, cos, sin)?)?;
        let normed = x.apply(&self.mlp_norm)?;
        x + ops::swiglu(&normed.apply(&self.gate)?, &normed.apply(&self.up)?)?.apply(&self.down)?
    }
}

struct Attention {
    kind: LayerKind,
    head_width: usize,
    query: (Linear, Option<RmsNorm>),
    key: (Linear, Option<RmsNorm>),
    value: Linear,
    output: Linear,
}

impl Attention {
    fn new(architecture: &Architecture, kind: LayerKind, vb: VarBuilder<'_>) -> Result<Self> {
        let &Architecture {
            width,
            heads,
            key_heads,
            head_width,
            eps,
            qkv_bias,
            qk_norm,
            output_bias,
            ..
        } = architecture;
        let norm =
            |name| qk_norm.then(|| RmsNorm::new(head_width, eps.into(), vb.pp(name))).transpose();
        Ok(Self {
            kind,
            head_width,
            query: (linear(width, heads * head_width, qkv_bias, vb.pp("q_proj"))?, norm("q_norm")?),
            key: (
                linear(width, key_heads * head_width, qkv_bias, vb.pp("k_proj"))?,
                norm("k_norm")?,
            ),
            value: linear(width, key_heads * head_width, qkv_bias, vb.pp("v_proj"))?,
            output: linear(heads * head_width, width, output_bias, vb.pp("o_proj"))?,
        })
    }

    fn forward(&self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let (windows, len, _) = x.dims3()?;
        let heads = |layer| x.apply(layer)?.reshape((windows, len, (), self.head_width));
        let placed = |layer, norm: &Option<RmsNorm>| {
            let heads = heads(layer)?.apply(&norm.as_ref())?;
            if self.kind.rotates { ops::rope_thd(&heads, cos, sin) } else { Ok(heads) }
        };
        let (query, key) =
            (placed(&self.query.0, &self.query.1)?, placed(&self.key.0, &self.key.1)?);
        let sequences = Sequences::new(vec![len; windows])?;
        let mixed =
            ops::attention([&query, &key, &heads(&self.value)?], self.kind.attention, &sequences)?;
        mixed.reshape((windows, len, ()))?.apply(&self.output)
    }
}

fn linear(inputs: usize, outputs: usize, bias: bool, vb: VarBuilder<'_>) -> Result<Linear> {
    if bias { Linear::new(inputs, outputs, vb) } else { Linear::no_bias(inputs, outputs, vb) }
}

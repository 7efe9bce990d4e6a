//! The whole decoder: an embedding, the layers, a norm and the head.

use super::layer::{Activations, Layer, Positions};
use super::{Architecture, DecoderConfig, PackedBatch};
use crate::device::{DType, DeviceKind};
use crate::error::{Result, ensure};
use crate::mesh::DeviceMesh;
use crate::model::{DataParallel, Init, Params, UnitId, Units};
use crate::nn::{
    Embedding, HeadLoss, Linear, Matrix, Randomness, RmsNorm, Sequences, Targets, TokenLosses,
    Tokens, most_scored_rows,
};

/// The dimensions of a mesh that would split the model or its sequences, and not the batch.
const SPLITTING_DIMENSIONS: [&str; 3] = ["tp", "pp", "cp"];

/// A language model of the Llama family. It holds the ids of its parameters, and a strategy holds their values.
///
/// It computes in the strategy's `param_dtype`. The embedding, each layer and the head are a unit each. Under HSDP all
/// its calls are collectives, so a rank with no data passes an empty batch.
#[derive(Clone, Debug)]
pub struct Decoder {
    pub(super) architecture: Architecture,
    embedding_unit: UnitId,
    embedding: Embedding,
    pub(super) layers: Vec<Layer>,
    /// The unit of the last norm, and the embedding's if the head is tied to it.
    pub(super) head_units: Vec<UnitId>,
    pub(super) norm: RmsNorm,
    pub(super) head: Linear,
    recomputed_layers: usize,
    pub(super) has_dropout: bool,
}

/// What a layer leaves for its backward.
#[expect(clippy::large_enum_variant, reason = "a model has few layers")]
enum Kept {
    All(Activations),
    Input(Matrix),
}

/// A batch on the device.
struct Uploaded {
    tokens: Tokens,
    targets: Targets,
    positions: Positions,
}

impl Decoder {
    /// The decoder, and its parameters for a strategy on `mesh`. They start as those of `transformers` do: matrices are
    /// normal, biases and the padding's row are zeros, and norms are ones.
    pub fn new(mesh: &DeviceMesh, config: &DecoderConfig) -> Result<(Self, Units)> {
        for name in SPLITTING_DIMENSIONS {
            let size = mesh.dim_size(name).unwrap_or(1);
            ensure!(
                size == 1,
                "the decoder cannot be split over the {size} ranks of dimension {name:?}"
            );
        }
        let architecture @ Architecture { vocabulary, width, eps, .. } = config.architecture();
        let (mut units, normal) = (Units::new(), Init::Normal { std: architecture.init_std });

        let embedding_unit = units.add_unit("embedding");
        let embedding = Embedding::new(
            &mut units,
            embedding_unit,
            "model.embed_tokens",
            [*vocabulary, *width],
            normal,
        );
        let embedding = match architecture.padding {
            Some(token) => embedding.with_padding(&mut units, token)?,
            None => embedding,
        };
        let layer = |(index, &kind)| {
            Layer::new(&mut units, &format!("model.layers.{index}"), architecture, kind)
        };
        let layers = architecture.layers.iter().enumerate().map(layer).collect();
        let unit = units.add_unit("head");
        let norm = RmsNorm::new(&mut units, unit, "model.norm", *width, *eps);
        let (head, head_units) = match architecture.tied {
            true => (embedding.head(), vec![unit, embedding_unit]),
            false => (
                Linear::with_init(&mut units, unit, "lm_head", [*width, *vocabulary], normal, None),
                vec![unit],
            ),
        };
        let architecture = architecture.clone();
        let decoder = Self {
            architecture,
            embedding_unit,
            embedding,
            layers,
            head_units,
            norm,
            head,
            recomputed_layers: 0,
            has_dropout: false,
        };
        Ok((decoder, units))
    }

    /// Has the first `layers` layers keep only their input, and compute their activations again in backward. For all
    /// layers, pass `usize::MAX`. It changes no result.
    #[must_use]
    pub fn recompute(self, layers: usize) -> Self {
        Self { recomputed_layers: layers, ..self }
    }

    /// About the most bytes that [`learn`](Self::learn) needs for a batch of so many tokens, beside the model's own.
    pub fn activation_bytes(&self, tokens: usize, dtype: DType, device: DeviceKind) -> usize {
        let Architecture {
            vocabulary,
            width,
            mlp_width,
            heads,
            key_heads,
            head_width,
            qk_norm,
            ..
        } = self.architecture;
        let normed_heads = if qk_norm { heads + key_heads } else { 0 };
        let kept =
            2 * width + (2 * (heads + key_heads) + normed_heads) * head_width + 2 * mlp_width;
        let recomputed = self.recomputed_layers.min(self.layers.len());
        // One layer's backward takes about twice what a layer keeps.
        let values = (self.layers.len() - recomputed + 2) * kept + recomputed * width;
        let scores = tokens.min(most_scored_rows(device)) * vocabulary * size_of::<f32>();
        tokens.saturating_mul(values * dtype.size()).saturating_add(scores)
    }

    /// Forward and backward of one microbatch. It [counts](DataParallel::count_samples) the trained tokens, so the
    /// strategy's config needs `divide_by_count`, and a step follows the mean loss over those of all ranks.
    ///
    /// It returns the losses that this rank has computed. Their sum over the mesh is that of all ranks' batches.
    pub fn learn(&self, model: &impl DataParallel, batch: &PackedBatch) -> Result<TokenLosses> {
        let Uploaded { tokens, targets, mut positions } = self.upload(model, batch)?;
        if self.has_dropout {
            positions.randomness =
                Some(Randomness::new(model, &positions.sequences, &batch.numbers)?);
        }
        model.count_samples(targets.count())?;

        let trains_embedding = model.units().param(self.embedding.weight())?.is_trainable();
        let mut x =
            model.forward(self.embedding_unit, |params| self.embed(model, params, &tokens))?;
        let mut kept = Vec::with_capacity(self.layers.len());
        for (index, layer) in self.layers.iter().enumerate() {
            x = model.forward(layer.unit, |params| {
                let activations = layer.activations(params, x, &positions, None)?;
                let y = layer.result(params, &activations, &positions);
                kept.push(if index < self.recomputed_layers {
                    Kept::Input(activations.x)
                } else {
                    Kept::All(activations)
                });
                y
            })?;
        }
        let normed = model.forward(&self.head_units, |params| self.norm.forward(params, &x))?;

        let (losses, mut dy) = model.backward(&self.head_units, |params, grads| {
            let (losses, d_normed) =
                HeadLoss::new(self.head).backward(params, grads, &normed, &targets)?;
            Ok((losses, self.norm.backward(params, grads, &x, &d_normed)?))
        })?;
        for (layer, kept) in self.layers.iter().zip(kept).rev() {
            dy = model.backward(layer.unit, |params, grads| {
                let activations = match kept {
                    Kept::All(activations) => activations,
                    Kept::Input(x) => layer.activations(params, x, &positions, None)?,
                };
                layer.backward(params, grads, activations, &positions, &dy)
            })?;
        }
        if trains_embedding {
            model.backward(self.embedding_unit, |_, grads| {
                self.embedding.backward(grads, &tokens, &dy)
            })?;
        }
        Ok(losses)
    }

    /// The losses alone. It keeps no activations.
    pub fn evaluate(&self, model: &impl DataParallel, batch: &PackedBatch) -> Result<TokenLosses> {
        let Uploaded { tokens, targets, positions } = self.upload(model, batch)?;
        let mut x = self.embed_to_evaluate(model, &tokens)?;
        for layer in &self.layers {
            x = model.evaluate(layer.unit, |params| {
                layer.result(params, &layer.activations(params, x, &positions, None)?, &positions)
            })?;
        }
        model.evaluate(&self.head_units, |params| {
            HeadLoss::new(self.head).forward(params, &self.norm.forward(params, &x)?, &targets)
        })
    }

    pub(super) fn embed_to_evaluate(
        &self,
        model: &impl DataParallel,
        tokens: &Tokens,
    ) -> Result<Matrix> {
        model.evaluate(self.embedding_unit, |params| self.embed(model, params, tokens))
    }

    fn embed(&self, model: &dyn DataParallel, params: &Params, tokens: &Tokens) -> Result<Matrix> {
        self.embedding.forward_as(params, tokens, model.engine().param_dtype())
    }

    /// Refuses a bad token before any unit is entered, so that the step can go on without this batch.
    fn upload(&self, model: &dyn DataParallel, batch: &PackedBatch) -> Result<Uploaded> {
        self.expect_known(batch.inputs.iter().chain(batch.targets.iter().flatten()))?;
        let (device, sequences) =
            (model.mesh().device(), Sequences::new(batch.lengths.iter().copied())?);
        Ok(Uploaded {
            tokens: Tokens::new(device, batch.inputs.iter().copied())?,
            targets: Targets::new(device, batch.targets.iter().copied())?,
            positions: Positions::new(device, &self.architecture, sequences)?,
        })
    }

    pub(super) fn expect_known<'a>(&self, tokens: impl IntoIterator<Item = &'a u32>) -> Result<()> {
        let (largest, count) =
            (tokens.into_iter().max().copied().unwrap_or(0), self.architecture.vocabulary);
        ensure!(
            (largest as usize) < count,
            "there is no token {largest} among the model's {count}"
        );
        Ok(())
    }
}

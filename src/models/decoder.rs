//! The whole decoder: an embedding, the layers, a norm and the head.

use super::layer::Layer;
use super::passes::Microbatches;
use super::{Architecture, DecoderConfig, PackedBatch, Partition, Staging};
use crate::error::{Result, ensure};
use crate::mesh::{DeviceMesh, Parallelism};
use crate::model::{DataParallel, Init, UnitId, Units};
use crate::nn::{ContextParallel, Embedding, Linear, RmsNorm, TensorParallel, TokenLosses};
use crate::pipeline::Pipeline;

/// A language model of the Llama family. It holds the ids of its parameters, and a strategy holds their values.
///
/// It takes any mesh. It has stages over `"pp"`, splits its matrices over `"tp"`, and spreads each sequence's tokens
/// over `"cp"`. Ranks that differ only along those dimensions pass the same batches.
///
/// It computes in the strategy's `param_dtype`. The embedding, each layer and the head are a unit each. Under HSDP all
/// its calls are collectives, so a rank with no data passes an empty batch.
#[derive(Clone, Debug)]
pub struct Decoder {
    pub(super) architecture: Architecture,
    pub(super) mesh: DeviceMesh,
    pub(super) partition: Partition,
    pub(super) pipeline: Pipeline,
    pub(super) tensor: TensorParallel,
    pub(super) context: ContextParallel,
    pub(super) embedding_unit: UnitId,
    pub(super) embedding: Embedding,
    pub(super) layers: Vec<Layer>,
    /// The unit of the last norm, and the embedding's if the head is tied to it.
    pub(super) head_units: Vec<UnitId>,
    pub(super) norm: RmsNorm,
    pub(super) head: Linear,
    pub(super) recomputed_layers: usize,
    pub(super) has_dropout: bool,
}

impl Decoder {
    /// The decoder, and its parameters for a strategy on `mesh`. They start as those of `transformers` do: matrices are
    /// normal, biases and the padding's row are zeros, and norms are ones.
    pub fn new(mesh: &DeviceMesh, config: &DecoderConfig) -> Result<(Self, Units)> {
        Self::staged(mesh, config, Staging::default())
    }

    /// As [`new`](Self::new), with a say in the stages of a pipeline.
    pub fn staged(
        mesh: &DeviceMesh,
        config: &DecoderConfig,
        staging: Staging,
    ) -> Result<(Self, Units)> {
        let architecture @ &Architecture { vocabulary, width, eps, .. } = config.architecture();
        let partition = Partition::new(architecture, Parallelism::of(mesh), staging)?;
        let (pipeline, tensor) =
            (Pipeline::new(mesh, staging.interleave)?, TensorParallel::new(mesh));
        let (mut units, normal) = (Units::new(), Init::Normal { std: architecture.init_std });

        let embedding_unit = units.add_unit("embedding");
        let embedding = Embedding::new(
            &mut units,
            embedding_unit,
            "model.embed_tokens",
            [vocabulary, width],
            normal,
        );
        let mut embedding = tensor.embedding(&mut units, embedding);
        if let Some(token) = architecture.padding {
            embedding = embedding.with_padding(&mut units, token)?;
        }
        pipeline.assign(&mut units, 0, embedding_unit);

        let mut layers = Vec::new();
        for (stage, indices) in partition.stages.iter().enumerate() {
            for index in indices.clone() {
                let layer = Layer::new(&mut units, architecture, index, &tensor)?;
                pipeline.assign(&mut units, stage, layer.unit);
                layers.push(layer);
            }
        }

        let unit = units.add_unit("head");
        let norm = RmsNorm::new(&mut units, unit, "model.norm", width, eps);
        let (head, head_units) = match architecture.tied {
            true => (embedding.head(), vec![unit, embedding_unit]),
            false => (
                Linear::with_init(&mut units, unit, "lm_head", [width, vocabulary], normal, None),
                vec![unit],
            ),
        };
        tensor.column(&mut units, head, 1);
        head_units
            .iter()
            .for_each(|&unit| pipeline.assign(&mut units, pipeline.stages() - 1, unit));

        let decoder = Self {
            architecture: architecture.clone(),
            mesh: mesh.clone(),
            partition,
            pipeline,
            tensor,
            context: ContextParallel::new(mesh, &mut units),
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

    /// Forward and backward of one microbatch. It [counts](DataParallel::count_samples) the trained tokens, so the
    /// strategy's config needs `divide_by_count`, and a step follows the mean loss over those of all ranks.
    ///
    /// It returns the losses that this rank has computed. Their sum over the mesh is that of all ranks' batches.
    pub fn learn(&self, model: &impl DataParallel, batch: &PackedBatch) -> Result<TokenLosses> {
        self.learn_microbatches(model, std::slice::from_ref(batch))
            .map(|mut losses| losses.remove(0))
    }

    /// As [`learn`](Self::learn), for all microbatches of a step, which may differ in size. A pipeline needs
    /// them at once, to keep its ranks busy. Gradients are reduced between replicas only after the last.
    pub fn learn_microbatches(
        &self,
        model: &impl DataParallel,
        batches: &[PackedBatch],
    ) -> Result<Vec<TokenLosses>> {
        let mut microbatches = Microbatches::new(self, model, batches, self.has_dropout)?;
        model.count_samples(microbatches.trained_tokens())?;
        self.pipeline.learn(model, &mut microbatches, batches.len())?;
        microbatches.into_losses()
    }

    /// The losses alone. It keeps no activations.
    pub fn evaluate(&self, model: &impl DataParallel, batch: &PackedBatch) -> Result<TokenLosses> {
        self.evaluate_microbatches(model, std::slice::from_ref(batch))
            .map(|mut losses| losses.remove(0))
    }

    /// As [`evaluate`](Self::evaluate), for several microbatches, which keep a pipeline's ranks busy.
    pub fn evaluate_microbatches(
        &self,
        model: &impl DataParallel,
        batches: &[PackedBatch],
    ) -> Result<Vec<TokenLosses>> {
        let mut microbatches = Microbatches::new(self, model, batches, false)?;
        self.pipeline.evaluate(model, &mut microbatches, batches.len())?;
        microbatches.into_losses()
    }

    pub(super) fn is_last(&self, stage: usize) -> bool {
        stage + 1 == self.pipeline.stages()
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

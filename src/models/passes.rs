//! Forward and backward of the decoder, one stage at a time. With no pipeline, the whole model is one stage.

use super::layer::Activations;
use super::positions::Positions;
use super::{Decoder, PackedBatch};
use crate::device::DType;
use crate::error::Result;
use crate::model::DataParallel;
use crate::nn::{HeadLoss, Matrix, Randomness, Sequences, Targets, TokenLosses, Tokens};
use crate::pipeline::{Stages, Task};

pub(super) struct Microbatches<'a, M> {
    decoder: &'a Decoder,
    model: &'a M,
    batches: Vec<Microbatch>,
}

/// This rank's tokens of a batch, on the device.
struct Microbatch {
    tokens: Tokens,
    targets: Targets,
    at: Positions,
    /// Of all those tokens, once the last stage has run here.
    losses: Option<TokenLosses>,
}

/// What a stage's forward leaves for its backward.
pub(super) struct Kept {
    layers: Vec<KeptLayer>,
    /// The input and the output of the last norm, in the last stage.
    head: Option<[Matrix; 2]>,
}

#[expect(clippy::large_enum_variant, reason = "a model has few layers")]
enum KeptLayer {
    All(Activations),
    Input(Matrix),
}

impl<'a, M: DataParallel> Microbatches<'a, M> {
    /// Refuses a bad token before any unit is entered, so that the step can go on without these batches.
    pub fn new(
        decoder: &'a Decoder,
        model: &'a M,
        batches: &[PackedBatch],
        has_dropout: bool,
    ) -> Result<Self> {
        let upload = |batch: &PackedBatch| {
            decoder.expect_known(batch.inputs.iter().chain(batch.targets.iter().flatten()))?;
            let (device, sequences) =
                (model.mesh().device(), Sequences::new(batch.lengths.iter().copied())?);
            let context = decoder.context.tokens(&sequences)?;
            let own = || context.own().iter().cloned().flatten();
            let tokens = Tokens::new(device, own().map(|row| batch.inputs[row]))?;
            let targets = Targets::new(device, own().map(|row| batch.targets[row]))?;
            let mut at =
                Positions::new(decoder, sequences.with_queries(context.own().to_vec())?, context)?;
            if has_dropout {
                at.randomness = Some(Randomness::new(model, &at.sequences, &batch.numbers)?);
            }
            Ok(Microbatch { tokens, targets, at, losses: None })
        };
        Ok(Self { decoder, model, batches: batches.iter().map(upload).collect::<Result<_>>()? })
    }

    pub fn trained_tokens(&self) -> usize {
        self.batches.iter().map(|batch| batch.targets.count()).sum()
    }

    /// All tensor-parallel ranks have the same losses, so each gives those of its own rows.
    pub fn into_losses(self) -> Result<Vec<TokenLosses>> {
        let own = |Microbatch { at, losses, .. }| match losses {
            Some(losses) if at.tensor.ranks() == 1 => Ok(losses),
            Some(TokenLosses(all)) => {
                all.rows(at.tensor.own().first().cloned().unwrap_or(0..0)).map(TokenLosses)
            }
            None => Matrix::zeros(self.model.mesh().device(), [0, 1]).map(TokenLosses),
        };
        self.batches.into_iter().map(own).collect()
    }

    /// Computes the losses, and returns the gradient of the last layer's output.
    fn head_backward(&mut self, microbatch: usize, [x, normed]: [Matrix; 2]) -> Result<Matrix> {
        let (decoder, Microbatch { targets, at, losses, .. }) =
            (self.decoder, &mut self.batches[microbatch]);
        self.model.backward(&decoder.head_units, |params, grads| {
            let normed = at.tensor.gather_owned(normed)?;
            let (all, d_normed) =
                HeadLoss::new(decoder.head).backward(params, grads, &normed, targets)?;
            *losses = Some(all);
            decoder.norm.backward(params, grads, &x, &at.tensor.reduce_scatter(d_normed)?)
        })
    }
}

impl<M: DataParallel> Stages for Microbatches<'_, M> {
    type Kept = Kept;

    fn input(&self, task: Task) -> Result<([usize; 2], DType)> {
        Ok(self.batches[task.microbatch].at.residual(self.decoder, self.model))
    }

    fn forward(&mut self, task: Task, input: Option<Matrix>) -> Result<(Option<Matrix>, Kept)> {
        let (decoder, model, Microbatch { tokens, at, .. }) =
            (self.decoder, self.model, &self.batches[task.microbatch]);
        let embed = || {
            model.forward(decoder.embedding_unit, |params| at.embed(decoder, model, params, tokens))
        };
        let (mut x, mut layers) = (input.map_or_else(embed, Ok)?, Vec::new());
        for index in decoder.partition.stages[task.stage].clone() {
            let layer = &decoder.layers[index];
            x = model.forward(layer.unit, |params| {
                let activations = layer.activations(params, x, at, None)?;
                let y = layer.result(params, &activations, at);
                layers.push(match index < decoder.recomputed_layers {
                    true => KeptLayer::Input(activations.x),
                    false => KeptLayer::All(activations),
                });
                y
            })?;
        }
        if !decoder.is_last(task.stage) {
            return Ok((Some(x), Kept { layers, head: None }));
        }
        let normed =
            model.forward(&decoder.head_units, |params| decoder.norm.forward(params, &x))?;
        Ok((None, Kept { layers, head: Some([x, normed]) }))
    }

    fn backward(
        &mut self,
        task: Task,
        kept: Kept,
        d_output: Option<Matrix>,
    ) -> Result<Option<Matrix>> {
        let from_head =
            kept.head.map(|head| self.head_backward(task.microbatch, head)).transpose()?;
        let mut dy = from_head.or(d_output).expect("a stage has the head, or a stage after it");
        let (decoder, model, Microbatch { tokens, at, .. }) =
            (self.decoder, self.model, &self.batches[task.microbatch]);
        let layers = &decoder.layers[decoder.partition.stages[task.stage].clone()];
        for (layer, kept) in layers.iter().zip(kept.layers).rev() {
            dy = model.backward(layer.unit, |params, grads| {
                let activations = match kept {
                    KeptLayer::All(activations) => activations,
                    KeptLayer::Input(x) => layer.activations(params, x, at, None)?,
                };
                layer.backward(params, grads, activations, at, &dy)
            })?;
        }
        if task.stage > 0 {
            return Ok(Some(dy));
        }
        if model.units().param(decoder.embedding.weight())?.is_trainable() {
            let dy = at.tensor.gather_owned(dy)?;
            model.backward(decoder.embedding_unit, |_, grads| {
                decoder.embedding.backward(grads, tokens, &dy)
            })?;
        }
        Ok(None)
    }

    fn evaluate(&mut self, task: Task, input: Option<Matrix>) -> Result<Option<Matrix>> {
        let (decoder, model) = (self.decoder, self.model);
        let Microbatch { tokens, targets, at, losses } = &mut self.batches[task.microbatch];
        let embed = || {
            model
                .evaluate(decoder.embedding_unit, |params| at.embed(decoder, model, params, tokens))
        };
        let mut x = input.map_or_else(embed, Ok)?;
        for layer in &decoder.layers[decoder.partition.stages[task.stage].clone()] {
            x = model.evaluate(layer.unit, |params| {
                layer.result(params, &layer.activations(params, x, at, None)?, at)
            })?;
        }
        if !decoder.is_last(task.stage) {
            return Ok(Some(x));
        }
        *losses = Some(model.evaluate(&decoder.head_units, |params| {
            let normed = at.tensor.gather_owned(decoder.norm.forward(params, &x)?)?;
            HeadLoss::new(decoder.head).forward(params, &normed, targets)
        })?);
        Ok(None)
    }
}

//! Where a batch's tokens are: in their sequences, and among the ranks.

use super::Decoder;
use super::lora::LinearContext;
use crate::device::DType;
use crate::error::Result;
use crate::model::{DataParallel, Params};
use crate::nn::{Matrix, Randomness, Rotary, Sequences, TokenSplit, Tokens};

pub(super) struct Positions {
    /// This rank's tokens are the ones that have queries.
    pub sequences: Sequences,
    /// The batch's tokens over `"cp"`.
    pub context: TokenSplit,
    /// This rank's tokens over `"tp"`, which says which rows it has between the split layers.
    pub tensor: TokenSplit,
    pub rotary: Rotary,
    /// For dropout, in training.
    pub randomness: Option<Randomness>,
}

impl Positions {
    pub fn new(decoder: &Decoder, sequences: Sequences, context: TokenSplit) -> Result<Self> {
        Ok(Self {
            tensor: decoder.tensor.tokens(sequences.queries())?,
            rotary: Rotary::new(
                decoder.mesh.device(),
                &decoder.architecture.frequencies,
                sequences.positions(),
            )?,
            sequences,
            context,
            randomness: None,
        })
    }

    pub fn linear<'a>(&'a self, params: &'a Params) -> LinearContext<'a> {
        LinearContext { params, randomness: self.randomness.as_ref() }
    }

    /// The shape and type of what passes from one layer to the next.
    pub fn residual(&self, decoder: &Decoder, model: &dyn DataParallel) -> ([usize; 2], DType) {
        ([self.tensor.rows(), decoder.architecture.width], model.engine().param_dtype())
    }

    /// The first layer's input.
    pub fn embed(
        &self,
        decoder: &Decoder,
        model: &dyn DataParallel,
        params: &Params,
        tokens: &Tokens,
    ) -> Result<Matrix> {
        self.tensor.reduce_scatter(decoder.embedding.forward_as(
            params,
            tokens,
            model.engine().param_dtype(),
        )?)
    }
}

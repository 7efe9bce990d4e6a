//! The model: embed the context, pass it through a few blocks, and score each byte with the
//! embedding's own table.

use std::error::Error;

use devicemesh::model::{Init, Params, UnitId, Units};
use devicemesh::nn::Activation::Silu;
use devicemesh::nn::{Embedding, Linear, Loss, Matrix, Tokens};
use devicemesh::{DataParallel, Device, Result};
use rand::SeedableRng;
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand::rngs::Xoshiro256PlusPlus;

use super::CONTEXT;
use super::text::Batch;

const WIDTH: usize = 32;
const HIDDEN: usize = 256;

/// Below 1, sampling favours the likelier bytes.
const TEMPERATURE: f32 = 0.6;

pub struct Network {
    table: UnitId,
    embedding: Embedding,
    /// Each is a SiLU, then a linear layer.
    blocks: Vec<(UnitId, Linear)>,
}

impl Network {
    pub fn describe() -> (Self, Units) {
        let mut units = Units::new();
        let table = units.add_unit("embed");
        let init = Init::Normal { std: 0.5 };
        let embedding = Embedding::new(&mut units, table, "embed", [256, WIDTH], init);
        let mut blocks = Vec::new();
        for sizes in [CONTEXT * WIDTH, HIDDEN, HIDDEN, WIDTH].windows(2) {
            let name = format!("blocks.{}", blocks.len());
            let unit = units.add_unit(&name);
            blocks.push((unit, Linear::new(&mut units, unit, &name, sizes[0], sizes[1])));
        }
        (Self { table, embedding, blocks }, units)
    }

    /// The gradients are those of the mean loss, times `weight`. Each closure has one unit's whole weights, while
    /// communication goes on behind it.
    pub fn forward_and_backward(
        &self,
        model: &impl DataParallel,
        batch: &Batch,
        weight: f32,
    ) -> Result<Loss> {
        let (head, contexts) = (self.embedding.head(), &batch.contexts);
        let mut x = model.forward(self.table, |params| self.embed(params, contexts))?;
        let mut inputs = Vec::new();
        for (unit, layer) in &self.blocks {
            let active = Silu.forward(&x)?;
            let y = model.forward(unit, |params| layer.forward(params, &active))?;
            inputs.push((std::mem::replace(&mut x, y), active));
        }
        let scores = model.forward(self.table, |params| head.forward(params, &x))?;
        let loss = Loss::cross_entropy(&scores, &batch.targets)?;
        let mut dy = loss.gradient().try_clone()?;
        dy.scale(weight)?;

        // The table is used twice, so its gradient leaves only after the second of these backwards.
        let mut dx =
            model.backward(self.table, |params, grads| head.backward(params, grads, &x, &dy))?;
        for ((unit, layer), (x, active)) in self.blocks.iter().zip(inputs).rev() {
            dx = model
                .backward(unit, |params, grads| layer.backward(params, grads, &active, &dx))?;
            dx = Silu.backward(&x, &dx)?;
        }
        let dx = dx.reshape([contexts.len(), WIDTH])?;
        model.backward(self.table, |_, grads| self.embedding.backward(grads, contexts, &dx))?;
        Ok(loss)
    }

    /// `opening`, followed by `count` sampled bytes. All ranks call it.
    pub fn continue_text(
        &self,
        model: &impl DataParallel,
        opening: &[u8],
        count: usize,
    ) -> Result<Vec<u8>, Box<dyn Error>> {
        let all = Vec::from_iter(self.blocks.iter().map(|(unit, _)| *unit).chain([self.table]));
        let params = model.unshard(&all, devicemesh::model::Pass::Evaluate)?;
        let (mut text, mut random) = (opening.to_vec(), Xoshiro256PlusPlus::seed_from_u64(0));
        for _ in 0..count {
            let scores =
                self.score(&params, model.mesh().device(), &text[text.len() - CONTEXT..])?;
            let highest = scores.fold(f32::MIN, |a, &b| a.max(b));
            let odds = scores.iter().map(|score| ((score - highest) / TEMPERATURE).exp());
            text.push(WeightedIndex::new(odds)?.sample(&mut random) as u8);
        }
        Ok(text)
    }

    fn embed(&self, params: &Params, contexts: &Tokens) -> Result<Matrix> {
        let rows = self.embedding.forward(params, contexts)?;
        rows.reshape([contexts.len() / CONTEXT, CONTEXT * WIDTH])
    }

    fn score(
        &self,
        params: &Params,
        device: &Device,
        context: &[u8],
    ) -> Result<ndarray::Array2<f32>> {
        let mut x = self.embed(params, &Tokens::new(device, context.iter().copied())?)?;
        for (_, layer) in &self.blocks {
            x = layer.forward(params, &Silu.forward(&x)?)?;
        }
        self.embedding.head().forward(params, &x)?.to_array()
    }
}

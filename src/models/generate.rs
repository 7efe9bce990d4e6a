//! Continuing a prompt, to show what a model has learnt.

use super::Decoder;
use super::layer::Positions;
use crate::error::{Result, ensure, error};
use crate::model::DataParallel;
use crate::nn::{Matrix, Sequences, Tokens};

/// Each layer's keys and values of the tokens so far.
type Cache = Vec<Option<[Matrix; 2]>>;

impl Decoder {
    /// Up to `most` tokens that follow `prompt`, each the likeliest. It ends early after any of the tokens in `stop`.
    ///
    /// Under HSDP each new token gathers the whole model, and all ranks pass the same arguments.
    pub fn generate(
        &self,
        model: &impl DataParallel,
        prompt: &[u32],
        most: usize,
        stop: &[u32],
    ) -> Result<Vec<u32>> {
        ensure!(!prompt.is_empty(), "a prompt needs at least one token");
        self.expect_known(prompt)?;
        let mut cache: Cache = self.layers.iter().map(|_| None).collect();
        let (mut text, mut cached) = (prompt.to_vec(), 0);
        for _ in 0..most {
            let next = self.likeliest(model, &text, cached, &mut cache)?;
            cached = text.len();
            text.push(next);
            if stop.contains(&next) {
                break;
            }
        }
        Ok(text.split_off(prompt.len()))
    }

    /// The token after `text`, of whose tokens the cache has the first `cached`. It adds the other tokens' keys and values.
    fn likeliest(
        &self,
        model: &impl DataParallel,
        text: &[u32],
        cached: usize,
        cache: &mut Cache,
    ) -> Result<u32> {
        let (device, new) = (model.mesh().device(), cached..text.len());
        let sequences = Sequences::new([text.len()])?.with_queries([new.clone()])?;
        let positions = Positions::new(device, &self.architecture, sequences)?;
        let mut x = self
            .embed_to_evaluate(model, &Tokens::new(device, text[new.clone()].iter().copied())?)?;
        for (layer, cache) in self.layers.iter().zip(cache) {
            x = model.evaluate(layer.unit, |params| {
                let activations = layer.activations(params, x, &positions, cache.as_ref())?;
                let y = layer.result(params, &activations, &positions);
                let [_, keys, values] = activations.qkv;
                *cache = Some([keys.matrix, values.matrix]);
                y
            })?;
        }
        let last = x.rows(new.len() - 1..new.len())?;
        let scores = model.evaluate(&self.head_units, |params| {
            self.head.forward(params, &self.norm.forward(params, &last)?)
        })?;
        let scores = scores.to_array()?;
        let best =
            (0..).zip(&scores).reduce(|best, other| if other.1 > best.1 { other } else { best });
        let best = best.filter(|_| scores.iter().all(|score| score.is_finite()));
        best.map(|(token, _)| token)
            .ok_or_else(|| error!(Invalid, "the model's scores are not finite"))
    }
}

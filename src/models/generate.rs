//! Continuing a prompt, to show what a model has learnt.

use super::Decoder;
use super::positions::Positions;
use crate::device::DType;
use crate::error::{Result, ensure, error};
use crate::model::{DataParallel, Params};
use crate::nn::{Matrix, Sequences, TokenSplit, Tokens};
use crate::pipeline::{Stages, Task};

/// Each layer's keys and values of the tokens so far.
type Cache = Vec<Option<[Matrix; 2]>>;

/// Stands for the likeliest token if the scores are not finite.
const NO_TOKEN: i64 = -1;

impl Decoder {
    /// Up to `most` tokens that follow `prompt`, each the likeliest. It ends early after any of the tokens in `stop`.
    ///
    /// Under HSDP each new token gathers the whole model, and all ranks pass the same arguments. So do
    /// the ranks of `"pp"` and `"tp"` under either strategy.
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
        let sequences = Sequences::new([text.len()])?.with_queries(Some(cached..text.len()))?;
        // Each rank of "cp" takes all tokens, since one new token cannot be spread.
        let at = Positions::new(self, sequences, TokenSplit::in_order(None, text.len())?)?;
        let tokens = Tokens::new(model.mesh().device(), text[cached..].iter().copied())?;
        let mut step = NextToken { decoder: self, model, tokens, at, cache, best: [NO_TOKEN] };
        self.pipeline.evaluate(model, &mut step, 1)?;
        if let Some(group) = self.pipeline.group() {
            group.broadcast(&mut step.best, group.size() - 1)?;
        }
        u32::try_from(step.best[0])
            .map_err(|_| error!(Invalid, "the model's scores are not finite"))
    }
}

/// One pass of the new tokens through the stages.
struct NextToken<'a, M> {
    decoder: &'a Decoder,
    model: &'a M,
    tokens: Tokens,
    at: Positions,
    cache: &'a mut Cache,
    best: [i64; 1],
}

impl<M: DataParallel> NextToken<'_, M> {
    /// The first token with the highest score after the last row of `x`.
    fn choose(&self, params: &Params, x: Matrix) -> Result<i64> {
        let Decoder { norm, head, tensor, .. } = self.decoder;
        let (x, rows) = (self.at.tensor.gather_owned(x)?, self.tokens.len());
        let scores =
            head.forward(params, &norm.forward(params, &x.rows(rows - 1..rows)?)?)?.to_array()?;
        let own = params.param(head.weight())?.part().axis_range(0).into_iter().flatten();
        let mut candidates =
            Vec::from_iter(own.zip(scores).map(|(token, score)| [token as f64, score.into()]));
        // A score that is not finite beats all others, so that every rank hears of it.
        let best_of = |candidates: &[[f64; 2]]| {
            let beats =
                |other: f64, best: f64| best.is_finite() && (other > best || !other.is_finite());
            let best = candidates
                .iter()
                .copied()
                .reduce(|best, other| if beats(other[1], best[1]) { other } else { best });
            best.unwrap_or([0.0, f64::NAN])
        };
        if let Some(group) = tensor.group() {
            let own = best_of(&candidates);
            candidates = vec![own; group.size()];
            group.all_gather(&own, candidates.as_flattened_mut())?;
        }
        let [token, score] = best_of(&candidates);
        Ok(if score.is_finite() { token as i64 } else { NO_TOKEN })
    }
}

impl<M: DataParallel> Stages for NextToken<'_, M> {
    type Kept = ();

    fn input(&self, _: Task) -> Result<([usize; 2], DType)> {
        Ok(self.at.residual(self.decoder, self.model))
    }

    fn forward(&mut self, task: Task, input: Option<Matrix>) -> Result<(Option<Matrix>, ())> {
        let (decoder, model, at) = (self.decoder, self.model, &self.at);
        let embed = || {
            model.evaluate(decoder.embedding_unit, |params| {
                at.embed(decoder, model, params, &self.tokens)
            })
        };
        let mut x = input.map_or_else(embed, Ok)?;
        for index in decoder.partition.stages[task.stage].clone() {
            let (layer, cache) = (&decoder.layers[index], &mut self.cache[index]);
            x = model.evaluate(layer.unit, |params| {
                let activations = layer.activations(params, x, at, cache.as_ref())?;
                let y = layer.result(params, &activations, at);
                let [_, keys, values] = activations.qkv;
                *cache = Some([keys.matrix, values.matrix]);
                y
            })?;
        }
        if !decoder.is_last(task.stage) {
            return Ok((Some(x), ()));
        }
        self.best = [model.evaluate(&decoder.head_units, |params| self.choose(params, x))?];
        Ok((None, ()))
    }

    fn backward(&mut self, _: Task, (): (), _: Option<Matrix>) -> Result<Option<Matrix>> {
        Err(error!(Invalid, "generating text has no backward"))
    }
}

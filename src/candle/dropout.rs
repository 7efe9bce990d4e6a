//! Dropout whose mask is a function of the seed, the step, the layer's name and the element's place.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use candle_core::{ModuleT, Result, Tensor, bail};
use candle_nn::VarBuilder;
use parking_lot::Mutex;

use super::scope::Scope;
use crate::hash::{random, stable_hash};

/// As `candle_nn::Dropout`, but its masks are the same on every mesh, with any microbatches, when a block
/// is recomputed, and after a resume. With a builder that is not a [`Trainer`](super::Trainer)'s, it is
/// the stock layer.
///
/// Whether an element is dropped depends on these alone:
///
/// - the model's seed, and how many steps it has taken
/// - the layer's name, which is its builder's prefix
/// - the number of the element's sample, which you give to [`with_samples`](super::Trainer::with_samples)
/// - the element's index along each dimension within that sample, so padding at the end changes nothing
/// - how often the trainer from `with_samples` has used a layer of this name in this step, so a block
///   that runs twice gets two masks
///
/// The input's first dimension has one row for each sample, or the same number of consecutive rows for each.
///
/// Under tensor or context parallelism it cannot tell which part of a sample it has. Those ranks then draw independent
/// masks, which are not those of one process.
#[derive(Clone)]
pub struct Dropout {
    probability: f32,
    /// The scope that built this layer, and the layer's name.
    seeded: Option<(Arc<Scope>, String)>,
}

impl Dropout {
    /// A layer that zeroes each element with this probability, and scales up the others to keep the mean.
    pub fn new(probability: f32, builder: VarBuilder<'_>) -> Result<Self> {
        if !(0.0..1.0).contains(&probability) {
            bail!("dropout's probability must be at least 0 and below 1, not {probability}");
        }
        let seeded = Scope::behind(&builder, "").map(|(scope, _)| (scope, builder.prefix()));
        Ok(Self { probability, seeded })
    }

    /// Drops elements if `train` is set, and otherwise returns `x`.
    pub fn forward(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        if !train || self.probability == 0.0 {
            return Ok(x.clone());
        }
        let Some((scope, name)) = &self.seeded else {
            return candle_nn::ops::dropout(x, self.probability);
        };
        let Some(samples) = &scope.trainer.samples else {
            bail!(
                "dropout {name:?} must know which samples its rows are; run the block with `trainer.with_samples(&batch.indices)`"
            )
        };
        let key = scope.dropout_key(|| {
            let engine = scope.trainer.engine();
            let splitting =
                engine.units().layer_group().into_iter().chain(&engine.units().context_group);
            let key = samples.next_key(engine.seed(), engine.steps()?, name);
            Ok(splitting.fold(key, |key, group| random(key, group.rank() as u64)))
        })?;
        if x.elem_count() == 0 {
            return Ok(x.clone());
        }
        let count = samples.numbers.len();
        let Some((rows, inner)) =
            x.dims().split_first().filter(|(rows, _)| rows.is_multiple_of(count))
        else {
            bail!(
                "dropout {name:?} got shape {:?}, whose first dimension is not a multiple of the {count} samples given to `with_samples`",
                x.dims()
            )
        };
        let sample_shape = [&[rows / count], inner].concat();
        let mut mask = Vec::with_capacity(x.elem_count());
        for &number in &samples.numbers {
            self.extend_mask(&mut mask, random(key, number as u64), &sample_shape);
        }
        x * Tensor::from_vec(mask, x.shape(), x.device())?.to_dtype(x.dtype())?
    }

    /// Appends the factors for a tensor of `shape`, row-major. Each index in turn is mixed into `key`.
    fn extend_mask(&self, mask: &mut Vec<f32>, key: u64, shape: &[usize]) {
        let keys = (0..shape[0] as u64).map(|index| random(key, index));
        if shape.len() > 1 {
            return keys.for_each(|key| self.extend_mask(mask, key, &shape[1..]));
        }
        let threshold = (f64::from(self.probability) * 2.0_f64.powi(64)) as u64;
        let scale = (1.0 - self.probability).recip();
        mask.extend(keys.map(|bits| if bits < threshold { 0.0 } else { scale }));
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(x, train)
    }
}

impl fmt::Debug for Dropout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dropout").field("probability", &self.probability).finish_non_exhaustive()
    }
}

/// The samples of one microbatch, and how many masks have been drawn for them.
pub(super) struct Samples {
    pub numbers: Vec<usize>,
    draws: Mutex<Draws>,
}

/// For each layer's name, how many masks it has drawn in one step.
#[derive(Default)]
struct Draws {
    step: u64,
    counts: HashMap<String, u64>,
}

impl Samples {
    pub fn new(numbers: &[usize]) -> Arc<Self> {
        Arc::new(Self { numbers: numbers.into(), draws: Mutex::default() })
    }

    /// The random key for the next mask of the layer `name`.
    fn next_key(&self, seed: u64, step: u64, name: &str) -> u64 {
        let draws = &mut *self.draws.lock();
        if draws.step != step {
            *draws = Draws { step, counts: HashMap::new() };
        }
        let count = draws.counts.entry(name.into()).or_default();
        *count += 1;
        let layer = stable_hash(&[&seed.to_le_bytes(), name.as_bytes()].concat());
        random(random(layer, step), *count)
    }
}

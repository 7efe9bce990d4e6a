//! Dropout whose mask is a function of the seed, the step, the layer's name and the element's place. Its CUDA twin
//! is in `dropout.cu`.

use std::fmt;

use super::convert::in_f32;
#[cfg(feature = "cuda")]
use super::cuda;
use super::{Matrix, Sequences};
use crate::device::{DType, Scratch, on_gpu, threads, vectorised};
use crate::error::{Result, ensure};
use crate::hash::{random, stable_hash};
use crate::model::{DataParallel, Write};

/// What the masks of one batch are drawn from: the model's seed, its number of steps, and each row's sample and
/// position. So a token has the same masks on every mesh, in any microbatch, when recomputed, and after a resume.
pub struct Randomness {
    /// A key for each row.
    keys: Scratch,
}

impl Randomness {
    /// For the tokens of `sequences` that have queries. `samples` has each sequence's number in the data set, such as
    /// a [batch's indices](crate::data::Batch::indices).
    pub fn new(model: &dyn DataParallel, sequences: &Sequences, samples: &[usize]) -> Result<Self> {
        let (count, given) = (sequences.count(), samples.len());
        ensure!(count == given, "{count} sequences need as many sample numbers, not {given}");
        let step = random(model.engine().seed(), model.engine().steps()?);
        let rows = Vec::from_iter(sequences.each_query().map(|query| {
            let sample = random(step, samples[query.sequence.0] as u64);
            random(sample, query.position() as u64).cast_signed()
        }));
        let mut keys = Scratch::new(model.mesh().device(), DType::I64, rows.len())?;
        keys.copy_from(&rows).map(|()| Self { keys })
    }
}

impl fmt::Debug for Randomness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Randomness({} rows on {})", self.keys.len(), self.keys.device())
    }
}

/// Zeroes each element with some probability, and scales the others up to keep the mean. To evaluate, leave it out.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    /// The hash of the layer's name.
    pub(super) key: u64,
    /// An element is dropped if its random bits are below this.
    pub(super) threshold: u64,
    pub(super) scale: f32,
    /// Where the input's columns start among a token's, if other ranks have the rest.
    pub(super) first_column: usize,
}

impl Dropout {
    /// Layers with different names have independent masks.
    pub fn new(name: &str, probability: f32) -> Result<Self> {
        ensure!(
            (0.0..1.0).contains(&probability),
            "dropout's probability must be at least 0 and below 1, not {probability}"
        );
        Ok(Self {
            key: stable_hash(name.as_bytes()),
            threshold: (f64::from(probability) * 2.0_f64.powi(64)) as u64,
            scale: (1.0 - probability).recip(),
            first_column: 0,
        })
    }

    /// For an input that has only some of a token's columns, from `column` on, as a
    /// [column-parallel](super::TensorParallel::column) layer gives. The masks are then parts of one process's.
    #[must_use]
    pub fn with_first_column(self, column: usize) -> Self {
        Self { first_column: column, ..self }
    }

    /// Applies this layer's mask.
    pub fn forward(&self, x: &Matrix, randomness: &Randomness) -> Result<Matrix> {
        let (keys, [_, columns]) = (randomness.keys.view(), x.shape());
        x.expect([keys.len(), columns], "the input of dropout")?;
        let mut y = x.blank_like()?;
        on_gpu!(keys, stream => cuda::dropout(stream, *self, &mut y, x, keys).map(|()| y));
        let keys = keys.as_slice()?;
        in_f32(([y.view_mut()], Write::Fill), [x.view()], |y, x| {
            threads::by_rows(keys.len(), y, x, |first, [y], [x]| {
                mask(*self, y, x, &keys[first..], columns)
            });
            Ok(())
        })?;
        Ok(y)
    }

    /// Returns the gradient of the input, which is `dy` under the same mask.
    pub fn backward(&self, dy: &Matrix, randomness: &Randomness) -> Result<Matrix> {
        self.forward(dy, randomness)
    }
}

vectorised! {
    fn mask(dropout: Dropout, y: &mut [f32], x: &[f32], keys: &[i64], columns: usize) {
        for ((y, x), row_key) in y.chunks_exact_mut(columns).zip(x.chunks_exact(columns)).zip(keys) {
            let key = random(row_key.cast_unsigned(), dropout.key);
            for (column, (y, x)) in y.iter_mut().zip(x).enumerate() {
                let column = dropout.first_column.wrapping_add(column);
                *y = if random(key, column as u64) < dropout.threshold { 0.0 } else { x * dropout.scale };
            }
        }
    }
}

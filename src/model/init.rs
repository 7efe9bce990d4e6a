//! Initial values that any rank can work out for any part of a parameter.

use std::ops::Range;

use crate::device::kernels::{self, Distribution};
use crate::device::{DType, Scratch, ViewMut};
use crate::error::Result;
use crate::hash::stable_hash;

/// The most elements that are drawn at once, which bounds the memory for their `f32` form.
const CHUNK: usize = 1 << 18;

/// How a parameter starts.
///
/// A value depends on the seed, the parameter's name and the element's index in the whole tensor alone. So a model
/// starts the same on every mesh, and no rank ever builds more than its own shard.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// The same value everywhere.
    Constant(f32),
    /// Uniform between `-bound` and `bound`.
    Uniform {
        /// The largest magnitude.
        bound: f32,
    },
    /// Normal around zero.
    Normal {
        /// The standard deviation.
        std: f32,
    },
    /// Uniform between two values.
    Between {
        /// The least.
        low: f32,
        /// The greatest.
        high: f32,
    },
    /// Normal around any value.
    NormalAround {
        /// That value.
        mean: f32,
        /// The standard deviation.
        std: f32,
    },
}

impl Init {
    pub(super) fn is_finite(self) -> bool {
        let (
            centre,
            Distribution::Constant(spread)
            | Distribution::Uniform { bound: spread }
            | Distribution::Normal { std: spread },
        ) = self.parts();
        centre.is_finite() && spread.is_finite()
    }

    /// Fills `values` with the elements that the tensor `name` has in each of the `runs`, one after the other.
    pub(super) fn fill(
        self,
        mut values: ViewMut<'_>,
        seed: u64,
        name: &str,
        runs: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<()> {
        let key = stable_hash(&[&seed.to_le_bytes(), name.as_bytes()].concat());
        let (device, mut filled) = (values.view().device(), 0);
        for run in runs {
            for first in run.clone().step_by(CHUNK) {
                let len = CHUNK.min(run.end - first);
                let chunk = values.view_mut().slice(filled..filled + len)?;
                filled += len;
                if chunk.dtype() == DType::F32 {
                    self.draw(chunk, key, first)?;
                } else {
                    let mut wide = Scratch::new(&device, DType::F32, len)?;
                    self.draw(wide.view_mut(), key, first)?;
                    kernels::cast(chunk, wide.view(), 1.0)?;
                }
            }
        }
        Ok(())
    }

    fn draw(self, mut values: ViewMut<'_>, key: u64, first: usize) -> Result<()> {
        let (centre, distribution) = self.parts();
        kernels::draw(values.view_mut(), distribution, key, first)?;
        if centre == 0.0 {
            return Ok(());
        }
        let mut centres = Scratch::new(&values.view().device(), DType::F32, values.len())?;
        kernels::draw(centres.view_mut(), Distribution::Constant(centre), key, first)?;
        kernels::add(values, centres.view())
    }

    /// A value, and what is added to it.
    fn parts(self) -> (f32, Distribution) {
        match self {
            Self::Constant(value) => (0.0, Distribution::Constant(value)),
            Self::Uniform { bound } => (0.0, Distribution::Uniform { bound }),
            Self::Normal { std } => (0.0, Distribution::Normal { std }),
            Self::Between { low, high } => {
                (low.midpoint(high), Distribution::Uniform { bound: (high - low) / 2.0 })
            }
            Self::NormalAround { mean, std } => (mean, Distribution::Normal { std }),
        }
    }
}

//! Initial values that any rank can work out for any part of a parameter.

use crate::device::kernels::{self, Distribution};
use crate::device::{Buffer, DType, ViewMut};
use crate::error::Result;
use crate::hash::stable_hash;

/// How a parameter starts.
///
/// A value depends on the seed, the parameter's name and the element's index alone. So a model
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

    /// Fills `part` with the elements that the parameter `name` has from index `first` on.
    pub(crate) fn fill(
        self,
        mut part: ViewMut<'_>,
        seed: u64,
        name: &str,
        first: usize,
    ) -> Result<()> {
        let (centre, distribution) = self.parts();
        let key = stable_hash(&[&seed.to_le_bytes(), name.as_bytes()].concat());
        kernels::draw(part.view_mut(), distribution, key, first)?;
        if centre == 0.0 {
            return Ok(());
        }
        let mut centres = Buffer::zeros(&part.view().device(), DType::F32, part.len())?;
        kernels::draw(centres.view_mut(), Distribution::Constant(centre), key, first)?;
        kernels::add(part, centres.view())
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

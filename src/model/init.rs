//! Initial values that any rank can work out for any part of a parameter.

use crate::device::ViewMut;
use crate::device::kernels::{self, Distribution};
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
}

impl Init {
    pub(super) fn is_finite(self) -> bool {
        let (Self::Constant(scale) | Self::Uniform { bound: scale } | Self::Normal { std: scale }) =
            self;
        scale.is_finite()
    }

    /// Fills `part` with the elements that the parameter `name` has from index `first` on.
    pub(crate) fn fill(self, part: ViewMut<'_>, seed: u64, name: &str, first: usize) -> Result<()> {
        let distribution = match self {
            Self::Constant(value) => Distribution::Constant(value),
            Self::Uniform { bound } => Distribution::Uniform { bound },
            Self::Normal { std } => Distribution::Normal { std },
        };
        let key = stable_hash(&[&seed.to_le_bytes(), name.as_bytes()].concat());
        kernels::draw(part, distribution, key, first)
    }
}

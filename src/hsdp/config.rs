//! The settings of [`Hsdp`](super::Hsdp).

use crate::error::Result;
use crate::model::check_divisor;

/// What becomes of a unit's whole weights between its forward and its backward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AfterForward {
    /// They are freed, and gathered again for backward.
    #[default]
    Reshard,
    /// They stay. That halves the gathers, and each rank holds the whole model when backward starts.
    Keep,
}

/// The settings of [`Hsdp`](super::Hsdp). All but the seed must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HsdpConfig {
    pub(super) after_forward: AfterForward,
    pub(super) prefetch: usize,
    pub(super) divisor: Option<f64>,
    pub(super) seed: u64,
}

impl Default for HsdpConfig {
    fn default() -> Self {
        Self { after_forward: AfterForward::Reshard, prefetch: 1, divisor: None, seed: 0 }
    }
}

impl HsdpConfig {
    /// Whether units are resharded after forward, which is the default, or kept for backward.
    #[must_use]
    pub fn after_forward(self, after_forward: AfterForward) -> Self {
        Self { after_forward, ..self }
    }

    /// How many units are gathered ahead of their use, each at the cost of its memory. The default is 1.
    #[must_use]
    pub fn prefetch(self, prefetch: usize) -> Self {
        Self { prefetch, ..self }
    }

    /// What the sum of the ranks' gradients is divided by. The default is the number of ranks.
    #[must_use]
    pub fn divisor(self, divisor: f64) -> Self {
        Self { divisor: Some(divisor), ..self }
    }

    /// The seed of the initial weights, by default 0. The seed of the mesh's first rank wins.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        check_divisor(self.divisor)
    }

    /// What ranks must agree on.
    pub(super) fn describe(&self) -> String {
        let Self { after_forward, prefetch, divisor, seed: _ } = self;
        format!(
            "HSDP with after_forward {after_forward:?}, prefetch {prefetch} and divisor {divisor:?}"
        )
    }
}

//! The settings of [`Hsdp`](super::Hsdp).

use crate::model::{Settings, shared_setters};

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

/// The settings of [`Hsdp`](super::Hsdp). Ranks compare all but the seed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HsdpConfig {
    pub(super) after_forward: AfterForward,
    pub(super) prefetch: usize,
    pub(super) shard_optimizer_over_replicas: bool,
    pub(super) shared: Settings,
}

impl Default for HsdpConfig {
    fn default() -> Self {
        Self {
            after_forward: AfterForward::Reshard,
            prefetch: 1,
            shard_optimizer_over_replicas: false,
            shared: Settings::DEFAULT,
        }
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

    /// Whether each of R replicas updates only 1/R of its shard, and keeps optimizer state for that
    /// alone. The all-reduce then becomes a reduce-scatter in backward and an all-gather in the step,
    /// with the same traffic and results. It is off by default, because the step waits for that gather.
    #[must_use]
    pub fn shard_optimizer_over_replicas(self, shard_optimizer_over_replicas: bool) -> Self {
        Self { shard_optimizer_over_replicas, ..self }
    }

    shared_setters!();

    /// What ranks must agree on.
    pub(super) fn describe(&self) -> String {
        let Self { after_forward, prefetch, shard_optimizer_over_replicas, shared } = self;
        format!(
            "HSDP with after_forward {after_forward:?}, prefetch {prefetch}, \
             shard_optimizer_over_replicas {shard_optimizer_over_replicas}, {shared}"
        )
    }
}

//! The settings of [`Ddp`](super::Ddp).

use super::BucketPlan;
use crate::error::{Result, ensure};
use crate::model::{Units, check_divisor};

/// The settings of [`Ddp`](super::Ddp). All but the seed must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DdpConfig {
    first_bucket_cap: usize,
    bucket_cap: usize,
    optimize_ddp: bool,
    pub(super) divisor: Option<f64>,
    pub(super) seed: u64,
}

impl Default for DdpConfig {
    fn default() -> Self {
        Self {
            first_bucket_cap: BucketPlan::FIRST_BUCKET_CAP,
            bucket_cap: BucketPlan::BUCKET_CAP,
            optimize_ddp: true,
            divisor: None,
            seed: 0,
        }
    }
}

impl DdpConfig {
    /// The bytes at which the first bucket is closed: 1 MiB by default, and never more than the other cap.
    #[must_use]
    pub fn first_bucket_cap(self, bytes: usize) -> Self {
        Self { first_bucket_cap: bytes, ..self }
    }

    /// The bytes at which every other bucket is closed. The default is 25 MiB.
    #[must_use]
    pub fn bucket_cap(self, bytes: usize) -> Self {
        Self { bucket_cap: bytes, ..self }
    }

    /// Whether backward is cut, so that each bucket leaves as its segment ends. That is the default.
    /// Otherwise all leave at the end of backward, with the same results.
    #[must_use]
    pub fn optimize_ddp(self, optimize_ddp: bool) -> Self {
        Self { optimize_ddp, ..self }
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

    pub(super) fn plan(&self, units: &Units) -> Result<BucketPlan> {
        for (name, cap) in
            [("first bucket cap", self.first_bucket_cap), ("bucket cap", self.bucket_cap)]
        {
            ensure!(
                cap > 0,
                "the {name} is zero; give it in bytes, or as 1 for a bucket for each unit"
            );
        }
        check_divisor(self.divisor)?;
        let plan = BucketPlan::from_units(units, self.first_bucket_cap, self.bucket_cap);
        Ok(if self.optimize_ddp { plan } else { plan.uncut() })
    }

    /// What ranks must agree on.
    pub(super) fn describe(&self) -> String {
        let Self { first_bucket_cap, bucket_cap, optimize_ddp, divisor, seed: _ } = self;
        format!(
            "DDP with first bucket cap {first_bucket_cap}, bucket cap {bucket_cap}, optimize_ddp \
             {optimize_ddp} and divisor {divisor:?}"
        )
    }
}

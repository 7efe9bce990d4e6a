//! The settings of [`Ddp`](super::Ddp).

use super::BucketPlan;
use crate::error::{Result, ensure};
use crate::model::{Settings, Units, shared_setters};

/// The settings of [`Ddp`](super::Ddp). Ranks compare all but the seed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DdpConfig {
    first_bucket_cap: usize,
    bucket_cap: usize,
    optimize_ddp: bool,
    pub(super) shared: Settings,
}

impl Default for DdpConfig {
    fn default() -> Self {
        Self {
            first_bucket_cap: BucketPlan::FIRST_BUCKET_CAP,
            bucket_cap: BucketPlan::BUCKET_CAP,
            optimize_ddp: true,
            shared: Settings::DEFAULT,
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

    shared_setters!();

    pub(super) fn plan(&self, units: &Units) -> Result<BucketPlan> {
        for (name, cap) in
            [("first bucket cap", self.first_bucket_cap), ("bucket cap", self.bucket_cap)]
        {
            ensure!(
                cap > 0,
                "the {name} is zero; give it in bytes, or as 1 for a bucket for each unit"
            );
        }
        units.check()?;
        let plan = BucketPlan::from_units(units, self.first_bucket_cap, self.bucket_cap);
        Ok(if self.optimize_ddp { plan } else { plan.uncut() })
    }

    /// What ranks must agree on.
    pub(super) fn describe(&self) -> String {
        let Self { first_bucket_cap, bucket_cap, optimize_ddp, shared } = self;
        format!(
            "DDP with first bucket cap {first_bucket_cap}, bucket cap {bucket_cap}, optimize_ddp \
             {optimize_ddp}, {shared}"
        )
    }
}

//! When each bucket was ready, reduced and waited for.

use std::time::Duration;

use crate::device::Stamp;
use crate::error::Result;

/// What became of one bucket in a backward pass. On a GPU, these are the GPU's times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BucketTimes {
    /// From the start of backward until its last gradient was ready.
    pub ready: Duration,
    /// From the start of backward until its reduction began, behind those of earlier buckets.
    pub started: Duration,
    /// How long its reduction took, which includes waiting for slower ranks.
    pub took: Duration,
    /// How long the step was held up by it.
    pub waited: Duration,
}

pub(super) struct Stamps {
    pub ready: Stamp,
    pub launched: Stamp,
    pub reduced: Stamp,
    /// The start and the end of the wait.
    pub wait: [Stamp; 2],
}

/// A whole pass. Reading it makes a GPU's host wait, so that is left until a user asks.
pub(super) struct Timeline {
    pub start: Stamp,
    pub buckets: Vec<Stamps>,
}

impl Timeline {
    pub fn read(&self) -> Result<Vec<BucketTimes>> {
        let mut free = Duration::ZERO;
        let times = |Stamps { ready, launched, reduced, wait }: &Stamps| {
            let started = launched.since(&self.start)?.max(free);
            free = reduced.since(&self.start)?;
            Ok(BucketTimes {
                ready: ready.since(&self.start)?,
                started,
                took: free.saturating_sub(started),
                waited: wait[1].since(&wait[0])?,
            })
        };
        self.buckets.iter().map(times).collect()
    }
}

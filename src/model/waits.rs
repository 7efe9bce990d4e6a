//! The ways in which a strategy waits: for communication, and for its own state.

use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Result, error};
use crate::world::World;

/// The time for which communication has held a rank up.
pub(crate) struct Waits {
    rank: usize,
    total: Mutex<Duration>,
}

impl Waits {
    pub fn new(rank: usize) -> Self {
        Self { rank, total: Mutex::default() }
    }

    /// Runs a call that blocks on communication, and counts its time.
    pub fn count<T>(&self, call: impl FnOnce() -> T) -> T {
        let _span = tracing::debug_span!("wait", rank = self.rank).entered();
        let start = Instant::now();
        let result = call();
        *self.total.lock() += start.elapsed();
        result
    }

    pub fn total(&self) -> Duration {
        *self.total.lock()
    }
}

/// A model's state, unless the job has failed, or an optimizer or a hook has called back.
pub(crate) fn lock<'a, S>(state: &'a Mutex<S>, world: &World) -> Result<MutexGuard<'a, S>> {
    world.link().check()?;
    let state = state.try_lock_for(world.timeout());
    state.ok_or_else(|| {
        error!(Timeout, "the model is busy in another call, such as an optimizer's update")
    })
}

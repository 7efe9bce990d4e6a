//! The ways in which a strategy waits: for communication, and for its own state.

use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Result, error};
use crate::mesh::DeviceMesh;
use crate::world::World;

/// The time for which communication has held a rank up.
pub(crate) struct Waits {
    mesh: DeviceMesh,
    total: Mutex<Duration>,
}

impl Waits {
    pub fn new(mesh: &DeviceMesh) -> Self {
        Self { mesh: mesh.clone(), total: Mutex::default() }
    }

    /// Runs a call that blocks on communication, and counts its time.
    pub fn count<T>(&self, call: impl FnOnce() -> T) -> T {
        let _span = super::spans::wait(&self.mesh);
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
    world.check()?;
    let state = state.try_lock_for(world.timeout());
    state.ok_or_else(|| {
        error!(Timeout, "the model is busy in another call, such as an optimizer's update")
    })
}

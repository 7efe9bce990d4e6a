//! The time for which communication has held a rank up.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::mesh::DeviceMesh;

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
        self.count_as("wait", call)
    }

    /// As [`count`](Self::count), under another name in the timeline.
    pub fn count_as<T>(&self, name: &'static str, call: impl FnOnce() -> T) -> T {
        let _span = super::spans::wait(&self.mesh, name);
        let start = Instant::now();
        let result = call();
        *self.total.lock() += start.elapsed();
        result
    }

    pub fn total(&self) -> Duration {
        *self.total.lock()
    }
}

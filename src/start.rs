//! Making a [`World`], with the services that the layers above `world` need from its coordinator.

use crate::comm::DeadlockWatch;
use crate::comm::fingerprints::Fingerprints;
use crate::error::Result;
use crate::trace::Tracer;
use crate::world::{CpuBackend, MakeService, World, error_file};

/// The services that every job has.
pub(crate) const CHECKS: &[MakeService] = &[Fingerprints::service, DeadlockWatch::service];

impl World {
    /// The job of this process, as its launcher's variables describe it. The first call joins it,
    /// and returns once all ranks have. It reads and extends the environment, so no other thread may set a variable meanwhile.
    pub fn global() -> Result<Self> {
        Self::of_process(&[Fingerprints::service, DeadlockWatch::service, Tracer::service])
            .inspect_err(error_file::write)
    }

    /// Runs a job of `size` ranks, at most 256, as threads of this process, and returns what each
    /// returned. It is meant for tests: a rank's panic is passed on to the caller.
    ///
    /// ```
    /// let ranks = devicemesh::World::on_threads(3, |world| world.rank())?;
    /// assert_eq!(ranks, [0, 1, 2]);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn on_threads<T: Send>(size: usize, main: impl Fn(Self) -> T + Sync) -> Result<Vec<T>> {
        Self::on_threads_over(CpuBackend::without_mpi()?, size, main)
    }

    /// As [`on_threads`](Self::on_threads), whatever transport the environment asks for.
    pub(crate) fn on_threads_over<T: Send>(
        backend: CpuBackend,
        size: usize,
        main: impl Fn(Self) -> T + Sync,
    ) -> Result<Vec<T>> {
        Self::of_threads(CHECKS, backend, size, main)
    }
}

//! Initializing and finalizing MPI, which a process can do only once.

use std::mem::ManuallyDrop;

use mpi::Threading;
use mpi::environment::{self, Universe};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Root};

use super::env::RankInfo;
use crate::error::{Result, error};

/// Finalizing waits for all ranks, so only [`end`](Self::end) does it, and dropping does not.
/// `None` if the program has initialized MPI itself, and so will finalize it.
pub(super) struct Session(ManuallyDrop<Option<Universe>>);

impl Session {
    pub fn start(place: RankInfo) -> Result<Self> {
        if environment::is_finalized() {
            return Err(error!(
                Unavailable,
                "MPI cannot start twice; keep one World for the whole program"
            ));
        }
        let universe = mpi::initialize_with_threading(Threading::Multiple);
        let session = Self(ManuallyDrop::new(universe.map(|(universe, _)| universe)));
        let world = SimpleCommunicator::world();
        let fault = match (world.rank() as usize, world.size() as usize) {
            found if found != (place.rank, place.size) => "was not built for this launcher",
            _ if environment::threading_support() != Threading::Multiple => {
                "lacks MPI_THREAD_MULTIPLE"
            }
            _ => return Ok(session),
        };
        Err(error!(Unavailable, "this MPI {fault}; DEVICEMESH_TRANSPORT=builtin does without it"))
    }

    /// The name of rank 0's host. This is a collective of all ranks.
    pub fn first_host(&self) -> String {
        let mut name = rustix::system::uname().nodename().to_bytes().to_vec();
        name.resize(256, 0);
        SimpleCommunicator::world().process_at_rank(0).broadcast_into(&mut name[..]);
        String::from_utf8_lossy(&name).trim_end_matches('\0').into()
    }

    pub fn end(self) {
        drop(ManuallyDrop::into_inner(self.0));
    }
}

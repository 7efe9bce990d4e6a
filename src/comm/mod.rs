//! Groups of ranks and their collectives.
//!
//! A [`Group`] is an ordered list of ranks. Each of its operations becomes a *call*, which runs on
//! the group's *channel*: at once if it blocks, or from the group's *queue* if it was started, in
//! which case a [`Pending`] value holds its operands. The channel hands calls to a *transport*.

mod active_call;
mod blocking;
mod call;
mod channel;
mod choice;
mod connect;
mod deadlock;
mod dev_shm;
mod exchange;
mod faults;
pub(crate) mod fingerprints;
mod group;
mod header;
mod members;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "cuda")]
pub(crate) mod nccl;
mod op;
mod pending;
mod queue;
mod reduce;
mod region;
mod shm;
mod started;
mod tag;
mod tcp;
#[cfg(test)]
mod tests;
mod transport;
mod turns;
mod wire_type;

pub(crate) use self::call::{Call, Kind};
pub(crate) use self::deadlock::DeadlockWatch;
pub(crate) use self::dev_shm::FreeShm;
pub use self::group::Group;
pub(crate) use self::members::Origin;
pub use self::op::ReduceOp;
pub use self::pending::Pending;
pub(crate) use self::tag::ModelTag;
pub(crate) use self::turns::Turns;

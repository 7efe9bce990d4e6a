//! Which replicas of an elastic run take part in a step, and whether that step counts.
//!
//! An *epoch* is a run of steps with the same *members*. In each step they sum their gradients and
//! *vote*. The *coordinator* *commits* the step once all have voted for it, and otherwise *aborts* it
//! and begins a new epoch. A replica that lacks the latest commit is *healed* by one that has it.
//!
//! The coordinator stores nothing. After a restart it learns all that it needs from the *standing* of a
//! majority of the last members. That is safe because of one rule: an epoch never leaves out so many
//! living members that they would be such a majority.
//!
//! [`protocol`] is all of that as state machines with no I/O. The [`roster`] turns what the ranks' connections
//! do into the protocol's events, and [`server`] puts it on a socket.

mod connections;
pub(crate) mod news;
pub(crate) mod protocol;
mod roster;
mod server;
pub(crate) mod wire;

pub use self::server::Coordinator;
pub(crate) use self::server::Stage;
use crate::error::{Error, error};

/// The end of a run whose state is gone.
pub(crate) fn lost() -> Error {
    error!(
        RankFailed,
        "no replica is left that has the run's state; start the run again, from its checkpoint"
    )
}

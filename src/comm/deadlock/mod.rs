//! Finding deadlocks between groups: ranks that wait for each other in a circle, each in another group.
//!
//! No group can see such a circle, since its members never meet in one call. So a rank that has waited a while
//! in a model's collective tells the coordinator of its [`Hold`]s. A hold stays true for ever, so holds that form
//! a circle prove a deadlock, whenever each was sent.
//!
//! The proof assumes that a group's next call comes from the thread that made its last. A program may pass its own
//! groups between threads, so only the waits of models are reported. On a GPU no thread waits in a call, and a
//! circle ends at the timeout.

mod search;
mod watch;

use serde::{Deserialize, Serialize};

pub(crate) use self::watch::DeadlockWatch;
pub(super) use self::watch::{Blocked, Operation, WatchedGroup};

/// One collective, named alike by all members.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
struct CollectiveId {
    group: u64,
    number: u64,
}

/// A rank will not begin the collective `next` before the collective `until` has ended.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Hold {
    next: CollectiveId,
    until: CollectiveId,
    /// `until`, in words.
    call: String,
}

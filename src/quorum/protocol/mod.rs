//! The messages between a replica and the coordinator, and the state machine of each.

mod coordinator;
mod recovery;
mod replica;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub(crate) use self::coordinator::{Coordinator, Event, Role};
pub(crate) use self::replica::{Duty, Replica};

/// A replica takes a new id whenever it drops its state, so an id never forgets a vote.
pub(crate) type Id = u64;

/// The result of a step, which is committed or is voted for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub step: u64,
    /// The epoch in which its gradients were summed, which tells it from other results for that step.
    pub sum: u64,
    /// The epoch of the vote, and its members. It is later than `sum` if the vote was taken again.
    pub epoch: u64,
    pub members: Vec<Id>,
}

/// All that a replica knows, and a coordinator needs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Standing {
    /// The highest epoch that it has heard of. It is at least 1 in a replica that was started again during the run.
    pub seen: u64,
    /// `None` until it has the run's state and has voted.
    pub committed: Option<Outcome>,
    /// A vote for the next step, whose fate it has not heard.
    pub vote: Option<Outcome>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Epoch {
    pub number: u64,
    /// Those of the commit before come first.
    pub members: Vec<Id>,
    /// The commit that its next step follows.
    pub base: Outcome,
    /// A sum that may have been committed by an earlier coordinator. The members then only vote for it again.
    pub kept_sum: Option<u64>,
}

/// From a replica.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Request {
    /// It voids all that the replica was told before.
    Hello(Standing),
    /// The founder has the state after this step.
    Loaded(u64),
    /// A replica that is healing has nearly caught up.
    Ready,
    Yes {
        epoch: u64,
    },
    No {
        epoch: u64,
    },
}

/// From the coordinator.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Load the state from which the run starts.
    Found,
    /// Take the state from the replica that will send it.
    Heal,
    /// Send the state to this replica, and then each step's gradients until it is a member.
    Serve(Id),
    Begin(Epoch),
    Commit {
        outcome: Outcome,
        ends_epoch: bool,
    },
    Abort,
    /// Too few replicas are left.
    Pause,
    /// Say hello again.
    Recall,
    /// Drop the state, which is out of date, and say hello under a new id.
    Stale,
}

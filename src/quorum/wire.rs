//! The messages between a rank and the coordinator of its run.
//!
//! Every rank keeps a connection, so that the coordinator sees each one die or freeze. Only a replica's rank 0
//! speaks the [protocol](super::protocol).

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::protocol::{Id, Order, Request};
use crate::error::Error;
use crate::world::Whereabouts;

#[derive(Serialize, Deserialize)]
pub(crate) enum ToCoordinator {
    /// The first message.
    Join(Join),
    /// `sent` is by the rank's own clock. `done` is the last chore that the rank knows to be done.
    Ping {
        sent: Duration,
        done: Chore,
    },
    Request(Id, Request),
    /// The member that seems to be at fault for the `No` that follows.
    Suspect(Id),
    /// The source of this healing cannot connect to the replica that it is to heal.
    Unreachable(Key, String),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromCoordinator {
    /// The first message.
    Welcome(Terms),
    View(View),
    /// The replica is not dropped for silence until the deadline has passed since this ping was sent.
    Pong {
        sent: Duration,
    },
    /// With the key of the epoch or the healing that it starts.
    Order(Id, Order, Option<Key>),
    News(String),
    /// This replica must end, and may be started again.
    Refusal(Error),
    /// No replica has the run's state any more.
    Lost,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Join {
    /// A random number that the ranks of one replica share.
    pub job: u64,
    /// The replica's number in messages.
    pub replica: u16,
    pub rank: usize,
    pub size: usize,
    pub whereabouts: Whereabouts,
    /// Where the same rank of other replicas can connect to this one.
    pub address: SocketAddr,
}

/// The settings of a run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// The replicas at full strength.
    pub replicas: usize,
    /// The fewest that may make a step.
    pub least: usize,
    /// How long a rank, or the coordinator, may be silent.
    pub deadline: Duration,
}

/// Names an epoch or a healing, for which ranks of different replicas connect.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Key {
    /// A random number that tells a restarted coordinator from the one before.
    pub coordinator: u64,
    pub serial: u64,
}

/// Work that one replica does for all: the closure of a call of `Elastic::once`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Chore {
    pub step: u64,
    /// From 1, among the chores after that step.
    pub number: u64,
}

impl Chore {
    /// Once this is done, the run is over.
    pub const END: Self = Self { step: u64::MAX, number: u64::MAX };
}

/// What concerns one rank now. It is sent whenever it changes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct View {
    pub place: Place,
    /// The latest key that has been given out.
    pub latest: Key,
    /// The epoch and the healings that the replica is in, each with the address of the rank that is to be dialled.
    pub open: Vec<(Key, SocketAddr)>,
    pub done: Chore,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Place {
    /// The coordinator has yet to hear enough.
    Unknown,
    /// The replica lacks the last commit.
    Behind,
    Follower,
    Leader,
}

impl View {
    /// A rank may hear of a key from its rank 0 before its own view has that key.
    pub fn has_closed(&self, key: Key) -> bool {
        key.coordinator != self.latest.coordinator
            || key.serial <= self.latest.serial && self.address_for(key).is_none()
    }

    pub fn address_for(&self, key: Key) -> Option<SocketAddr> {
        self.open.iter().find(|(open, _)| *open == key).map(|&(_, address)| address)
    }
}

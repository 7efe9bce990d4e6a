//! Comparing the calls of a group's members, for a transport that compares nothing itself.
//!
//! Each rank keeps a *log* of its calls on each group, with a running hash of the collectives. It goes
//! on without waiting, and reports a *fingerprint* (a count of collectives, and their hash) at the end of
//! a step, before it reads a result, and when it has been idle for a while. The coordinator's *checker*
//! answers once all members have reported the same fingerprint. So a step costs it one message from and
//! one to each rank, however many calls the step has.
//!
//! Members need not report at the same counts. A rank that has to wait says so, and the checker then
//! asks the others for their hash at its count. The calls' descriptions travel only after a difference.
//!
//! Sends and receives differ between members, so no common hash covers them. They ride in the reports,
//! and the checker pairs them up.

#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only NCCL needs these checks"))]

mod checker;
mod log;
#[cfg(test)]
mod tests;
mod transfers;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(super) use self::checker::{Checker, CollectiveFault, Fault};
pub(super) use self::log::Logs;
use crate::comm::ModelTag;
use crate::device::DType;

/// The world rank of a group's first member, and a number that this rank uses once.
pub(crate) type GroupId = (usize, u64);

/// One call, as a rank logs it.
pub(crate) struct LoggedCall {
    /// For a collective, this must be the same on all members.
    pub description: Arc<str>,
    /// So must this. It is kept out of the description, which is then the same at every step.
    pub model: Option<ModelTag>,
    /// `None` for a collective.
    pub halves: Option<Halves>,
}

/// The two sides of a transfer. Each is `None` if the transfer lacks it, or once it is matched.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Halves {
    pub send: Option<Half>,
    pub receive: Option<Half>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Half {
    /// A place in the group.
    pub peer: usize,
    pub len: usize,
    pub dtype: DType,
}

/// A group's calls up to a certain one.
#[derive(Clone, Copy)]
pub(crate) struct Mark(GroupId, Counts);

/// Numbers of calls on one group.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Counts {
    collectives: u64,
    transfers: u64,
}

/// What a rank tells the checker about one group.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    group: GroupId,
    fingerprint: Option<Fingerprint>,
    /// All that the rank has made since its last report.
    transfers: Vec<Transfer>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Fingerprint {
    collectives: u64,
    hash: u64,
}

#[derive(Serialize, Deserialize)]
struct Transfer {
    description: Arc<str>,
    /// How many collectives the rank had made on the group before.
    after: u64,
    halves: Halves,
}

/// What the checker tells a rank.
#[derive(Serialize, Deserialize)]
pub(super) enum Notice {
    Matched(Vec<(GroupId, Counts)>),
    /// Asks for the fingerprint of so many collectives, as soon as the rank has made them.
    WantFingerprint(GroupId, u64),
    /// Asks for the rank's transfers, as soon as it has any.
    WantTransfers(GroupId),
}

/// The descriptions of a rank's collectives on one group that are not known to match.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Unmatched {
    /// The number of the first.
    first: u64,
    calls: Vec<(Arc<str>, Option<ModelTag>)>,
}

impl Counts {
    fn covers(self, other: Self) -> bool {
        self.collectives >= other.collectives && self.transfers >= other.transfers
    }

    fn extend_to(&mut self, other: Self) {
        self.collectives = self.collectives.max(other.collectives);
        self.transfers = self.transfers.max(other.transfers);
    }
}

impl Unmatched {
    fn call(&self, number: u64) -> Option<(&str, Option<ModelTag>)> {
        let (description, model) = self.calls.get(number.checked_sub(self.first)? as usize)?;
        Some((description, *model))
    }
}

//! What the ranks and the checker tell each other.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::comm::ModelTag;
use crate::device::DType;
use crate::world::RankList;

/// The world rank of a group's first member, and a number that that rank gives to no other group.
pub(crate) type GroupId = (usize, u64);

/// The two sides of a transfer. Each is `None` if the transfer lacks it, or once it is matched.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Halves {
    pub send: Option<Half>,
    pub receive: Option<Half>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Half {
    /// An index into the group.
    pub peer: usize,
    pub len: usize,
    pub dtype: DType,
}

/// Numbers of calls on one group.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub collectives: u64,
    pub transfers: u64,
}

/// What a rank tells the checker.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToChecker {
    /// Announces a group whose calls are to be checked, with its name and its ranks.
    OpenGroup(GroupId, String, RankList),
    Reports(Vec<Report>),
    /// The sender cannot go on until the calls that it has reported are matched.
    Blocked,
}

/// A rank's new calls on one group.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub group: GroupId,
    pub fingerprint: Option<Fingerprint>,
    /// The sends and receives that the rank has made since its last report.
    pub transfers: Vec<Transfer>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub collectives: u64,
    pub hash: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Transfer {
    pub description: Arc<str>,
    /// How many collectives the rank had made on the group before.
    pub after: u64,
    pub halves: Halves,
}

/// What the checker tells a rank.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    Matched(Vec<(GroupId, Counts)>),
    /// Asks for the fingerprint of so many collectives, as soon as the rank has made them.
    WantFingerprint(GroupId, u64),
    /// Asks for the rank's transfers, as soon as it has any.
    WantTransfers(GroupId),
}

/// The descriptions of a rank's collectives on one group that are not known to match.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Unmatched {
    /// The index of the first of these calls among the group's collectives.
    pub first: u64,
    pub calls: Vec<(Arc<str>, Option<ModelTag>)>,
}

impl Counts {
    pub fn covers(self, other: Self) -> bool {
        self.collectives >= other.collectives && self.transfers >= other.transfers
    }

    pub fn extend_to(&mut self, other: Self) {
        self.collectives = self.collectives.max(other.collectives);
        self.transfers = self.transfers.max(other.transfers);
    }
}

impl Unmatched {
    pub fn call(&self, number: u64) -> Option<(&str, Option<ModelTag>)> {
        let (description, model) = self.calls.get(number.checked_sub(self.first)? as usize)?;
        Some((description, *model))
    }
}

#[test]
fn damaged_messages_cause_no_panic_and_take_little_memory() {
    use crate::net::fuzz;

    let halves = Halves { send: Some(Half { peer: 1, len: 4, dtype: DType::F32 }), receive: None };
    let transfers = vec![Transfer { description: "send".into(), after: 2, halves }];
    let fingerprint = Some(Fingerprint { collectives: 2, hash: 7 });
    fuzz::messages(&[
        ToChecker::OpenGroup((0, 1), "shard".into(), RankList::of([0, 1])),
        ToChecker::Reports(vec![Report { group: (0, 1), fingerprint, transfers }]),
    ]);
    fuzz::messages(&[Notice::Matched(vec![((0, 1), Counts::default())])]);
    let calls = vec![("barrier".into(), Some(ModelTag::default()))];
    fuzz::messages(&[Unmatched { first: 3, calls }]);
}

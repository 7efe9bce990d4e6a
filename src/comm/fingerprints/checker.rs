//! The coordinator's side of the check, which compares fingerprints. It does no I/O, and a report
//! costs it the same at any size of group.

use std::collections::{BTreeMap, HashMap};
use std::mem;

use super::messages::{Counts, Fingerprint, GroupId, Notice, Report, Unmatched};
use super::transfers::{Event, Transfers};
use crate::comm::faults;
use crate::error::{Error, error, who_did_what};
use crate::world::Wait;

pub(super) struct Checker {
    groups: HashMap<GroupId, Group>,
    ranks: Vec<Rank>,
    /// Notices that are yet to be sent, each with its rank.
    outgoing: Vec<(usize, Notice)>,
}

struct Group {
    name: String,
    ranks: Vec<usize>,
    /// Each rank's place in `ranks`.
    places: HashMap<usize, usize>,
    /// How many collectives are matched.
    matched: u64,
    /// The comparisons that lack some member's fingerprint, by their counts of collectives.
    comparisons: BTreeMap<u64, Comparison>,
    /// A member that has left the job. Before it left, all of its own calls were matched.
    departed: Option<usize>,
    transfers: Transfers,
}

#[derive(Default)]
struct Comparison {
    /// The hashes that have been reported, by world rank.
    hashes: HashMap<usize, u64>,
    /// Whether the missing members have been asked.
    asked: bool,
}

#[derive(Default)]
struct Rank {
    groups: Vec<GroupId>,
    /// The comparisons that have this rank's fingerprint, and still lack another's.
    pending: Vec<(GroupId, u64)>,
    /// The matches that this rank has not been told of. They are sent together once nothing is
    /// pending, or sooner if the rank is blocked.
    untold: Vec<(GroupId, Counts)>,
    is_blocked: bool,
}

/// Why the calls on a group cannot go on.
pub(super) enum CheckFailure {
    Known(Error),
    /// A fault that can be put into words only with the descriptions in the members' logs.
    InCollectives(GroupId, CollectiveFault),
}

pub(super) enum CollectiveFault {
    /// After so many collectives, the members' running hashes are not all equal.
    Differ {
        collectives: u64,
        hashes: HashMap<usize, u64>,
    },
    LeftBehind {
        waiting: usize,
        gone: usize,
    },
}

impl Checker {
    pub fn new(job_size: usize) -> Self {
        let ranks = (0..job_size).map(|_| Rank::default()).collect();
        Self { groups: HashMap::new(), ranks, outgoing: Vec::new() }
    }

    pub fn is_in_use(&self) -> bool {
        !self.groups.is_empty()
    }

    pub fn open(&mut self, id: GroupId, name: String, ranks: Vec<usize>) {
        ranks.iter().for_each(|&rank| self.ranks[rank].groups.push(id));
        let group = Group {
            places: ranks.iter().copied().zip(0..).collect(),
            transfers: Transfers::new(ranks.len()),
            name,
            ranks,
            matched: 0,
            comparisons: BTreeMap::new(),
            departed: None,
        };
        self.groups.insert(id, group);
    }

    pub fn take_notices(&mut self) -> Vec<(usize, Notice)> {
        mem::take(&mut self.outgoing)
    }

    pub fn report(&mut self, rank: usize, reports: Vec<Report>) -> Result<(), CheckFailure> {
        for Report { group: id, fingerprint, transfers } in reports {
            let reached = fingerprint.map_or(0, |it| it.collectives);
            self.with_transfers(id, rank, |all, member| all.add(member, transfers, reached))?;
            fingerprint.into_iter().try_for_each(|it| self.compare(id, rank, it))?;
        }
        self.tell_matched(rank);
        Ok(())
    }

    /// Notes that `rank` cannot go on until its reported calls are matched, and asks its peers for
    /// theirs.
    pub fn rank_is_blocked(&mut self, rank: usize) -> Result<(), CheckFailure> {
        for &(id, collectives) in &self.ranks[rank].pending {
            let Some(Group { ranks, comparisons, .. }) = self.groups.get_mut(&id) else { continue };
            let Some(comparison) = comparisons.get_mut(&collectives) else { continue };
            if !mem::replace(&mut comparison.asked, true) {
                let missing = ranks.iter().filter(|rank| !comparison.hashes.contains_key(rank));
                let ask = |&rank| (rank, Notice::WantFingerprint(id, collectives));
                self.outgoing.extend(missing.map(ask));
            }
        }
        for id in self.ranks[rank].groups.clone() {
            self.with_transfers(id, rank, Transfers::rank_is_blocked)?;
        }
        self.ranks[rank].is_blocked = true;
        self.tell_matched(rank);
        Ok(())
    }

    /// `rank` has said goodbye.
    pub fn leave(&mut self, rank: usize) -> Result<(), CheckFailure> {
        for id in self.ranks[rank].groups.clone() {
            self.with_transfers(id, rank, Transfers::leave)?;
            if let Some(group) = self.groups.get_mut(&id) {
                group.departed.get_or_insert(rank);
                group.expect_none_left_behind(id)?;
            }
        }
        Ok(())
    }

    fn compare(
        &mut self,
        id: GroupId,
        rank: usize,
        theirs: Fingerprint,
    ) -> Result<(), CheckFailure> {
        let Fingerprint { collectives, hash } = theirs;
        let is_unmatched =
            |it: &&mut Group| collectives > it.matched && it.places.contains_key(&rank);
        let Some(group) = self.groups.get_mut(&id).filter(is_unmatched) else { return Ok(()) };
        let hashes = &mut group.comparisons.entry(collectives).or_default().hashes;
        hashes.insert(rank, hash);
        self.ranks[rank].pending.push((id, collectives));
        if hashes.len() < group.ranks.len() {
            return group.expect_none_left_behind(id);
        }
        if hashes.values().any(|&other| other != hash) {
            let differ = CollectiveFault::Differ { collectives, hashes: hashes.clone() };
            return Err(CheckFailure::InCollectives(id, differ));
        }

        // Equal hashes vouch for all earlier collectives too.
        group.matched = collectives;
        group.comparisons.retain(|&count, _| count > collectives);
        for member in group.ranks.clone() {
            let Rank { pending, untold, .. } = &mut self.ranks[member];
            pending.retain(|&(other, count)| other != id || count > collectives);
            untold.push((id, Counts { collectives, transfers: 0 }));
            // The reporting rank is told last, since its other reports may match more calls.
            if member != rank {
                self.tell_matched(member);
            }
        }
        Ok(())
    }

    fn tell_matched(&mut self, rank: usize) {
        let Rank { pending, untold, is_blocked, .. } = &mut self.ranks[rank];
        if !untold.is_empty() && (pending.is_empty() || *is_blocked) {
            self.outgoing.push((rank, Notice::Matched(mem::take(untold))));
        }
        *is_blocked &= !pending.is_empty();
    }

    /// Has `change` update a group's transfers for the member that is `rank`, then queues the
    /// notices that follow.
    fn with_transfers(
        &mut self,
        id: GroupId,
        rank: usize,
        change: impl FnOnce(&mut Transfers, usize),
    ) -> Result<(), CheckFailure> {
        let Some(group) = self.groups.get_mut(&id) else { return Ok(()) };
        let Some(&member) = group.places.get(&rank) else { return Ok(()) };
        change(&mut group.transfers, member);
        let events =
            group.transfers.advance(&group.name, &group.ranks).map_err(CheckFailure::Known)?;
        self.outgoing.extend(events.into_iter().map(|(member, event)| {
            let notice = match event {
                Event::Wanted => Notice::WantTransfers(id),
                Event::Matched(transfers) => {
                    Notice::Matched(vec![(id, Counts { collectives: 0, transfers })])
                }
            };
            (group.ranks[member], notice)
        }));
        Ok(())
    }

    /// Which ranks wait for which, as far as their reports show.
    pub fn waits(&self) -> Vec<Wait> {
        let of_group = |group: &Group| group.transfers.waits(&group.ranks);
        self.groups.values().flat_map(of_group).collect()
    }

    /// The error for a fault, given what each rank has listed of its calls on the group.
    pub fn explain<'a>(
        &self,
        id: GroupId,
        fault: &CollectiveFault,
        listed: impl Fn(usize) -> Option<&'a Unmatched>,
    ) -> Error {
        let Group { name, ranks, matched, .. } = &self.groups[&id];
        let call_of = |rank, number| listed(rank)?.call(number);
        match *fault {
            CollectiveFault::LeftBehind { waiting, gone } => {
                let call = call_of(waiting, *matched).map_or("a collective", |(call, _)| call);
                faults::left_behind([waiting, gone], faults::describe(call, Some(*matched), name))
            }
            CollectiveFault::Differ { collectives, ref hashes } => {
                let calls = |number| {
                    ranks.iter().filter_map(move |&rank| Some((rank, call_of(rank, number)?)))
                };
                let differs = |&number: &u64| {
                    let first = calls(number).next().map(|(_, call)| call);
                    calls(number).any(|(_, call)| Some(call) != first)
                };
                if let Some(number) = (*matched..collectives).find(differs) {
                    let (ranks, calls): (Vec<_>, Vec<_>) = calls(number).unzip();
                    let calls = calls.into_iter().map(|(call, model)| (call.into(), model));
                    return faults::calls_differ(number, name, &ranks, calls);
                }
                // The ranks whose calls differ did not answer, so only the hashes can be shown.
                let has_hash = |&rank| (rank, format!("reported the hash {:016x}", hashes[&rank]));
                let (last, who) = (collectives - 1, who_did_what(ranks.iter().map(has_hash)));
                error!(
                    Mismatch,
                    "a collective from #{matched} to #{last} on group {name:?} differs: {who}"
                )
            }
        }
    }
}

impl Group {
    fn expect_none_left_behind(&self, id: GroupId) -> Result<(), CheckFailure> {
        let ahead = || self.comparisons.values().next_back()?.hashes.keys().next().copied();
        match self.departed.and_then(|gone| Some((gone, ahead()?))) {
            Some((gone, waiting)) if gone != waiting => {
                Err(CheckFailure::InCollectives(id, CollectiveFault::LeftBehind { waiting, gone }))
            }
            _ => Ok(()),
        }
    }
}

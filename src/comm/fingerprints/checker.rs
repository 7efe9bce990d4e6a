//! The coordinator's side of the checks: comparing fingerprints. It is pure, and a report costs it the
//! same at any size of group.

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
    /// A member that has left the job. It had waited for its calls to be matched.
    departed: Option<usize>,
    transfers: Transfers,
}

#[derive(Default)]
struct Comparison {
    /// By the members' world ranks.
    hashes: HashMap<usize, u64>,
    /// Whether the missing members have been asked.
    asked: bool,
}

#[derive(Default)]
struct Rank {
    groups: Vec<GroupId>,
    /// The comparisons that have its fingerprint, and are not complete.
    pending: Vec<(GroupId, u64)>,
    /// What is matched, and it has not been told. It is told all at once, unless it waits.
    untold: Vec<(GroupId, Counts)>,
    is_blocked: bool,
}

/// Why the calls on a group cannot go on.
pub(super) enum CheckFailure {
    Known(Error),
    /// Putting it in words takes the descriptions that the members have in their logs.
    InCollectives(GroupId, CollectiveFault),
}

pub(super) enum CollectiveFault {
    /// The members' hashes of so many collectives are these.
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

    /// `rank` cannot go on until what it has reported is matched.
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
            // The rest of this rank's reports may complete more.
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

    /// Has `change` tell a group's transfers something about `rank`, and acts on what follows.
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

    /// Who waits for whom, by what has been reported.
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
                // The ranks that made other calls have fallen silent since.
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

//! A rank's logs: the calls that it has made on each group, and which of them are matched. This
//! does no I/O.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::messages::{Counts, Fingerprint, GroupId, Halves, Notice, Report, Transfer, Unmatched};
use crate::comm::{ModelTag, faults};
use crate::hash::{random, stable_hash};
use crate::world::wire;

/// A program that neither steps nor reads still reports after so many calls, which bounds its logs.
pub(super) const REPORT_EVERY: u64 = 1024;

/// One call, as a rank logs it.
pub(crate) struct LoggedCall {
    /// For a collective, this must be the same on all members.
    pub description: Arc<str>,
    /// This too must be the same on all members of a collective. It is kept out of the description,
    /// so that one description serves every step.
    pub model: Option<ModelTag>,
    /// `None` for a collective.
    pub halves: Option<Halves>,
}

/// A point in a group's log. It stands for all calls up to that point.
#[derive(Clone, Copy)]
pub(crate) struct LogPosition(GroupId, pub(super) Counts);

/// The logs of all of a rank's groups.
#[derive(Default)]
pub(crate) struct Logs {
    groups: BTreeMap<GroupId, Log>,
    /// Reports that are yet to be sent.
    outgoing: Vec<Report>,
}

#[derive(Default)]
struct Log {
    name: String,
    timeout: Duration,
    /// A group of one has nobody to differ from.
    alone: bool,
    /// The running hash of all collectives so far.
    hash: u64,
    made: Counts,
    matched: Counts,
    /// The calls whose results have been taken.
    used: Counts,
    /// What `used` was when the last step ended.
    used_by_last_step: Counts,
    /// What `made` was at the last multiple of [`REPORT_EVERY`].
    last_periodic: Counts,
    /// The calls after those that are `matched`.
    collectives: VecDeque<Collective>,
    transfers: VecDeque<Arc<str>>,
    unreported_transfers: Vec<Transfer>,
    /// The counts of collectives at which the checker wants a fingerprint, and which this rank has
    /// not reached yet.
    wanted_fingerprints: BTreeSet<u64>,
    transfers_wanted: bool,
}

struct Collective {
    description: Arc<str>,
    model: Option<ModelTag>,
    /// The running hash of this collective and all before it.
    hash: u64,
    reported: bool,
}

impl Logs {
    pub fn open(&mut self, id: GroupId, name: &str, size: usize, timeout: Duration) {
        let log = Log { name: name.into(), timeout, alone: size == 1, ..Log::default() };
        self.groups.insert(id, log);
    }

    /// Logs a call, and returns its position. Every [`REPORT_EVERY`] calls it also returns an older
    /// position, which must be matched before the rank goes on.
    pub fn enter(&mut self, id: GroupId, call: LoggedCall) -> (LogPosition, Option<LogPosition>) {
        let log = self.groups.entry(id).or_default();
        if log.alone {
            return (LogPosition(id, log.made), None);
        }
        let (count, is_wanted) = log.append(call);
        let position = LogPosition(id, log.made);
        let overdue = (count % REPORT_EVERY == 0)
            .then(|| LogPosition(id, mem::replace(&mut log.last_periodic, log.made)));
        if is_wanted || overdue.is_some() {
            self.report(&[position]);
        }
        (position, overdue)
    }

    /// Notes that the results of these calls are being used.
    pub fn rely_on(&mut self, LogPosition(id, counts): LogPosition) {
        self.groups.entry(id).or_default().used.extend_to(counts);
    }

    /// The end of each log that has unmatched calls.
    pub fn made(&self) -> Vec<LogPosition> {
        self.unmatched_among(|log| log.made)
    }

    /// As [`made`](Self::made), but only up to the last call whose result has been used.
    pub fn used(&self) -> Vec<LogPosition> {
        self.unmatched_among(|log| log.used)
    }

    /// Ends a step, and returns the calls that were used by the end of the step before and are
    /// still unmatched.
    pub fn end_step(&mut self) -> Vec<LogPosition> {
        let positions = self.unmatched_among(|log| log.used_by_last_step);
        self.groups.values_mut().for_each(|log| log.used_by_last_step = log.used);
        positions
    }

    fn unmatched_among(&self, counts: impl Fn(&Log) -> Counts) -> Vec<LogPosition> {
        let positions = self.groups.iter().map(|(&id, log)| LogPosition(id, counts(log)));
        positions.filter(|&position| !self.is_matched(position)).collect()
    }

    pub fn has_unmatched_transfers(&self, LogPosition(id, counts): LogPosition) -> bool {
        self.groups[&id].matched.transfers < counts.transfers
    }

    pub fn is_matched(&self, LogPosition(id, counts): LogPosition) -> bool {
        self.groups[&id].matched.covers(counts)
    }

    /// Queues whatever the checker still needs to match these calls.
    pub fn report(&mut self, positions: &[LogPosition]) {
        for &LogPosition(group, counts) in positions {
            let Some(log) = self.groups.get_mut(&group) else { continue };
            let fingerprint = log.unreported_fingerprint(counts.collectives);
            let transfers = mem::take(&mut log.unreported_transfers);
            log.transfers_wanted &= transfers.is_empty();
            if fingerprint.is_some() || !transfers.is_empty() {
                self.outgoing.push(Report { group, fingerprint, transfers });
            }
        }
    }

    pub fn take_reports(&mut self) -> Vec<Report> {
        mem::take(&mut self.outgoing)
    }

    /// Takes in a notice from the checker, which may queue a report in reply.
    pub fn hear(&mut self, notice: Notice) {
        match notice {
            Notice::Matched(all) => {
                for (id, counts) in all {
                    self.groups.entry(id).or_default().forget_up_to(counts);
                }
            }
            Notice::WantFingerprint(id, collectives) => {
                let log = self.groups.entry(id).or_default();
                if collectives > log.made.collectives {
                    log.wanted_fingerprints.insert(collectives);
                } else {
                    self.report(&[LogPosition(id, Counts { collectives, transfers: 0 })]);
                }
            }
            Notice::WantTransfers(id) => {
                self.groups.entry(id).or_default().transfers_wanted = true;
                self.report(&[LogPosition(id, Counts::default())]);
            }
        }
    }

    pub fn unmatched(&self, id: GroupId) -> Option<Unmatched> {
        let log = self.groups.get(&id)?;
        let calls = log.collectives.iter().map(|call| (Arc::clone(&call.description), call.model));
        Some(Unmatched { first: log.matched.collectives, calls: calls.collect() })
    }

    /// The answer to the checker's question after a fault: the unmatched collectives of the group it names.
    pub fn answer(&self, question: &[u8]) -> Option<Vec<u8>> {
        wire::encode(&self.unmatched(wire::decode(question).ok()?)?).ok()
    }

    /// How long a rank may wait for these calls to be matched.
    pub fn timeout(&self, LogPosition(id, _): LogPosition) -> Duration {
        self.groups[&id].timeout
    }

    /// Names the earliest of these calls that is not matched.
    pub fn describe_first_unmatched(&self, LogPosition(id, counts): LogPosition) -> String {
        let Log { name, matched, collectives, transfers, .. } = &self.groups[&id];
        match collectives.front() {
            Some(call) if counts.collectives > matched.collectives => {
                faults::describe(&call.description, Some(matched.collectives), name)
            }
            _ => faults::describe(transfers.front().map_or("a call", |it| it), None, name),
        }
    }
}

impl Log {
    /// Returns how many collectives, or how many transfers, the log now has, and whether the
    /// checker has asked for this call.
    fn append(&mut self, LoggedCall { description, model, halves }: LoggedCall) -> (u64, bool) {
        let Some(halves) = halves else {
            self.hash = random(self.hash, stable_hash(description.as_bytes()));
            self.hash = model.map_or(self.hash, |tag| tag.mix_into(self.hash));
            self.collectives.push_back(Collective {
                description,
                model,
                hash: self.hash,
                reported: false,
            });
            self.made.collectives += 1;
            let count = self.made.collectives;
            return (count, self.wanted_fingerprints.remove(&count));
        };
        self.transfers.push_back(Arc::clone(&description));
        let after = self.made.collectives;
        self.unreported_transfers.push(Transfer { description, after, halves });
        self.made.transfers += 1;
        (self.made.transfers, self.transfers_wanted)
    }

    /// The fingerprint after so many collectives, unless those are matched or that fingerprint has
    /// been reported.
    fn unreported_fingerprint(&mut self, collectives: u64) -> Option<Fingerprint> {
        let index = collectives.checked_sub(self.matched.collectives + 1)?;
        let last = self.collectives.get_mut(index as usize)?;
        let is_new = !mem::replace(&mut last.reported, true);
        is_new.then_some(Fingerprint { collectives, hash: last.hash })
    }

    fn forget_up_to(&mut self, counts: Counts) {
        while self.matched.collectives < counts.collectives
            && self.collectives.pop_front().is_some()
        {
            self.matched.collectives += 1;
        }
        while self.matched.transfers < counts.transfers && self.transfers.pop_front().is_some() {
            self.matched.transfers += 1;
        }
    }
}

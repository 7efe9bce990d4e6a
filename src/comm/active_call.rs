//! One call while it is under way: how long it may wait, and the words for its failure.

use std::cell::OnceCell;
use std::fmt;
use std::time::Duration;

use super::ModelTag;
use super::call::{Call, Signature};
use super::deadlock::Blocked;
use super::faults::{self, Direction};
use super::members::Members;
use crate::clock::Stopwatch;
use crate::error::{Error, Ranks, Result, error};
use crate::world::RecordId;

/// How long a blocked caller keeps offering its core to others before it pays for a sleep.
pub(super) const YIELDING: Duration = Duration::from_micros(500);
/// How often a sleeping call checks whether to [keep waiting](ActiveCall::keep_waiting). Progress
/// wakes it sooner.
pub(super) const NAP: Duration = Duration::from_millis(50);

/// The same in an expendable job, whose failure its ranks are to outlive with no delay.
const SHORT_NAP: Duration = Duration::from_millis(4);

/// How long a model's collective waits before the coordinator looks for a [deadlock](super::deadlock).
pub(super) const SUSPICIOUS: Duration = Duration::from_millis(250);

/// Which thread runs a call. That decides whether the call may spin while it waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    /// The user's thread, which has nothing else to do until the call ends.
    Blocked,
    /// The queue's thread, which takes its time from the computation that it overlaps.
    Background,
}

pub(super) struct ActiveCall<'a> {
    pub members: &'a Members,
    pub signature: Signature,
    pub unit: &'a str,
    pub model: Option<ModelTag>,
    pub caller: Caller,
    /// The number of the group's latest collective, which is this call unless this is a transfer.
    number: u64,
    /// The call's entry in the flight recorder, once it has one.
    record: Option<RecordId>,
    blocked: OnceCell<Blocked>,
}

impl<'a> ActiveCall<'a> {
    pub fn new(
        members: &'a Members,
        signature: Signature,
        &Call { unit, model, .. }: &Call<'a>,
        number: u64,
        caller: Caller,
    ) -> Self {
        Self {
            members,
            signature,
            unit,
            model,
            caller,
            number,
            record: None,
            blocked: OnceCell::new(),
        }
    }

    /// Has `run` make the call, which the flight recorder shows as open meanwhile. A call that
    /// fails stays open.
    pub fn recorded(&mut self, run: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let (kind, Members { recorder, name, .. }) = (self.signature.kind, self.members);
        let record = recorder.begin(kind.name(), self.collective_number(), self.unit, name);
        self.record = Some(record);
        self.members.watched.begin_collective(self.number);
        run(self).map(|()| recorder.finish(record))
    }

    /// How long the call may sleep at a time.
    pub fn nap(&self) -> Duration {
        if self.members.client.is_expendable() { SHORT_NAP } else { NAP }
    }

    /// Only collectives are numbered.
    pub fn collective_number(&self) -> Option<u64> {
        self.signature.kind.is_collective().then_some(self.number)
    }

    pub fn rank(&self) -> usize {
        self.members.ranks[self.members.me]
    }

    pub fn world_ranks(&self, members: &[usize]) -> Vec<usize> {
        members.iter().map(|&member| self.members.ranks[member]).collect()
    }

    /// Records which members hold the call up. Fails if the job has failed, or if the wait has
    /// passed the group's timeout.
    pub fn keep_waiting(&self, awaited: &[usize], since: &Stopwatch) -> Result<()> {
        let Members { client, timeout, .. } = self.members;
        client.check()?;
        let awaited = self.world_ranks(awaited);
        if let Some(record) = self.record {
            self.members.recorder.awaits(record, &awaited);
        }
        if let (Some(tag), Some(number)) = (self.model, self.collective_number())
            && since.elapsed() >= SUSPICIOUS
        {
            let call = || format!("{self}, for model {}", tag.model);
            let watched = &self.members.watched;
            self.blocked.get_or_init(|| watched.block_in_collective(number, call())).report();
        }
        if awaited.is_empty() || since.elapsed() < *timeout {
            return Ok(());
        }
        Err(client.give_up(&self.to_string(), &awaited, *timeout))
    }

    /// Fails if one of these members has left the job.
    pub fn expect_present(&self, awaited: &[usize]) -> Result<()> {
        let gone =
            self.world_ranks(awaited).into_iter().find(|&peer| self.members.client.has_left(peer));
        gone.map_or(Ok(()), |gone| Err(faults::left_behind([self.rank(), gone], self)))
    }

    /// The error for a call that another member has given up. It is that member's own cause, if the
    /// coordinator brings it in time.
    pub fn abandoned(&self, awaited: &[usize]) -> Error {
        let (rank, awaited) = (self.rank(), self.world_ranks(awaited));
        let symptom = match awaited.first() {
            None => error!(RankFailed, "another rank gave up {self}"),
            Some(&late) => {
                let who = Ranks(&awaited);
                error!(
                    RankFailed,
                    "rank {rank} was waiting for {who} in {self} when another rank gave that up"
                )
                .blaming(late)
            }
        };
        self.members.client.fail_unless_explained(symptom)
    }

    /// The error for a collective that differs. `calls` has each member's call in words, and its
    /// tag.
    pub fn mismatch(&self, calls: impl Iterator<Item = (String, Option<ModelTag>)>) -> Error {
        faults::calls_differ(self.number, &self.members.name, &self.members.ranks, calls)
    }

    /// Fails unless what one member sends is what another expects.
    pub fn compare_transfer(
        &self,
        [from, to]: [usize; 2],
        [sent, wanted]: [Signature; 2],
    ) -> Result<()> {
        let amount = |of: Signature| format!("{} x {}", of.count, of.dtype);
        if (sent.count, sent.dtype) == (wanted.count, wanted.dtype) {
            return Ok(());
        }
        let Members { name, ranks, .. } = self.members;
        Err(faults::amounts_differ(
            name,
            [ranks[from], ranks[to]],
            [&amount(sent), &amount(wanted)],
        ))
    }

    /// The error for a transfer whose `peer` is itself waiting for this rank: in this `half` of
    /// another transfer, or in a collective if `half` is `None`.
    pub fn deadlock(&self, peer: usize, half: Option<Direction>) -> Error {
        faults::deadlock([self.rank(), self.members.ranks[peer]], self, half)
    }
}

impl fmt::Display for ActiveCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&faults::describe(
            &self.signature.describe(self.unit),
            self.collective_number(),
            &self.members.name,
        ))
    }
}

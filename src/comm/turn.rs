//! One call on a CPU group while it is under way: how long it may wait, and the words for its failure.

use std::fmt;
use std::time::Instant;

use super::call::Signature;
use super::channel::{Caller, Members};
use crate::error::{Error, Ranks, Result, error, who_did_what};
use crate::world::{LineId, ledger};

pub(super) struct Turn<'a> {
    pub members: &'a Members,
    pub signature: Signature,
    pub unit: &'a str,
    pub caller: Caller,
    /// Of the group's last collective, which is this call unless that is a transfer.
    number: u64,
    line: LineId,
}

impl<'a> Turn<'a> {
    pub fn begin(
        members: &'a Members,
        signature: Signature,
        unit: &'a str,
        number: u64,
        caller: Caller,
    ) -> Self {
        let (kind, journal) = (signature.kind, &members.link.journal);
        let line =
            journal.begin(kind.name(), kind.is_collective().then_some(number), unit, &members.name);
        Self { members, signature, unit, caller, number, line }
    }

    pub fn finish(self) {
        self.members.link.journal.finish(self.line);
    }

    pub fn rank(&self) -> usize {
        self.members.ranks[self.members.me]
    }

    pub fn world_ranks(&self, members: &[usize]) -> Vec<usize> {
        members.iter().map(|&member| self.members.ranks[member]).collect()
    }

    /// Notes which members hold the call up, and fails if the job has, or if they have for too long.
    pub fn keep_waiting(&self, awaited: &[usize], since: Instant) -> Result<()> {
        let Members { link, timeout, .. } = self.members;
        link.check()?;
        let awaited = self.world_ranks(awaited);
        link.journal.awaits(self.line, &awaited);
        if awaited.is_empty() || since.elapsed() < *timeout {
            return Ok(());
        }
        Err(link.give_up(&self.to_string(), &awaited, *timeout))
    }

    /// Fails if one of these members has left the job.
    pub fn expect_present(&self, awaited: &[usize]) -> Result<()> {
        let gone =
            self.world_ranks(awaited).into_iter().find(|&peer| self.members.link.has_left(peer));
        gone.map_or(Ok(()), |gone| {
            let rank = self.rank();
            Err(error!(
                RankFailed,
                "rank {gone} left the job while rank {rank} waited for it in {self}"
            )
            .blaming(gone))
        })
    }

    /// The symptom of a failure that another member knows more about.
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
        self.members.link.fail_unless_explained(symptom)
    }

    /// `calls` describes that of each member.
    pub fn mismatch(&self, calls: impl Iterator<Item = String>) -> Error {
        let Self { members: Members { name, ranks, .. }, number, .. } = self;
        let deeds = who_did_what(
            ranks.iter().zip(calls).map(|(&rank, call)| (rank, format!("called {call}"))),
        );
        error!(Mismatch, "collective #{number} on group {name:?} differs: {deeds}")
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
        let (from, to, sent, wanted) = (ranks[from], ranks[to], amount(sent), amount(wanted));
        Err(error!(
            Mismatch,
            "on group {name:?}, rank {from} sent {sent}, but rank {to} expected {wanted}"
        ))
    }

    /// The error for a transfer whose `peer` waits in turn, in a collective or in this `half` of a transfer.
    pub fn deadlock(&self, peer: usize, half: Option<Direction>) -> Error {
        let theirs = match half {
            None => "is in a collective",
            Some(Direction::Send) => "is sending to it too; use send_recv to swap",
            Some(Direction::Receive) => "is receiving from it too; use send_recv to swap",
        };
        let (rank, peer) = (self.rank(), self.members.ranks[peer]);
        error!(Mismatch, "rank {rank} waits for rank {peer} in {self}, but rank {peer} {theirs}")
    }
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Send,
    Receive,
}

impl fmt::Display for Turn<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.signature.kind.is_collective().then_some(self.number);
        f.write_str(&ledger::describe(
            &self.signature.describe(self.unit),
            number,
            &self.members.name,
        ))
    }
}

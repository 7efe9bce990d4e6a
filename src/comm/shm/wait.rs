//! Waiting for other members: spin, then yield, then sleep, and never for ever.

use std::time::{Duration, Instant};
use std::{fmt, hint, thread};

use super::block::Block;
use crate::comm::call::{Kind, Signature};
use crate::comm::channel::{Caller, Members};
use crate::error::{Error, Ranks, Result, error};

/// A few microseconds: what a peer on another core needs to answer.
const SPINS: usize = 256;

/// How long a blocked caller keeps offering its core to others before it pays for a sleep.
const YIELDING: Duration = Duration::from_micros(500);

/// How often a sleeper looks for failures elsewhere in the job. Progress wakes it at once.
const NAP: Duration = Duration::from_millis(50);

/// One call's waits, and the words for their failure.
pub(super) struct Waiter<'a> {
    pub members: &'a Members,
    pub block: &'a Block,
    pub signature: Signature,
    pub unit: &'a str,
    pub number: u64,
    pub caller: Caller,
    pub roomy: bool,
}

impl Waiter<'_> {
    /// Waits until `ready`. Once it has come to sleeping, `awaited` is asked now and then for the
    /// members that hold it up, or for an error if they never can come.
    pub fn until(
        &self,
        ready: impl Fn() -> bool,
        awaited: impl Fn() -> Result<Vec<usize>>,
    ) -> Result<()> {
        let spins = if self.roomy && self.caller == Caller::Blocked { SPINS } else { 1 };
        for _ in 0..spins {
            if ready() {
                return Ok(());
            }
            hint::spin_loop();
        }
        let start = Instant::now();
        while self.caller == Caller::Blocked && start.elapsed() < YIELDING {
            thread::yield_now();
            if ready() {
                return Ok(());
            }
        }
        loop {
            let nap = NAP.min(self.members.timeout.saturating_sub(start.elapsed()));
            self.block.sleep(nap, || ready() || self.block.has_failed());
            if ready() {
                return Ok(());
            }
            if self.block.has_failed() {
                return Err(self.abandoned_awaiting(&awaited().unwrap_or_default()));
            }
            let trouble = awaited().and_then(|awaited| self.can_still_come(&awaited, start));
            // A member may have done its part, and left, since `ready` was asked.
            if trouble.is_err() && !ready() {
                return trouble;
            }
        }
    }

    /// The error for a call that another member has given up. That member knows why.
    pub fn abandoned(&self) -> Error {
        self.members.link.fail_unless_explained(error!(RankFailed, "another rank gave up {self}"))
    }

    /// As [`abandoned`](Self::abandoned). The reason cannot arrive if rank 0, which would pass it
    /// on, is the one that has stalled, so this also says what is known here.
    fn abandoned_awaiting(&self, awaited: &[usize]) -> Error {
        let Members { ranks, me, link, .. } = self.members;
        let awaited = self.world_ranks(awaited);
        let Some(&late) = awaited.first() else { return self.abandoned() };
        let (rank, who) = (ranks[*me], Ranks(&awaited));
        let symptom = error!(
            RankFailed,
            "rank {rank} was waiting for {who} in {self} when another rank gave that up"
        );
        link.fail_unless_explained(symptom.blaming(late))
    }

    fn world_ranks(&self, members: &[usize]) -> Vec<usize> {
        members.iter().map(|&member| self.members.ranks[member]).collect()
    }

    fn can_still_come(&self, awaited: &[usize], since: Instant) -> Result<()> {
        let Members { ranks, me, timeout, link, .. } = self.members;
        link.check()?;
        let (rank, awaited) = (ranks[*me], self.world_ranks(awaited));
        if let Some(&gone) = awaited.iter().find(|&&peer| link.has_left(peer)) {
            let cause = error!(
                RankFailed,
                "rank {gone} left the job while rank {rank} waited for it in {self}"
            );
            return Err(cause.blaming(gone));
        }
        match awaited.first() {
            Some(&late) if since.elapsed() >= *timeout => {
                let who = Ranks(&awaited);
                Err(error!(
                    Timeout,
                    "rank {rank} timed out after {timeout:?} waiting for {who} in {self}"
                )
                .blaming(late))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Waiter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = (!matches!(self.signature.kind, Kind::Transfer { .. })).then_some(self.number);
        f.write_str(&crate::world::ledger::describe(
            &self.signature.describe(self.unit),
            number,
            &self.members.name,
        ))
    }
}

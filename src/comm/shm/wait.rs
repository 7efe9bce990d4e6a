//! Waiting for other members: spin, then yield, then sleep, and never for ever.

use std::ops::Deref;
use std::{hint, thread};

use super::memory::GroupMemory;
use crate::clock::Stopwatch;
use crate::comm::active_call::{ActiveCall, Caller, YIELDING};
use crate::error::Result;

/// So many spins take a few microseconds, in which a peer on another core can answer.
const SPINS: usize = 256;

/// One call's waits.
pub(super) struct Waiter<'a> {
    pub active: &'a ActiveCall<'a>,
    pub memory: &'a GroupMemory,
    pub may_spin: bool,
}

impl<'a> Deref for Waiter<'a> {
    type Target = ActiveCall<'a>;

    fn deref(&self) -> &ActiveCall<'a> {
        self.active
    }
}

impl Waiter<'_> {
    /// Waits until `ready` holds. Between sleeps it calls `awaited`, which returns the members that
    /// hold up the wait, or an error if they can never come.
    pub fn until(
        &self,
        ready: impl Fn() -> bool,
        awaited: impl Fn() -> Result<Vec<usize>>,
    ) -> Result<()> {
        let spins = if self.may_spin && self.caller == Caller::Blocked { SPINS } else { 1 };
        for _ in 0..spins {
            if ready() {
                return Ok(());
            }
            hint::spin_loop();
        }
        let start = Stopwatch::start();
        while self.caller == Caller::Blocked && start.elapsed() < YIELDING {
            thread::yield_now();
            if ready() {
                return Ok(());
            }
        }
        loop {
            let nap = self.nap().min(self.members.timeout.saturating_sub(start.elapsed()));
            self.memory.sleep(nap, || ready() || self.memory.has_failed());
            if ready() {
                return Ok(());
            }
            if self.memory.has_failed() {
                return Err(self.abandoned(&awaited().unwrap_or_default()));
            }
            let awaited = awaited().and_then(|it| {
                self.members.client.check().and(self.expect_present(&it)).map(|()| it)
            });
            // A member may have done its part, and left, since `ready` was asked.
            if !ready() {
                self.keep_waiting(&awaited?, &start)?;
            }
        }
    }
}

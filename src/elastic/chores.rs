//! Work that one replica does for all, and the end of the run.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::session::Known;
use super::{Elastic, Held};
use crate::error::{Error, Result};
use crate::quorum::wire::{Chore, Place};
use crate::world::store::Notice;

/// Whose turn it is.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Turn {
    Ours,
    /// Another replica has done the chore.
    Done,
    /// This replica lacks the last step.
    Behind,
}

impl Elastic {
    /// Runs `chore` on all ranks of one replica, the *leader*, and returns `Some` there. It is for what must not depend
    /// on any one replica: printing, saving, validating. All replicas call it after the same steps.
    ///
    /// The others wait, and if the leader is lost, the next one runs `chore` again. So a chore runs twice only if its
    /// replica is lost before the coordinator has heard of its end. A replica that is behind passes over it.
    pub fn once<T, E: From<Error>>(
        &mut self,
        chore: impl FnOnce() -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        self.excuse_failed_chore();
        let (step, last) = (self.steps.start, self.last_chore);
        self.last_chore =
            Chore { step, number: if last.step == step { last.number + 1 } else { 1 } };
        if self.await_turn(self.last_chore)? != Turn::Ours {
            return Ok(None);
        }
        let result = chore();
        // A leader that was dropped in the middle of a save fails in it, and the chore is then another's.
        let is_own_failure = result.is_err() && !self.has_been_replaced();
        if !is_own_failure && self.ranks.any([result.is_err()])? == [false] {
            self.report_done(self.last_chore);
        } else if is_own_failure || self.await_turn(self.last_chore)? == Turn::Ours {
            self.has_failed_chore = true;
        } else {
            return Ok(None);
        }
        result.map(Some)
    }

    pub(super) fn excuse_failed_chore(&mut self) {
        if std::mem::take(&mut self.has_failed_chore) {
            self.report_done(self.last_chore);
        }
    }

    /// Ends the run, after its last [chore](Self::once). Replicas that are behind or are still starting then end too.
    pub fn finish(self) -> Result<()> {
        let (world, shared) = (self.ranks.world(), &self.session.shared);
        let has_state = matches!(self.state, Held::Current(_));
        self.ranks.barrier()?;
        if has_state {
            self.report_done(Chore::END);
        }
        self.ranks.follow_first(|| {
            let patience = if has_state { self.session.terms.deadline } else { world.timeout() };
            let is_over = shared.wait(patience, |known| {
                known.view.as_ref().filter(|it| it.done == Chore::END).map(drop)
            })?;
            // A replica that has seen the last chore done needs no coordinator to confirm that.
            if is_over.is_none() && !has_state {
                return Err(shared.timed_out(format_args!("for the end of the run"), patience));
            }
            Notice::Finished.mark();
            Ok(())
        })
    }

    /// Each rank asks the coordinator anew, since its own view may be older than the one by which rank 0 took the turn.
    /// A collective would hang if the chore has failed on some ranks only.
    fn has_been_replaced(&self) -> bool {
        let shared = &self.session.shared;
        let renewed = Instant::now() + self.session.terms.deadline;
        shared.known.lock().ping(shared.origin);
        let place = shared.wait(self.ranks.world().timeout(), |known| {
            known.place().filter(|_| known.lease >= Some(renewed))
        });
        matches!(place, Ok(Some(Place::Behind | Place::Follower)))
    }

    fn await_turn(&mut self, chore: Chore) -> Result<Turn> {
        if !matches!(self.state, Held::Current(_)) {
            return Ok(Turn::Behind);
        }
        let (shared, timeout) = (&self.session.shared, self.ranks.world().timeout());
        // Rank 0 decides only once no rank of its replica is frozen.
        self.ranks.barrier()?;
        let turn = self.ranks.follow_first(|| {
            let turn = self
                .engine
                .sharding()
                .waits
                .count(|| shared.wait(timeout, |known| self.turn(known, chore)))?;
            turn.ok_or_else(|| {
                shared.timed_out(format_args!("for its leader, after step {}", chore.step), timeout)
            })
        })?;
        if turn == Turn::Behind {
            self.state = Held::Nothing;
        }
        Ok(turn)
    }

    fn turn(&self, known: &Known, chore: Chore) -> Option<Turn> {
        let has_same_id = matches!((&self.state, &known.machine), (Held::Current(id), Some(machine)) if *id == machine.id);
        match known.place() {
            _ if !has_same_id => Some(Turn::Behind),
            _ if known.done >= chore => Some(Turn::Done),
            Some(Place::Leader) => Some(Turn::Ours),
            Some(Place::Behind) => Some(Turn::Behind),
            _ => None,
        }
    }

    fn report_done(&self, chore: Chore) {
        let shared = &self.session.shared;
        let mut known = shared.known.lock();
        if known.machine.is_some() {
            known.done = known.done.max(chore);
            known.ping(shared.origin);
        }
    }
}

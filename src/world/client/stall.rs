//! What a rank does when a wait does not end: it asks the coordinator why, and blames rank 0 if the
//! coordinator is silent.

use std::time::Duration;

use super::inbox::Heard;
use super::{CoordinatorClient, REPLY};
use crate::error::{Error, Ranks, error};
use crate::world::wire::ToCoordinator;

/// How long a live coordinator may take to answer a ping, on a machine that is short of cores.
const SIGN_OF_LIFE: Duration = Duration::from_secs(2);
/// How long a live coordinator may take to poll all ranks and fail the job. It may have to finish
/// an earlier poll first.
const VERDICT: Duration = Duration::from_secs(4);
/// How long `devicemesh doctor` waits for a rank's stall report.
pub(in crate::world) const STALL_REPORT_TIME: Duration = Duration::from_secs(3);

impl CoordinatorClient {
    /// Fails the job because `call` has passed its deadline. The coordinator works out who is at
    /// fault. If rank 0 has left, and the coordinator with it, the `awaited` ranks are blamed.
    pub fn give_up(&self, call: &str, awaited: &[usize], waited: Duration) -> Error {
        let timed_out = format!("rank {} timed out after {waited:?}", self.rank);
        self.fail(match self.connection.get().is_none() || self.report_stuck(Some(call), waited) {
            true => error!(Timeout, "{timed_out} in {call}"),
            false if self.has_left(0) => match awaited {
                [] => error!(Timeout, "{timed_out} in {call}"),
                [first, ..] => {
                    error!(Timeout, "{timed_out} waiting for {} in {call}", Ranks(awaited))
                        .blaming(*first)
                }
            },
            false => error!(
                Timeout,
                "{timed_out} waiting for rank 0 in {call}: {}",
                self.no_coordinator()
            )
            .blaming(0),
        })
    }

    /// Tells the coordinator that this rank gives up, and gives it time to fail the job. Returns
    /// whether the coordinator is alive.
    pub(super) fn report_stuck(&self, call: Option<&str>, waited: Duration) -> bool {
        self.tell(&ToCoordinator::Stuck(call.map(Into::into), waited));
        let answers = self.coordinator_answers();
        if answers {
            self.inbox.wait(VERDICT, |_| self.check().is_err());
        }
        answers
    }

    /// As [`fail`](Self::fail), for what may be the symptom of a failure that the coordinator is about to report.
    pub fn fail_unless_explained(&self, symptom: Error) -> Error {
        self.fail(self.await_explanation(REPLY, None, &symptom).unwrap_or(symptom))
    }

    /// Waits for the coordinator to bring the real cause of a `symptom`. It gives up after
    /// `patience`, or once the `suspect` has said goodbye.
    pub fn await_explanation(
        &self,
        patience: Duration,
        suspect: Option<usize>,
        symptom: &Error,
    ) -> Option<Error> {
        self.connection.get()?;
        // A peer that gave up on a silent coordinator had no way to say so, so the coordinator's
        // silence is then the cause.
        if !self.coordinator_answers() {
            if self.has_left(0) {
                return self.check().err();
            }
            let cause =
                Error::new(symptom.kind(), format_args!("{symptom}: {}", self.no_coordinator()));
            return Some(self.fail(cause.blaming(0)));
        }
        let has_left = |heard: &Heard| suspect.is_some_and(|it| heard.left.contains(&it));
        self.inbox.wait(patience, |heard| self.check().is_err() || has_left(heard));
        self.check().err()
    }

    /// Asks the coordinator where all ranks are.
    pub(in crate::world) fn request_stall_report(&self) -> String {
        if let Err(cause) = self.check() {
            return format!("the job has failed: {cause}");
        }
        self.inbox.update(|heard| heard.report = None);
        self.tell(&ToCoordinator::AskForStallReport);
        self.inbox
            .wait(REPLY + crate::world::membership::POLL_TIME, |heard| heard.report.is_some());
        let report = self.inbox.lock().report.take();
        report.unwrap_or_else(|| self.no_coordinator()) + &self.remark.lock()
    }

    fn coordinator_answers(&self) -> bool {
        let before = self.inbox.lock().pongs;
        self.tell(&ToCoordinator::Ping);
        self.inbox.wait(SIGN_OF_LIFE, |heard| {
            heard.pongs > before || heard.coordinator_closed || self.check().is_err()
        });
        self.inbox.update(|heard| {
            heard.coordinator_silent = heard.pongs == before && self.check().is_ok();
            heard.pongs > before
        })
    }

    pub(super) fn no_coordinator(&self) -> String {
        let fate = if self.has_left(0) { "has left the job" } else { "does not answer" };
        format!("{} {fate}", self.first_rank())
    }
}

//! Finding out from the hub why a wait does not end, and what to say if the hub itself is silent.

use std::time::Duration;

use super::{Link, REPLY};
use crate::error::{Error, Ranks, error};
use crate::world::wire::ToHub;

/// How long a hub that runs may take to show it, on a machine that is short of cores.
const SIGN_OF_LIFE: Duration = Duration::from_secs(2);
/// How long a hub that runs may take to call the roll, perhaps after another's roll call.
const VERDICT: Duration = Duration::from_secs(4);
/// How long a rank may take over a report.
pub(in crate::world) const INQUIRY: Duration = Duration::from_secs(3);

impl Link {
    /// Fails the job because `call` has passed its deadline. The hub works out who is at fault, and
    /// once it has gone the `awaited` ranks are.
    pub fn give_up(&self, call: &str, awaited: &[usize], waited: Duration) -> Error {
        let timed_out = format!("rank {} timed out after {waited:?}", self.rank);
        self.flush();
        self.fail(match self.hub.get().is_none() || self.report_stuck(Some(call), waited) {
            true => error!(Timeout, "{timed_out} in {call}"),
            false if self.has_left(0) => match awaited {
                [] => error!(Timeout, "{timed_out} in {call}"),
                [first, ..] => {
                    error!(Timeout, "{timed_out} waiting for {} in {call}", Ranks(awaited))
                        .blaming(*first)
                }
            },
            false => error!(Timeout, "{timed_out} waiting for rank 0 in {call}: {}", self.no_hub())
                .blaming(0),
        })
    }

    /// Gives the hub time to fail the job, and says whether it answers.
    pub(super) fn report_stuck(&self, call: Option<&str>, waited: Duration) -> bool {
        self.tell(&ToHub::Stuck(call.map(Into::into), waited));
        let answers = self.hub_answers();
        if answers {
            self.wait(VERDICT, |_| self.check().is_err());
        }
        answers
    }

    /// As [`fail`](Self::fail), for what may be the symptom of a failure that the hub is about to report.
    pub fn fail_unless_explained(&self, symptom: Error) -> Error {
        self.fail(self.await_explanation(REPLY, None, &symptom).unwrap_or(symptom))
    }

    /// Waits for the cause of a symptom, though no longer than until the `suspect` has left the job.
    pub fn await_explanation(
        &self,
        patience: Duration,
        suspect: Option<usize>,
        symptom: &Error,
    ) -> Option<Error> {
        self.hub.get()?;
        // A peer that gives up on a silent hub has no way to say so.
        if !self.hub_answers() {
            if self.has_left(0) {
                return self.check().err();
            }
            let cause = Error::new(symptom.kind(), format_args!("{symptom}: {}", self.no_hub()));
            return Some(self.fail(cause.blaming(0)));
        }
        let has_left = |news: &super::News| suspect.is_some_and(|it| news.left.contains(&it));
        self.wait(patience, |news| self.check().is_err() || has_left(news));
        self.check().err()
    }

    /// Where all ranks are.
    pub(in crate::world) fn inquire(&self) -> String {
        if let Err(cause) = self.check() {
            return format!("the job has failed: {cause}");
        }
        self.update(|news| news.report = None);
        self.tell(&ToHub::Inquire);
        self.wait(REPLY + crate::world::hub::ROLL_CALL, |news| news.report.is_some());
        let report = self.news.lock().report.take();
        report.unwrap_or_else(|| self.no_hub())
    }

    fn hub_answers(&self) -> bool {
        let before = self.news.lock().pongs;
        self.tell(&ToHub::Ping);
        self.wait(SIGN_OF_LIFE, |news| {
            news.pongs > before || news.hub_closed || self.check().is_err()
        });
        self.update(|news| {
            news.hub_silent = news.pongs == before && self.check().is_ok();
            news.pongs > before
        })
    }

    pub(super) fn no_hub(&self) -> String {
        let fate = if self.has_left(0) { "has left the job" } else { "does not answer" };
        format!("{} {fate}", self.first_rank())
    }
}

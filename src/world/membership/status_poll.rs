//! The *status poll*, which asks every rank where it is, and what follows from the answers.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::time::{Duration, Instant};

use super::{Membership, RankState};
use crate::clock::Deadline;
use crate::error::{Error, Ranks, error};
use crate::world::service::ServiceId;
use crate::world::stall_report::{Activity, RankStatus, StallReport, Wait};
use crate::world::wire::{FromCoordinator, Status};

/// How long ranks have to answer.
pub(in crate::world) const POLL_TIME: Duration = Duration::from_secs(1);

/// Why the ranks are polled.
pub(super) enum PollReason {
    /// `rank` wants to know where all ranks are.
    Report { rank: usize },
    /// `rank` has waited this long in this call, or else in its meeting.
    Deadline { rank: usize, call: Option<String>, waited: Duration },
    /// A service has found a fault, and needs the ranks' answers to name it.
    Fault { service: ServiceId, question: Vec<u8> },
}

/// One poll runs at a time, and serves all reasons that came before it began.
#[derive(Default)]
pub(super) struct StatusPoll {
    queued: Vec<PollReason>,
    /// Many ranks give up at once, so only the first deadline and the first fault start a poll.
    has_deadline: bool,
    has_fault: bool,
    running: Option<Running>,
}

struct Running {
    reasons: Vec<PollReason>,
    end: Deadline,
    silent: HashSet<usize>,
    answers: HashMap<usize, Status>,
}

impl StatusPoll {
    pub fn request(&mut self, reason: PollReason) {
        let is_repeat = match reason {
            PollReason::Report { .. } => false,
            PollReason::Deadline { .. } => mem::replace(&mut self.has_deadline, true),
            PollReason::Fault { .. } => mem::replace(&mut self.has_fault, true),
        };
        if !is_repeat {
            self.queued.push(reason);
        }
    }

    pub fn answer(&mut self, rank: usize, answer: Status) {
        if let Some(running) = &mut self.running {
            running.silent.remove(&rank);
            running.answers.insert(rank, answer);
        }
    }

    /// Stops waiting for the answer of `rank`.
    pub fn excuse(&mut self, rank: usize) {
        if let Some(running) = &mut self.running {
            running.silent.remove(&rank);
        }
    }
}

impl Membership {
    /// Ends the running poll if it is over, and starts the next. Returns when to look again at the
    /// poll that then runs.
    pub(super) fn advance_status_poll(&mut self, now: Instant) -> Option<Instant> {
        let is_over = |running: &mut Running| running.silent.is_empty() || running.end.has_passed();
        if let Some(running) = self.status_poll.running.take_if(is_over) {
            self.conclude(running);
        }
        if self.status_poll.running.is_none() && !self.status_poll.queued.is_empty() {
            let reasons = mem::take(&mut self.status_poll.queued);
            let question = reasons.iter().find_map(|reason| match reason {
                PollReason::Fault { service, question } => Some((*service, question.clone())),
                _ => None,
            });
            let present =
                Vec::from_iter((0..self.ranks.len()).filter(|&it| self.host(it).is_some()));
            self.mailbox.post(present.iter().copied(), &FromCoordinator::StatusPoll { question });
            let (end, silent) = (Deadline::after(POLL_TIME), present.into_iter().collect());
            self.status_poll.running =
                Some(Running { reasons, end, silent, answers: HashMap::new() });
        }
        Some(now + self.status_poll.running.as_ref()?.end.nap())
    }

    fn conclude(&mut self, Running { reasons, answers, .. }: Running) {
        let stall_report = self.stall_report(&answers);
        for reason in reasons {
            match reason {
                PollReason::Report { rank } => {
                    self.mailbox.post([rank], &FromCoordinator::Report(stall_report.in_full()));
                }
                // The poll has brought a fault to light, which explains more. The deadline waits
                // for the fault's own poll.
                deadline @ PollReason::Deadline { .. }
                    if self.status_poll.has_fault && !self.has_failed() =>
                {
                    self.status_poll.queued.push(deadline);
                }
                PollReason::Deadline { rank, call, waited } => {
                    self.fail(self.blame(rank, call, waited, &stall_report));
                }
                PollReason::Fault { service, .. } => {
                    let answers = answers
                        .iter()
                        .filter_map(|(&rank, answer)| Some((rank, answer.for_service.as_deref()?)));
                    self.fail(self.services[service.0].explain(&Vec::from_iter(answers)));
                }
            }
        }
    }

    fn stall_report(&self, answers: &HashMap<usize, Status>) -> StallReport {
        let status = |(rank, state): (usize, &RankState)| match (state, answers.get(&rank)) {
            (RankState::Absent, _) => RankStatus::Absent,
            (RankState::Left, _) => RankStatus::Left,
            (RankState::Present(whereabouts), None) => RankStatus::Silent(whereabouts.clone()),
            (RankState::Present(whereabouts), Some(Status { recent_calls, .. })) => {
                let meeting = self.meetings.purpose(rank).map(Into::into);
                let activity = Activity { recent_calls: recent_calls.clone(), meeting };
                RankStatus::Present(whereabouts.clone(), activity)
            }
        };
        let in_calls = answers.iter().flat_map(|(&rank, answer)| {
            let wait =
                move |awaited: &Vec<usize>| Wait { waiting: vec![rank], awaited: awaited.clone() };
            answer.recent_calls.open.iter().map(move |record| wait(&record.awaited))
        });
        let in_services = self.services.iter().flat_map(|service| service.waits());
        let waits = in_calls.chain(self.meetings.waits()).chain(in_services);
        StallReport::new(self.ranks.iter().enumerate().map(status).collect(), waits)
    }

    fn blame(
        &self,
        rank: usize,
        call: Option<String>,
        waited: Duration,
        stall_report: &StallReport,
    ) -> Error {
        let (mut culprits, mut hint) = (stall_report.culprits(), String::new());
        if culprits.is_empty() {
            culprits = stall_report.awaited_by(rank);
            for advice in self.services.iter().filter_map(|service| service.deadlock_advice()) {
                hint += &format!("; {advice}");
            }
            let elsewhere = |&host: &&String| Some(host) != self.host(rank);
            let there = culprits.iter().flat_map(|&it| self.host(it)).find(elsewhere);
            if let Some((here, there)) = self.host(rank).zip(there) {
                hint += &format!(
                    "; if their calls agree, check the link between host {here} and host {there}"
                );
            }
        }
        let who =
            if culprits.is_empty() { "its peers".into() } else { Ranks(&culprits).to_string() };
        let cause = match (call, self.meetings.purpose(rank)) {
            (Some(call), _) => format!("timed out after {waited:?} waiting for {who} in {call}"),
            (None, Some(purpose)) => format!("waited {waited:?} for {who} to {purpose}"),
            (None, None) => format!("waited {waited:?} for {who}"),
        };
        error!(Timeout, "rank {rank} {cause}: {stall_report}{hint}")
            .blaming(culprits.first().copied().unwrap_or(rank))
    }
}

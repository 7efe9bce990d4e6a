//! Calling the roll, which asks every rank where it is, and what follows from the answers.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::time::{Duration, Instant};

use super::{Roster, Seat};
use crate::error::{Error, Ranks, error};
use crate::world::census::{Activity, Census, Standing, Wait};
use crate::world::service::ServiceId;
use crate::world::wire::{Answer, FromCoordinator};

/// How long ranks have to answer.
pub(in crate::world) const ROLL_CALL: Duration = Duration::from_secs(1);

/// Why the roll is called.
pub(super) enum Inquiry {
    /// `rank` wants to know where all ranks are.
    Report { rank: usize },
    /// `rank` has waited this long in this call, or else in its meeting.
    Deadline { rank: usize, call: Option<String>, waited: Duration },
    /// A service has found a fault, and needs the ranks' answers to name it.
    Fault { service: ServiceId, question: Vec<u8> },
}

/// One roll call runs at a time, for all inquiries that came before it began.
#[derive(Default)]
pub(super) struct RollCall {
    queued: Vec<Inquiry>,
    /// Many ranks give up at once, and the first deadline or the first fault serves them all.
    has_deadline: bool,
    has_fault: bool,
    running: Option<Running>,
}

struct Running {
    inquiries: Vec<Inquiry>,
    end: Instant,
    silent: HashSet<usize>,
    answers: HashMap<usize, Answer>,
}

impl RollCall {
    pub fn request(&mut self, inquiry: Inquiry) {
        let is_repeat = match inquiry {
            Inquiry::Report { .. } => false,
            Inquiry::Deadline { .. } => mem::replace(&mut self.has_deadline, true),
            Inquiry::Fault { .. } => mem::replace(&mut self.has_fault, true),
        };
        if !is_repeat {
            self.queued.push(inquiry);
        }
    }

    pub fn answer(&mut self, rank: usize, answer: Answer) {
        if let Some(running) = &mut self.running {
            running.silent.remove(&rank);
            running.answers.insert(rank, answer);
        }
    }

    /// No answer of `rank` is waited for any more.
    pub fn excuse(&mut self, rank: usize) {
        if let Some(running) = &mut self.running {
            running.silent.remove(&rank);
        }
    }
}

impl Roster {
    /// Ends the roll call that is over, and starts the next. Returns the end of the one that then runs.
    pub(super) fn advance_roll_call(&mut self, now: Instant) -> Option<Instant> {
        let is_over = |running: &mut Running| running.silent.is_empty() || now >= running.end;
        if let Some(running) = self.roll_call.running.take_if(is_over) {
            self.conclude(running);
        }
        if self.roll_call.running.is_none() && !self.roll_call.queued.is_empty() {
            let inquiries = mem::take(&mut self.roll_call.queued);
            let question = inquiries.iter().find_map(|inquiry| match inquiry {
                Inquiry::Fault { service, question } => Some((*service, question.clone())),
                _ => None,
            });
            let present =
                Vec::from_iter((0..self.seats.len()).filter(|&it| self.host(it).is_some()));
            self.mailbox.post(present.iter().copied(), &FromCoordinator::RollCall { question });
            let (end, silent) = (now + ROLL_CALL, present.into_iter().collect());
            self.roll_call.running =
                Some(Running { inquiries, end, silent, answers: HashMap::new() });
        }
        Some(self.roll_call.running.as_ref()?.end)
    }

    fn conclude(&mut self, Running { inquiries, answers, .. }: Running) {
        let census = self.census(&answers);
        for inquiry in inquiries {
            match inquiry {
                Inquiry::Report { rank } => {
                    self.mailbox.post([rank], &FromCoordinator::Report(census.in_full()));
                }
                // The roll call has brought a fault to light, and that is the better explanation.
                deadline @ Inquiry::Deadline { .. }
                    if self.roll_call.has_fault && !self.has_failed() =>
                {
                    self.roll_call.queued.push(deadline);
                }
                Inquiry::Deadline { rank, call, waited } => {
                    self.fail(self.blame(rank, call, waited, &census));
                }
                Inquiry::Fault { service, .. } => {
                    let answers = answers
                        .iter()
                        .filter_map(|(&rank, answer)| Some((rank, answer.for_service.as_deref()?)));
                    self.fail(self.services[service.0].explain(&Vec::from_iter(answers)));
                }
            }
        }
    }

    fn census(&self, answers: &HashMap<usize, Answer>) -> Census {
        let standing = |(rank, seat): (usize, &Seat)| match (seat, answers.get(&rank)) {
            (Seat::Empty, _) => Standing::Absent,
            (Seat::Left, _) => Standing::Left,
            (Seat::Taken(whereabouts), None) => Standing::Silent(whereabouts.clone()),
            (Seat::Taken(whereabouts), Some(Answer { position, .. })) => {
                let meeting = self.meetings.purpose(rank).map(Into::into);
                let activity = Activity { position: position.clone(), meeting };
                Standing::Present(whereabouts.clone(), activity)
            }
        };
        let in_calls = answers.iter().flat_map(|(&rank, answer)| {
            let wait =
                move |awaited: &Vec<usize>| Wait { waiting: vec![rank], awaited: awaited.clone() };
            answer.position.open.iter().map(move |line| wait(&line.awaited))
        });
        let in_services = self.services.iter().flat_map(|service| service.waits());
        let waits = in_calls.chain(self.meetings.waits()).chain(in_services);
        Census::new(self.seats.iter().enumerate().map(standing).collect(), waits)
    }

    fn blame(&self, rank: usize, call: Option<String>, waited: Duration, census: &Census) -> Error {
        let (mut culprits, mut hint) = (census.culprits(), String::new());
        if culprits.is_empty() {
            culprits = census.awaited_by(rank);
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
        error!(Timeout, "rank {rank} {cause}: {census}{hint}")
            .blaming(culprits.first().copied().unwrap_or(rank))
    }
}

//! The coordinator's knowledge: who is here, who waits for whom, and why the job failed.
//!
//! This touches no socket. A message from one rank costs the same in a job of any size. The
//! exception is a message that opens or completes a meeting or a service's comparison, whose cost
//! is proportional to the number of members.

mod mailbox;
mod meetings;
mod status_poll;

use std::io;
use std::time::{Duration, Instant};

use self::mailbox::Mailbox;
use self::meetings::{Complete, Meetings};
pub(super) use self::status_poll::POLL_TIME;
use self::status_poll::{PollReason, StatusPoll};
use super::host::Whereabouts;
use super::rank_list::RankList;
use super::service::{Fault, Response, ServiceId, ServiceServer};
use super::wire::{FromCoordinator, Hello, Notes, Recipients, ToCoordinator};
use crate::error::{Error, Ranks, Result, error};
use crate::net;

/// Goodbyes are passed on in batches, with a pause of this much for each rank of the job in between.
/// One message to all ranks for each goodbye would take minutes in a large job.
const PAUSE_PER_RANK: Duration = Duration::from_micros(100);

pub(super) struct Membership {
    ranks: Vec<RankState>,
    /// How many ranks have not joined yet, and how many have joined and not left.
    absent: usize,
    present: usize,
    cause: Option<Error>,
    meetings: Meetings,
    /// In the order of their ids.
    services: Vec<Box<dyn ServiceServer>>,
    status_poll: StatusPoll,
    /// The ranks whose goodbyes have not been passed on, and the earliest time for passing them on.
    departures: Vec<usize>,
    next_announcement: Instant,
    mailbox: Mailbox,
}

enum RankState {
    Absent,
    Present(Whereabouts),
    /// A rank that has said goodbye still hears of others' goodbyes, until it hangs up.
    Left,
}

impl Membership {
    pub fn new(size: usize, services: Vec<Box<dyn ServiceServer>>) -> Self {
        Self {
            ranks: (0..size).map(|_| RankState::Absent).collect(),
            absent: size,
            present: 0,
            cause: None,
            meetings: Meetings::new(size),
            services,
            status_poll: StatusPoll::default(),
            departures: Vec::new(),
            next_announcement: Instant::now(),
            mailbox: Mailbox::new(size),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.cause.is_some()
    }

    pub fn absent(&self) -> Vec<usize> {
        (0..self.ranks.len())
            .filter(|&rank| matches!(self.ranks[rank], RankState::Absent))
            .collect()
    }

    pub fn all_arrived(&self) -> bool {
        self.absent == 0
    }

    pub fn all_left(&self) -> bool {
        self.absent + self.present == 0
    }

    /// Admits a rank that has connected, or returns why the job cannot go on.
    pub fn admit(&mut self, Hello { rank, size: theirs, whereabouts }: Hello) -> Result<()> {
        let size = self.ranks.len();
        if self.all_arrived() {
            // The job is complete, so this process is none of it, and its fault is its own.
            return Err(error!(Mismatch, "the job has a rank {rank} already; check RANK"));
        } else if theirs != size {
            self.fail(error!(
                Mismatch,
                "WORLD_SIZE is {size} on rank 0, but {theirs} on rank {rank}"
            ));
        } else if !matches!(self.ranks.get(rank), Some(RankState::Absent)) {
            self.fail(error!(Mismatch, "two processes claim to be rank {rank}; check RANK"));
        }
        self.cause.clone().map_or(Ok(()), Err)?;
        self.ranks[rank] = RankState::Present(whereabouts);
        self.absent -= 1;
        self.present += 1;
        Ok(())
    }

    pub fn hear(&mut self, rank: usize, message: ToCoordinator) {
        match message {
            ToCoordinator::Fail(cause) => self.fail(cause),
            ToCoordinator::Goodbye => self.handle_goodbye(rank),
            ToCoordinator::Status(recent_calls) => self.status_poll.answer(rank, recent_calls),
            ToCoordinator::Service(id, message) => self.serve(id, rank, &message),
            ToCoordinator::Ping => self.mailbox.post([rank], &FromCoordinator::Pong),
            ToCoordinator::AskForStallReport => {
                self.status_poll.request(PollReason::Report { rank })
            }
            ToCoordinator::Stuck(call, waited) => {
                self.status_poll.request(PollReason::Deadline { rank, call, waited });
            }
            // All ranks have been told the cause, which ends their waits.
            _ if self.has_failed() => {}
            ToCoordinator::Meet(meeting) => match self.meetings.arrive(rank, meeting) {
                Ok(complete) => complete.into_iter().for_each(|it| self.share_notes(it)),
                Err(cause) => self.fail(cause),
            },
        }
    }

    /// A connection has ended, which is a death unless a goodbye came first.
    pub fn lose(&mut self, rank: usize, end: &io::Error) {
        if let (RankState::Present(whereabouts), false) = (&self.ranks[rank], self.has_failed()) {
            let cause = if net::is_unreachable(end) {
                let host = &whereabouts.host;
                let is_there = |&other: &usize| self.host(other) == Some(host);
                let ranks = Vec::from_iter((0..self.ranks.len()).filter(is_there));
                error!(RankFailed, "host {host}, with {}, is unreachable", Ranks(&ranks))
            } else {
                error!(RankFailed, "rank {rank} ({whereabouts}) died")
            };
            self.fail(cause.blaming(rank));
        }
        self.mark_left(rank);
    }

    /// Does what is due by `now`, and returns when it must be called again if no message comes
    /// first.
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        if !self.departures.is_empty() && now >= self.next_announcement {
            self.announce_departures();
            self.next_announcement = now + PAUSE_PER_RANK * self.ranks.len() as u32;
        }
        let announcement = (!self.departures.is_empty()).then_some(self.next_announcement);
        self.advance_status_poll(now).into_iter().chain(announcement).min()
    }

    /// The bytes to send, for each rank that has messages.
    pub fn take_mail(&mut self) -> Vec<(usize, Vec<u8>)> {
        self.mailbox.take()
    }

    /// As [`take_mail`](Self::take_mail), with the goodbyes that were held back.
    pub fn take_last_mail(&mut self) -> Vec<(usize, Vec<u8>)> {
        self.announce_departures();
        self.take_mail()
    }

    fn handle_goodbye(&mut self, rank: usize) {
        self.meetings.leave(rank).unwrap_or_else(|cause| self.fail(cause));
        for id in 0..self.services.len() {
            let response = self.services[id].rank_left(rank);
            self.carry_out(ServiceId(id), response);
        }
        self.mark_left(rank);
        self.departures.push(rank);
        self.mailbox.post([rank], &FromCoordinator::Left(RankList::of([rank])));
    }

    fn mark_left(&mut self, rank: usize) {
        self.present -= usize::from(self.host(rank).is_some());
        self.ranks[rank] = RankState::Left;
        self.status_poll.excuse(rank);
    }

    fn announce_departures(&mut self) {
        self.departures.sort_unstable();
        let left = RankList::of(self.departures.drain(..));
        self.mailbox.post(0..self.ranks.len(), &FromCoordinator::Left(left));
    }

    fn share_notes(&mut self, Complete { members, key, notes }: Complete) {
        let readers = match key.recipients {
            Recipients::All => members.len(),
            Recipients::First => 1,
        };
        let (readers, others) = members.split_at(readers);
        self.mailbox.post(readers.iter().copied(), &FromCoordinator::Met(key.context, notes));
        let no_notes = FromCoordinator::Met(key.context, Notes::default());
        self.mailbox.post(others.iter().copied(), &no_notes);
    }

    fn serve(&mut self, id: ServiceId, rank: usize, message: &[u8]) {
        let has_failed = self.has_failed();
        if let Some(server) = self.services.get_mut(id.0)
            && (!has_failed || server.outlives_failure())
        {
            let response = server.receive(rank, message);
            self.carry_out(id, response);
        }
    }

    fn carry_out(&mut self, service: ServiceId, Response { messages, fault }: Response) {
        match fault {
            None => {}
            Some(Fault::Known(cause)) => self.fail(cause),
            Some(Fault::NeedsAnswers { question }) => {
                self.status_poll.request(PollReason::Fault { service, question });
            }
        }
        for (rank, message) in messages {
            self.mailbox.post([rank], &FromCoordinator::Service(service, message));
        }
    }

    fn fail(&mut self, cause: Error) {
        if self.cause.is_none() {
            self.mailbox.post(0..self.ranks.len(), &FromCoordinator::Failed(cause.clone()));
            self.cause = Some(cause);
        }
    }

    /// The host of a rank that is present.
    fn host(&self, rank: usize) -> Option<&String> {
        match self.ranks.get(rank)? {
            RankState::Present(whereabouts) => Some(&whereabouts.host),
            _ => None,
        }
    }
}

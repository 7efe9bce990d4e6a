//! The hub's knowledge: who is here, who waits for whom, and why the job failed.

mod inquiry;

use std::collections::HashMap;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::{io, mem};

pub(super) use self::inquiry::Inquiry;
use super::faults;
use super::host::Whereabouts;
use super::journal::Position;
use super::ledger::{Entry, Ledger, LedgerId};
use super::timeline::TraceFile;
use super::wire::{FromHub, Hello, Meeting, ToHub};
use crate::error::{Error, Ranks, error, who_did_what};
use crate::net::{self, frame};

pub(super) struct Roster {
    seats: Vec<Seat>,
    cause: Option<Error>,
    ledgers: HashMap<LedgerId, Ledger>,
    /// Whether a rank has passed a deadline.
    stuck: bool,
    pub trace: Option<TraceFile>,
}

#[derive(Default)]
enum Seat {
    #[default]
    Empty,
    Taken(Member),
    /// One that has said goodbye still hears who else has, until it hangs up.
    Left(Option<Member>),
}

struct Member {
    stream: Arc<TcpStream>,
    whereabouts: Whereabouts,
    meeting: Option<Meeting>,
    /// Its answer to the last roll call.
    position: Option<Position>,
}

impl Roster {
    pub fn new(size: usize) -> Self {
        Self {
            seats: (0..size).map(|_| Seat::Empty).collect(),
            cause: None,
            ledgers: HashMap::new(),
            stuck: false,
            trace: None,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.cause.is_some()
    }

    pub fn absent(&self) -> Vec<usize> {
        (0..self.seats.len()).filter(|&rank| matches!(self.seats[rank], Seat::Empty)).collect()
    }

    pub fn all_arrived(&self) -> bool {
        self.absent().is_empty()
    }

    pub fn all_left(&self) -> bool {
        self.seats.iter().all(|seat| matches!(seat, Seat::Left(_)))
    }

    /// Seats a newcomer, or tells it why the job cannot go on.
    pub fn admit(&mut self, hello: Hello, stream: Arc<TcpStream>) -> bool {
        let (rank, size) = (hello.rank, self.seats.len());
        if hello.size != size {
            let theirs = hello.size;
            self.fail(error!(
                Mismatch,
                "WORLD_SIZE is {size} on rank 0, but {theirs} on rank {rank}"
            ));
        } else if !matches!(self.seats.get(rank), Some(Seat::Empty)) {
            self.fail(error!(Mismatch, "two processes claim to be rank {rank}; check RANK"));
        }
        if let Some(cause) = &self.cause {
            let _ = frame::send(&*stream, &FromHub::Failed(cause.clone()));
            return false;
        }
        let whereabouts = hello.whereabouts;
        self.seats[rank] =
            Seat::Taken(Member { stream, whereabouts, meeting: None, position: None });
        true
    }

    pub fn hear(&mut self, rank: usize, message: ToHub) -> Option<Inquiry> {
        match message {
            ToHub::Meet(meeting) => self.meet(rank, meeting),
            ToHub::Fail(cause) => self.fail(cause),
            ToHub::Goodbye => {
                if let Some(cause) = (0..self.seats.len()).find_map(|r| self.stood_up(r, rank)) {
                    self.fail(cause);
                }
                if let Some(cause) =
                    self.ledgers.values().find_map(|ledger| left_behind(ledger, rank))
                {
                    self.fail(cause);
                }
                self.tell_all(&FromHub::Left(rank));
                if let Seat::Taken(member) = mem::replace(&mut self.seats[rank], Seat::Left(None)) {
                    self.seats[rank] = Seat::Left(Some(member));
                }
            }
            ToHub::OpenLedger(id, name, ranks) => {
                _ = self.ledgers.entry(id).or_insert_with(|| Ledger::new(name, ranks))
            }
            ToHub::Entries(all) => {
                if let Err(cause) =
                    all.into_iter().try_for_each(|(id, entries)| self.enter(rank, id, entries))
                {
                    self.fail(cause);
                }
            }
            ToHub::Present(position) => {
                if let Seat::Taken(member) = &mut self.seats[rank] {
                    member.position = Some(position);
                }
            }
            ToHub::Trace(text) => self.trace.iter().for_each(|file| file.append(&text)),
            ToHub::Ping => self.tell(rank, &FromHub::Pong),
            ToHub::Inquire => return Some(Inquiry::Report),
            // Many ranks give up at once, and one verdict serves them all.
            ToHub::Stuck(..) if mem::replace(&mut self.stuck, true) => {}
            ToHub::Stuck(call, waited) => return Some(Inquiry::Deadline(call, waited)),
        }
        None
    }

    /// A connection has ended, which is a death unless a goodbye came first.
    pub fn lose(&mut self, rank: usize, end: &io::Error) {
        if let Seat::Taken(Member { whereabouts, .. }) = &self.seats[rank] {
            let is_there = |&other: &usize| matches!(&self.seats[other], Seat::Taken(it) if it.whereabouts.host == whereabouts.host);
            let cause = if net::is_unreachable(end) {
                let ranks = Vec::from_iter((0..self.seats.len()).filter(is_there));
                error!(
                    RankFailed,
                    "host {}, with {}, is unreachable",
                    whereabouts.host,
                    Ranks(&ranks)
                )
            } else {
                error!(RankFailed, "rank {rank} ({whereabouts}) died")
            };
            self.fail(cause.blaming(rank));
        }
        self.seats[rank] = Seat::Left(None);
    }

    pub fn disconnect_all(&mut self) {
        for seat in &mut self.seats {
            if let Seat::Taken(member) | Seat::Left(Some(member)) =
                mem::replace(seat, Seat::Left(None))
            {
                let _ = member.stream.shutdown(Shutdown::Both);
            }
        }
    }

    fn meet(&mut self, rank: usize, meeting: Meeting) {
        let members = meeting.members.clone();
        if let Seat::Taken(member) = &mut self.seats[rank] {
            member.meeting = Some(meeting);
        }
        let gone =
            members.iter().find(|&&peer| matches!(self.seats.get(peer), Some(Seat::Left(_))));
        if let Some(cause) = gone.and_then(|&peer| self.stood_up(rank, peer)) {
            return self.fail(cause);
        }

        // Members that wait for this rank in turn can go no further until it agrees with them.
        let waiting: Vec<(usize, &Meeting)> = (members.iter())
            .filter_map(|&peer| Some((peer, self.meeting(peer)?)))
            .filter(|(_, theirs)| theirs.members.contains(&rank))
            .collect();
        let agreed =
            |(_, a): &(_, &Meeting)| a.members == members && a.purpose == waiting[0].1.purpose;
        if !waiting.iter().all(agreed) {
            let wishes = waiting.iter().map(|(peer, m)| (*peer, format!("tried to {}", m.purpose)));
            return self.fail(error!(Mismatch, "ranks differ: {}", who_did_what(wishes)));
        }
        if waiting.len() < members.len() {
            return;
        }

        let met = FromHub::Met(waiting.iter().map(|(_, theirs)| theirs.note.clone()).collect());
        for peer in members {
            if let Seat::Taken(member) = &mut self.seats[peer] {
                member.meeting = None;
                member.tell(&met);
            }
        }
    }

    fn meeting(&self, rank: usize) -> Option<&Meeting> {
        match self.seats.get(rank)? {
            Seat::Taken(member) => member.meeting.as_ref(),
            _ => None,
        }
    }

    /// The error for a rank that waits to meet one that has left.
    fn stood_up(&self, rank: usize, gone: usize) -> Option<Error> {
        let purpose = &self.meeting(rank).filter(|m| m.members.contains(&gone))?.purpose;
        let cause = error!(
            RankFailed,
            "rank {gone} left the job while rank {rank} waited for it to {purpose}"
        );
        Some(cause.blaming(gone))
    }

    fn enter(&mut self, rank: usize, id: LedgerId, entries: Vec<Entry>) -> Result<(), Error> {
        let Some(ledger) = self.ledgers.get_mut(&id) else { return Ok(()) };
        let before = ledger.matched.clone();
        ledger.enter(rank, entries)?;
        for ((&rank, &matched), before) in ledger.ranks.iter().zip(&ledger.matched).zip(before) {
            match self.seats.get(rank) {
                Some(Seat::Taken(member)) if matched > before => {
                    member.tell(&FromHub::Matched(id, matched))
                }
                Some(Seat::Left(_)) => left_behind(ledger, rank).map_or(Ok(()), Err)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn fail(&mut self, cause: Error) {
        if self.cause.is_none() {
            self.tell_all(&FromHub::Failed(cause.clone()));
            self.cause = Some(cause);
        }
    }

    fn tell(&self, rank: usize, message: &FromHub) {
        if let Seat::Taken(member) | Seat::Left(Some(member)) = &self.seats[rank] {
            member.tell(message);
        }
    }

    fn tell_all(&self, message: &FromHub) {
        for seat in &self.seats {
            if let Seat::Taken(member) | Seat::Left(Some(member)) = seat {
                member.tell(message);
            }
        }
    }
}

/// The error for a call that waits for a rank that has left.
fn left_behind(ledger: &Ledger, gone: usize) -> Option<Error> {
    ledger.awaits(gone).map(|(rank, call)| faults::left_behind([rank, gone], call))
}

impl Member {
    fn tell(&self, message: &FromHub) {
        // The thread that reads this connection reports it if it is broken.
        let _ = frame::send(&*self.stream, message);
    }
}

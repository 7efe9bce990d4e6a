//! The hub's knowledge: who is here, who waits for whom, and why the job failed.

use std::collections::HashMap;
use std::mem;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use super::ledger::{Entry, Ledger, LedgerId};
use super::wire::{self, FromHub, Hello, Meeting, ToHub};
use crate::error::{Error, Ranks, error, who_did_what};

pub(super) struct Roster {
    seats: Vec<Seat>,
    cause: Option<Error>,
    ledgers: HashMap<LedgerId, Ledger>,
    /// Once there has been a roll call, the ranks that have not answered it.
    silent: Option<Vec<usize>>,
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
    /// The host and the process id, for messages.
    whereabouts: String,
    meeting: Option<Meeting>,
}

impl Roster {
    pub fn new(size: usize) -> Self {
        Self {
            seats: (0..size).map(|_| Seat::Empty).collect(),
            cause: None,
            ledgers: HashMap::new(),
            silent: None,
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
    pub fn admit(&mut self, hello: &Hello, stream: Arc<TcpStream>) -> bool {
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
            let _ = wire::send(&*stream, &FromHub::Failed(cause.clone()));
            return false;
        }
        let whereabouts = format!("host {}, pid {}", hello.host, hello.pid);
        self.seats[rank] = Seat::Taken(Member { stream, whereabouts, meeting: None });
        true
    }

    pub fn hear(&mut self, rank: usize, message: ToHub) {
        match message {
            ToHub::Meet(meeting) => self.meet(rank, meeting),
            ToHub::Fail(cause) => self.fail(cause),
            ToHub::Overdue(waited) => {
                let Some(meeting) = self.meeting(rank) else { return };
                let mut absent = meeting.members.clone();
                absent.retain(|&peer| {
                    self.meeting(peer).is_none_or(|m| m.members != meeting.members)
                });
                let (who, purpose) = (Ranks(&absent), &meeting.purpose);
                let cause = error!(Timeout, "rank {rank} waited {waited:?} for {who} to {purpose}");
                self.fail(cause.blaming(absent.first().copied().unwrap_or(rank)));
            }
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
            ToHub::RollCall if self.silent.is_some() => {}
            ToHub::RollCall => {
                self.silent = Some(self.present().collect());
                self.tell_all(&FromHub::RollCall);
            }
            ToHub::Present => {
                self.silent.iter_mut().for_each(|silent| silent.retain(|&other| other != rank))
            }
            ToHub::Stuck(call, waited) => self.fail(self.blame(rank, &call, waited)),
        }
    }

    /// A connection has closed, which is a death unless a goodbye came first.
    pub fn lose(&mut self, rank: usize) {
        if let Seat::Taken(Member { whereabouts, .. }) =
            mem::replace(&mut self.seats[rank], Seat::Left(None))
        {
            self.fail(error!(RankFailed, "rank {rank} ({whereabouts}) died").blaming(rank));
        }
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

    fn present(&self) -> impl Iterator<Item = usize> {
        (0..self.seats.len()).filter(|&rank| matches!(self.seats[rank], Seat::Taken(_)))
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

    /// The error for a call on a ledger that has passed its deadline. At fault are the ranks that do not
    /// answer, or else those that keep others waiting and wait for nobody themselves.
    fn blame(&self, rank: usize, call: &str, waited: Duration) -> Error {
        let ledgers = || self.ledgers.values();
        let awaited = Vec::from_iter(
            self.present().filter(|&peer| ledgers().any(|l| l.awaits(peer).is_some())),
        );
        let idle =
            awaited.iter().copied().filter(|&peer| !ledgers().any(|ledger| ledger.holds_up(peer)));
        let (culprits, reason) =
            match (self.silent.clone().unwrap_or_default(), Vec::from_iter(idle)) {
                (silent, _) if !silent.is_empty() => (silent, "; no answer comes from there"),
                (_, idle) if !idle.is_empty() => (idle, ""),
                _ => {
                    (awaited, "; on GPUs, ranks must also call different groups in the same order")
                }
            };
        let who =
            if culprits.is_empty() { "the GPUs".into() } else { Ranks(&culprits).to_string() };
        let cause = error!(
            Timeout,
            "rank {rank} timed out after {waited:?} waiting for {who} in {call}{reason}"
        );
        cause.blaming(culprits.first().copied().unwrap_or(rank))
    }

    fn fail(&mut self, cause: Error) {
        if self.cause.is_none() {
            self.tell_all(&FromHub::Failed(cause.clone()));
            self.cause = Some(cause);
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
    let (rank, call) = ledger.awaits(gone)?;
    Some(
        error!(RankFailed, "rank {gone} left the job while rank {rank} waited for it in {call}")
            .blaming(gone),
    )
}

impl Member {
    fn tell(&self, message: &FromHub) {
        // The thread that reads this connection reports it if it is broken.
        let _ = wire::send(&*self.stream, message);
    }
}

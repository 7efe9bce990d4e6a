//! The hub's knowledge: who is here, who waits for whom, and why the job failed.

use std::mem;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use super::wire::{self, FromHub, Hello, Meeting, ToHub};
use crate::error::{Error, Ranks, error, who_did_what};

pub(super) struct Roster {
    seats: Vec<Seat>,
    cause: Option<Error>,
}

#[derive(Default)]
enum Seat {
    #[default]
    Empty,
    Taken(Member),
    Left,
}

struct Member {
    stream: Arc<TcpStream>,
    /// The host and the process id, for messages.
    whereabouts: String,
    meeting: Option<Meeting>,
}

impl Roster {
    pub fn new(size: usize) -> Self {
        Self { seats: (0..size).map(|_| Seat::Empty).collect(), cause: None }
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
        self.seats.iter().all(|seat| matches!(seat, Seat::Left))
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
                self.tell_all(&FromHub::Left(rank));
                self.seats[rank] = Seat::Left;
            }
        }
    }

    /// A connection has closed, which is a death unless a goodbye came first.
    pub fn lose(&mut self, rank: usize) {
        if let Seat::Taken(Member { whereabouts, .. }) =
            mem::replace(&mut self.seats[rank], Seat::Left)
        {
            self.fail(error!(RankFailed, "rank {rank} ({whereabouts}) died").blaming(rank));
        }
    }

    pub fn disconnect_all(&mut self) {
        for seat in &mut self.seats {
            if let Seat::Taken(member) = mem::replace(seat, Seat::Left) {
                let _ = member.stream.shutdown(Shutdown::Both);
            }
        }
    }

    fn meet(&mut self, rank: usize, meeting: Meeting) {
        let members = meeting.members.clone();
        if let Seat::Taken(member) = &mut self.seats[rank] {
            member.meeting = Some(meeting);
        }
        let gone = members.iter().find(|&&peer| matches!(self.seats.get(peer), Some(Seat::Left)));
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

    fn fail(&mut self, cause: Error) {
        if self.cause.is_none() {
            self.tell_all(&FromHub::Failed(cause.clone()));
            self.cause = Some(cause);
        }
    }

    fn tell_all(&self, message: &FromHub) {
        for seat in &self.seats {
            if let Seat::Taken(member) = seat {
                member.tell(message);
            }
        }
    }
}

impl Member {
    fn tell(&self, message: &FromHub) {
        // The thread that reads this connection reports it if it is broken.
        let _ = wire::send(&*self.stream, message);
    }
}

//! The hub's comparison of the calls that a group's members make.
//!
//! It serves transports that cannot compare calls themselves. Each member sends an *entry* for each
//! call and goes on without waiting. A group runs its calls in order, so the hub can replay them:
//! the entries at the heads of the members' queues either match, differ, or wait for more.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::faults::{self, Direction};
use crate::error::Result;

/// The world rank of a group's first member, and a number that that rank uses once.
pub(crate) type LedgerId = (usize, u64);

/// What one member says about one call.
#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    /// The call in words, which for a collective must be the same on all members.
    pub call: String,
    /// `None` for a collective. Otherwise its send and its receive, each until it has been matched.
    pub halves: Option<[Option<Half>; 2]>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Half {
    /// A place in the group.
    pub peer: usize,
    /// As in `4 x f32`.
    pub amount: String,
}

const SEND: usize = 0;
const RECEIVE: usize = 1;

pub(super) struct Ledger {
    name: String,
    pub ranks: Vec<usize>,
    /// Each member's entries that are not matched yet.
    queues: Vec<VecDeque<Entry>>,
    /// How many of each member's are.
    pub matched: Vec<u64>,
    /// The number of the next collective. Number 0 is the barrier with which a group starts.
    collectives: u64,
}

impl Ledger {
    pub fn new(name: String, ranks: Vec<usize>) -> Self {
        let queues = ranks.iter().map(|_| VecDeque::new()).collect();
        Self { name, matched: vec![0; ranks.len()], ranks, queues, collectives: 0 }
    }

    /// Takes a rank's next entries, and matches all that it then can.
    pub fn enter(&mut self, rank: usize, entries: Vec<Entry>) -> Result<()> {
        let Some(member) = self.ranks.iter().position(|&member| member == rank) else {
            return Ok(());
        };
        self.queues[member].extend(entries);
        while self.match_collective()? || self.match_transfers()? {}
        (0..self.ranks.len()).try_for_each(|member| self.refuse_deadlock(member))
    }

    /// The ranks without which the first call of `rank` that is not matched cannot end.
    pub fn awaited_by(&self, rank: usize) -> Vec<usize> {
        let Some(member) = self.ranks.iter().position(|&member| member == rank) else {
            return Vec::new();
        };
        let is_awaited = |&other: &usize| self.head(other).is_none() && self.needs(member, other);
        (0..self.ranks.len()).filter(is_awaited).map(|other| self.ranks[other]).collect()
    }

    /// If `rank` has yet to make a call that another waits for: that other rank, and its call.
    pub fn awaits(&self, rank: usize) -> Option<(usize, String)> {
        let absent = self.ranks.iter().position(|&member| member == rank)?;
        self.head(absent).is_none().then_some(())?;
        let waiting = (0..self.ranks.len()).find(|&member| self.needs(member, absent))?;
        Some((self.ranks[waiting], self.describe_head(waiting)?))
    }

    fn head(&self, member: usize) -> Option<&Entry> {
        self.queues.get(member)?.front()
    }

    fn half(&self, member: usize, side: usize) -> Option<&Half> {
        self.head(member)?.halves.as_ref()?[side].as_ref()
    }

    fn in_collective(&self, member: usize) -> bool {
        self.head(member).is_some_and(|entry| entry.halves.is_none())
    }

    fn faces(&self, member: usize, side: usize, other: usize) -> bool {
        self.half(member, side).is_some_and(|half| half.peer == other)
    }

    /// Whether the current call of `member` cannot end without `other`.
    fn needs(&self, member: usize, other: usize) -> bool {
        self.in_collective(member)
            || self.faces(member, SEND, other)
            || self.faces(member, RECEIVE, other)
    }

    fn describe_head(&self, member: usize) -> Option<String> {
        let number = self.in_collective(member).then_some(self.collectives);
        Some(faults::describe(&self.head(member)?.call, number, &self.name))
    }

    fn pop(&mut self, member: usize) {
        self.queues[member].pop_front();
        self.matched[member] += 1;
    }

    fn match_collective(&mut self) -> Result<bool> {
        let members = 0..self.ranks.len();
        if !members.clone().all(|member| self.in_collective(member)) {
            return Ok(false);
        }
        let calls = self.queues.iter().map(|queue| &queue[0].call);
        if calls.clone().any(|call| *call != self.queues[0][0].call) {
            return Err(faults::calls_differ(self.collectives, &self.name, &self.ranks, calls));
        }
        members.for_each(|member| self.pop(member));
        self.collectives += 1;
        Ok(true)
    }

    fn match_transfers(&mut self) -> Result<bool> {
        let mut any = false;
        for sender in 0..self.ranks.len() {
            let Some(sent) = self.half(sender, SEND) else { continue };
            let receiver = sent.peer;
            let Some(wanted) = self.half(receiver, RECEIVE).filter(|half| half.peer == sender)
            else {
                continue;
            };
            if sent.amount != wanted.amount {
                let ranks = [sender, receiver].map(|member| self.ranks[member]);
                return Err(faults::amounts_differ(
                    &self.name,
                    ranks,
                    [&sent.amount, &wanted.amount],
                ));
            }
            self.strike(sender, SEND);
            self.strike(receiver, RECEIVE);
            any = true;
        }
        Ok(any)
    }

    fn strike(&mut self, member: usize, side: usize) {
        if let Some(halves) = &mut self.queues[member][0].halves {
            halves[side] = None;
            if halves.iter().all(Option::is_none) {
                self.pop(member);
            }
        }
    }

    /// An error if this member and a peer each wait for a call that the other has not made.
    fn refuse_deadlock(&self, member: usize) -> Result<()> {
        let mut peers =
            [SEND, RECEIVE].into_iter().filter_map(|side| Some(self.half(member, side)?.peer));
        let Some(peer) = peers.find(|&peer| self.needs(peer, member)) else { return Ok(()) };
        let half =
            if self.faces(peer, SEND, member) { Direction::Send } else { Direction::Receive };
        let (ranks, call) = ([member, peer].map(|it| self.ranks[it]), self.describe_head(member));
        Err(faults::deadlock(
            ranks,
            call.unwrap_or_default(),
            (!self.in_collective(peer)).then_some(half),
        ))
    }
}

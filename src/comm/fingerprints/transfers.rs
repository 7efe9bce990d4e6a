//! Pairing up a group's sends and receives, and finding those that can never meet. This does no
//! I/O.
//!
//! A group runs its calls in order, so only the first open transfer of each member can be matched.

use std::cmp::Ordering;
use std::collections::{BTreeSet, VecDeque};
use std::mem;

use super::messages::{Half, Transfer};
use crate::comm::faults::{self, Direction};
use crate::error::{Error, Result};
use crate::world::Wait;

/// The open transfers of one group. Members are indices into the group.
pub(super) struct Transfers {
    members: Vec<Member>,
    /// The members whose first transfers must be looked at again.
    changed: BTreeSet<usize>,
}

#[derive(Default)]
struct Member {
    /// The member's transfers that are not matched, oldest first.
    open: VecDeque<Transfer>,
    matched: u64,
    /// How many collectives the member is known to have made.
    collectives: u64,
    /// The members whose first transfers wait for this one.
    awaited_by: BTreeSet<usize>,
    /// Those of `awaited_by` that are blocked, or that a blocked member waits for in turn.
    blocking_waiters: BTreeSet<usize>,
    /// Whether the member cannot go on until its open transfers are matched.
    is_blocked: bool,
    /// Whether it has been asked for its next transfers.
    is_asked: bool,
    has_left: bool,
}

/// What a member must be told.
pub(super) enum Event {
    /// So many of its transfers are matched.
    Matched(u64),
    /// A peer waits for its next transfer.
    Wanted,
}

impl Member {
    /// How many collectives the member made before its first open transfer. With none open, how
    /// many it is known to have made.
    fn position(&self) -> u64 {
        self.open.front().map_or(self.collectives, |transfer| transfer.after)
    }
}

impl Transfers {
    pub fn new(size: usize) -> Self {
        Self { members: (0..size).map(|_| Member::default()).collect(), changed: BTreeSet::new() }
    }

    /// Takes all further transfers that `member` has made, and a count of its collectives.
    pub fn add(&mut self, member: usize, transfers: Vec<Transfer>, collectives: u64) {
        self.update(member, |state| {
            let last = transfers.last().map(|transfer| transfer.after);
            state.collectives = state.collectives.max(collectives).max(last.unwrap_or(0));
            state.is_asked &= last.is_none();
            state.open.extend(transfers);
        });
    }

    pub fn rank_is_blocked(&mut self, member: usize) {
        self.update(member, |state| state.is_blocked = !state.open.is_empty());
    }

    pub fn leave(&mut self, member: usize) {
        self.update(member, |state| state.has_left = true);
    }

    fn update(&mut self, member: usize, change: impl FnOnce(&mut Member)) {
        let state = &mut self.members[member];
        let before = (state.position(), state.has_left);
        change(state);
        if !state.open.is_empty() || !state.blocking_waiters.is_empty() {
            self.changed.insert(member);
        }
        // Many members may wait for this one, so they are looked at again only if their wait may
        // have become hopeless. A new match is found from this member's side.
        if (state.position(), state.has_left) != before {
            self.changed.extend(&state.awaited_by);
        }
    }

    /// Matches all that can be matched. `group` and `ranks` are for the errors.
    pub fn advance(&mut self, group: &str, ranks: &[usize]) -> Result<Vec<(usize, Event)>> {
        let (mut visited, mut progressed) = (BTreeSet::new(), BTreeSet::new());
        while let Some(member) = self.changed.pop_first() {
            visited.insert(member);
            let send = self.half(member, Direction::Send).map(|half| [member, half.peer]);
            let receive = self.half(member, Direction::Receive).map(|half| [half.peer, member]);
            for pair in send.into_iter().chain(receive) {
                if self.try_match(pair, group, ranks)? {
                    progressed.extend(pair);
                }
            }
        }
        let matched = |member: usize| (member, Event::Matched(self.members[member].matched));
        let mut events = Vec::from_iter(progressed.into_iter().map(matched));

        // Each transfer that is still open waits for a peer. If it blocks a rank then so does that
        // peer, which is asked for its next transfers.
        while let Some(member) = visited.pop_first() {
            let state = &mut self.members[member];
            let blocks_a_rank = state.is_blocked || !state.blocking_waiters.is_empty();
            if blocks_a_rank && state.open.is_empty() && !mem::replace(&mut state.is_asked, true) {
                events.push((member, Event::Wanted));
            }
            for peer in Vec::from_iter(self.peers(member)) {
                self.refusal(member, peer, group, ranks).map_or(Ok(()), Err)?;
                self.members[peer].awaited_by.insert(member);
                if blocks_a_rank && self.members[peer].blocking_waiters.insert(member) {
                    visited.insert(peer);
                }
            }
        }
        Ok(events)
    }

    /// Who waits for whom, in collectives and in transfers.
    pub fn waits(&self, ranks: &[usize]) -> Vec<Wait> {
        let members = || self.members.iter().zip(ranks.iter().copied());
        let fewest = self.members.iter().map(|member| member.collectives).min();
        let (last, ahead): (Vec<_>, Vec<_>) =
            members().partition(|(member, _)| Some(member.collectives) == fewest);
        let [waiting, awaited] =
            [ahead, last].map(|side| side.into_iter().map(|(_, rank)| rank).collect());
        let in_transfers = (0..ranks.len()).map(|member| Wait {
            waiting: vec![ranks[member]],
            awaited: self.peers(member).map(|peer| ranks[peer]).collect(),
        });
        in_transfers.chain([Wait { waiting, awaited }]).collect()
    }

    fn first(&self, member: usize) -> Option<&Transfer> {
        self.members.get(member)?.open.front()
    }

    fn half(&self, member: usize, direction: Direction) -> Option<Half> {
        let halves = self.first(member)?.halves;
        let half = match direction {
            Direction::Send => halves.send,
            Direction::Receive => halves.receive,
        };
        half.filter(|half| half.peer < self.members.len())
    }

    /// The members without which the first transfer of `member` cannot end.
    fn peers(&self, member: usize) -> impl Iterator<Item = usize> {
        let halves = [Direction::Send, Direction::Receive].map(|side| self.half(member, side));
        halves.into_iter().flatten().map(|half| half.peer)
    }

    fn try_match(&mut self, pair: [usize; 2], group: &str, ranks: &[usize]) -> Result<bool> {
        let [sender, receiver] = pair;
        let sent = self.half(sender, Direction::Send).filter(|half| half.peer == receiver);
        let wanted = self.half(receiver, Direction::Receive).filter(|half| half.peer == sender);
        let [a, b] = pair.map(|member| self.first(member).map(|transfer| transfer.after));
        let (Some(sent), Some(wanted), true) = (sent, wanted, a == b) else { return Ok(false) };
        if (sent.len, sent.dtype) != (wanted.len, wanted.dtype) {
            let [sent, wanted] = [sent, wanted].map(|it| format!("{} x {}", it.len, it.dtype));
            return Err(faults::amounts_differ(group, pair.map(|it| ranks[it]), [&sent, &wanted]));
        }
        self.members[sender].open[0].halves.send = None;
        self.members[receiver].open[0].halves.receive = None;
        for [member, peer] in [[sender, receiver], [receiver, sender]] {
            self.update(member, |state| {
                let is_done = |it: &mut Transfer| it.halves.send.or(it.halves.receive).is_none();
                state.matched += u64::from(state.open.pop_front_if(is_done).is_some());
                state.is_blocked &= !state.open.is_empty();
                state.awaited_by.remove(&peer);
                state.blocking_waiters.remove(&peer);
            });
        }
        Ok(true)
    }

    /// The error, if the first transfer of `member` waits for a call that `peer` can never make.
    fn refusal(&self, member: usize, peer: usize, group: &str, ranks: &[usize]) -> Option<Error> {
        let (mine, pair) = (self.first(member)?, [ranks[member], ranks[peer]]);
        let call = || faults::describe(&mine.description, None, group);
        if self.members[peer].has_left {
            return Some(faults::left_behind(pair, call()));
        }
        let faces_me = |&side: &_| self.half(peer, side).is_some_and(|half| half.peer == member);
        match self.members[peer].position().cmp(&mine.after) {
            Ordering::Less => None,
            Ordering::Equal => {
                let side = [Direction::Send, Direction::Receive].into_iter().find(faces_me);
                side.map(|side| faults::deadlock(pair, call(), Some(side)))
            }
            // The peer has gone on to a collective, which needs this member.
            Ordering::Greater => Some(faults::deadlock(pair, call(), None)),
        }
    }
}

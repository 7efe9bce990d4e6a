//! The meetings that some members have come to, and others not yet. This does no I/O.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::error::{Error, Result, error, who_did_what};
use crate::world::rank_list::unreadable;
use crate::world::stall_report::Wait;
use crate::world::wire::{Context, Meeting, MeetingKey, Notes};

type MeetingId = u64;

pub(super) struct Meetings {
    open: BTreeMap<MeetingId, Open>,
    ids: HashMap<MeetingKey, MeetingId>,
    last_id: MeetingId,
    ranks: Vec<Rank>,
}

struct Open {
    key: MeetingKey,
    members: Vec<usize>,
    /// Each member's note, once it has come.
    notes: HashMap<usize, Option<Vec<u8>>>,
    missing: usize,
    /// The other meetings that are waiting for a rank which is in this one.
    holds_up: HashSet<MeetingId>,
}

#[derive(Default)]
struct Rank {
    /// Its meeting of the main context.
    attends: Option<MeetingId>,
    /// The open meetings that are waiting for this rank.
    missed_in: Vec<MeetingId>,
    has_left: bool,
}

/// A meeting that all members have come to.
pub(super) struct Complete {
    pub members: Vec<usize>,
    pub key: MeetingKey,
    pub notes: Notes,
}

impl Meetings {
    pub fn new(job_size: usize) -> Self {
        let ranks = (0..job_size).map(|_| Rank::default()).collect();
        Self { open: BTreeMap::new(), ids: HashMap::new(), last_id: 0, ranks }
    }

    /// Only the first and the last member to arrive cause work that grows with the meeting's size.
    pub fn arrive(&mut self, rank: usize, meeting: Meeting) -> Result<Option<Complete>> {
        let Meeting { key, note } = meeting;
        let is_main = key.context == Context::Main;
        let id = match self.ids.get(&key) {
            Some(&id) => id,
            None => self.begin(rank, key)?,
        };
        let Rank { attends, missed_in, .. } = &mut self.ranks[rank];
        let at = missed_in.iter().position(|&it| it == id).ok_or_else(|| unreadable(rank))?;
        missed_in.swap_remove(at);
        if is_main {
            if attends.replace(id).is_some() {
                return Err(unreadable(rank));
            }
            self.expect_agreement(rank, id)?;
        }

        let open = self.open.get_mut(&id).expect("it lacked this rank");
        open.notes.insert(rank, Some(note));
        if is_main {
            open.holds_up.extend(&self.ranks[rank].missed_in);
        }
        open.missing -= 1;
        Ok((open.missing == 0).then(|| self.end(id)))
    }

    fn begin(&mut self, rank: usize, key: MeetingKey) -> Result<MeetingId> {
        let members = key.members.expand_from(rank, self.ranks.len())?;
        if let Some(&gone) = members.iter().find(|&&member| self.ranks[member].has_left) {
            return Err(left_before_meeting(rank, gone, &key));
        }
        self.last_id += 1;
        let id = self.last_id;
        for &member in &members {
            let Rank { attends, missed_in, .. } = &mut self.ranks[member];
            missed_in.push(id);
            if let Some(other) = attends.and_then(|other| self.open.get_mut(&other)) {
                other.holds_up.insert(id);
            }
        }
        let notes = members.iter().map(|&member| (member, None)).collect();
        self.ids.insert(key.clone(), id);
        let (missing, holds_up) = (members.len(), HashSet::new());
        self.open.insert(id, Open { key, members, notes, missing, holds_up });
        Ok(id)
    }

    fn end(&mut self, id: MeetingId) -> Complete {
        let Open { key, members, mut notes, .. } = self.open.remove(&id).expect("it is open");
        self.ids.remove(&key);
        if key.context == Context::Main {
            members.iter().for_each(|&member| self.ranks[member].attends = None);
        }
        let notes = Notes::of(members.iter().filter_map(|member| notes.remove(member)?));
        Complete { members, key, notes }
    }

    /// Fails if `rank` now waits, in meeting `id`, for a rank that waits for it in another.
    fn expect_agreement(&self, rank: usize, id: MeetingId) -> Result<()> {
        let holds_this_up = |other: &MeetingId| self.open[other].holds_up.contains(&id);
        if !self.ranks[rank].missed_in.iter().any(holds_this_up) {
            return Ok(());
        }
        let wishes = self.open[&id].members.iter().filter_map(|&peer| {
            let theirs = self.attended_by(peer).filter(|it| it.notes.contains_key(&rank))?;
            Some((peer, format!("tried to {}", theirs.key.purpose)))
        });
        Err(error!(Mismatch, "ranks differ: {}", who_did_what(wishes)))
    }

    /// Fails if a meeting waits for `rank`, which has said goodbye.
    pub fn leave(&mut self, rank: usize) -> Result<()> {
        self.ranks[rank].has_left = true;
        let Some(id) = self.ranks[rank].missed_in.first() else { return Ok(()) };
        let open = &self.open[id];
        let waiting = open.members.iter().filter(|member| open.notes[member].is_some()).min();
        waiting.map_or(Ok(()), |&waiting| Err(left_before_meeting(waiting, rank, &open.key)))
    }

    /// The purpose of a meeting that `rank` has come to: that of the main context, if there is one.
    pub fn purpose(&self, rank: usize) -> Option<&str> {
        let has_come = |open: &&Open| open.notes.get(&rank).is_some_and(Option::is_some);
        Some(&self.attended_by(rank).or_else(|| self.open.values().find(has_come))?.key.purpose)
    }

    pub fn waits(&self) -> impl Iterator<Item = Wait> {
        self.open.values().map(|Open { members, notes, .. }| {
            let (waiting, awaited) = members.iter().partition(|member| notes[member].is_some());
            Wait { waiting, awaited }
        })
    }

    fn attended_by(&self, rank: usize) -> Option<&Open> {
        self.open.get(&self.ranks[rank].attends?)
    }
}

fn left_before_meeting(rank: usize, gone: usize, MeetingKey { purpose, .. }: &MeetingKey) -> Error {
    error!(RankFailed, "rank {gone} left the job while rank {rank} waited for it to {purpose}")
        .blaming(gone)
}

//! Calling the roll, and what follows from the answers.

use std::time::Duration;

use super::{Member, Roster, Seat};
use crate::error::{Error, Ranks, error};
use crate::world::census::{Activity, Census, Standing};
use crate::world::wire::FromHub;

/// Why a rank wants the roll called.
pub(in crate::world) enum Inquiry {
    Report,
    /// It has waited this long in this call, or else in its meeting.
    Deadline(Option<String>, Duration),
}

impl Roster {
    pub fn call_roll(&mut self) {
        for seat in &mut self.seats {
            if let Seat::Taken(member) = seat {
                member.position = None;
                member.tell(&FromHub::RollCall);
            }
        }
    }

    pub fn all_answered(&self) -> bool {
        !self.seats.iter().any(|seat| matches!(seat, Seat::Taken(Member { position: None, .. })))
    }

    pub fn conclude(&mut self, rank: usize, inquiry: Inquiry) {
        let census = Census((0..self.seats.len()).map(|rank| self.standing(rank)).collect());
        match inquiry {
            Inquiry::Report => self.tell(rank, &FromHub::Report(census.in_full())),
            Inquiry::Deadline(call, waited) => self.fail(self.blame(rank, call, waited, &census)),
        }
    }

    fn standing(&self, rank: usize) -> Standing {
        let Member { whereabouts, meeting, position, .. } = match &self.seats[rank] {
            Seat::Empty => return Standing::Absent,
            Seat::Left(_) => return Standing::Left,
            Seat::Taken(member) => member,
        };
        let Some(position) = position.clone() else { return Standing::Silent(whereabouts.clone()) };
        let mut awaited = self.missing_from_meeting(rank);
        awaited.extend(position.open.iter().flat_map(|line| &line.awaited));
        awaited.extend(self.ledgers.values().flat_map(|ledger| ledger.awaited_by(rank)));
        awaited.sort_unstable();
        awaited.dedup();
        let meeting = meeting.as_ref().map(|meeting| meeting.purpose.clone());
        Standing::Present(whereabouts.clone(), Activity { position, meeting, awaited })
    }

    fn missing_from_meeting(&self, rank: usize) -> Vec<usize> {
        let members = self.meeting(rank).map_or(&[][..], |meeting| &meeting.members);
        let is_missing = |&peer: &usize| self.meeting(peer).is_none_or(|it| it.members != members);
        members.iter().copied().filter(is_missing).collect()
    }

    fn blame(&self, rank: usize, call: Option<String>, waited: Duration, census: &Census) -> Error {
        let (mut culprits, mut hint) = (census.culprits(), String::new());
        if culprits.is_empty() {
            culprits = census.awaited_by(rank).into();
            if !self.ledgers.is_empty() {
                hint = "; on GPUs, ranks must also call different groups in the same order".into();
            }
            let host = |rank: usize| match self.seats.get(rank) {
                Some(Seat::Taken(member)) => Some(&member.whereabouts.host),
                _ => None,
            };
            if let Some((here, there)) = host(rank)
                .zip(culprits.iter().flat_map(|&it| host(it)).find(|&it| Some(it) != host(rank)))
            {
                hint += &format!(
                    "; if their calls agree, check the link between host {here} and host {there}"
                );
            }
        }
        let who =
            if culprits.is_empty() { "its peers".into() } else { Ranks(&culprits).to_string() };
        let cause = match (call, self.meeting(rank)) {
            (Some(call), _) => format!("timed out after {waited:?} waiting for {who} in {call}"),
            (None, Some(meeting)) => format!("waited {waited:?} for {who} to {}", meeting.purpose),
            (None, None) => format!("waited {waited:?} for {who}"),
        };
        error!(Timeout, "rank {rank} {cause}: {census}{hint}")
            .blaming(culprits.first().copied().unwrap_or(rank))
    }
}

//! Putting the work of several threads into one order, which is the same on all ranks.
//!
//! The coordinator ends meetings one after the other, and tells each member in that order. So the threads of a rank
//! take their turns in the order in which their meetings have ended.

use std::sync::Arc;
use std::time::Duration;

use super::CoordinatorClient;
use crate::error::Result;
use crate::world::rank_list::RankList;
use crate::world::wire::{Context, Meeting, MeetingKey, Recipients, ToCoordinator};

/// A request for a turn, and then the turn itself, which lasts until this is dropped.
pub(crate) struct Turn {
    client: Arc<CoordinatorClient>,
    context: Context,
    purpose: String,
}

impl Turn {
    /// Asks without waiting. All of several `members` do so, and each has at most one turn for a `model`.
    pub fn request(
        client: &Arc<CoordinatorClient>,
        members: &[usize],
        model: u32,
        purpose: String,
    ) -> Self {
        let (members, context) = (RankList::of(members.iter().copied()), Context::Turn(model));
        let recipients = Recipients::All;
        let key = MeetingKey { members, purpose: purpose.clone(), recipients, context };
        client.tell(&ToCoordinator::Meet(Meeting { key, note: Vec::new() }));
        Self { client: Arc::clone(client), context, purpose }
    }

    /// Returns once all members have asked, and this rank's earlier turns have ended. While a member is late, it
    /// calls `still_waiting` after each `pause`.
    pub fn wait(
        &self,
        timeout: Duration,
        pause: Duration,
        mut still_waiting: impl FnMut(),
    ) -> Result<()> {
        let (client, mut left) = (&self.client, timeout);
        while !client.await_meeting(self.context, pause.min(left)) {
            left = left.saturating_sub(pause);
            if left.is_zero() {
                client.report_stuck(None, timeout);
                break;
            }
            still_waiting();
        }
        client.take_notes(self.context, &self.purpose, timeout)?;
        // An earlier turn keeps its own deadlines.
        while !client.inbox.wait(timeout, |heard| {
            heard.turns.front() == Some(&self.context) || client.check().is_err()
        }) {}
        client.check()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.client.inbox.update(|heard| heard.turns.retain(|&turn| turn != self.context));
    }
}

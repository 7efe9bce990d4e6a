//! What a coordinator that has just started can conclude from the replicas' standings.

use std::collections::BTreeMap;

use super::{Id, Outcome, Standing};

/// Where a run is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Progress {
    pub committed: Outcome,
    /// A vote for the next step that may have been committed, so that the step can have no other result.
    pub binding: Option<Outcome>,
    /// The memberships that some replica may take for the last one. No epoch may leave a majority of one behind.
    pub memberships: Vec<Vec<Id>>,
}

impl Progress {
    pub fn after(committed: Outcome) -> Self {
        Self { memberships: vec![committed.members.clone()], committed, binding: None }
    }

    /// `None` until the `standings` prove that no replica which is missing can be ahead. Unless it `is_late`, it waits
    /// for all members, since one that comes after the next commit has to be healed.
    pub fn recover(standings: &BTreeMap<Id, &Standing>, is_late: bool) -> Option<Self> {
        let commits = standings.values().filter_map(|standing| standing.committed.as_ref());
        let committed = commits.max_by_key(|outcome| (outcome.step, outcome.epoch))?;
        let votes = standings.values().filter_map(|standing| standing.vote.as_ref());
        let vote = votes
            .filter(|vote| (vote.step, vote.epoch) > (committed.step, committed.epoch))
            .max_by_key(|vote| (vote.step, vote.sum, vote.epoch));

        let mut progress = Self::after(committed.clone());
        if let Some(vote) = vote {
            // A commit takes the votes of all members, so one that lacks the vote proves that there was none.
            let mut voters = vote.members.iter().filter_map(|member| standings.get(member));
            let has_sum = |standing: &&Standing| {
                standing.vote.as_ref().is_some_and(|its| its.sum == vote.sum)
            };
            if vote.step > committed.step && voters.all(has_sum) {
                progress.binding = Some(vote.clone());
            }
            if vote.step == committed.step || progress.binding.is_some() {
                progress.memberships.push(vote.members.clone());
            }
        }
        let is_enough = |members: &Vec<Id>| {
            let present = members.iter().filter(|member| standings.contains_key(member)).count();
            present == members.len() || is_late && 2 * present > members.len()
        };
        progress.memberships.iter().all(is_enough).then_some(progress)
    }
}

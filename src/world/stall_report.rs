//! Where each rank of a stalled job is, and whose fault that is. This does no I/O.

use std::collections::{BTreeSet, HashSet};
use std::fmt;

use super::flight_recorder::RecentCalls;
use super::host::Whereabouts;
use crate::error::{Ranks, ranks_by_value};

/// A report has at most so many clauses, or twice as many if the further ones are about ranks at
/// fault.
const MAX_CLAUSES: usize = 12;

pub(super) struct StallReport {
    statuses: Vec<RankStatus>,
    /// Only the waits of ranks that have answered the poll.
    waits: Vec<Wait>,
}

/// Each of the `waiting` ranks waits for each of the `awaited` ranks, in a call or in a meeting.
pub(crate) struct Wait {
    pub waiting: Vec<usize>,
    pub awaited: Vec<usize>,
}

pub(super) enum RankStatus {
    Absent,
    Left,
    Silent(Whereabouts),
    Present(Whereabouts, Activity),
}

pub(super) struct Activity {
    pub recent_calls: RecentCalls,
    /// The purpose of the meeting that the rank waits in.
    pub meeting: Option<String>,
}

/// What the report says about one or more ranks.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Clause<'a> {
    /// The host is shown only for ranks that are not waiting.
    host: Option<&'a str>,
    /// The verb in the singular and in the plural.
    verbs: [&'static str; 2],
    rest: String,
}

impl StallReport {
    pub fn new(statuses: Vec<RankStatus>, waits: impl IntoIterator<Item = Wait>) -> Self {
        let has_answered = |&rank: &usize| matches!(statuses[rank], RankStatus::Present(..));
        let waits = waits.into_iter().filter_map(|mut wait| {
            wait.waiting.retain(has_answered);
            (!wait.waiting.is_empty() && !wait.awaited.is_empty()).then_some(wait)
        });
        Self { waits: waits.collect(), statuses }
    }

    /// The ranks that do not answer or have not joined; or else those that keep others waiting, and wait for nobody
    /// themselves. There are none if ranks wait in a circle.
    pub fn culprits(&self) -> Vec<usize> {
        let is_silent = |&rank: &usize| {
            matches!(self.statuses[rank], RankStatus::Silent(_) | RankStatus::Absent)
        };
        let silent = Vec::from_iter((0..self.statuses.len()).filter(is_silent));
        if !silent.is_empty() {
            return silent;
        }
        let waiting = HashSet::<_>::from_iter(self.waits.iter().flat_map(|wait| &wait.waiting));
        let awaited = BTreeSet::from_iter(self.waits.iter().flat_map(|wait| &wait.awaited));
        awaited.into_iter().filter(|rank| !waiting.contains(rank)).copied().collect()
    }

    pub fn awaited_by(&self, rank: usize) -> Vec<usize> {
        let its_waits = self.waits.iter().filter(|wait| wait.waiting.contains(&rank));
        BTreeSet::from_iter(its_waits.flat_map(|wait| &wait.awaited)).into_iter().copied().collect()
    }

    /// The summary, then the last calls of some ranks that others wait for.
    pub fn in_full(&self) -> String {
        let history = |rank: usize| match self.statuses.get(rank)? {
            RankStatus::Present(_, activity) if !activity.recent_calls.finished.is_empty() => {
                let records =
                    activity.recent_calls.finished.iter().map(|record| format!("\n    {record}"));
                Some(format!("\n  the last calls of rank {rank}:{}", String::from_iter(records)))
            }
            _ => None,
        };
        self.to_string()
            + &String::from_iter(self.culprits().into_iter().filter_map(history).take(4))
    }
}

impl RankStatus {
    fn clause(&self) -> Clause<'_> {
        let (place, verbs, rest) = match self {
            Self::Absent => (None, ["has", "have"], "not joined".into()),
            Self::Left => (None, ["has", "have"], "left".into()),
            Self::Silent(place) => (Some(place), ["does", "do"], "not answer".into()),
            Self::Present(_, Activity { meeting: Some(purpose), .. }) => {
                (None, ["waits", "wait"], format!("to {purpose}"))
            }
            Self::Present(place, Activity { recent_calls: RecentCalls { open, finished }, .. }) => {
                match (&open[..], finished.last()) {
                    ([], None) => (Some(place), ["has", "have"], "made no call yet".into()),
                    ([], Some(last)) => {
                        let number = last.number.map_or(String::new(), |it| format!("#{it} "));
                        let call =
                            super::flight_recorder::CallRecord { number: None, ..last.clone() };
                        (Some(place), ["last finished"; 2], format!("{number}({call})"))
                    }
                    (open, _) => {
                        let calls =
                            Vec::from_iter(open.iter().map(|record| format!("in {record}")));
                        (None, ["waits", "wait"], calls.join(" and "))
                    }
                }
            }
        };
        Clause { host: place.map(|place| place.host.as_str()), verbs, rest }
    }
}

impl fmt::Display for StallReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut groups = ranks_by_value(self.statuses.iter().map(RankStatus::clause).enumerate());
        let (all, culprits, mut kept) = (groups.len(), self.culprits(), 0);
        groups.retain(|(_, ranks)| {
            let at_fault = ranks.iter().any(|rank| culprits.binary_search(rank).is_ok());
            let keep = kept < MAX_CLAUSES * if at_fault { 2 } else { 1 };
            kept += usize::from(keep);
            keep
        });
        for (index, (Clause { host, verbs, rest }, ranks)) in groups.iter().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "; " }, Ranks(ranks))?;
            match (host, &self.statuses[ranks[0]], ranks.len()) {
                (Some(_), RankStatus::Silent(place) | RankStatus::Present(place, _), 1) => {
                    write!(f, " ({place})")?
                }
                (Some(host), ..) => write!(f, " (host {host})")?,
                (None, ..) => {}
            }
            write!(f, " {} {rest}", verbs[usize::from(ranks.len() > 1)])?;
        }
        if all > kept { write!(f, "; and {} more such", all - kept) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::super::flight_recorder::CallRecord;
    use super::*;

    fn on(host: &str) -> Whereabouts {
        Whereabouts { host: host.into(), pid: 4121 }
    }

    /// A rank that waits in the call of this `number` if `awaited` has any ranks, and has finished
    /// that call otherwise.
    fn at(number: u64, awaited: &[usize]) -> (RankStatus, &[usize]) {
        let (kind, unit, group) = ("all_gather".into(), "layers.3".into(), "shard".into());
        let records =
            vec![CallRecord { kind, number: Some(number), unit, group, awaited: Vec::new() }];
        let (open, finished) =
            if awaited.is_empty() { (vec![], records) } else { (records, vec![]) };
        let recent_calls = RecentCalls { open, finished };
        (RankStatus::Present(on("b"), Activity { recent_calls, meeting: None }), awaited)
    }

    fn stall_report(ranks: Vec<(RankStatus, &[usize])>) -> StallReport {
        let (statuses, awaited): (_, Vec<_>) = ranks.into_iter().unzip();
        let wait =
            |(rank, awaited): (_, &[_])| Wait { waiting: vec![rank], awaited: awaited.into() };
        StallReport::new(statuses, awaited.into_iter().enumerate().map(wait))
    }

    #[test]
    fn the_end_of_a_chain_of_waits_is_at_fault() {
        let stall_report =
            stall_report(vec![at(812, &[1]), at(812, &[2]), at(812, &[3]), at(811, &[])]);
        assert_eq!(stall_report.culprits(), [3]);
        assert_eq!(
            stall_report.to_string(),
            "ranks 0-2 wait in all_gather #812 of unit layers.3 on shard; \
             rank 3 (host b, pid 4121) last finished #811 (all_gather of unit layers.3 on shard)"
        );
    }

    #[test]
    fn a_silent_host_is_named_once_however_many_ranks_differ() {
        let mut ranks = Vec::from_iter((0..100).map(|number| at(number, &[0])));
        ranks.extend((0..4).map(|_| (RankStatus::Silent(on("c")), &[][..])));
        let report = stall_report(ranks).to_string();
        assert!(
            report.ends_with("ranks 100-103 (host c) do not answer; and 88 more such"),
            "{report}"
        );
    }
}

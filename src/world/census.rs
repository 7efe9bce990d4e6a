//! Where each rank of a stalled job is, and whose fault that is. It is pure.

use std::collections::{BTreeSet, HashSet};
use std::fmt;

use super::host::Whereabouts;
use super::journal::Position;
use crate::error::{Ranks, ranks_by_value};

/// Beyond so many clauses, only those about the ranks at fault are kept, up to as many again.
const MAX_CLAUSES: usize = 12;

pub(super) struct Census {
    standings: Vec<Standing>,
    /// Those in which some rank that has answered waits for another.
    waits: Vec<Wait>,
}

/// Each of some ranks waits for each of some others, in a call or in a meeting.
pub(crate) struct Wait {
    pub waiting: Vec<usize>,
    pub awaited: Vec<usize>,
}

pub(super) enum Standing {
    Absent,
    Left,
    Silent(Whereabouts),
    Present(Whereabouts, Activity),
}

pub(super) struct Activity {
    pub position: Position,
    /// The purpose of the meeting that it has come to.
    pub meeting: Option<String>,
}

/// What some ranks have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Clause<'a> {
    /// The host is shown only for ranks that are not waiting.
    host: Option<&'a str>,
    /// For one rank, and for several.
    verbs: [&'static str; 2],
    rest: String,
}

impl Census {
    pub fn new(standings: Vec<Standing>, waits: impl IntoIterator<Item = Wait>) -> Self {
        let has_answered = |&rank: &usize| matches!(standings[rank], Standing::Present(..));
        let waits = waits.into_iter().filter_map(|mut wait| {
            wait.waiting.retain(has_answered);
            (!wait.waiting.is_empty() && !wait.awaited.is_empty()).then_some(wait)
        });
        Self { waits: waits.collect(), standings }
    }

    /// The ranks that do not answer or have not joined; or else those that keep others waiting, and wait for nobody
    /// themselves. There are none if ranks wait in a circle.
    pub fn culprits(&self) -> Vec<usize> {
        let is_silent =
            |&rank: &usize| matches!(self.standings[rank], Standing::Silent(_) | Standing::Absent);
        let silent = Vec::from_iter((0..self.standings.len()).filter(is_silent));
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
        let history = |rank: usize| match self.standings.get(rank)? {
            Standing::Present(_, activity) if !activity.position.finished.is_empty() => {
                let lines = activity.position.finished.iter().map(|line| format!("\n    {line}"));
                Some(format!("\n  the last calls of rank {rank}:{}", String::from_iter(lines)))
            }
            _ => None,
        };
        self.to_string()
            + &String::from_iter(self.culprits().into_iter().filter_map(history).take(4))
    }
}

impl Standing {
    fn clause(&self) -> Clause<'_> {
        let (place, verbs, rest) = match self {
            Self::Absent => (None, ["has", "have"], "not joined".into()),
            Self::Left => (None, ["has", "have"], "left".into()),
            Self::Silent(place) => (Some(place), ["does", "do"], "not answer".into()),
            Self::Present(_, Activity { meeting: Some(purpose), .. }) => {
                (None, ["waits", "wait"], format!("to {purpose}"))
            }
            Self::Present(place, Activity { position: Position { open, finished }, .. }) => {
                match (&open[..], finished.last()) {
                    ([], None) => (Some(place), ["has", "have"], "made no call yet".into()),
                    ([], Some(last)) => {
                        let number = last.number.map_or(String::new(), |it| format!("#{it} "));
                        let call = super::journal::Line { number: None, ..last.clone() };
                        (Some(place), ["last finished"; 2], format!("{number}({call})"))
                    }
                    (open, _) => {
                        let calls = Vec::from_iter(open.iter().map(|line| format!("in {line}")));
                        (None, ["waits", "wait"], calls.join(" and "))
                    }
                }
            }
        };
        Clause { host: place.map(|place| place.host.as_str()), verbs, rest }
    }
}

impl fmt::Display for Census {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut camps = ranks_by_value(self.standings.iter().map(Standing::clause).enumerate());
        let (all, culprits, mut kept) = (camps.len(), self.culprits(), 0);
        camps.retain(|(_, ranks)| {
            let at_fault = ranks.iter().any(|rank| culprits.binary_search(rank).is_ok());
            let keep = kept < MAX_CLAUSES * if at_fault { 2 } else { 1 };
            kept += usize::from(keep);
            keep
        });
        for (index, (Clause { host, verbs, rest }, ranks)) in camps.iter().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "; " }, Ranks(ranks))?;
            match (host, &self.standings[ranks[0]], ranks.len()) {
                (Some(_), Standing::Silent(place) | Standing::Present(place, _), 1) => {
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
    use super::super::journal::Line;
    use super::*;

    fn on(host: &str) -> Whereabouts {
        Whereabouts { host: host.into(), pid: 4121 }
    }

    /// It waits in the call of this number if it waits for anyone, and has finished it otherwise.
    fn at(number: u64, awaited: &[usize]) -> (Standing, &[usize]) {
        let (kind, unit, group) = ("all_gather".into(), "layers.3".into(), "shard".into());
        let lines = vec![Line { kind, number: Some(number), unit, group, awaited: Vec::new() }];
        let (open, finished) = if awaited.is_empty() { (vec![], lines) } else { (lines, vec![]) };
        let position = Position { open, finished };
        (Standing::Present(on("b"), Activity { position, meeting: None }), awaited)
    }

    fn census(ranks: Vec<(Standing, &[usize])>) -> Census {
        let (standings, awaited): (_, Vec<_>) = ranks.into_iter().unzip();
        let wait =
            |(rank, awaited): (_, &[_])| Wait { waiting: vec![rank], awaited: awaited.into() };
        Census::new(standings, awaited.into_iter().enumerate().map(wait))
    }

    #[test]
    fn the_end_of_a_chain_of_waits_is_at_fault() {
        let census = census(vec![at(812, &[1]), at(812, &[2]), at(812, &[3]), at(811, &[])]);
        assert_eq!(census.culprits(), [3]);
        assert_eq!(
            census.to_string(),
            "ranks 0-2 wait in all_gather #812 of unit layers.3 on shard; \
             rank 3 (host b, pid 4121) last finished #811 (all_gather of unit layers.3 on shard)"
        );
    }

    #[test]
    fn a_silent_host_is_named_once_however_many_ranks_differ() {
        let mut ranks = Vec::from_iter((0..100).map(|number| at(number, &[0])));
        ranks.extend((0..4).map(|_| (Standing::Silent(on("c")), &[][..])));
        let report = census(ranks).to_string();
        assert!(
            report.ends_with("ranks 100-103 (host c) do not answer; and 88 more such"),
            "{report}"
        );
    }
}

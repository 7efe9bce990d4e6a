//! The coordinator's side: following holds until they close a circle.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};

use super::{CollectiveId, Hold};
use crate::error::{Error, error};
use crate::world::service::{Fault, Response, ServiceServer};
use crate::world::wire;

/// An error lists so many waits of a circle.
const MOST_NAMED: usize = 8;

#[derive(Default)]
pub(super) struct Search {
    /// By their `next` collective, and then by rank.
    holds: BTreeMap<(CollectiveId, usize), Hold>,
    next_of_rank: HashMap<usize, Vec<CollectiveId>>,
}

impl Search {
    /// Replaces a rank's holds. A new circle must pass through one of them.
    fn update(&mut self, rank: usize, holds: &[Hold]) -> Option<Error> {
        let next = holds.iter().map(|hold| hold.next).collect();
        for old in self.next_of_rank.insert(rank, next).unwrap_or_default() {
            self.holds.remove(&(old, rank));
        }
        self.holds.extend(holds.iter().map(|hold| ((hold.next, rank), hold.clone())));
        holds.iter().find_map(|hold| self.circle_through(hold.until)).map(|it| describe(&it))
    }

    /// The ranks that have yet to begin a collective, each with its hold.
    fn holding_up(&self, awaited: CollectiveId) -> impl Iterator<Item = (usize, &Hold)> {
        let first = CollectiveId { number: 0, ..awaited };
        self.holds.range((first, 0)..=(awaited, usize::MAX)).map(|(&(_, rank), hold)| (rank, hold))
    }

    /// The shortest circle, in which each rank waits for the next.
    fn circle_through(&self, start: CollectiveId) -> Option<Vec<(usize, &Hold)>> {
        let (mut reached_from, mut queue) = (HashMap::new(), VecDeque::from([start]));
        while !reached_from.contains_key(&start) {
            let awaited = queue.pop_front()?;
            for (rank, hold) in self.holding_up(awaited) {
                if let Entry::Vacant(entry) = reached_from.entry(hold.until) {
                    entry.insert((awaited, rank, hold));
                    queue.push_back(hold.until);
                }
            }
        }
        let (mut circle, mut at) = (Vec::new(), start);
        while circle.is_empty() || at != start {
            let (awaited, rank, hold) = reached_from[&at];
            circle.push((rank, hold));
            at = awaited;
        }
        circle.reverse();
        let lowest = (0..circle.len()).min_by_key(|&at| circle[at].0)?;
        circle.rotate_left(lowest);
        Some(circle)
    }
}

fn describe(circle: &[(usize, &Hold)]) -> Error {
    let waits = circle.iter().zip(circle.iter().cycle().skip(1)).take(MOST_NAMED);
    let mut waits = Vec::from_iter(waits.map(|((rank, hold), (next, _))| {
        format!("rank {rank} waits for rank {next} in {}", hold.call)
    }));
    if circle.len() > MOST_NAMED {
        waits.push(format!("and {} more", circle.len() - MOST_NAMED));
    }
    error!(
        Mismatch,
        "ranks wait for each other in a circle, so their calls differ in order: {}",
        waits.join("; ")
    )
}

impl ServiceServer for Search {
    fn receive(&mut self, rank: usize, message: &[u8]) -> Response {
        let fault = match wire::decode::<Vec<Hold>>(message) {
            Ok(holds) => self.update(rank, &holds),
            Err(cause) => Some(cause),
        };
        Response { messages: Vec::new(), fault: fault.map(Fault::Known) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hold([next, until]: [(u64, u64); 2]) -> [Hold; 1] {
        let id = |(group, number)| CollectiveId { group, number };
        [Hold { next: id(next), until: id(until), call: format!("#{} on {}", until.1, until.0) }]
    }

    #[test]
    fn only_holds_that_close_a_circle_are_a_deadlock() {
        let mut search = Search::default();
        assert_eq!(search.update(2, &hold([(20, 4), (30, 9)])), None);
        assert_eq!(search.update(0, &hold([(30, 7), (10, 5)])), None);
        // Rank 1 has begun the collective that rank 0 waits in.
        assert_eq!(search.update(1, &hold([(10, 6), (20, 4)])), None);
        let error = search.update(1, &hold([(10, 5), (20, 4)])).unwrap().to_string();
        let waits = "rank 0 waits for rank 1 in #5 on 10; rank 1 waits for rank 2 in #4 on 20; \
                     rank 2 waits for rank 0 in #9 on 30";
        assert!(error.ends_with(waits), "{error}");
    }
}

//! The logs against the checker, with messages that take any time to arrive.

use std::collections::VecDeque;
use std::time::Duration;

use super::checker::{CheckFailure, Checker};
use super::log::{LogPosition, LoggedCall, Logs, REPORT_EVERY};
use super::messages::{GroupId, Half, Halves, Notice, Report};
use crate::device::DType;
use crate::error::Error;
use crate::hash::random;

const GROUP: GroupId = (0, 0);

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Collective {
        len: usize,
    },
    Transfer {
        to: Option<usize>,
        from: Option<usize>,
        len: usize,
    },
    /// Waits until all earlier calls are matched.
    Read,
}

enum Message {
    Reports(Vec<Report>),
    Blocked,
}

#[derive(Default)]
struct Rank {
    program: VecDeque<Action>,
    logs: Logs,
    awaited: Option<Vec<LogPosition>>,
    has_said_blocked: bool,
    sent: VecDeque<Message>,
    received: VecDeque<Notice>,
}

struct Job {
    ranks: Vec<Rank>,
    checker: Checker,
    /// How many messages the checker has taken in, and given out.
    traffic: [usize; 2],
}

impl Rank {
    /// Makes its next call, or sees whether its wait has ended. Returns whether anything has changed.
    fn advance(&mut self, is_impatient: bool) -> bool {
        if let Some(positions) = &self.awaited {
            if positions.iter().all(|&position| self.logs.is_matched(position)) {
                self.awaited = None;
            } else if is_impatient && !std::mem::replace(&mut self.has_said_blocked, true) {
                self.sent.push_back(Message::Blocked);
            } else {
                return false;
            }
            return true;
        }
        let half = |peer: Option<usize>, len| Some(Half { peer: peer?, len, dtype: DType::U8 });
        let call = |len: usize, halves| LoggedCall {
            description: format!("{len}").into(),
            model: None,
            halves,
        };
        match self.program.pop_front() {
            None => return false,
            Some(Action::Collective { len }) => _ = self.logs.enter(GROUP, call(len, None)),
            Some(Action::Transfer { to, from, len }) => {
                let halves = Halves { send: half(to, len), receive: half(from, len) };
                self.logs.enter(GROUP, call(len, Some(halves)));
            }
            Some(Action::Read) => {
                self.logs.report(&self.logs.made());
                (self.awaited, self.has_said_blocked) = (Some(self.logs.made()), false);
            }
        }
        self.send_reports();
        true
    }

    fn send_reports(&mut self) {
        let reports = self.logs.take_reports();
        self.sent.extend((!reports.is_empty()).then_some(Message::Reports(reports)));
    }
}

impl Job {
    fn new(programs: Vec<Vec<Action>>) -> Self {
        let (size, mut checker) = (programs.len(), Checker::new(programs.len()));
        checker.open(GROUP, "g".into(), (0..size).collect());
        let rank = |program: Vec<_>| {
            let mut rank = Rank { program: program.into(), ..Rank::default() };
            rank.logs.open(GROUP, "g", size, Duration::MAX);
            rank.program.push_back(Action::Read);
            rank
        };
        Self { ranks: programs.into_iter().map(rank).collect(), checker, traffic: [0; 2] }
    }

    /// Moves a rank, or one message to or from it. Returns whether anything has changed.
    fn advance_one(
        &mut self,
        number: usize,
        choice: u64,
        is_impatient: bool,
    ) -> Result<bool, Error> {
        let rank = &mut self.ranks[number];
        let heard = match choice % 3 {
            0 => return Ok(rank.advance(is_impatient)),
            1 => {
                let Some(notice) = rank.received.pop_front() else { return Ok(false) };
                rank.logs.hear(notice);
                rank.send_reports();
                return Ok(true);
            }
            _ => match rank.sent.pop_front() {
                Some(Message::Reports(reports)) => self.checker.report(number, reports),
                Some(Message::Blocked) => self.checker.rank_is_blocked(number),
                None => return Ok(false),
            },
        };
        self.traffic[0] += 1;
        for (rank, notice) in self.checker.take_notices() {
            self.traffic[1] += 1;
            self.ranks[rank].received.push_back(notice);
        }
        heard.map(|()| true).map_err(|fault| self.explain(fault))
    }

    fn explain(&self, fault: CheckFailure) -> Error {
        let listed = Vec::from_iter(self.ranks.iter().map(|rank| rank.logs.unmatched(GROUP)));
        match fault {
            CheckFailure::Known(cause) => cause,
            CheckFailure::InCollectives(id, fault) => {
                self.checker.explain(id, &fault, |rank| listed[rank].as_ref())
            }
        }
    }

    /// Runs until nothing moves, in a seeded order. Returns whether all ranks have ended.
    fn run(&mut self, seed: u64, is_impatient: bool) -> Result<bool, Error> {
        let (size, mut draws) = (self.ranks.len(), (0..).map(|index| random(seed, index)));
        loop {
            for draw in draws.by_ref().take(50) {
                self.advance_one((draw >> 8) as usize % size, draw, is_impatient)?;
            }
            let mut moved = false;
            for (rank, choice) in (0..size).flat_map(|rank| [0, 1, 2].map(|it| (rank, it))) {
                moved |= self.advance_one(rank, choice, is_impatient)?;
            }
            if !moved {
                return Ok(self
                    .ranks
                    .iter()
                    .all(|it| it.program.is_empty() && it.awaited.is_none()));
            }
        }
    }
}

/// Programs that fit together, in which each rank reads at moments of its own.
fn sound_programs(seed: u64) -> Vec<Vec<Action>> {
    let mut draws = (0..).map(|index| random(seed, index) as usize);
    let mut below = |bound| draws.next().unwrap() % bound;
    let size = 2 + below(4);
    let mut programs = vec![Vec::new(); size];
    for _ in 0..1 + below(30) {
        let (kind, len, first, shift) = (below(4), below(3), below(size), 1 + below(size - 1));
        for (rank, program) in programs.iter_mut().enumerate() {
            let (to, from) = (Some((rank + shift) % size), Some((rank + size - shift) % size));
            program.extend(match kind {
                0 => Some(Action::Transfer { to, from, len }),
                1 if rank == first => Some(Action::Transfer { to, from: None, len }),
                1 if from == Some(first) => Some(Action::Transfer { to: None, from, len }),
                1 => None,
                _ => Some(Action::Collective { len }),
            });
            program.extend((below(6) == 0).then_some(Action::Read));
        }
    }
    programs
}

#[test]
fn programs_that_fit_are_matched_wherever_each_rank_reads() {
    for seed in 0..1000 {
        assert_eq!(Job::new(sound_programs(seed)).run(seed, true), Ok(true), "seed {seed}");
    }
}

#[test]
fn one_call_of_another_size_is_always_named() {
    for seed in 0..1000 {
        let mut programs = sound_programs(seed);
        let stray = seed as usize % programs.len();
        let lens = programs[stray].iter_mut().filter_map(|action| match action {
            Action::Collective { len } => Some((len, true)),
            Action::Transfer { len, .. } => Some((len, false)),
            Action::Read => None,
        });
        let mut lens = Vec::from_iter(lens);
        let at = random(seed, 99) as usize % lens.len().max(1);
        let number = lens.iter().take(at).filter(|(_, is_collective)| *is_collective).count();
        let Some((len, is_collective)) = lens.get_mut(at) else { continue };
        **len = 77;
        let words = match is_collective {
            true => vec![format!("collective #{number} on"), format!("rank {stray} called 77")],
            false => vec!["77 x u8".into()],
        };
        let cause = Job::new(programs).run(seed, true).expect_err("a difference").to_string();
        assert!(words.iter().all(|words| cause.contains(words)), "seed {seed}: {cause}");
    }
}

#[test]
fn calls_that_match_only_out_of_order_are_a_deadlock() {
    let send = |to| Action::Transfer { to: Some(to), from: None, len: 1 };
    let recv = |from| Action::Transfer { to: None, from: Some(from), len: 1 };
    let barrier = Action::Collective { len: 0 };
    for (programs, words) in [
        ([[send(1), recv(1)], [send(0), recv(0)]], "is sending to it too"),
        ([[send(1), barrier], [barrier, recv(0)]], "but rank 1 is in a collective"),
    ] {
        let cause = Job::new(programs.map(Vec::from).into()).run(0, true).unwrap_err();
        assert!(cause.to_string().contains(words), "{cause}");
    }
}

#[test]
fn many_sends_to_one_rank_are_matched_one_by_one() {
    let recv = |from| [Action::Transfer { to: None, from: Some(from), len: 1 }, Action::Read];
    let mut programs = vec![vec![Action::Transfer { to: Some(0), from: None, len: 1 }]; 40];
    programs[0] = (1..40).flat_map(recv).collect();
    assert_eq!(Job::new(programs).run(0, true), Ok(true));
}

#[test]
fn a_call_that_waits_for_a_rank_that_has_left_is_named() {
    let recv = Action::Transfer { to: None, from: Some(1), len: 7 };
    for (call, words) in [(Action::Collective { len: 7 }, "7, #0 on group"), (recv, "7 on group")] {
        for leaves_first in [false, true] {
            let mut job = Job::new(vec![vec![call], vec![]]);
            if !leaves_first {
                assert_eq!(job.run(0, true), Ok(false));
            }
            let left = job.checker.leave(1).map_err(|fault| job.explain(fault));
            let cause = left.and_then(|()| job.run(0, true)).unwrap_err().to_string();
            let expected = format!("rank 1 left the job while rank 0 waited for it in {words}");
            assert!(cause.starts_with(&expected), "{cause}");
        }
    }
}

#[test]
fn a_step_takes_one_message_from_and_to_each_rank_however_many_calls_it_has() {
    for calls in [1, 300] {
        let step = [vec![Action::Collective { len: 1 }; calls], vec![Action::Read]].concat();
        let mut job = Job::new(vec![step.repeat(3); 16]);
        assert_eq!((job.run(0, false), job.traffic), (Ok(true), [3 * 16; 2]));
    }
}

#[test]
fn a_rank_that_never_reads_must_still_wait_for_its_older_calls() {
    let mut logs = Logs::default();
    logs.open(GROUP, "g", 2, Duration::MAX);
    let enter =
        |_| logs.enter(GROUP, LoggedCall { description: "".into(), model: None, halves: None }).1;
    let overdue = (0..3 * REPORT_EVERY).filter_map(enter).map(|position| position.1.collectives);
    assert_eq!(Vec::from_iter(overdue), [0, REPORT_EVERY, 2 * REPORT_EVERY]);
    assert_eq!(logs.take_reports().len(), 3);
}

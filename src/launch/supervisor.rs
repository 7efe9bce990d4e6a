//! Sees one attempt at a job through, until no process is left and all output is written.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::cause::Failure;
use super::event::{Event, Stop};
use super::output::RelayHandle;
use super::process::{End, RankProcess};
use super::{Exit, signals};
use crate::Error;
use crate::error::error;
use crate::world::store::Server;

/// How long ranks have to end by themselves, after a failure or a signal.
const GRACE: Duration = Duration::from_secs(5);
/// How long a job that was told to stop waits for a slow reader of its output.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub(super) enum Outcome {
    /// A rank failed, so another attempt may do better.
    Failed(Error),
    Final(Exit),
}

pub(super) struct Supervisor<'a> {
    store: &'a Server,
    ranks: Vec<RankProcess>,
    running: usize,
    /// How each rank ended, unless it was our doing.
    ends: Vec<Option<End>>,
    phase: Phase,
    failure: Option<Failure>,
    stop: Option<Stop>,
    output_done: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Grace { until: Instant },
    Killed,
}

impl<'a> Supervisor<'a> {
    pub fn new(store: &'a Server, ranks: Vec<RankProcess>) -> Self {
        Self {
            store,
            running: ranks.len(),
            ends: vec![None; ranks.len()],
            ranks,
            phase: Phase::Running,
            failure: None,
            stop: None,
            output_done: false,
        }
    }

    pub fn run(mut self, events: &Receiver<Event>, relay: RelayHandle) -> Outcome {
        while self.running > 0 {
            let patience = match self.phase {
                Phase::Grace { until } => until.saturating_duration_since(Instant::now()),
                Phase::Running | Phase::Killed => Duration::MAX,
            };
            match events.recv_timeout(patience) {
                Ok(event) => self.handle(event),
                Err(_) => self.kill(),
            }
        }
        // Takes with it whatever the ranks left running.
        self.ranks.clear();

        relay.wind_down();
        while !self.output_done {
            let patience = if self.stop.is_some() { LAST_WORDS } else { Duration::MAX };
            let Ok(event) = events.recv_timeout(patience) else { break };
            self.handle(event);
        }
        self.outcome()
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Ended { rank, end } => self.rank_ended(rank, end),
            // We ask the store, because the event may be a straggler from the last attempt.
            Event::Reported => {
                if let Some(failure) = Failure::reported(self.store) {
                    self.fail(failure);
                }
            }
            Event::Stop(stop) => self.stop(stop),
            Event::OutputDone => self.output_done = true,
        }
    }

    fn rank_ended(&mut self, rank: usize, end: End) {
        self.running -= 1;
        if self.stop.is_some() || self.phase == Phase::Killed {
            return;
        }
        self.ends[rank] = Some(end);
        if end != End::SUCCESS {
            self.fail(Failure::reported(self.store).unwrap_or(Failure::Ended { rank, end }));
        }
    }

    /// Only the first counts, and none that follows a stop.
    fn fail(&mut self, failure: Failure) {
        if self.phase == Phase::Running {
            self.failure = Some(failure);
            self.begin_grace();
        }
    }

    fn stop(&mut self, stop: Stop) {
        match stop {
            // A second Ctrl-C means now.
            Stop::Signal(Signal::INT) if self.stop.is_some() => self.kill(),
            Stop::Signal(signal) => {
                self.signal_all(signal);
                // A suspended rank acts on no signal until it is continued.
                self.signal_all(Signal::CONT);
                self.begin_grace();
            }
            Stop::ReaderLeft | Stop::CannotWrite(_) => self.kill(),
        }
        self.stop.get_or_insert(stop);
    }

    fn begin_grace(&mut self) {
        if self.phase == Phase::Running {
            self.phase = Phase::Grace { until: Instant::now() + GRACE };
        }
    }

    fn kill(&mut self) {
        self.signal_all(Signal::KILL);
        self.phase = Phase::Killed;
    }

    fn signal_all(&self, signal: Signal) {
        self.ranks.iter().for_each(|rank| rank.signal(signal));
    }

    /// A failure is recorded only before a stop, so where there are both it is the first cause.
    fn outcome(self) -> Outcome {
        // Ranks that all exit with 0 have dealt with whatever they reported.
        let recovered = self.ends.iter().all(|&end| end == Some(End::SUCCESS));
        let failure = self.failure.filter(|_| !recovered);
        let cause = failure.map(|failure| failure.explain(self.store, &self.ends));
        Outcome::Final(match (self.stop, cause) {
            (None, None) => Exit::SUCCESS,
            (None, Some(cause)) => return Outcome::Failed(cause),
            (Some(Stop::Signal(signal)), cause) => {
                let name = signals::name(signal.as_raw());
                let cause = cause.unwrap_or(error!(Interrupted, "the job was stopped by {name}"));
                Exit::from(cause).by_signal(signal)
            }
            (Some(_), Some(cause)) | (Some(Stop::CannotWrite(cause)), None) => cause.into(),
            (Some(Stop::ReaderLeft), None) => {
                let cause = error!(Interrupted, "the job was stopped, as its output was closed");
                Exit::from(cause).by_signal(Signal::PIPE).quietly()
            }
        })
    }
}

//! Runs a job's attempts one after another, alone or together with the launchers of other hosts.

use std::sync::mpsc::{self, Receiver, Sender};

use super::attempt::Attempt;
use super::cluster::{Cluster, FromRendezvous, ToRendezvous};
use super::event::Event;
use super::monitor::{Monitor, Outcome};
use super::signals::{self, SignalTrap};
use super::stop::Stop;
use super::worker_group::WorkerGroup;
use super::{Exit, Job, elastic};
use crate::{Error, Result};

impl Job {
    /// Starts the ranks, and returns when none of them is left.
    pub fn run(mut self) -> Exit {
        let run = |job: &Self| match job.replicas {
            Some(replicas) => elastic::supervise(job, replicas),
            None => supervise(job),
        };
        self.prepare().and_then(|()| run(&self)).unwrap_or_else(Exit::from)
    }
}

fn supervise(job: &Job) -> Result<Exit> {
    let (sender, events) = mpsc::channel();
    signals::prepare(&job.signals)?;
    let cluster = (job.nodes > 1).then(|| Cluster::join(job, sender.clone())).transpose()?;
    let (supervisor, mut warning) = (Supervisor { job, cluster, sender, events }, None);
    let exit = (supervisor.attempts(&mut warning))
        .unwrap_or_else(|cause| supervisor.leave(Stop::CannotGoOn(cause), None));
    Ok(exit.with_warning(warning))
}

struct Supervisor<'a> {
    job: &'a Job,
    cluster: Option<Cluster>,
    sender: Sender<Event>,
    events: Receiver<Event>,
}

impl Supervisor<'_> {
    /// `warning` becomes that of the last attempt.
    fn attempts(&self, warning: &mut Option<Error>) -> Result<Exit> {
        let (mut restarts, mut trap) = (0, None);
        loop {
            let attempt = match self.next_attempt(restarts)? {
                Ok(attempt) => attempt,
                Err(stop) => return Ok(self.leave(stop, None)),
            };
            // Until there are ranks, a signal ends this launcher alone, and another may take its place.
            if trap.is_none() {
                trap = Some(SignalTrap::set(&self.job.signals, self.sender.clone())?);
            }
            let workers = WorkerGroup::start(&attempt, self.job, None, &self.sender)?;
            let monitor = Monitor::new(workers, self.cluster.as_ref(), self.job.shutdown_timeout);
            let Outcome { stop, cause, warning: latest, .. } = monitor.run(&self.events);
            *warning = latest;
            if let Some(stop) = stop {
                return Ok(self.leave(stop, cause));
            }
            match self.verdict(cause.map_or(Ok(()), Err)) {
                Err(stop) => return Ok(self.leave(stop, None)),
                Ok(Ok(())) => return Ok(Exit::SUCCESS),
                Ok(Err(cause)) if restarts == self.job.max_restarts.unwrap_or(0) => {
                    return Ok(cause.into());
                }
                Ok(Err(cause)) => {
                    restarts += 1;
                    tracing::warn!(%cause, restarts, "restarting all ranks");
                    self.job.on_restart.lock()(&cause, restarts);
                }
            }
        }
    }

    fn next_attempt(&self, restarts: usize) -> Result<Result<Attempt, Stop>> {
        if self.cluster.is_none() {
            return Attempt::on_one_host(self.job.ranks, restarts).map(Ok);
        }
        Ok(self.await_rendezvous(|said| {
            if let FromRendezvous::Start(attempt) = said { Some(attempt) } else { None }
        }))
    }

    /// How the attempt went on all hosts, given how it went `here`.
    fn verdict(&self, here: Result<()>) -> Result<Result<()>, Stop> {
        let Some(cluster) = &self.cluster else { return Ok(here) };
        cluster.tell(ToRendezvous::Done(here));
        self.await_rendezvous(|said| {
            if let FromRendezvous::Verdict(verdict) = said { Some(verdict) } else { None }
        })
    }

    /// Waits for the message that `pick` takes. This needs no deadline, since a rendezvous that
    /// falls silent causes a stop.
    fn await_rendezvous<T>(&self, pick: fn(FromRendezvous) -> Option<T>) -> Result<T, Stop> {
        let awaited = self.events.iter().find_map(|event| match event.normalized() {
            Event::Stop(stop) => Some(Err(stop)),
            Event::Rendezvous(said) => pick(said).map(Ok),
            Event::Suspend => {
                signals::suspend();
                None
            }
            _ => None,
        });
        awaited.expect("the supervisor holds a sender")
    }

    /// `cause` is a failure that came before the stop.
    fn leave(&self, stop: Stop, cause: Option<Error>) -> Exit {
        if let Some(cluster) = &self.cluster {
            cluster.announce(&stop);
        }
        stop.exit(cause)
    }
}

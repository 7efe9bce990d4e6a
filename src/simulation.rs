//! `devicemesh bench coordinator`: the real coordinator, with thousands of simulated ranks. This is not
//! part of the library's API.
//!
//! A simulated rank has a real connection and a real log of calls, and no thread, device or data. They all
//! live in one process, and the coordinator in another, whose processor time is what is measured.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::comm::fingerprints::{CheckerService, GroupId, LoggedCall, Logs, ToChecker};
use crate::error::{Error, Result, ensure};
use crate::world::simulation::SimulatedJob;
use crate::world::{MAX_RANKS, RankList, World};

/// The simulated job: HSDP on a mesh of `replicas` x `shards`, with a host for each replica.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// The size of the mesh's first dimension.
    pub replicas: usize,
    /// The size of its second.
    pub shards: usize,
    /// The model's units. In a step each is gathered twice, reduce-scattered, and all-reduced.
    pub units: usize,
    /// How many steps, and how many meetings of each kind, are timed.
    pub repeats: usize,
}

/// Something that all ranks do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Each rank connects, and proves that it has the job's token.
    Connecting,
    /// A meeting with equal notes, as for a new mesh, model or checkpoint.
    Meeting,
    /// A meeting in which each rank says something else, as when they learn their hosts.
    MeetingOfHosts,
    /// Checking the calls of one step.
    Step,
    /// Naming the one rank whose step differs.
    Difference,
    /// Each rank says goodbye.
    Leaving,
}

impl Phase {
    /// The phase's name in the report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Connecting => "connecting",
            Self::Meeting => "meeting",
            Self::MeetingOfHosts => "meeting of hosts",
            Self::Step => "step",
            Self::Difference => "difference",
            Self::Leaving => "leaving",
        }
    }
}

/// Runs on both ranks of a real job of two. Rank 0 returns the coordinator's times for each phase.
pub fn measure(world: &World, job: Job) -> Result<Vec<(Phase, Vec<Duration>)>> {
    let size = job.replicas.saturating_mul(job.shards);
    ensure!(world.size() == 2, "this benchmark takes 2 processes, not {}", world.size());
    ensure!((2..=MAX_RANKS).contains(&size), "a job has 2 to {MAX_RANKS} ranks here, not {size}");
    let connections = SimulatedJob::start(world, size, Box::new(CheckerService::new(size)))?;
    let mut simulated = Simulated { job, timeout: world.timeout(), connections, ranks: Vec::new() };
    let mut time = |phase| {
        let before = clock_gettime(ClockId::ProcessCPUTime);
        world.meet(&[0, 1], "begin a phase", &())?;
        if world.rank() == 1 {
            simulated.run(phase).map_err(|cause| {
                Error::system(format!("simulate the phase {:?}", phase.name()), cause)
            })?;
        }
        world.meet(&[0, 1], "end a phase", &())?;
        Ok(Duration::try_from(clock_gettime(ClockId::ProcessCPUTime) - before).unwrap_or_default())
    };
    let phases = [
        (Phase::Connecting, 1),
        (Phase::Meeting, job.repeats),
        (Phase::MeetingOfHosts, job.repeats),
        (Phase::Step, job.repeats),
        (Phase::Difference, 1),
        (Phase::Leaving, 1),
    ];
    let mut repeat = |phase, times| (0..times).map(|_| time(phase)).collect::<Result<_>>();
    phases.into_iter().map(|(phase, times)| Ok((phase, repeat(phase, times)?))).collect()
}

struct Simulated {
    job: Job,
    timeout: Duration,
    connections: SimulatedJob,
    ranks: Vec<Rank>,
}

struct Rank {
    logs: Logs,
    shard: GroupId,
    replicate: GroupId,
}

impl Simulated {
    fn run(&mut self, phase: Phase) -> io::Result<()> {
        let Job { replicas, shards, .. } = self.job;
        let size = replicas * shards;
        let purpose = r#"build the cuda mesh named ["replicate", "shard"]"#;
        match phase {
            Phase::Connecting => (0..size).try_for_each(|rank| self.connect(rank)),
            Phase::Meeting => self.connections.meet_with_equal_notes(purpose),
            Phase::MeetingOfHosts => self.connections.learn_hosts(purpose, shards),
            Phase::Step => self.step(None).and_then(|()| self.await_match()),
            Phase::Difference => {
                self.step(Some(size - 1)).and_then(|()| self.await_blame_of(size - 1))
            }
            Phase::Leaving => self.connections.say_goodbye(),
        }
    }

    fn connect(&mut self, rank: usize) -> io::Result<()> {
        let Job { replicas, shards, .. } = self.job;
        let (connection, mut logs) = (self.connections.connect_next_rank()?, Logs::default());
        let (shard, replicate) = ((rank - rank % shards, 0), (rank % shards, 1));
        for (id, name, len, stride) in
            [(shard, "shard", shards, 1), (replicate, "replicate", replicas, shards)]
        {
            if id.0 == rank {
                let members = RankList::of((rank..).step_by(stride).take(len));
                connection.send_to_service(&ToChecker::OpenGroup(id, name.into(), members))?;
            }
            logs.open(id, name, len, self.timeout);
        }
        self.ranks.push(Rank { logs, shard, replicate });
        Ok(())
    }

    /// Each rank makes a step's calls and reports them. The `stray` rank has one unit of another size.
    fn step(&mut self, stray: Option<usize>) -> io::Result<()> {
        let calls = |len: usize, unit: usize| {
            let call =
                |kind| Arc::<str>::from(format!("{kind} of {len} x f32 for unit \"{unit}\""));
            ["all_gather", "all_gather", "reduce_scatter (sum)", "all_reduce (sum)"].map(call)
        };
        let (usual, odd) =
            (Vec::from_iter((0..self.job.units).map(|it| calls(4096, it))), calls(8, 0));
        for (number, rank) in self.ranks.iter_mut().enumerate() {
            let first = if stray == Some(number) { &odd } else { &usual[0] };
            for calls in [first].into_iter().chain(&usual[1..]) {
                let groups = [rank.shard, rank.shard, rank.shard, rank.replicate];
                for (group, description) in groups.into_iter().zip(calls.iter().cloned()) {
                    rank.logs.enter(group, LoggedCall { description, model: None, halves: None });
                }
            }
            rank.logs.report(&rank.logs.made());
        }
        // As in a real job, the ranks end their step at about the same time.
        for (rank, connection) in self.ranks.iter_mut().zip(&self.connections.ranks) {
            connection.send_to_service(&ToChecker::Reports(rank.logs.take_reports()))?;
        }
        Ok(())
    }

    fn await_match(&mut self) -> io::Result<()> {
        for (rank, connection) in self.ranks.iter_mut().zip(&mut self.connections.ranks) {
            while !rank.logs.made().is_empty() {
                let notice = connection.receive_from_service()?;
                rank.logs
                    .hear(notice.ok_or_else(|| io::Error::other("equal steps were not matched"))?);
            }
        }
        Ok(())
    }

    fn await_blame_of(&mut self, stray: usize) -> io::Result<()> {
        for (rank, connection) in self.ranks.iter().zip(&mut self.connections.ranks) {
            connection.answer_status_poll(|question| rank.logs.answer(question))?;
        }
        for connection in &mut self.connections.ranks {
            let cause = connection.await_failure()?;
            if !cause.to_string().contains(&format!("rank {stray} called")) {
                return Err(io::Error::other(format!("rank {stray} strayed, but: {cause}")));
            }
        }
        Ok(())
    }
}

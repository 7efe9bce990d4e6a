//! `devicemesh bench coordinator`: the real coordinator, with thousands of simulated ranks. This is not
//! part of the library's API.
//!
//! A simulated rank has a real connection and a real log of calls, and no thread, device or data. They all
//! live in one process, and the coordinator in another, whose processor time is what is measured.

use std::io::{self, BufReader};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::checks::{GroupId, LoggedCall, Logs};
use super::coordinator::Coordinator;
use super::host::{HostMap, Whereabouts};
use super::journal::Position;
use super::rank_list::RankList;
use super::wire::{
    self, Agenda, Answer, Audience, FromCoordinator, Hello, Invitation, Meeting, ToCoordinator,
};
use super::{MAX_RANKS, World};
use crate::error::{Error, Result, ensure, error};
use crate::net::{self, Label, Token, frame};

/// The simulated job: HSDP on a mesh of `replicas` x `shards`, with a host for each replica.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// The size of the mesh's first dimension.
    pub replicas: usize,
    /// The size of its second.
    pub shards: usize,
    /// Each is gathered twice in a step, reduce-scattered, and all-reduced.
    pub units: usize,
    /// How many steps, and how many meetings of each kind, are timed.
    pub repeats: usize,
}

/// Something that all ranks do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Each connects, and shows the job's token.
    Connecting,
    /// A meeting with equal notes, as for a new mesh, model or checkpoint.
    Meeting,
    /// A meeting in which each rank says something else, as when they learn their hosts.
    MeetingOfHosts,
    /// Checking the calls of one step.
    Step,
    /// Naming the one rank whose step differs.
    Difference,
    /// Each says goodbye.
    Leaving,
}

impl Phase {
    /// What a report calls it.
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
    let (token, timeout) = (Token::of(&Token::draw()?), world.timeout());
    let start = || Coordinator::start(Ipv4Addr::LOCALHOST.into(), size, token, timeout);
    let coordinator = (world.rank() == 0).then(start).transpose()?;
    let invitation = coordinator.as_ref().map(|it| (it.invitation(), token));
    let shared = world.meet(&[0, 1], "start the benchmark", &invitation)?.swap_remove(0);
    let (invitation, token) = shared.ok_or_else(|| error!(Mismatch, "rank 0 sent no address"))?;
    net::reserve_files(size + 32, format_args!("{size} simulated ranks"))?;

    let mut simulated = Simulated { job, invitation, token, timeout, ranks: Vec::new() };
    let mut time = |phase| {
        let before = clock_gettime(ClockId::ProcessCPUTime);
        world.meet(&[0, 1], "begin a phase", &())?;
        if coordinator.is_none() {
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
    invitation: Invitation,
    token: Token,
    timeout: Duration,
    ranks: Vec<Rank>,
}

struct Rank {
    stream: BufReader<TcpStream>,
    logs: Logs,
    shard: GroupId,
    replicate: GroupId,
}

impl Simulated {
    fn run(&mut self, phase: Phase) -> io::Result<()> {
        let Job { replicas, shards, .. } = self.job;
        let size = replicas * shards;
        match phase {
            Phase::Connecting => (0..size).try_for_each(|rank| self.connect(rank)),
            Phase::Meeting => self.meet(Audience::All, |_| Ok(Vec::new())).map(drop),
            Phase::MeetingOfHosts => {
                let identity = |rank| wire::encode(&crate::hash::random(0, (rank / shards) as u64));
                let notes = self.meet(Audience::First, identity)?;
                let identities = notes.iter().map(wire::decode).collect::<Result<_>>();
                let map = HostMap::of(identities.map_err(io::Error::other)?);
                self.meet(Audience::All, |rank| wire::encode(&(rank == 0).then_some(&map)))
                    .map(drop)
            }
            Phase::Step => {
                self.step(None)?;
                self.ranks.iter_mut().try_for_each(Rank::await_match)
            }
            Phase::Difference => {
                self.step(Some(size - 1))?;
                self.ranks.iter_mut().try_for_each(Rank::answer_roll_call)?;
                self.ranks.iter_mut().try_for_each(|rank| rank.await_blame_of(size - 1))
            }
            Phase::Leaving => {
                self.ranks.iter().try_for_each(|rank| rank.tell(&ToCoordinator::Goodbye))?;
                let is_left = |said| matches!(said, FromCoordinator::Left(_)).then_some(());
                self.ranks.iter_mut().try_for_each(|rank| rank.hear_until(is_left))
            }
        }
    }

    fn connect(&mut self, rank: usize) -> io::Result<()> {
        let Job { replicas, shards, .. } = self.job;
        let (size, stream) = (replicas * shards, TcpStream::connect(self.invitation.address)?);
        net::knock(&stream, self.token, Label::default(), &|| true)?;
        stream.set_read_timeout(Some(self.timeout))?;
        frame::send(&stream, &Hello { rank, size, whereabouts: Whereabouts::here() })?;
        let (shard, replicate) = ((rank - rank % shards, 0), (rank % shards, 1));
        let stream = BufReader::with_capacity(256, stream);
        let mut simulated = Rank { stream, logs: Logs::default(), shard, replicate };
        for (id, name, len, stride) in
            [(shard, "shard", shards, 1), (replicate, "replicate", replicas, shards)]
        {
            if id.0 == rank {
                let members = RankList::of((rank..).step_by(stride).take(len));
                simulated.tell(&ToCoordinator::OpenGroup(id, name.into(), members))?;
            }
            simulated.logs.open(id, name, len, self.timeout);
        }
        self.ranks.push(simulated);
        Ok(())
    }

    /// Returns the notes that the first rank gets.
    fn meet(
        &mut self,
        audience: Audience,
        note: impl Fn(usize) -> Result<Vec<u8>>,
    ) -> io::Result<wire::Notes> {
        let members = RankList::of(0..self.ranks.len());
        let purpose = r#"build the cuda mesh named ["replicate", "shard"]"#.into();
        let agenda = Agenda { members, purpose, audience };
        for (number, rank) in self.ranks.iter().enumerate() {
            let note = note(number).map_err(io::Error::other)?;
            rank.tell(&ToCoordinator::Meet(Meeting { agenda: agenda.clone(), note }))?;
        }
        let notes = |said| if let FromCoordinator::Met(notes) = said { Some(notes) } else { None };
        let mut all = self.ranks.iter_mut().rev().map(|rank| rank.hear_until(notes));
        all.try_fold(wire::Notes::default(), |_, notes| notes)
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
        self.ranks.iter_mut().try_for_each(|rank| {
            let reports = rank.logs.take_reports();
            rank.tell(&ToCoordinator::Reports(reports))
        })
    }
}

impl Rank {
    fn tell(&self, message: &ToCoordinator) -> io::Result<()> {
        frame::send(self.stream.get_ref(), message)
    }

    /// Passes over the messages that `pick` does not take.
    fn hear_until<T>(&mut self, pick: impl Fn(FromCoordinator) -> Option<T>) -> io::Result<T> {
        loop {
            if let Some(picked) = pick(frame::receive(&mut self.stream)?) {
                return Ok(picked);
            }
        }
    }

    fn await_match(&mut self) -> io::Result<()> {
        while !self.logs.made().is_empty() {
            match frame::receive(&mut self.stream)? {
                FromCoordinator::Check(notice) => self.logs.hear(notice),
                _ => return Err(io::Error::other("equal steps were not matched")),
            }
        }
        Ok(())
    }

    fn answer_roll_call(&mut self) -> io::Result<()> {
        let listed = self.hear_until(|said| match said {
            FromCoordinator::RollCall { listed } => Some(listed),
            _ => None,
        })?;
        let unmatched = listed.and_then(|group| self.logs.unmatched(group));
        self.tell(&ToCoordinator::Present(Answer { position: Position::default(), unmatched }))
    }

    fn await_blame_of(&mut self, stray: usize) -> io::Result<()> {
        let cause = self.hear_until(|said| match said {
            FromCoordinator::Failed(cause) => Some(cause),
            _ => None,
        })?;
        let is_named = cause.to_string().contains(&format!("rank {stray} called"));
        if is_named {
            Ok(())
        } else {
            Err(io::Error::other(format!("rank {stray} strayed, but: {cause}")))
        }
    }
}

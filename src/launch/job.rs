//! What to start, how many times, and with which variables.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::event::Event;
use super::output::Relay;
use super::process::RankProcess;
use super::signals::Trap;
use super::supervisor::{Outcome, Supervisor};
use super::{Exit, TERMINAL, cause};
use crate::device::SHARE_GPU;
use crate::error::{ensure, error};
use crate::world::SUPERVISED;
use crate::world::store::Server;
use crate::{Error, Result};

/// Set unless the user has.
const DEFAULTS: [(&str, &str); 3] = [
    // Otherwise the math libraries of every rank would each claim every core.
    ("OMP_NUM_THREADS", "1"),
    ("RAYON_NUM_THREADS", "1"),
    // It lets each communicator have a stream of its own.
    ("NCCL_LAUNCH_ORDER_IMPLICIT", "1"),
];

/// These leave NCCL nothing but sockets on loopback, and little of the GPU.
const ON_ONE_GPU: [(&str, &str); 10] = [
    (SHARE_GPU, "1"),
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_NET", "Socket"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_P2P_DISABLE", "1"),
    ("NCCL_SHM_DISABLE", "1"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_MNNVL_ENABLE", "0"),
    ("NCCL_RAS_ENABLE", "0"),
    ("NCCL_MAX_CTAS", "2"),
];

/// A program to run as several ranks on this host, with the variables that torchrun would set.
///
/// Lines of different ranks never mix, a signal to this process reaches them all, and once one
/// fails the others have 5 seconds to end.
///
/// ```
/// use devicemesh::launch::Job;
///
/// let exit = Job::new("sh").args(["-c", "test $RANK != 2"]).ranks(4).run();
/// assert_eq!(exit.into_result().unwrap_err().to_string(), "rank 2 exited with status 1");
/// ```
#[must_use = "a job starts with `run`"]
pub struct Job {
    program: OsString,
    args: Vec<OsString>,
    ranks: usize,
    host: String,
    port: u16,
    id: String,
    max_restarts: usize,
    on_restart: RestartHook,
    log_dir: Option<PathBuf>,
    shown: Option<Vec<usize>>,
    share_gpu: bool,
}

type RestartHook = Box<dyn Fn(&Error, usize) + Send>;

impl Job {
    /// The most ranks that one host may start. More is surely a typing error, and a costly one.
    pub const MAX_RANKS: usize = 1024;

    /// One rank of `program`, which is looked up on `PATH` unless it has a slash.
    pub fn new(program: impl Into<OsString>) -> Self {
        Self {
            program: program.into(),
            args: Vec::new(),
            ranks: 1,
            host: "127.0.0.1".into(),
            port: 0,
            id: "none".into(),
            max_restarts: 0,
            on_restart: Box::new(|_, _| {}),
            log_dir: None,
            shown: None,
            share_gpu: false,
        }
    }

    /// Adds arguments, the same for every rank.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// How many ranks to start, from 1 to [`Job::MAX_RANKS`].
    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// Where the store listens. The default is 127.0.0.1 and port 0, which picks a free one.
    pub fn store_at(self, host: impl Into<String>, port: u16) -> Self {
        Self { host: host.into(), port, ..self }
    }

    /// The name that ranks find in `TORCHELASTIC_RUN_ID`.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: id.into(), ..self }
    }

    /// How many times all ranks are started anew after a failure. The default is never.
    pub fn max_restarts(self, max_restarts: usize) -> Self {
        Self { max_restarts, ..self }
    }

    /// Calls `hook` before each restart, with its cause and its number, from 1.
    pub fn on_restart(self, hook: impl Fn(&Error, usize) + Send + 'static) -> Self {
        Self { on_restart: Box::new(hook), ..self }
    }

    /// Also copies each rank's output to `attempt_N/RANK/stdout.log` and `stderr.log` in `dir`.
    pub fn log_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { log_dir: Some(dir.into()), ..self }
    }

    /// Shows the output of these ranks alone. Logs and the first cause still cover all.
    pub fn show_only(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { shown: Some(ranks.into_iter().collect()), ..self }
    }

    /// Puts all ranks on the first GPU, so that one card can check a program's values. They take turns
    /// on it, so this says nothing about speed.
    pub fn share_gpu(self) -> Self {
        Self { share_gpu: true, ..self }
    }

    /// Starts the ranks, and returns when none of them is left.
    pub fn run(self) -> Exit {
        self.run_attempts().unwrap_or_else(Exit::from)
    }

    fn run_attempts(&self) -> Result<Exit> {
        self.check()?;
        self.reserve_files()?;
        let (sender, events) = mpsc::channel();
        let _trap = Trap::set(sender.clone())?;
        let mut restarts = 0;
        loop {
            match self.attempt(restarts, &sender, &events)? {
                Outcome::Final(exit) => return Ok(exit),
                Outcome::Failed(cause) if restarts == self.max_restarts => return Err(cause),
                Outcome::Failed(cause) => {
                    restarts += 1;
                    tracing::warn!(%cause, restarts, "restarting all ranks");
                    (self.on_restart)(&cause, restarts);
                }
            }
        }
    }

    fn check(&self) -> Result<()> {
        let (ranks, max) = (self.ranks, Self::MAX_RANKS);
        ensure!((1..=max).contains(&ranks), "cannot start {ranks} ranks: a host runs 1 to {max}");
        for &rank in self.shown.iter().flatten() {
            let last = ranks - 1;
            ensure!(rank <= last, "cannot show rank {rank}: this job has ranks 0 to {last}");
        }
        Ok(())
    }

    /// Raises the limit on open files if it is too low, so that we do not run out halfway.
    fn reserve_files(&self) -> Result<()> {
        // Two pipes and a connection to the store, and perhaps two logs.
        let per_rank = if self.log_dir.is_some() { 5 } else { 3 };
        let needed = (per_rank * self.ranks + 32) as u64;
        let limit = getrlimit(Resource::Nofile);
        let Some(allowed) = limit.current.filter(|&allowed| allowed < needed) else {
            return Ok(());
        };
        setrlimit(Resource::Nofile, Rlimit { current: Some(needed), ..limit }).map_err(|_| {
            error!(
                System,
                "{} ranks need {needed} open files, but the limit is {allowed}; raise it with \
                 `ulimit -n`, or start fewer",
                self.ranks
            )
        })
    }

    fn attempt(
        &self,
        restarts: usize,
        sender: &Sender<Event>,
        events: &Receiver<Event>,
    ) -> Result<Outcome> {
        // A store of its own, so that an attempt reads nothing of the one before.
        let store = Server::bind(&self.host, self.port)?;
        cause::watch(&store, sender.clone())?;
        let logs = self.log_dir.as_ref().map(|dir| dir.join(format!("attempt_{restarts}")));
        let mut relay = Relay::new(logs);
        let mut ranks = Vec::new();
        for rank in 0..self.ranks {
            let shown = self.shown.as_ref().is_none_or(|shown| shown.contains(&rank));
            let mut command = self.command(rank, restarts, store.address().port());
            command.env(TERMINAL, if shown && relay.draws_status() { "1" } else { "0" });
            ranks.push(RankProcess::start(rank, command, relay.add(rank, shown)?, sender.clone())?);
        }
        let relay = relay.start(sender.clone())?;
        Ok(Supervisor::new(&store, ranks).run(events, relay))
    }

    fn command(&self, rank: usize, restarts: usize, port: u16) -> Command {
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", rank),
            ("ROLE_RANK", rank),
            ("GROUP_RANK", 0),
            ("WORLD_SIZE", self.ranks),
            ("LOCAL_WORLD_SIZE", self.ranks),
            ("ROLE_WORLD_SIZE", self.ranks),
            ("GROUP_WORLD_SIZE", 1),
            ("MASTER_PORT", port.into()),
            ("TORCHELASTIC_RESTART_COUNT", restarts),
            ("TORCHELASTIC_MAX_RESTARTS", self.max_restarts),
        ];
        let mut command = Command::new(&self.program);
        command.args(&self.args).envs(numbers.map(|(name, n)| (name, n.to_string()))).envs([
            ("ROLE_NAME", "default"),
            ("MASTER_ADDR", &self.host),
            ("TORCHELASTIC_RUN_ID", &self.id),
            ("TORCHELASTIC_USE_AGENT_STORE", "True"),
            (SUPERVISED, "1"),
        ]);
        command.envs(DEFAULTS.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
        if self.share_gpu {
            // NCCL lets two ranks have one GPU only if it takes them to be on different hosts.
            command.envs(ON_ONE_GPU).env("NCCL_HOSTID", format!("devicemesh-{rank}"));
        }
        command
    }
}

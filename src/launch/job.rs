//! What to start, where, and how many times.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::Signal;

use super::binding::{Binding, Cpus};
use super::output::Routing;
use super::signals;
use crate::comm::FreeShm;
use crate::device::gpu_count;
use crate::error::{ensure, error};
use crate::{Error, Result, world};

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
    pub(super) program: OsString,
    pub(super) args: Vec<OsString>,
    pub(super) ranks: usize,
    pub(super) nodes: usize,
    pub(super) node_rank: Option<usize>,
    /// Whether this host may become node 0, if it has no `node_rank`.
    pub(super) may_be_first: bool,
    /// How long launchers wait for each other at the start, if not for the job's timeout.
    pub(super) join_timeout: Option<Duration>,
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) id: String,
    pub(super) role: String,
    pub(super) max_restarts: Option<usize>,
    pub(super) on_restart: Mutex<RestartHook>,
    /// How many replicas this host's ranks are, if the job is elastic.
    pub(super) replicas: Option<usize>,
    pub(super) min_replicas: Option<usize>,
    /// The `MIN` of `--nnodes MIN:MAX`, if that is less than `MAX`.
    pub(super) min_nodes: Option<usize>,
    pub(super) on_news: Arc<dyn Fn(&str) + Send + Sync>,
    pub(super) log_dir: Option<PathBuf>,
    pub(super) routing: Routing,
    /// The signals that stop the job, and are passed on to its ranks.
    pub(super) signals: Vec<Signal>,
    pub(super) shutdown_timeout: Option<Duration>,
    pub(super) binding: Option<Binding>,
    /// What `binding` gives each local rank, once the job is prepared.
    pub(super) cpus: Vec<Cpus>,
    pub(super) share_gpu: bool,
    pub(super) trace: Option<PathBuf>,
}

type RestartHook = Box<dyn Fn(&Error, usize) + Send>;

impl Job {
    /// The most ranks that one host may start. More is surely a typing error, and a costly one.
    pub const MAX_RANKS_PER_NODE: usize = 1024;

    /// The name of a job that was given none.
    pub(super) const NO_ID: &str = "none";

    /// One rank of `program`, which is looked up on `PATH` unless it has a slash.
    pub fn new(program: impl Into<OsString>) -> Self {
        Self {
            program: program.into(),
            args: Vec::new(),
            ranks: 1,
            nodes: 1,
            node_rank: None,
            may_be_first: true,
            join_timeout: None,
            host: "127.0.0.1".into(),
            port: 0,
            id: Self::NO_ID.into(),
            role: "default".into(),
            max_restarts: None,
            on_restart: Mutex::new(Box::new(|_, _| {})),
            replicas: None,
            min_replicas: None,
            min_nodes: None,
            on_news: Arc::new(|_| {}),
            log_dir: None,
            routing: Routing::default(),
            signals: signals::USUAL.into(),
            shutdown_timeout: None,
            binding: None,
            cpus: Vec::new(),
            share_gpu: false,
            trace: None,
        }
    }

    /// Adds arguments, the same for every rank.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// How many ranks to start on this host, from 1 to [`Job::MAX_RANKS_PER_NODE`].
    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// How many hosts run this job, each with a launcher of its own. They need one [address](Self::store_at).
    pub fn nodes(self, nodes: usize) -> Self {
        Self { nodes, ..self }
    }

    /// This host's place among them. By default, the host with the address is node 0, and the others
    /// follow as they arrive.
    pub fn node_rank(self, node_rank: usize) -> Self {
        Self { node_rank: Some(node_rank), ..self }
    }

    /// Where the job meets: an address of node 0. The default is 127.0.0.1 and port 0, which picks a free
    /// one. A job on one host listens on loopback, whatever `host` is.
    pub fn store_at(self, host: impl Into<String>, port: u16) -> Self {
        Self { host: host.into(), port, ..self }
    }

    /// The name that ranks find in `TORCHELASTIC_RUN_ID`.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: id.into(), ..self }
    }

    /// How many times all ranks are started anew after a failure. The default is never.
    pub fn max_restarts(self, max_restarts: usize) -> Self {
        Self { max_restarts: Some(max_restarts), ..self }
    }

    /// Calls `hook` before each restart, with its cause and its number, from 1.
    pub fn on_restart(self, hook: impl Fn(&Error, usize) + Send + 'static) -> Self {
        Self { on_restart: Mutex::new(Box::new(hook)), ..self }
    }

    /// Makes the job [elastic](crate::elastic): this host's ranks are so many replicas, each a job of its own. One that
    /// fails is started again while the others go on, up to [`max_restarts`](Self::max_restarts) times in a row, or 8.
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas: Some(replicas), ..self }
    }

    /// The fewest replicas of all hosts with which an elastic job makes a step. The default is 1.
    pub fn min_replicas(self, replicas: usize) -> Self {
        Self { min_replicas: Some(replicas), ..self }
    }

    /// Calls `hook` with a line of text whenever a replica of an elastic job leaves, starts again or comes back.
    pub fn on_news(self, hook: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { on_news: Arc::new(hook), ..self }
    }

    /// Also copies each rank's output to `attempt_N/RANK/stdout.log` and `stderr.log` in `dir`.
    pub fn log_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { log_dir: Some(dir.into()), ..self }
    }

    /// Shows the output of these local ranks alone. Logs and the first cause still cover all.
    pub fn show_only(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.routing.shown = Some(ranks.into_iter().collect());
        self
    }

    /// Lets each rank, with all its threads, run on some of this host's cores only.
    pub fn bind(self, binding: Binding) -> Self {
        Self { binding: Some(binding), ..self }
    }

    /// Puts all ranks on the first GPU, so that one card can check a program's values. They take turns
    /// on it, so this says nothing about speed. NCCL then takes 33 MiB of `/dev/shm` for each rank of each group.
    pub fn share_gpu(self) -> Self {
        Self { share_gpu: true, ..self }
    }

    /// Has the ranks write one trace of the last attempt, which Perfetto opens, to `file` on node 0.
    pub fn trace(self, file: impl Into<PathBuf>) -> Self {
        Self { trace: Some(file.into()), ..self }
    }

    /// Fails if the job cannot be started as it is described. It also raises the limit on open files.
    pub(super) fn prepare(&mut self) -> Result<()> {
        self.check()?;
        self.check_shm()?;
        signals::spare_hangup(&mut self.signals);
        if let Some(binding) = self.binding {
            self.cpus = binding.assign(self.ranks, self.share_gpu)?;
        }
        self.reserve_files()
    }

    fn check(&self) -> Result<()> {
        let (ranks, max) = (self.ranks, Self::MAX_RANKS_PER_NODE);
        ensure!((1..=max).contains(&ranks), "cannot start {ranks} ranks: a host runs 1 to {max}");
        let (nodes, max) = (self.nodes, world::MAX_RANKS);
        ensure!((1..=max).contains(&nodes), "a job has 1 to {max} hosts, not {nodes}");
        ensure!(nodes == 1 || self.port != 0, "hosts cannot meet on port 0; give all the same one");
        let (node, last) = (self.node_rank.unwrap_or(0), nodes - 1);
        ensure!(
            node <= last,
            "there is no node {node}: with --nnodes {nodes}, they are 0 to {last}"
        );
        match self.replicas {
            Some(replicas) => {
                ensure!(
                    replicas > 0 && ranks.is_multiple_of(replicas),
                    "this host's {ranks} ranks cannot be {replicas} equal replicas"
                );
            }
            None => {
                ensure!(
                    self.min_replicas.is_none(),
                    "--min-replicas is for an elastic job; give --replicas-per-node too"
                );
            }
        }
        for &rank in self.routing.shown.iter().flatten() {
            let last = ranks - 1;
            ensure!(rank <= last, "cannot show rank {rank}: this host has local ranks 0 to {last}");
        }
        Ok(())
    }

    /// Refuses to share a GPU if NCCL would have no room for even one group.
    fn check_shm(&self) -> Result<()> {
        if !self.share_gpu || self.ranks == 1 {
            return Ok(());
        }
        match FreeShm::measure().and_then(|free| free.require(self.ranks)) {
            // With no GPU, the program will not start NCCL.
            Err(cause) if gpu_count().is_ok() => {
                Err(error!(Unavailable, "{} ranks cannot share a GPU: {cause}", self.ranks))
            }
            _ => Ok(()),
        }
    }

    /// Raises the limit on open files if it is too low, so that we do not run out halfway.
    fn reserve_files(&self) -> Result<()> {
        // Two pipes and a connection to the store, and perhaps two logs.
        let per_rank = if self.log_dir.is_some() { 5 } else { 3 };
        // Node 0's store has a connection from each rank, and its rendezvous has two descriptors
        // for each launcher.
        let remote = if self.nodes > 1 { self.nodes * (self.ranks + 2) } else { 0 };
        crate::net::reserve_files(
            per_rank * self.ranks + 32 + remote + 16 * self.replicas.unwrap_or(0),
            format_args!("{} ranks", self.ranks),
        )
    }
}

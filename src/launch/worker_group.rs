//! Starting this host's ranks, with the variables that torchrun would set.

use std::net::SocketAddr;
use std::ops::Range;
use std::process::Command;
use std::sync::mpsc::Sender;
use std::{env, path};

use super::attempt::Attempt;
use super::event::Event;
use super::output::{RankName, Relay, RelayHandle};
use super::process::RankProcess;
use super::signals::{self, SIGNALS_TO_HANDLE};
use super::{Job, cause};
use crate::device::SHARE_GPU;
use crate::device::threads;
use crate::error::Result;
use crate::net::{Reach, TOKEN};
use crate::trace::{TRACE, clear_trace};
use crate::world::store::Server;
use crate::world::{COORDINATOR, REJOINS, REPLICA, SUPERVISED, error_file};

/// This variable is `1` for a rank whose stderr, a pipe, the launcher shows on a terminal.
pub(super) const TERMINAL: &str = "DEVICEMESH_STDERR_IS_TERMINAL";

const LOOPBACK: &str = "127.0.0.1";

/// Variables that the ranks get unless the user has set them.
const DEFAULTS: [(&str, &str); 2] = [
    // Otherwise the math libraries of every rank would each claim every core.
    ("OMP_NUM_THREADS", "1"),
    ("RAYON_NUM_THREADS", "1"),
];

/// The variables for ranks that share a GPU. They limit NCCL to sockets on loopback, and to a small
/// part of the GPU.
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

/// The ranks that an attempt has started.
pub(super) struct WorkerGroup {
    pub ranks: Vec<RankProcess>,
    /// The store in which the ranks report a failure. Each attempt has a new one, so that ranks
    /// read nothing of the attempt before.
    pub store: Server,
    pub relay: RelayHandle,
}

/// Which replica of an elastic run some ranks are.
pub(super) struct ReplicaPlace<'a> {
    pub number: usize,
    /// Their local ranks.
    pub locals: Range<usize>,
    /// The address of the run's coordinator.
    pub coordinator: &'a str,
    /// Whether it has made steps before.
    pub rejoins: bool,
}

impl WorkerGroup {
    pub fn start(
        attempt: &Attempt,
        job: &Job,
        replica: Option<&ReplicaPlace<'_>>,
        events: &Sender<Event>,
    ) -> Result<Self> {
        let token = attempt.token.in_effect();
        let host = &if replica.is_some() { LOOPBACK.into() } else { attempt.store_host(&job.host) };
        let store = match attempt.port.is_some() || replica.is_some() {
            true => Server::bind(LOOPBACK, 0, Reach::ThisHost, token)?,
            false => Server::bind(host, job.port, Reach::ThisHost, token)?,
        };
        cause::watch(&store, token, events.clone())?;
        // A job that fails before it has joined must not leave an older trace as its own.
        if let (0, None, Some(file)) = (attempt.node, replica, &job.trace) {
            clear_trace(file)?;
        }
        let logs = job.log_dir.as_ref().map(|dir| {
            // Hosts that have no --node-rank all number their replicas from 0.
            let is_ambiguous = job.nodes > 1 && job.node_rank.is_none();
            let host =
                if is_ambiguous { format!("_{}", attempt.first_host) } else { String::new() };
            let dir =
                replica.map_or(dir.clone(), |it| dir.join(format!("replica_{}{host}", it.number)));
            dir.join(format!("attempt_{}", attempt.restarts))
        });
        let (mut relay, mut ranks) = (Relay::new(logs, events.clone()), Vec::new());
        let locals = replica.map_or(0..job.ranks, |replica| replica.locals.clone());
        for (local, rank) in locals.zip(attempt.first_rank..) {
            let name = RankName { rank, local_rank: local, role: &job.role };
            let output = relay.add(name, &job.routing)?;
            let mut command = command(attempt, job, [rank, local], host, store.address());
            if let Some(ReplicaPlace { number, coordinator, rejoins, .. }) = replica {
                command.env(COORDINATOR, coordinator).env("GROUP_WORLD_SIZE", "1");
                command.env(REPLICA, number.to_string()).envs(rejoins.then_some((REJOINS, "1")));
            }
            if job.share_gpu {
                // NCCL lets two ranks have one GPU only if it takes them to be on different hosts.
                let host =
                    replica.map_or(rank, |replica| replica.number * attempt.world_size + rank);
                command.envs(ON_ONE_GPU).env("NCCL_HOSTID", format!("devicemesh-{host}"));
            }
            command.env(TERMINAL, if output.on_terminal { "1" } else { "0" });
            command.stdout(output.stdout).stderr(output.stderr);
            ranks.push(RankProcess::start(rank, command, job.cpus.get(local), events.clone())?);
        }
        Ok(Self { ranks, store, relay: relay.start()? })
    }
}

fn command(
    attempt: &Attempt,
    job: &Job,
    [rank, local]: [usize; 2],
    host: &str,
    reports: SocketAddr,
) -> Command {
    let numbers = [
        ("RANK", rank),
        ("LOCAL_RANK", local),
        ("ROLE_RANK", attempt.first_role_rank + rank - attempt.first_rank),
        ("GROUP_RANK", attempt.node),
        ("WORLD_SIZE", attempt.world_size),
        ("LOCAL_WORLD_SIZE", job.ranks),
        ("ROLE_WORLD_SIZE", attempt.role_size),
        ("GROUP_WORLD_SIZE", job.nodes),
        ("MASTER_PORT", attempt.port.unwrap_or(reports.port()).into()),
        ("TORCHELASTIC_RESTART_COUNT", attempt.restarts),
        ("TORCHELASTIC_MAX_RESTARTS", job.max_restarts.unwrap_or(0)),
    ];
    let mut command = Command::new(&job.program);
    command.args(&job.args).envs(numbers.map(|(name, n)| (name, n.to_string()))).envs([
        ("ROLE_NAME", job.role.as_str()),
        ("MASTER_ADDR", host),
        ("TORCHELASTIC_RUN_ID", &job.id),
        ("TORCHELASTIC_USE_AGENT_STORE", "True"),
        (SUPERVISED, &reports.to_string()),
        (SIGNALS_TO_HANDLE, &signals::names(&job.signals)),
    ]);
    // That file is for this launcher's own error.
    command.env_remove(error_file::VARIABLE);
    command.envs(job.trace.iter().flat_map(path::absolute).map(|file| (TRACE, file)));
    command.envs(attempt.token.0.iter().map(|token| (TOKEN, token)));
    command.envs(DEFAULTS.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    command.env(threads::THREADS, threads::setting());
    command
}

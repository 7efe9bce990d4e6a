//! Starting this host's ranks, with the variables that torchrun would set.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::mpsc::Sender;
use std::{env, path};

use serde::{Deserialize, Serialize};

use super::event::Event;
use super::output::{Relay, RelayHandle};
use super::process::RankProcess;
use super::{Job, TERMINAL, cause};
use crate::device::SHARE_GPU;
use crate::error::Result;
use crate::net::{self, Reach, TOKEN, Token};
use crate::trace::{TRACE, replace_trace};
use crate::world::store::Server;
use crate::world::{self, SUPERVISED};

/// Set unless the user has.
const DEFAULTS: [(&str, &str); 2] = [
    // Otherwise the math libraries of every rank would each claim every core.
    ("OMP_NUM_THREADS", "1"),
    ("RAYON_NUM_THREADS", "1"),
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

/// One start of all ranks, as it concerns one launcher.
#[derive(Serialize, Deserialize)]
pub(super) struct Attempt {
    pub restarts: usize,
    pub node: usize,
    pub first_rank: usize,
    pub world_size: usize,
    /// The name of node 0.
    pub first_host: String,
    /// That of the store on node 0. On one host there is none but the launcher's own.
    pub port: Option<u16>,
    pub token: Drawn,
}

/// The text of the ranks' token, unless the user has given every host one. That one never travels.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Drawn(pub Option<String>);

impl Drawn {
    pub fn new() -> Result<Self> {
        world::token().is_none().then(Token::draw).transpose().map(Self)
    }

    /// The token that ranks will have, whoever has chosen it.
    pub fn in_effect(&self) -> Option<Token> {
        self.0.clone().or_else(world::token).as_deref().map(Token::of)
    }
}

/// The ranks that an attempt has started.
pub(super) struct Crew {
    pub ranks: Vec<RankProcess>,
    /// Where they report. It is new, so that they read nothing of the attempt before.
    pub store: Server,
    pub relay: RelayHandle,
}

impl Attempt {
    pub fn on_one_host(job: &Job, restarts: usize) -> Result<Self> {
        let token = Drawn::new()?;
        let first_host = world::host_name();
        Ok(Self {
            restarts,
            node: 0,
            first_rank: 0,
            world_size: job.ranks,
            first_host,
            port: None,
            token,
        })
    }

    pub fn start(&self, job: &Job, events: &Sender<Event>) -> Result<Crew> {
        let token = self.token.in_effect();
        let host = if self.port.is_some() { &job.host } else { net::on_loopback(&job.host) };
        let store = match self.port {
            Some(_) => Server::bind("127.0.0.1", 0, Reach::ThisHost, token)?,
            None => Server::bind(host, job.port, Reach::ThisHost, token)?,
        };
        cause::watch(&store, token, events.clone())?;
        // A job that fails before it has joined must not leave an older trace as its own.
        if let Some(file) = job.trace.as_ref().filter(|_| self.node == 0) {
            replace_trace(file, "")?;
        }
        let logs = job.log_dir.as_ref().map(|dir| dir.join(format!("attempt_{}", self.restarts)));
        let (mut relay, mut ranks) = (Relay::new(logs), Vec::new());
        for (local, rank) in (0..job.ranks).zip(self.first_rank..) {
            let shown = job.shown.as_ref().is_none_or(|shown| shown.contains(&local));
            let mut command = self.command(job, local, host, store.address());
            command.env(TERMINAL, if shown && relay.draws_status() { "1" } else { "0" });
            ranks.push(RankProcess::start(rank, command, relay.add(rank, shown)?, events.clone())?);
        }
        Ok(Crew { ranks, store, relay: relay.start(events.clone())? })
    }

    fn command(&self, job: &Job, local: usize, host: &str, reports: SocketAddr) -> Command {
        let rank = self.first_rank + local;
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", local),
            ("ROLE_RANK", rank),
            ("GROUP_RANK", self.node),
            ("WORLD_SIZE", self.world_size),
            ("LOCAL_WORLD_SIZE", job.ranks),
            ("ROLE_WORLD_SIZE", self.world_size),
            ("GROUP_WORLD_SIZE", job.nodes),
            ("MASTER_PORT", self.port.unwrap_or(reports.port()).into()),
            ("TORCHELASTIC_RESTART_COUNT", self.restarts),
            ("TORCHELASTIC_MAX_RESTARTS", job.max_restarts),
        ];
        let mut command = Command::new(&job.program);
        command.args(&job.args).envs(numbers.map(|(name, n)| (name, n.to_string()))).envs([
            ("ROLE_NAME", "default"),
            ("MASTER_ADDR", host),
            ("TORCHELASTIC_RUN_ID", &job.id),
            ("TORCHELASTIC_USE_AGENT_STORE", "True"),
            (SUPERVISED, &reports.to_string()),
        ]);
        command.envs(job.trace.iter().flat_map(path::absolute).map(|file| (TRACE, file)));
        command.envs(self.token.0.iter().map(|token| (TOKEN, token)));
        command.envs(DEFAULTS.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
        if job.share_gpu {
            // NCCL lets two ranks have one GPU only if it takes them to be on different hosts.
            command.envs(ON_ONE_GPU).env("NCCL_HOSTID", format!("devicemesh-{rank}"));
        }
        command
    }
}

//! torchrun's flags and its `PET_*` variables, turned into a [`Job`].
//!
//! `devicemesh run` takes both, and [`run`](super::run) takes the variables. This module is public
//! for that command's sake, and is no part of the API.

mod flags;
mod values;

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use self::flags::Support;
pub use self::flags::{FLAGS, Flag};
use self::values::Backend;
use super::Job;
use crate::error::{Error, Result, ensure, error};
use crate::net::Token;
use crate::world;

const LOOPBACK: &str = "127.0.0.1";

/// Variables that count where neither a flag nor its `PET_*` variable is given.
const OTHER_VARIABLES: [(&str, &str); 2] = [
    ("log-line-prefix-template", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"),
    ("shutdown-timeout", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"),
];

/// The value of each flag that has one. That of a switch is `1` or `0`.
pub struct Options(HashMap<&'static str, Setting>);

struct Setting {
    /// The flag or variable that gave it, for messages.
    source: String,
    value: OsString,
}

impl Options {
    /// Takes each flag from the `command_line`, or else from its variable. An empty value stands
    /// for the default. The variables describe a pod's own job, so they do not count inside that,
    /// nor with `--standalone`.
    pub fn read(command_line: impl Fn(&Flag) -> Option<OsString>) -> Self {
        let is_standalone =
            FLAGS.iter().any(|flag| flag.name == "standalone" && command_line(flag).is_some());
        let is_pod_s_job = !is_standalone && !world::is_inside_a_job();
        let variable = |source: String| {
            let counts = is_pod_s_job || !source.starts_with("PET_");
            let value = env::var_os(&source).filter(|value| counts && !value.is_empty())?;
            Some(Setting { source, value })
        };
        let read = |flag: &Flag| {
            let other = OTHER_VARIABLES.iter().find(|(name, _)| *name == flag.name);
            let setting = command_line(flag)
                .map(|value| Setting { source: format!("--{}", flag.name), value })
                .or_else(|| variable(format!("PET_{}", flag.name.to_uppercase().replace('-', "_"))))
                .or_else(|| variable(other?.1.into()))?;
            (!setting.value.is_empty()).then_some((flag.name, setting))
        };
        Self(FLAGS.iter().filter_map(read).collect())
    }

    /// Changes `job` as the options say. If they ask for logs and name no folder, this makes a
    /// temporary one, and passes it to `made_log_dir`.
    pub fn apply(&self, mut job: Job, made_log_dir: impl FnOnce(&Path)) -> Result<Job> {
        self.check_support()?;
        self.set(&mut job.ranks, "nproc-per-node", values::rank_count)?;
        job.max_restarts = self.get("max-restarts", values::count)?.or(job.max_restarts);
        self.set(&mut job.role, "role", values::text)?;
        self.set(&mut job.signals, "signals-to-handle", values::signals)?;
        job.shutdown_timeout = self.get("shutdown-timeout", values::seconds)?;
        job.binding = self.get("numa-binding", values::numa_binding)?;
        self.apply_to_rendezvous(&mut job)?;

        self.set(&mut job.routing.redirects, "redirects", str::parse)?;
        self.set(&mut job.routing.tee, "tee", str::parse)?;
        job.routing.prefix_template = self.get("log-line-prefix-template", values::text)?;
        job.routing.shown = self.get("local-ranks-filter", values::counts)?;
        job.log_dir = match self.0.get("log-dir") {
            Some(Setting { value, .. }) => (value != "/dev/null").then(|| value.into()),
            None if job.routing.needs_logs() => {
                let dir = temporary_log_dir()?;
                made_log_dir(&dir);
                Some(dir)
            }
            None => None,
        };
        Ok(job)
    }

    /// The value of `--max-restarts`, which [`apply`](Self::apply) has checked.
    pub fn max_restarts(&self) -> usize {
        self.get("max-restarts", values::count).ok().flatten().unwrap_or(0)
    }

    fn apply_to_rendezvous(&self, job: &mut Job) -> Result<()> {
        if let Some([min, max]) = self.get("nnodes", values::host_counts)? {
            (job.nodes, job.min_nodes) = (max, (min < max).then_some(min));
            job.replicas = job.replicas.or(job.min_nodes.map(|_| 1));
        }
        self.set(&mut job.id, "rdzv-id", values::text)?;
        let backend = self.get("rdzv-backend", values::backend)?.unwrap_or(Backend::Static);
        let config = self.get("rdzv-conf", values::rendezvous_config)?.unwrap_or_default();
        let node_rank = self.get("node-rank", values::count)?.unwrap_or(0);
        job.join_timeout = config.join_timeout;
        job.may_be_first = config.is_host != Some(false);
        job.node_rank = match backend {
            Backend::Static => Some(node_rank),
            Backend::C10d => (config.is_host == Some(true)).then_some(0),
        };

        let mut host = self.get("master-addr", values::host)?;
        let mut port = self.get("master-port", values::port)?;
        if let Some(endpoint) = self.get("rdzv-endpoint", values::endpoint)? {
            (host, port) = (Some(endpoint.0), endpoint.1.or(port));
        }
        if self.get("standalone", values::yes_or_no)? == Some(true) {
            if job.nodes > 1 {
                let [standalone, nodes] = ["standalone", "nnodes"].map(|it| &self.0[it].source);
                return Err(error!(
                    Invalid,
                    "{standalone} is for one host, but {nodes} is {}", job.nodes
                ));
            }
            (host, port) = (None, None);
        }
        job.host = host.unwrap_or(LOOPBACK.into());
        job.port = port.unwrap_or(match backend {
            _ if job.nodes == 1 => 0,
            Backend::Static => 29500,
            Backend::C10d => 29400,
        });
        Ok(())
    }

    fn check_support(&self) -> Result<()> {
        for flag in FLAGS {
            if let (Support::Refused(reason), Some(setting)) =
                (&flag.support, self.0.get(flag.name))
                && (flag.value.is_some() || self.get(flag.name, values::yes_or_no)? == Some(true))
            {
                return Err(error!(Invalid, "{} is not supported: {reason}", setting.source));
            }
        }
        Ok(())
    }

    fn get<T, E: fmt::Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        debug_assert!(FLAGS.iter().any(|flag| flag.name == name), "{name}");
        let Some(Setting { source, value }) = self.0.get(name) else { return Ok(None) };
        let invalid = |cause| error!(Invalid, "invalid value {value:?} for {source}: {cause}");
        parse(&value.to_string_lossy()).map(Some).map_err(invalid)
    }

    fn set<T, E: fmt::Display>(
        &self,
        field: &mut T,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<()> {
        if let Some(value) = self.get(name, parse)? {
            *field = value;
        }
        Ok(())
    }
}

/// Applies the variables to the job of a program that starts itself, whose number of ranks is that
/// of the whole job.
pub(super) fn heed_variables(job: Job) -> Result<Job> {
    if world::is_inside_a_job() {
        return Ok(job);
    }
    let (mut options, ranks) = (Options::read(|_| None), job.ranks);
    let [least, nodes] = options.get("nnodes", values::host_counts)?.unwrap_or([1, 1]);
    ensure!(
        least == nodes || job.replicas.is_some(),
        "PET_NNODES is {least}:{nodes}, but only an elastic run can change its number of hosts; give one number"
    );
    // Each host gets its share of the replicas, and at least one.
    let per_host =
        job.replicas.map(|all| ((all / nodes.max(1)).max(all.min(1)), ranks / all.max(1)));
    let ranks = per_host.map_or(ranks, |(replicas, ranks)| replicas * ranks * nodes);
    let job = Job { replicas: per_host.map(|(replicas, _)| replicas), ..job };
    if nodes == 1 {
        // On one host the program knows its size, and a free port lets several jobs run at once.
        for name in ["nproc-per-node", "master-port", "rdzv-endpoint"] {
            options.0.remove(name);
        }
    }
    ensure!(
        options.0.contains_key("nproc-per-node") || ranks.is_multiple_of(nodes),
        "PET_NNODES is {nodes}, which does not divide the program's {ranks} ranks; set \
         PET_NPROC_PER_NODE"
    );
    let job = job.ranks(ranks / nodes.max(1));
    options.apply(job, |dir| tracing::warn!(?dir, "the ranks' logs go to a temporary folder"))
}

fn temporary_log_dir() -> Result<PathBuf> {
    let dir = env::temp_dir().join(format!("devicemesh-logs-{}", &Token::draw()?[..8]));
    (DirBuilder::new().mode(0o700).create(&dir))
        .map_err(|cause| Error::system(format_args!("create {dir:?} for the logs"), cause))?;
    Ok(dir)
}

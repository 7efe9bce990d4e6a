//! `devicemesh run`: torchrun's flags, turned into a [`Job`].

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::thread;

use devicemesh::device::gpu_count;
use devicemesh::launch::{Exit, Job};

const LOOPBACK: &str = "127.0.0.1";

#[derive(clap::Args)]
#[command(args_override_self = true, after_help = "Every flag can also be spelled with _ for -.")]
pub struct Args {
    /// Ranks to start: a number, gpu or cpu for one per GPU or core, or auto for gpu if there is one
    #[arg(long, alias = "nproc_per_node", value_name = "N", default_value = "1")]
    #[arg(value_parser = rank_count)]
    nproc_per_node: usize,

    /// Hosts in the job, on each of which this command is run
    #[arg(long, value_name = "N", default_value = "1", value_parser = host_count)]
    nnodes: usize,

    /// This host's place among them
    #[arg(long, alias = "node_rank", value_name = "N", default_value_t = 0)]
    node_rank: usize,

    /// An address of node 0, where the job meets
    #[arg(long, alias = "master_addr", value_name = "HOST", default_value = LOOPBACK)]
    master_addr: String,

    /// The port there [default: a free one on one host; 29500 on several, or 29400 with c10d]
    #[arg(long, alias = "master_port", value_name = "PORT")]
    master_port: Option<u16>,

    /// The job's name, which ranks find in TORCHELASTIC_RUN_ID
    #[arg(long, alias = "rdzv_id", value_name = "ID")]
    rdzv_id: Option<String>,

    /// Where the job meets, in place of --master-addr and --master-port
    #[arg(long, alias = "rdzv_endpoint", value_name = "HOST[:PORT]", value_parser = endpoint)]
    rdzv_endpoint: Option<Endpoint>,

    /// How hosts get their places
    #[arg(long, alias = "rdzv_backend", value_name = "NAME", default_value = "static")]
    rdzv_backend: Backend,

    /// Run on this host alone, on a free loopback port
    #[arg(long)]
    standalone: bool,

    /// Accepted for torchrun's sake: PROGRAM is always started as it is
    #[arg(long, alias = "no_python")]
    no_python: bool,

    /// How many times to start all ranks anew after a failure
    #[arg(long, alias = "max_restarts", value_name = "N", default_value_t = 0)]
    max_restarts: usize,

    /// Also write each rank's output to DIR/attempt_N/RANK/{stdout,stderr}.log
    #[arg(long, alias = "log_dir", value_name = "DIR")]
    log_dir: Option<PathBuf>,

    /// Show the output of these local ranks alone, such as 0,4
    #[arg(long, alias = "local_ranks_filter", value_name = "RANKS", value_delimiter = ',')]
    local_ranks_filter: Option<Vec<usize>>,

    /// Put all ranks on one GPU, to check a program's values; it says nothing about speed
    #[arg(long, alias = "share_gpu")]
    share_gpu: bool,

    /// Write a timeline of all ranks to FILE on node 0, for Perfetto or `devicemesh trace`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// The program and its own arguments
    #[arg(required = true, trailing_var_arg = true, value_names = ["PROGRAM", "ARGS"])]
    #[arg(num_args = 1..)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Backend {
    /// From --node-rank
    Static,
    /// As they arrive
    C10d,
}

impl Args {
    pub fn run(self) -> Exit {
        if self.standalone && self.nnodes > 1 {
            return format!("--standalone is for one host, but --nnodes is {}", self.nnodes).into();
        }
        let usual_port = match self.rdzv_backend {
            _ if self.nnodes == 1 => 0,
            Backend::Static => 29500,
            Backend::C10d => 29400,
        };
        let (host, port) = match self.rdzv_endpoint {
            _ if self.standalone => (LOOPBACK.into(), None),
            Some(Endpoint { host, port }) => (host, port.or(self.master_port)),
            None => (self.master_addr, self.master_port),
        };
        let max_restarts = self.max_restarts;
        let mut job = Job::new(&self.command[0])
            .args(&self.command[1..])
            .ranks(self.nproc_per_node)
            .nodes(self.nnodes)
            .store_at(host, port.unwrap_or(usual_port))
            .max_restarts(max_restarts)
            .on_restart(move |cause, restart| {
                let _ = writeln!(io::stderr(), "restart {restart} of {max_restarts}: {cause}");
            });
        if let Backend::Static = self.rdzv_backend {
            job = job.node_rank(self.node_rank);
        }
        if let Some(id) = self.rdzv_id {
            job = job.id(id);
        }
        if let Some(dir) = self.log_dir {
            job = job.log_dir(dir);
        }
        if let Some(ranks) = self.local_ranks_filter {
            job = job.show_only(ranks);
        }
        if let Some(file) = self.trace {
            job = job.trace(file);
        }
        if self.share_gpu {
            job = job.share_gpu();
        }
        job.run()
    }
}

fn rank_count(text: &str) -> Result<usize, String> {
    match text {
        "cpu" => Ok(thread::available_parallelism().map_or(1, usize::from)),
        "gpu" => gpu_count().map_err(|cause| format!("{cause}; give a number, or cpu")),
        "auto" => rank_count("gpu").or_else(|_| rank_count("cpu")),
        _ => text.parse().map_err(|_| "expected a number of ranks, auto, cpu or gpu".into()),
    }
}

fn host_count(text: &str) -> Result<usize, &'static str> {
    let (min, max) = text.split_once(':').unwrap_or((text, text));
    match (min.parse::<usize>(), max.parse()) {
        (Ok(min), Ok(max)) if min == max => Ok(max),
        (Ok(_), Ok(_)) => Err("a job keeps its number of hosts, so give one number"),
        _ => Err("expected a number of hosts"),
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Endpoint {
    host: String,
    port: Option<u16>,
}

fn endpoint(text: &str) -> Result<Endpoint, String> {
    // The colons of an IPv6 address introduce no port.
    let portless = text.ends_with(']') || text.parse::<Ipv6Addr>().is_ok();
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !portless => {
            (host, Some(port.parse().map_err(|_| format!("{port:?} is no port from 0 to 65535"))?))
        }
        _ => (text, None),
    };
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    if host.is_empty() {
        return Err("expected a host, as in localhost:29400".into());
    }
    Ok(Endpoint { host: host.into(), port })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_a_host_with_or_without_a_port() {
        for (text, host, port) in [
            ("localhost", "localhost", None),
            ("localhost:29400", "localhost", Some(29400)),
            ("::1", "::1", None),
            ("[::1]", "::1", None),
            ("[::1]:29400", "::1", Some(29400)),
        ] {
            assert_eq!(endpoint(text), Ok(Endpoint { host: host.into(), port }));
        }
        for text in ["", ":29400", "localhost:", "localhost:65536"] {
            assert!(endpoint(text).is_err(), "{text}");
        }
    }
}

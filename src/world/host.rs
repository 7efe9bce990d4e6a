//! Which ranks share a host, and which of those can share memory.

use std::os::unix::fs::MetadataExt;
use std::{fmt, fs, io, iter, process};

use rustix::process::{DumpableBehavior, dumpable_behavior, getegid, geteuid};
use serde::{Deserialize, Serialize};

use super::env::{self, RankInfo};
use super::rank_list::RankList;
use crate::error::{Error, Result, ranks_by_value};
use crate::hash::stable_hash;

/// This host's name in messages.
pub(crate) fn name() -> String {
    let own = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    env::setting("DEVICEMESH_HOST").unwrap_or_else(own).escape_debug().take(255).collect()
}

/// Numbers that tell which processes belong together.
#[derive(Serialize, Deserialize)]
pub(super) struct Identity {
    /// The same for those with one kernel, PID namespace, network namespace and host name.
    host: u64,
    /// The same for those of a host that can open each other's memory through `/proc`.
    memory: u64,
}

impl Identity {
    pub fn of_this_process() -> Result<Self> {
        let read = || -> io::Result<_> {
            let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
            let namespace = |kind| fs::metadata(format!("/proc/self/ns/{kind}")).map(|it| it.ino());
            let host = format!("{boot} {} {} {}", namespace("pid")?, namespace("net")?, name());
            // A program with file capabilities or a set-id bit is closed to all but root.
            let is_closed = dumpable_behavior()? != DumpableBehavior::Dumpable;
            let alone = (is_closed && !geteuid().is_root()).then(process::id);
            // A kernel may be built without user namespaces.
            let owner = (namespace("user").ok(), geteuid().as_raw(), getegid().as_raw(), alone);
            let memory = format!("{host} {owner:?}");
            Ok(Self { host: stable_hash(host.as_bytes()), memory: stable_hash(memory.as_bytes()) })
        };
        read().map_err(|cause| Error::system("read /proc, which tells hosts apart", cause))
    }

    /// From those of all ranks: which share a host, and which can share memory.
    pub fn maps(all: Vec<Self>) -> [HostMap; 2] {
        let (hosts, memories) = all.into_iter().map(|it| (it.host, it.memory)).unzip();
        [hosts, memories].map(HostMap::of)
    }
}

/// Where to look for a rank. It reads `host b, pid 4121`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Whereabouts {
    pub host: String,
    pub pid: u32,
}

impl Whereabouts {
    pub fn here() -> Self {
        Self { host: name(), pid: process::id() }
    }
}

impl fmt::Display for Whereabouts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}, pid {}", self.host, self.pid)
    }
}

/// Which ranks each host has, in a form that stays short when hosts have equal blocks of ranks.
#[derive(Serialize, Deserialize)]
pub(super) struct HostMap {
    /// The ranks of the first host, then those of the second, and so on.
    ranks: RankList,
    /// Runs of hosts, each as a number of hosts and the number of ranks on each.
    sizes: Vec<(usize, usize)>,
}

impl HostMap {
    /// From a number for each rank, which is the same for ranks that belong together.
    pub fn of(identities: Vec<u64>) -> Self {
        let hosts = ranks_by_value(identities.into_iter().enumerate());
        let runs = hosts.chunk_by(|a, b| a.1.len() == b.1.len());
        Self {
            sizes: runs.map(|run| (run.len(), run[0].1.len())).collect(),
            ranks: RankList::of(hosts.into_iter().flat_map(|(_, ranks)| ranks)),
        }
    }

    /// `None` if the map is not that of a job of this size.
    pub fn host_of_each_rank(&self, job_size: usize) -> Option<Vec<usize>> {
        let (mut ranks, mut of_rank) =
            (self.ranks.expand(job_size)?.into_iter(), vec![0; job_size]);
        let sizes = self.sizes.iter().flat_map(|&(hosts, size)| iter::repeat_n(size, hosts));
        for (host, size) in sizes.take(job_size).enumerate() {
            ranks.by_ref().take(size).for_each(|rank| of_rank[rank] = host);
        }
        Some(of_rank)
    }
}

pub(super) struct Hosts {
    /// The host of each rank. Hosts are numbered in the order of their first ranks.
    pub of_rank: Vec<usize>,
    /// A number for each rank, which is the same for ranks that can share memory.
    pub memory_of_rank: Vec<usize>,
    pub local_rank: usize,
    pub local_size: usize,
}

impl Hosts {
    /// The launcher's local rank and size are kept if it gave them, since it assigns devices by
    /// those. Otherwise they are counted.
    pub fn new(place: RankInfo, [of_rank, memory_of_rank]: [Vec<usize>; 2]) -> Self {
        let here = |end| of_rank[..end].iter().filter(|&&host| host == of_rank[place.rank]).count();
        let local_rank = place.local_rank.unwrap_or_else(|| here(place.rank));
        Self {
            local_rank,
            local_size: place.local_size.unwrap_or_else(|| here(place.size)),
            of_rank,
            memory_of_rank,
        }
    }
}

#[test]
fn hosts_are_numbered_by_their_first_ranks_however_ranks_are_dealt() {
    for expected in [vec![0, 0, 1, 1, 2], vec![0, 1, 2, 0, 1, 2, 2], vec![0, 1, 1, 0]] {
        let map = HostMap::of(expected.iter().map(|&host| 99 - host as u64).collect());
        assert_eq!(map.host_of_each_rank(expected.len()), Some(expected));
    }
    let large = HostMap::of((0..16_384).map(|rank| rank / 8).collect());
    assert!(super::wire::encode(&large).unwrap().len() < 16);
}

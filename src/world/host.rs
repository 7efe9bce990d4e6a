//! Which ranks share a host.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::{fmt, fs, io, process};

use serde::{Deserialize, Serialize};

use super::env::{self, Placement};
use crate::error::{Error, Result};
use crate::hash::stable_hash;

/// This host's name in messages.
pub(crate) fn name() -> String {
    let own = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    env::setting("DEVICEMESH_HOST").unwrap_or_else(own).escape_debug().take(255).collect()
}

/// The same in processes that can open each other's memory through `/proc`, and are not meant to be
/// apart, as those in two network namespaces are.
pub(super) fn identity() -> Result<u64> {
    let read = || -> io::Result<_> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let namespace = |kind| fs::metadata(format!("/proc/self/ns/{kind}")).map(|it| it.ino());
        Ok(format!("{boot} {} {} {}", namespace("pid")?, namespace("net")?, name()))
    };
    let text =
        read().map_err(|cause| Error::system("read /proc, which tells hosts apart", cause))?;
    Ok(stable_hash(text.as_bytes()))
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

pub(super) struct Hosts {
    /// For each rank. Hosts are numbered in the order of their first ranks.
    pub of_rank: Vec<usize>,
    pub local_rank: usize,
    pub local_size: usize,
}

impl Hosts {
    /// What the launcher has said of this host stands, since it chooses GPUs by that.
    pub fn new(place: Placement, identities: &[u64]) -> Self {
        let mut numbers = HashMap::new();
        let of_rank = Vec::from_iter(identities.iter().map(|identity| {
            let next = numbers.len();
            *numbers.entry(identity).or_insert(next)
        }));
        let here = |end| of_rank[..end].iter().filter(|&&host| host == of_rank[place.rank]).count();
        let local_rank = place.local_rank.unwrap_or_else(|| here(place.rank));
        Self {
            local_rank,
            local_size: place.local_size.unwrap_or_else(|| here(place.size)),
            of_rank,
        }
    }
}

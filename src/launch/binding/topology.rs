//! The CPUs that this process may use, and which of them share a core, a cache, a node or a socket.

use std::fs;
use std::path::Path;

use super::Cpus;
use crate::error::{Error, Result};

/// A logical CPU. A core and a cache go by the number of their first CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cpu {
    pub socket: usize,
    pub node: usize,
    /// The last-level cache.
    pub cache: usize,
    pub core: usize,
    pub number: usize,
}

/// Describes the `allowed` CPUs, with neighbours side by side. A container may hide parts of `sys`,
/// and a CPU then counts as a core of its own, in the first cache, node and socket.
pub(super) fn cpus(sys: &Path, allowed: &Cpus) -> Vec<Cpu> {
    let describe = |&number: &usize| {
        let folder = sys.join(format!("devices/system/cpu/cpu{number}"));
        let first_in = |file: &str| first_number(&folder.join(file));
        let last_cache = numbered_entries(&folder.join("cache"), "index").max();
        Cpu {
            socket: first_in("topology/physical_package_id").unwrap_or(0),
            node: numbered_entries(&folder, "node").next().unwrap_or(0),
            cache: (last_cache
                .and_then(|it| first_in(&format!("cache/index{it}/shared_cpu_list"))))
            .unwrap_or(0),
            core: first_in("topology/thread_siblings_list").unwrap_or(number),
            number,
        }
    };
    let mut cpus = Vec::from_iter(allowed.0.iter().map(describe));
    cpus.sort_unstable();
    cpus
}

/// The NUMA node of the PCI device that has an address such as `0000:dc:00.0`.
pub(super) fn node_of_device(sys: &Path, address: &str) -> Result<usize> {
    let path = sys.join(format!("bus/pci/devices/{address}/numa_node"));
    let text = fs::read_to_string(&path).map_err(|cause| {
        Error::system(format_args!("read a GPU's NUMA node in {path:?}"), cause)
    })?;
    // A host with one node says -1.
    Ok(text.trim().parse().unwrap_or(0))
}

/// 4 for a file with `4-7,12`.
fn first_number(file: &Path) -> Option<usize> {
    fs::read_to_string(file).ok()?.trim().split([',', '-']).next()?.parse().ok()
}

/// 0 and 1 for a folder with `node0` and `node1`, if the `stem` is `node`.
fn numbered_entries(folder: &Path, stem: &str) -> impl Iterator<Item = usize> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(move |entry| entry.file_name().to_str()?.strip_prefix(stem)?.parse().ok())
}

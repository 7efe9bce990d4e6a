//! Binding ranks to cores, as mpirun's `--bind-to` and torchrun's `--numa-binding` do.

#[cfg(test)]
mod tests;
mod topology;

use std::cmp::Reverse;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use self::topology::Cpu;
use crate::device::gpu_pci_address;
use crate::error::{Error, Result, ensure};

const SYS: &str = "/sys";

/// Which cores each rank of a host may run on. Only those that the launcher itself may use are given out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Binding {
    /// Cores of its own: an even share of all. It needs a core for each rank.
    Cores,
    /// All cores of one NUMA node. Each node gets an even share of the ranks, in their order.
    Numa,
    /// All cores of the NUMA node of the rank's GPU.
    GpuNode,
    /// All cores of the socket of the rank's GPU.
    GpuSocket,
    /// Cores of its own: an even share of those in the NUMA node of its GPU.
    GpuExclusive,
    /// The cores around one last-level cache in the NUMA node of its GPU, and its own if there are enough.
    GpuCoreComplex,
}

impl Binding {
    /// The CPUs of each local rank.
    pub(super) fn assign(self, ranks: usize, share_gpu: bool) -> Result<Vec<Cpus>> {
        let sys = Path::new(SYS);
        let gpu_node = |rank| {
            let address = gpu_pci_address(if share_gpu { 0 } else { rank }).map_err(|cause| {
                Error::new(cause.kind(), format_args!("cannot bind ranks near their GPUs: {cause}"))
            })?;
            topology::node_of_device(sys, &address)
        };
        self.assign_among(&topology::cpus(sys, &Cpus::of_this_thread()?), ranks, gpu_node)
    }

    /// Binds the calling thread alone, as local rank `rank` of `ranks` would be bound.
    #[doc(hidden)]
    pub fn bind_this_thread(self, rank: usize, ranks: usize) -> Result<()> {
        self.assign(ranks, false)?.get(rank).map_or(Ok(()), Cpus::bind)
    }

    fn assign_among(
        self,
        cpus: &[Cpu],
        ranks: usize,
        gpu_node: impl Fn(usize) -> Result<usize>,
    ) -> Result<Vec<Cpus>> {
        let each_rank = 0..ranks;
        if self == Self::Cores {
            return each_rank.map(|rank| share_of_cores(cpus, rank, ranks, "this host")).collect();
        }
        if self == Self::Numa {
            let nodes = Vec::from_iter(cpus.chunk_by(|a, b| a.node == b.node));
            return Ok(each_rank.map(|rank| Cpus::of(nodes[rank * nodes.len() / ranks])).collect());
        }
        let nodes = each_rank.clone().map(gpu_node).collect::<Result<Vec<_>>>()?;
        let near_gpu = |rank: usize| {
            let node = nodes[rank];
            let near = Vec::from_iter(cpus.iter().copied().filter(|cpu| cpu.node == node));
            ensure!(
                !near.is_empty(),
                "cannot bind local rank {rank}: its GPU is on NUMA node {node}, and this process may \
                 use no core there"
            );
            let ranks_before = |end| nodes[..end].iter().filter(|&&other| other == node).count();
            let (place, sharing) = (ranks_before(rank), ranks_before(ranks));
            match self {
                Self::GpuSocket => {
                    Ok(Cpus::of(cpus.iter().filter(|cpu| cpu.socket == near[0].socket)))
                }
                Self::GpuExclusive => {
                    share_of_cores(&near, place, sharing, &format!("NUMA node {node}"))
                }
                Self::GpuCoreComplex => {
                    let mut caches = Vec::from_iter(near.chunk_by(|a, b| a.cache == b.cache));
                    caches.sort_by_key(|cache| Reverse(cache.len()));
                    Ok(Cpus::of(caches[place % caches.len()]))
                }
                _ => Ok(Cpus::of(&near)),
            }
        };
        each_rank.map(near_gpu).collect()
    }
}

/// One of `ranks` even shares. A core's hardware threads stay together.
fn share_of_cores(cpus: &[Cpu], rank: usize, ranks: usize, whole: &str) -> Result<Cpus> {
    let cores = Vec::from_iter(cpus.chunk_by(|a, b| a.core == b.core));
    let count = cores.len();
    ensure!(
        count >= ranks,
        "cannot give {ranks} ranks cores of their own: this process may use {count} on {whole}"
    );
    Ok(Cpus::of(cores[rank * count / ranks..(rank + 1) * count / ranks].iter().copied().flatten()))
}

/// The numbers of some logical CPUs, in ascending order.
#[derive(Debug)]
pub(super) struct Cpus(Vec<usize>);

impl Cpus {
    fn of<'a>(cpus: impl IntoIterator<Item = &'a Cpu>) -> Self {
        let mut numbers = Vec::from_iter(cpus.into_iter().map(|cpu| cpu.number));
        numbers.sort_unstable();
        Self(numbers)
    }

    fn of_this_thread() -> Result<Self> {
        let set = sched_getaffinity(None)
            .map_err(|cause| Error::system("find the cores that this process may use", cause))?;
        Ok(Self((0..CpuSet::MAX_CPU).filter(|&number| set.is_set(number)).collect()))
    }

    fn bind(&self) -> Result<()> {
        let mut set = CpuSet::new();
        self.0.iter().for_each(|&number| set.set(number));
        sched_setaffinity(None, &set)
            .map_err(|cause| Error::system(format_args!("bind to the CPUs {:?}", self.0), cause))
    }

    /// Binds the calling thread for as long as `action` runs.
    pub fn bind_during<T>(&self, action: impl FnOnce() -> T) -> Result<T> {
        let before = Self::of_this_thread()?;
        self.bind()?;
        let result = action();
        before.bind().map(|()| result)
    }
}

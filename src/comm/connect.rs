//! Choosing a group's transport, and connecting it.

use std::sync::Arc;

use super::members::{Members, Origin};
#[cfg(feature = "mpi")]
use super::mpi::Mpi;
#[cfg(feature = "cuda")]
use super::nccl::Nccl;
use super::reduce::MAX_MEMBERS;
use super::shm::Shm;
use super::tcp::Tcp;
use super::transport::Transport;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::world::{CpuBackend, World};

/// Meets the other members, who must all come for the same `purpose`. A CPU group of one needs no transport.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(super) fn connect(
    world: &World,
    device: &Device,
    members: &Arc<Members>,
    purpose: &str,
    origin: Origin,
) -> Result<Option<Box<dyn Transport>>> {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = device.gpu() {
        return Ok(Some(Box::new(Nccl::connect(
            world,
            gpu,
            Arc::clone(members),
            purpose,
            origin,
        )?)));
    }
    if members.ranks.len() == 1 {
        return Ok(None);
    }
    ensure!(
        members.ranks.len() <= MAX_MEMBERS,
        "cannot {purpose}: a cpu group has at most {MAX_MEMBERS} ranks"
    );
    let may_share = world.may_share_memory(&members.ranks);
    Ok(Some(match world.network() {
        None => Box::new(Shm::connect(world, members, purpose)?),
        Some(network) => match network.backend {
            CpuBackend::Nearest if may_share => Box::new(Shm::connect(world, members, purpose)?),
            CpuBackend::Nearest | CpuBackend::Tcp => {
                Box::new(Tcp::connect(world, network, members, purpose)?)
            }
            #[cfg(feature = "mpi")]
            CpuBackend::Mpi => Box::new(Mpi::connect(world, members, purpose)?),
        },
    }))
}

//! Choosing among the transports for CPUs.

use super::call::Call;
use super::channel::Members;
#[cfg(feature = "mpi")]
use super::mpi::Mpi;
use super::reduce::MAX_MEMBERS;
use super::shm::Shm;
use super::tcp::Tcp;
use super::turn::Turn;
use crate::error::{Result, ensure};
use crate::world::{Carrier, World};

pub(super) enum Cpu {
    Shm(Shm),
    Tcp(Box<Tcp>),
    #[cfg(feature = "mpi")]
    Mpi(Mpi),
}

impl Cpu {
    pub fn connect(world: &World, members: &Members, purpose: &str) -> Result<Self> {
        ensure!(
            members.ranks.len() <= MAX_MEMBERS,
            "cannot {purpose}: a cpu group has at most {MAX_MEMBERS} ranks"
        );
        let is_near = !world.spans_hosts(&members.ranks);
        match world.network().filter(|network| !(is_near && network.carrier == Carrier::Nearest)) {
            None => Shm::connect(world, members, purpose).map(Self::Shm),
            #[cfg(feature = "mpi")]
            Some(network) if network.carrier == Carrier::Mpi => {
                Mpi::connect(world, members, purpose).map(Self::Mpi)
            }
            Some(network) => {
                Ok(Self::Tcp(Box::new(Tcp::connect(world, network, members, purpose)?)))
            }
        }
    }

    pub fn run(&mut self, turn: &Turn<'_>, call: Call<'_>) -> Result<()> {
        match self {
            Self::Shm(shm) => shm.run(turn, call),
            Self::Tcp(tcp) => tcp.run(turn, call),
            #[cfg(feature = "mpi")]
            Self::Mpi(mpi) => mpi.run(turn, call),
        }
    }
}

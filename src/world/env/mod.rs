//! What a launcher, or the user, tells a rank through its environment.

mod inherited;
mod launcher;
mod pet;
mod replica;
mod slurm;
mod variables;

use std::time::Duration;

pub(super) use self::inherited::mark_as_joined;
pub(crate) use self::inherited::own_variable;
pub(super) use self::launcher::{Launcher, RankInfo, StoreLocation};
pub(crate) use self::launcher::{MAX_RANKS, SUPERVISED};
pub(crate) use self::pet::is_inside_a_job;
pub(super) use self::pet::require_one_host;
pub(crate) use self::replica::{
    COORDINATOR, REJOINS, REPLICA, coordinator_address, host_and_port, replica_number,
    replica_timeout,
};
use self::variables::variable;
pub(crate) use self::variables::{setting, token};
use crate::error::{Result, error};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// A year: as good as no deadline, and safe to add to any instant.
pub(super) const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// Which transports the groups on CPUs use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CpuBackend {
    /// Shared memory for a group inside one host, and TCP for others.
    Nearest,
    Tcp,
    #[cfg(feature = "mpi")]
    Mpi,
}

impl CpuBackend {
    /// For ranks that MPI has not started together.
    pub(crate) fn without_mpi() -> Result<Self> {
        Ok(if Self::from_env()? == Self::Tcp { Self::Tcp } else { Self::Nearest })
    }

    pub(crate) fn from_env() -> Result<Self> {
        // MPI can join only ranks that were started through its process interface.
        #[cfg(feature = "mpi")]
        let has_mpi =
            matches!(Launcher::find(), Some(Launcher::OpenMpi | Launcher::Hydra | Launcher::Slurm))
                && variable("PMIX_RANK").or(variable("PMI_RANK")).is_some();
        match setting("DEVICEMESH_TRANSPORT").as_deref() {
            #[cfg(feature = "mpi")]
            None | Some("mpi") if has_mpi => Ok(Self::Mpi),
            #[cfg(feature = "mpi")]
            Some("mpi") if matches!(Launcher::find(), Some(Launcher::OtherMpi { .. })) => {
                Ok(Self::Mpi)
            }
            None | Some("builtin") => Ok(Self::Nearest),
            Some("tcp") => Ok(Self::Tcp),
            // The variable was meant for the rank, whose place in MPI a child cannot take.
            Some("mpi") if cfg!(feature = "mpi") && inherited::is_child_of_rank() => {
                Ok(Self::Nearest)
            }
            Some(other) => Err(error!(
                Environment,
                "DEVICEMESH_TRANSPORT is {other:?}, but it must be builtin or tcp; or mpi, with that \
                 feature and under mpirun or `srun --mpi`"
            )),
        }
    }
}

/// Whether a launcher started this process.
pub(crate) fn launched() -> bool {
    Launcher::find().is_some()
}

/// The launcher that started this process and the place that it gave it, in words.
pub(crate) fn describe_launcher() -> Result<String> {
    let timeout = timeout()?;
    let Some(launcher) = Launcher::find() else {
        return Ok(format!(
            "none, so a program is one rank or starts its own; timeout {timeout:?}"
        ));
    };
    let place @ RankInfo { rank, size, .. } = launcher.rank_info()?;
    if size > 1 && !cfg!(feature = "mpi") {
        launcher.store_location(place, None)?;
    }
    let here = (place.local_rank.zip(place.local_size))
        .map_or(String::new(), |(rank, size)| format!(", and {rank} of {size} on this host"));
    Ok(format!("{launcher}: rank {rank} of {size}{here}; timeout {timeout:?}"))
}

pub(crate) fn timeout() -> Result<Duration> {
    Ok(seconds("DEVICEMESH_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT))
}

fn seconds(name: &str) -> Result<Option<Duration>> {
    let Some(text) = variable(name) else { return Ok(None) };
    match text.trim().parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => {
            Ok(Some(Duration::from_secs_f64(seconds.min(MAX_TIMEOUT.as_secs_f64()))))
        }
        _ => Err(error!(
            Environment,
            "{name} is {text:?}, but it must be a positive number of seconds"
        )),
    }
}

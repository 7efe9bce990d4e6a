//! The launchers, and the variables in which each gives a rank its number and the address of the
//! store.

use std::fmt;

use super::inherited::own_variable;
use super::slurm;
use super::variables::{number, setting, token, variable};
use crate::error::{Error, Result, error};
use crate::hash::stable_hash;
use crate::net::{self, Reach, Token};

/// Set by our own launcher, to the address of the store in which it wants to hear of a failure.
pub(crate) const SUPERVISED: &str = "DEVICEMESH_SUPERVISED";

/// The largest job that a rank agrees to join.
pub(crate) const MAX_RANKS: usize = 16_384;

/// The variables in which further MPI launchers give the rank, and the job's size if they give that.
pub(super) const OTHER_MPI: [(&str, Option<&str>); 5] = [
    ("PMI_RANK", Some("PMI_SIZE")),
    ("MV2_COMM_WORLD_RANK", Some("MV2_COMM_WORLD_SIZE")),
    ("PMIX_RANK", None),
    ("PALS_RANKID", None),
    ("ALPS_APP_PE", None),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::world) enum Launcher {
    Ours,
    Torchrun,
    ByHand,
    OpenMpi,
    /// The launcher of MPICH and of Intel MPI.
    Hydra,
    Slurm,
    /// One of [`OTHER_MPI`], with the variables that hold the rank and the job's size.
    OtherMpi {
        rank: &'static str,
        size: &'static str,
    },
}

/// A rank's place in the job, and on its host as far as the launcher tells.
#[derive(Clone, Copy, Debug)]
pub(in crate::world) struct RankInfo {
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
    pub local_size: Option<usize>,
}

/// Where the store is, and who runs it.
pub(in crate::world) struct StoreLocation {
    pub host: String,
    pub port: u16,
    /// Whether this rank runs the store, and not a launcher or another rank.
    pub is_hosted_here: bool,
    pub token: Option<Token>,
    /// The token that the store asks for: the job's, or none if the store is torchrun's.
    pub store_token: Option<Token>,
}

impl RankInfo {
    pub fn on_one_host(rank: usize, size: usize) -> Self {
        Self { rank, size, local_rank: Some(rank), local_size: Some(size) }
    }

    pub fn reach(self) -> Reach {
        if self.local_size >= Some(self.size) { Reach::ThisHost } else { Reach::AnyHost }
    }
}

impl Launcher {
    /// The launcher that started this process. If there are several it is the innermost: torchrun
    /// may run under `srun`, and so may the daemons of `mpirun`.
    pub fn find() -> Option<Self> {
        let has = |name| own_variable(name).is_some();
        let has_rank = has("RANK") || has("WORLD_SIZE");
        // A batch script has no step, and a step of one task may be a shell.
        let is_step = own_variable("SLURM_STEP_NUM_TASKS").is_some_and(|tasks| tasks != "1");
        let other_mpi = Self::other_mpi();
        Some(match () {
            () if has_rank && has(SUPERVISED) => Self::Ours,
            () if has_rank && has("TORCHELASTIC_RUN_ID") => Self::Torchrun,
            () if has("RANK") => Self::ByHand,
            () if has("OMPI_COMM_WORLD_RANK") => Self::OpenMpi,
            () if has("MPI_LOCALRANKID") => Self::Hydra,
            () if other_mpi.is_some() => return other_mpi,
            () if is_step && !slurm::is_in_interactive_shell() => Self::Slurm,
            () if has_rank => Self::ByHand,
            () => return None,
        })
    }

    /// An MPI launcher that has started several processes, or may have. `srun --mpi` sets the same
    /// variables, and is told by their values.
    fn other_mpi() -> Option<Self> {
        let (rank, size) = OTHER_MPI.into_iter().find(|(rank, _)| own_variable(rank).is_some())?;
        let size = size.filter(|size| variable(size).is_some());
        let is_srun = variable("SLURM_STEP_NUM_TASKS").is_some_and(|tasks| {
            variable(rank) == variable("SLURM_PROCID")
                && size.and_then(variable).is_none_or(|size| size == tasks)
        });
        let is_alone = size.and_then(variable).is_some_and(|size| size == "1");
        (!is_srun && !is_alone).then(|| Self::OtherMpi { rank, size: size.unwrap_or("WORLD_SIZE") })
    }

    pub fn rank_info(self) -> Result<RankInfo> {
        let [rank, size, local_rank, local_size] = match self {
            Self::OpenMpi => ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"]
                .map(|name| format!("OMPI_COMM_WORLD_{name}")),
            Self::Hydra => {
                ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"].map(Into::into)
            }
            // `STEP_TASKS_PER_NODE` may be a list such as `4(x2)`. The ranks of a host then count
            // themselves.
            Self::Slurm => ["PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_TASKS_PER_NODE"]
                .map(|name| format!("SLURM_{name}")),
            Self::OtherMpi { rank, size } => {
                [rank, size, "LOCAL_RANK", "LOCAL_WORLD_SIZE"].map(Into::into)
            }
            _ => ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"].map(Into::into),
        };
        let size = number(&size, 1..=MAX_RANKS)?.ok_or_else(|| self.missing(&size))?;
        let given = number(&rank, 0..=size - 1)?;
        let rank = given.or((size == 1).then_some(0)).ok_or_else(|| self.missing(&rank))?;
        // Several replicas on one host number their local ranks together, as those pick the GPUs.
        let is_replica = super::coordinator_address().is_some();
        if size == 1 && !is_replica {
            return Ok(RankInfo::on_one_host(0, 1));
        }
        let local_size = match number(&local_size, 1..=if is_replica { MAX_RANKS } else { size }) {
            Err(_) if self == Self::Slurm => None,
            given => given?,
        };
        let local_rank = number(&local_rank, 0..=local_size.unwrap_or(size) - 1)?;
        Ok(RankInfo { rank, size, local_rank, local_size })
    }

    /// `first_host` is the name of rank 0's host, if MPI has told it.
    pub fn store_location(
        self,
        place: RankInfo,
        first_host: Option<String>,
    ) -> Result<StoreLocation> {
        let by_torchrun = matches!(self, Self::Ours | Self::Torchrun | Self::ByHand);
        let read = if self == Self::Ours { variable } else { own_variable };
        let hosted_by_launcher =
            by_torchrun && read("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|it| it == "True");
        let alone = place.reach() == Reach::ThisHost;
        let implied = match self {
            _ if by_torchrun => None,
            _ if alone => Some("127.0.0.1".into()),
            Self::Slurm => variable("SLURM_STEP_NODELIST").as_deref().and_then(slurm::first_host),
            _ => first_host,
        };
        let host = setting("MASTER_ADDR").or(implied).ok_or_else(|| self.missing("MASTER_ADDR"))?;
        let port = number("MASTER_PORT", 1..=u16::MAX.into())?.or_else(|| self.port_of_job());
        // Open MPI draws this key for each job.
        let key = if by_torchrun { None } else { setting("OMPI_MCA_orte_precondition_transports") };
        let token = token().or(key).as_deref().map(Token::of);
        let is_torchruns_store = hosted_by_launcher && self != Self::Ours;
        let by_slurm = (self == Self::Slurm && !alone).then(|| slurm::is_first_task_on(&host));
        Ok(StoreLocation {
            host: if alone && !hosted_by_launcher { net::on_loopback(&host).into() } else { host },
            port: port.ok_or_else(|| self.missing("MASTER_PORT"))? as u16,
            is_hosted_here: !hosted_by_launcher && by_slurm.flatten().unwrap_or(place.rank == 0),
            token,
            store_token: if is_torchruns_store { None } else { token },
        })
    }

    /// A port derived from the job's id. Another job is unlikely to get the same, and Linux does
    /// not give ports of this range to outgoing connections.
    fn port_of_job(self) -> Option<usize> {
        let name = match self {
            Self::Slurm => [variable("SLURM_JOB_ID")?, variable("SLURM_STEP_ID")?].join("."),
            Self::OpenMpi => variable("PMIX_NAMESPACE")?,
            _ => return None,
        };
        Some(12_000 + (stable_hash(name.as_bytes()) % 16_000) as usize)
    }

    fn missing(self, name: &str) -> Error {
        let advice = match self {
            Self::OpenMpi | Self::Hydra => {
                "tell ranks where the host of rank 0 is, as in `mpirun -x MASTER_ADDR=node1 -x MASTER_PORT=29500`"
            }
            Self::OtherMpi { rank, size } => &format!(
                "{rank} shows that an MPI launcher has started this program. Its ranks need {size}, \
                 MASTER_ADDR and MASTER_PORT to make one job; or unset {rank} to run without a launcher"
            ),
            Self::Slurm => "srun sets it for its tasks",
            _ => {
                "a launched rank needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. Set all four, or \
                 unset RANK and WORLD_SIZE to run without a launcher"
            }
        };
        error!(Environment, "{name} is not set; {advice}")
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ours => "devicemesh run",
            Self::Torchrun => "torchrun",
            Self::ByHand => "RANK and WORLD_SIZE",
            Self::OpenMpi => "mpirun",
            Self::Hydra => "mpiexec",
            Self::Slurm => "srun",
            Self::OtherMpi { rank, .. } => rank,
        })
    }
}

//! torchrun's `PET_*` variables, by which Kubeflow describes a job to the launcher in each pod.

use super::variables::setting;
use crate::error::{Result, error};

/// Whether a launcher above this process has acted on those variables already.
pub(crate) fn is_inside_a_job() -> bool {
    setting("TORCHELASTIC_RUN_ID").is_some()
}

/// Refuses a world of one where the variables ask for several hosts. Each would train alone.
pub(in crate::world) fn require_one_host() -> Result<()> {
    match setting("PET_NNODES") {
        Some(hosts) if hosts.split(':').any(|count| count.trim() != "1") && !is_inside_a_job() => {
            Err(error!(
                Environment,
                "PET_NNODES is {hosts:?}, but no launcher has started this process, so it would run \
                 alone; start it with `devicemesh run` or torchrun, or unset PET_NNODES"
            ))
        }
        _ => Ok(()),
    }
}

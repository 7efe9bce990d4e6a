//! Telling a rank's own variables from those that it has passed on to a child.
//!
//! A child inherits `RANK` and the rest, and so does the program behind a wrapper script, which *is* the
//! rank. The difference is whether some process has joined the job with those variables already. So a
//! rank that has joined leaves a mark in its environment: its process id, and a hash of each set of
//! variables that a launcher gives. In any other process, a set that still has that hash counts as unset.

use std::process;

use super::launcher::{OTHER_MPI, SUPERVISED};
use super::variables::variable;
use crate::hash::stable_hash;
use crate::os::process::set_variable;

const JOINED: &str = "DEVICEMESH_JOINED";

/// A job that a rank submits to Slurm gets the rank's environment, and may be given the same place anew.
const JOB: &str = "SLURM_JOB_ID";

/// Another launcher, run by a rank, changes at least one variable in each set that it gives.
fn sets() -> [Vec<&'static str>; 8] {
    let torchrun =
        ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE"];
    let by_hand = ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", SUPERVISED];
    let other_mpi = OTHER_MPI.into_iter().flat_map(|(rank, size)| size.into_iter().chain([rank]));
    [
        vec![SUPERVISED],
        torchrun.into(),
        by_hand.into_iter().chain(torchrun).collect(),
        vec!["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE", JOB],
        other_mpi.chain(["MPI_LOCALRANKID", "PMIX_NAMESPACE", "MASTER_PORT", JOB]).collect(),
        vec!["SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_ID", JOB],
        vec!["DEVICEMESH_TRACE"],
        vec![super::COORDINATOR],
    ]
}

fn hash(set: &[&str]) -> String {
    let values = set.iter().map(|name| (name, variable(name)));
    format!("{:x}", stable_hash(format!("{:?}", Vec::from_iter(values)).as_bytes()))
}

/// Notes that this process has taken the place that its variables describe.
pub(in crate::world) fn mark_as_joined() {
    let hashes = sets().map(|set| hash(&set)).join(" ");
    set_variable(JOINED, &format!("{} {hashes}", process::id()));
}

/// Whether this process descends from a rank that had joined its job.
pub(super) fn is_child_of_rank() -> bool {
    parent_s_hashes().is_some()
}

fn parent_s_hashes() -> Option<String> {
    let mark = variable(JOINED)?;
    let (pid, hashes) = mark.split_once(' ')?;
    (pid.parse() != Ok(process::id())).then(|| hashes.into())
}

/// A variable's value, unless that was meant for a rank which has started this process.
pub(crate) fn own_variable(name: &str) -> Option<String> {
    let is_inherited = parent_s_hashes().is_some_and(|hashes| {
        let set = sets().into_iter().find(|set| name != JOB && set.contains(&name));
        set.is_some_and(|set| hashes.split(' ').any(|it| it == hash(&set)))
    });
    variable(name).filter(|_| !is_inherited)
}

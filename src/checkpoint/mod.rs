//! Saving and loading. A checkpoint is a Hugging Face model folder, so any mesh loads any checkpoint.
//!
//! [`Checkpoints`] is the *series* of one run, and [`State`] lists what goes into each. That is cut
//! into files, each of which one rank gathers and writes, in a *staging* folder that is renamed once it is
//! complete. To load, each rank looks its own bytes up in a *catalog* of the tensors on disk, and
//! checks them against the *manifest*.
//!
//! All ranks of the model make each call, those that hold other parts of split parameters too, and need to see
//! one file system. Trouble with a file
//! is the same error on all of them, and the job can go on.

mod catalog;
mod export;
mod files;
mod gather;
mod index;
mod load;
mod manifest;
mod memory;
mod preemption;
mod pretrained;
mod read;
mod save;
mod series;
mod staging;
mod state;
mod write;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::export::Export;
pub use self::load::{Loaded, load};
pub use self::preemption::Preemption;
pub use self::pretrained::{Pretrained, Unmatched};
pub use self::series::Checkpoints;
pub use self::state::State;
use crate::error::{Error, Result, error};
use crate::model::Sharding;

/// Gives every rank the notes of all, or the first error. `purpose` completes "rank 3 tried to ...".
fn together<T: Serialize + DeserializeOwned>(
    sharding: &Sharding,
    purpose: &str,
    mine: Result<T>,
) -> Result<Vec<T>> {
    let members = &sharding.all_ranks;
    let all = sharding.mesh.world().meet(members, purpose, &mine)?;
    let everywhere = all.iter().all(Result::is_err);
    let blame = |rank, cause: Error| match everywhere {
        true => cause,
        false => Error::new(cause.kind(), format_args!("on rank {rank}, {cause}")).blaming(rank),
    };
    all.into_iter()
        .zip(members)
        .map(|(note, &rank)| note.map_err(|cause| blame(rank, cause)))
        .collect()
}

/// As [`together`], for a value that stays with its rank.
fn all_succeed<T>(sharding: &Sharding, purpose: &str, mine: Result<T>) -> Result<T> {
    together(sharding, purpose, mine.as_ref().map(drop).map_err(Error::clone)).and(mine)
}

/// Fails unless all ranks have opened the same files, which `identity` tells from any others.
fn expect_same_files(sharding: &Sharding, purpose: &str, identity: u32) -> Result<()> {
    let all = together(sharding, purpose, Ok(identity))?;
    let Some(at) = all.iter().position(|&other| other != all[0]) else { return Ok(()) };
    let members = &sharding.all_ranks;
    Err(error!(
        Mismatch,
        "ranks {} and {} were given different files to {purpose}", members[0], members[at]
    ))
}

/// The first rank looks after folders, and the small files.
fn is_first(sharding: &Sharding) -> bool {
    sharding.place() == 0
}

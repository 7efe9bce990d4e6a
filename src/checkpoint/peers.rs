//! The ranks that save or load one model, and how they agree on what has happened.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::comm::Group;
use crate::error::{Error, Result, error};
use crate::model::Sharding;
use crate::world::World;

/// A `purpose` completes "rank 3 tried to ...", and must be the same on all ranks.
pub(super) struct Peers {
    pub world: World,
    /// See [`Sharding::all_ranks`].
    pub ranks: Vec<usize>,
    /// This rank's index in `ranks`.
    pub place: usize,
    pub mesh_size: usize,
    pub tensor_group: Option<Group>,
    pub pipeline_group: Option<Group>,
}

impl Peers {
    pub fn of(sharding: &Sharding) -> Self {
        Self {
            world: sharding.mesh.world().clone(),
            ranks: sharding.all_ranks.clone(),
            place: sharding.place(),
            mesh_size: sharding.mesh.size(),
            tensor_group: sharding.tensor_group.clone(),
            pipeline_group: sharding.pipeline_group.clone(),
        }
    }

    /// How many of the ranks have the same stages as this one. They are neighbours in `ranks`.
    pub fn stage_size(&self) -> usize {
        self.ranks.len() / self.pipeline_group.as_ref().map_or(1, Group::size)
    }

    /// The first rank looks after folders, and the small files.
    pub fn is_first(&self) -> bool {
        self.place == 0
    }

    /// Gives every rank the notes of all, or the first error.
    pub fn together<T: Serialize + DeserializeOwned>(
        &self,
        purpose: &str,
        mine: Result<T>,
    ) -> Result<Vec<T>> {
        let all = self.world.meet(&self.ranks, purpose, &mine)?;
        let everywhere = all.iter().all(Result::is_err);
        let blame = |rank, cause: Error| match everywhere {
            true => cause,
            false => cause.reworded(format_args!("on rank {rank}, {cause}")).blaming(rank),
        };
        let notes = all.into_iter().zip(&self.ranks);
        notes.map(|(note, &rank)| note.map_err(|cause| blame(rank, cause))).collect()
    }

    /// As [`together`](Self::together), for a value that stays with its rank.
    pub fn all_succeed<T>(&self, purpose: &str, mine: Result<T>) -> Result<T> {
        self.together(purpose, mine.as_ref().map(drop).map_err(Error::clone)).and(mine)
    }

    /// Fails unless all ranks have opened the same files, which `identity` tells from any others.
    pub fn expect_same_files(&self, purpose: &str, identity: u32) -> Result<()> {
        let all = self.together(purpose, Ok(identity))?;
        let Some(at) = all.iter().position(|&other| other != all[0]) else { return Ok(()) };
        let (first, other) = (self.ranks[0], self.ranks[at]);
        Err(error!(Mismatch, "ranks {first} and {other} were given different files to {purpose}"))
    }
}

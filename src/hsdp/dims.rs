//! Which dimension of a mesh shards, and which replicates.

use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::mesh::DeviceMesh;
use crate::model::Groups;

pub(super) fn expect_at_most_two(mesh: &DeviceMesh) -> Result<()> {
    ensure!(
        mesh.groups()?.len() <= 2,
        "HSDP needs a mesh of 1 or 2 dimensions, but got {mesh:?}; pass a slice of it, \
         such as `mesh.slice([\"replicate\", \"shard\"])?`"
    );
    Ok(())
}

/// The last dimension, unless the names say plainly that the first shards.
pub(super) fn guess_shard_dim(mesh: &DeviceMesh) -> usize {
    let Some([first, second]) = mesh.names() else { return mesh.ndim() - 1 };
    let only = |name: &str, other: &str, word| name.contains(word) && !other.contains(word);
    if only(first, second, "shard") || only(second, first, "replica") {
        return 0;
    }
    let (first_word, second_word) = (first.to_lowercase(), second.to_lowercase());
    let first_may_shard = ["shard", "fsdp", "zero", "intra", "local"]
        .into_iter()
        .any(|word| only(&first_word, &second_word, word));
    let second_may_replicate =
        ["replica", "ddp", "inter"].into_iter().any(|word| only(&second_word, &first_word, word));
    if (first_may_shard || second_may_replicate) && mesh.place() == 0 {
        tracing::warn!(
            "HSDP replicates over {first:?} and shards over {second:?}, though their names suggest the opposite; \
             `Hsdp::sharded_over` says which shards"
        );
    }
    1
}

/// All ranks call it, once they have agreed on its arguments.
pub(super) fn groups(
    mesh: &DeviceMesh,
    shard_dim: usize,
    shard_optimizer_over_replicas: bool,
) -> Result<Groups> {
    let (all, replicate_dim) = (mesh.groups()?, 1 - shard_dim);
    let [shard, replicate] = [shard_dim, replicate_dim]
        .map(|dim| all.get(dim).filter(|group| group.size() > 1).cloned());
    let crosses =
        |group: &Option<Group>| group.as_ref().map(|it| mesh.world().spans_hosts(it.ranks()));
    if (crosses(&shard), crosses(&replicate)) == (Some(true), Some(false)) && mesh.place() == 0 {
        tracing::warn!(
            "this mesh shards across hosts and replicates inside them, which puts the heavier traffic \
             on the slower links; `DeviceMesh::over_hosts` arranges it the other way round"
        );
    }
    let mut optimizer = None;
    if shard_optimizer_over_replicas && replicate.is_some() {
        optimizer = Some(mesh.flatten([shard_dim, replicate_dim])?.group(0)?.clone());
    }
    Ok(Groups { shard, replicate, optimizer })
}

//! Which dimensions of a mesh shard, and which replicate.

use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::mesh::{CP, DeviceMesh, PP, REPLICATE, TP};
use crate::model::{self, Groups, Units};

/// The part of a mesh that HSDP works on.
pub(super) struct Dims {
    pub mesh: DeviceMesh,
    /// The dimensions that shard together. Any other replicates.
    pub shard: Vec<usize>,
}

impl Dims {
    /// `chosen` is a dimension of `whole` that shards.
    pub fn new(whole: &DeviceMesh, units: &Units, chosen: Option<usize>) -> Result<Self> {
        let is_called = |dim: usize, name| whole.names().is_some_and(|names| names[dim] == name);
        let mut kept = model::data_dims(whole, units)?;
        if whole.ndim() > 2 {
            kept.retain(|&dim| {
                whole.shape()[dim] > 1 || ![PP, CP, TP].into_iter().any(|name| is_called(dim, name))
            });
        }
        let mesh = whole.slice_or_alone(&kept)?;
        let context =
            mesh.groups()?.iter().position(|group| Some(group) == units.context_group.as_ref());
        let others = Vec::from_iter((0..mesh.ndim()).filter(|&dim| Some(dim) != context));
        ensure!(
            others.len() <= 2,
            "HSDP needs a mesh of 1 or 2 dimensions, but got {mesh:?}; pass a slice of it, \
             such as `mesh.slice([\"replicate\", \"shard\"])?`. Those over which \
             the model is split, has stages or spreads its tokens do not count"
        );
        let mut shard = match (chosen, &others[..]) {
            (Some(chosen), _) => {
                let dim = kept.iter().position(|&dim| dim == chosen);
                ensure!(
                    dim.is_some() || whole.shape()[chosen] == 1,
                    "dimension {:?} cannot shard, since the model is split or has stages over it",
                    whole.layout().label(chosen)
                );
                Vec::from_iter(dim)
            }
            (None, &[first, second]) => {
                vec![others[guess_shard_dim(&mesh.slice([first, second])?)]]
            }
            (None, &[only]) if whole.ndim() > 1 && mesh.layout().label(only) == REPLICATE => {
                Vec::new()
            }
            (None, _) => others.clone(),
        };
        shard.extend(context.filter(|dim| !shard.contains(dim)));
        Ok(Self { mesh, shard })
    }

    /// All ranks call it, once they have agreed on its arguments.
    pub fn groups(&self, shard_optimizer_over_replicas: bool) -> Result<Groups> {
        let mesh = &self.mesh;
        let replicating = Vec::from_iter((0..mesh.ndim()).filter(|dim| !self.shard.contains(dim)));
        let group_of = |dims: &[usize]| match dims.iter().any(|&dim| mesh.shape()[dim] > 1) {
            true => mesh.slice(dims.iter().copied())?.whole_group().map(Some),
            false => Ok(None),
        };
        let (shard, replicate) = (group_of(&self.shard)?, group_of(&replicating)?);
        let crosses =
            |group: &Option<Group>| group.as_ref().map(|it| mesh.world().spans_hosts(it.ranks()));
        if (crosses(&shard), crosses(&replicate)) == (Some(true), Some(false)) && mesh.place() == 0
        {
            tracing::warn!(
                "this mesh shards across hosts and replicates inside them, which puts the heavier traffic \
                 on the slower links; `DeviceMesh::over_hosts` arranges it the other way round"
            );
        }
        let mut optimizer = None;
        if shard_optimizer_over_replicas && replicate.is_some() {
            optimizer =
                Some(mesh.flatten([&self.shard[..], &replicating].concat())?.group(0)?.clone());
        }
        Ok(Groups { shard, replicate, optimizer })
    }
}

/// The last dimension, unless the names say plainly that the first shards.
fn guess_shard_dim(mesh: &DeviceMesh) -> usize {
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

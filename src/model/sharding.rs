//! What never changes in a model: its groups, and which slice of each flat parameter is this rank's.

use std::ops::Range;
use std::sync::Arc;

use super::agree::Agreement;
use super::waits::Waits;
use super::{Settings, Units, aligned};
use crate::comm::{Group, Pending};
use crate::error::Result;
use crate::mesh::DeviceMesh;

/// The groups that a strategy chooses. `None` stands for a group of one, whose collectives are skipped.
#[derive(Default)]
pub(crate) struct Groups {
    /// The ranks that hold the other slices of the weights.
    pub shard: Option<Group>,
    /// The ranks that hold the same slices.
    pub replicate: Option<Group>,
    /// If replicas share the optimizer's work: all ranks, in the order of the slices that they update.
    pub optimizer: Option<Group>,
}

pub(crate) struct Sharding {
    pub mesh: DeviceMesh,
    pub units: Arc<Units>,
    pub settings: Settings,
    pub groups: Groups,
    /// The ranks that hold the other parts of the placed parameters, if there are any.
    pub tensor_group: Option<Group>,
    /// The ranks that hold the other stages, if there are any.
    pub pipeline_group: Option<Group>,
    /// The ranks of all meshes of the model: by pipeline rank, then by member of `tensor_group`.
    pub all_ranks: Vec<usize>,
    pub waits: Waits,
}

/// This rank's slice of something that is laid out like a flat parameter.
#[derive(Clone)]
pub(crate) struct Slice {
    /// The ranks that have the slices, which are equally long. With none, this rank has all or nothing.
    pub group: Option<Group>,
    pub range: Range<usize>,
}

impl Sharding {
    pub fn new(mesh: &DeviceMesh, agreement: &Agreement, groups: Groups) -> Arc<Self> {
        let Agreement { units, settings, all_ranks, is_placed, .. } = agreement;
        Arc::new(Self {
            mesh: mesh.clone(),
            units: Arc::clone(units),
            settings: *settings,
            groups,
            tensor_group: units.tensor_group.clone().filter(|_| *is_placed),
            pipeline_group: units.pipeline_group.clone(),
            all_ranks: all_ranks.clone(),
            waits: Waits::new(mesh),
        })
    }

    /// This rank's index in [`all_ranks`](Self::all_ranks).
    pub fn place(&self) -> usize {
        let groups = self.pipeline_group.iter().chain(&self.tensor_group);
        let mesh = groups.fold(0, |place, group| place * group.size() + group.rank());
        mesh * self.mesh.size() + self.mesh.place()
    }

    /// The groups over which the mesh's first rank reaches all others, in that order.
    pub fn mesh_groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.shard.iter().chain(&self.groups.replicate)
    }

    /// The groups over which the model's first rank reaches all others, in that order.
    pub fn all_groups(&self) -> impl Iterator<Item = &Group> {
        self.mesh_groups().chain(&self.tensor_group).chain(&self.pipeline_group)
    }

    /// The ranks that update different slices.
    pub fn optimizer_group(&self) -> Option<&Group> {
        self.groups.optimizer.as_ref().or(self.groups.shard.as_ref())
    }

    pub fn unit_name(&self, unit: usize) -> &str {
        &self.units.units()[unit].name
    }

    /// The elements of a flat parameter, with the padding that makes its slices equal and their starts aligned.
    pub fn padded_len(&self, flat: usize) -> usize {
        let len = self.units.flats()[flat].len;
        let slices = self.optimizer_group().map(Group::size);
        slices.map_or(len, |slices| slices * aligned(len.div_ceil(slices)))
    }

    /// The elements of a flat parameter whose weights this rank holds: none, if it is in another rank's stage.
    pub fn held(&self, flat: usize) -> Slice {
        self.slice(flat, self.groups.shard.as_ref())
    }

    /// Those of them that this rank's optimizers update, and keep state for.
    pub fn updated(&self, flat: usize) -> Slice {
        self.slice(flat, self.optimizer_group())
    }

    fn slice(&self, flat: usize, group: Option<&Group>) -> Slice {
        if !self.units.holds(self.units.flats()[flat].unit) {
            return Slice { group: None, range: 0..0 };
        }
        let (index, count) = group.map_or((0, 1), |group| (group.rank(), group.size()));
        let len = self.padded_len(flat) / count;
        Slice { group: group.cloned(), range: index * len..(index + 1) * len }
    }

    pub fn wait<T>(&self, pending: Pending<T>) -> Result<T> {
        self.waits.count(|| pending.wait())
    }
}

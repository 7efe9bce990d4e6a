//! What never changes in a sharded model: its groups, and which slice of each unit is this rank's.

use std::ops::Range;
use std::sync::Arc;

use crate::comm::{Group, Pending};
use crate::error::{Result, error};
use crate::mesh::DeviceMesh;
use crate::model::{Units, Waits};

pub(super) struct Sharding {
    pub mesh: DeviceMesh,
    pub units: Arc<Units>,
    /// `None` for a dimension of size 1, whose collectives are skipped.
    pub shard: Option<Group>,
    pub replicate: Option<Group>,
    pub waits: Waits,
}

impl Sharding {
    pub fn new(mesh: &DeviceMesh, units: Units) -> Result<Self> {
        let reversed = mesh.layout().dim_index("shard") == Ok(0)
            || mesh.layout().dim_index("replicate") == Ok(1);
        let (replicate, shard) = match mesh.groups()? {
            [shard] => (None, shard),
            [shard, replicate] if reversed => (Some(replicate), shard),
            [replicate, shard] => (Some(replicate), shard),
            _ => {
                return Err(error!(
                    Invalid,
                    "HSDP needs a mesh of 1 or 2 dimensions, but got {mesh:?}; pass a slice of it, \
                     such as `mesh.slice([\"replicate\", \"shard\"])?`"
                ));
            }
        };
        let [replicate, shard] =
            [replicate, Some(shard)].map(|group| group.filter(|group| group.size() > 1).cloned());
        Ok(Self {
            mesh: mesh.clone(),
            units: Arc::new(units),
            shard,
            replicate,
            waits: Waits::new(mesh.rank()),
        })
    }

    pub fn name(&self, unit: usize) -> &str {
        &self.units.units()[unit].name
    }

    /// The elements of a unit, padding included.
    pub fn padded_len(&self, unit: usize) -> usize {
        self.units.units()[unit].len.next_multiple_of(self.shard.as_ref().map_or(1, Group::size))
    }

    /// This rank's elements of a unit.
    pub fn slice(&self, unit: usize) -> Range<usize> {
        let (index, count) =
            self.shard.as_ref().map_or((0, 1), |group| (group.rank(), group.size()));
        let len = self.padded_len(unit) / count;
        index * len..(index + 1) * len
    }

    pub fn wait<T>(&self, pending: Pending<T>) -> Result<T> {
        self.waits.count(|| pending.wait())
    }
}

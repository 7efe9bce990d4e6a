//! Where each gradient lies in its bucket.

use std::ops::Range;
use std::sync::Arc;

use super::{Bucket, BucketPlan};
use crate::comm::Group;
use crate::device::{Buffer, DType};
use crate::error::{Error, Result};
use crate::model::{Param, Sharding, aligned};

pub(super) struct BucketLayout {
    pub sharding: Arc<Sharding>,
    /// All ranks of the mesh.
    pub group: Group,
    pub plan: BucketPlan,
    /// Each unit's bucket and its elements there. A unit with nothing to train has no elements.
    places: Vec<(usize, Range<usize>)>,
}

impl BucketLayout {
    pub fn new(sharding: &Arc<Sharding>, group: Group, plan: BucketPlan) -> Self {
        let units = &sharding.units;
        let mut places = vec![(0, 0..0); units.units().len()];
        for bucket in plan.buckets() {
            let mut end = 0;
            for &unit in bucket.indices() {
                let start = aligned(end);
                end =
                    start + units.trainable_flat(unit).map_or(0, |flat| sharding.padded_len(flat));
                places[unit] = (bucket.number(), start..end);
            }
        }
        Self { sharding: Arc::clone(sharding), group, plan, places }
    }

    /// A trainable unit's bucket, and its elements there.
    pub fn place_of_unit(&self, unit: usize) -> (usize, Range<usize>) {
        self.places[unit].clone()
    }

    /// A trainable parameter's bucket, and its elements there.
    pub fn place_of(&self, param: &Param) -> (usize, Range<usize>) {
        let (bucket, unit) = self.place_of_unit(param.unit_index());
        (bucket, unit.start + param.range.start..unit.start + param.range.end)
    }

    pub fn params_in(&self, bucket: usize) -> impl Iterator<Item = &Param> {
        let units = self.plan.buckets()[bucket].indices().iter();
        units.flat_map(|&unit| self.sharding.units.trainable_of(unit))
    }

    /// Zeros for each bucket, with the padding that the plan's sizes leave out.
    pub fn allocate(&self) -> Result<Vec<Buffer>> {
        let allocate = |bucket: &Bucket| {
            let len = bucket.indices().last().map_or(0, |&unit| self.places[unit].1.end);
            Buffer::zeros(self.group.device(), DType::F32, len)
        };
        self.plan.buckets().iter().map(allocate).collect()
    }

    /// Fails the job, since the other ranks count on this bucket.
    pub fn lose(&self, bucket: usize, cause: Error) -> Error {
        self.group.world().abort(format_args!("cannot reduce bucket {bucket}: {cause}"))
    }
}

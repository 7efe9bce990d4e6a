//! Copies of buckets without their padding.
//!
//! A user's hook finds each gradient by adding up the sizes of those before it, and may make any
//! value of a zero. So it never sees padding.

use std::ops::Range;
use std::sync::Arc;

use super::Bucket;
use super::layout::BucketLayout;
use crate::device::{Buffer, Pool, kernels};
use crate::error::Result;

pub(super) struct Packer {
    layout: Arc<BucketLayout>,
    pool: Pool,
}

impl Packer {
    pub fn new(layout: &Arc<BucketLayout>) -> Self {
        Self { layout: Arc::clone(layout), pool: Pool::new(layout.group.device()) }
    }

    pub fn pack(&mut self, bucket: &Bucket, padded: &Buffer) -> Result<Buffer> {
        let mut packed = self.pool.take(bucket.dtype(), bucket.bytes() / bucket.dtype().size())?;
        for (from, to) in self.places(bucket) {
            kernels::copy(packed.view_mut().slice(to)?, padded.view().slice(from)?)?;
        }
        Ok(packed)
    }

    /// Returns `padded`, with the values of `packed`.
    pub fn unpack(
        &mut self,
        bucket: &Bucket,
        packed: Buffer,
        mut padded: Buffer,
    ) -> Result<Buffer> {
        for (to, from) in self.places(bucket) {
            kernels::copy(padded.view_mut().slice(to)?, packed.view().slice(from)?)?;
        }
        self.pool.give_back(packed);
        Ok(padded)
    }

    /// Where each gradient lies in the padded bucket, and where in the packed one.
    fn places(&self, bucket: &Bucket) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        self.layout.params_in(bucket.number()).scan(0, |end, param| {
            *end += param.len();
            Some((self.layout.place_of(param).1, *end - param.len()..*end))
        })
    }
}

//! A pool of gradient buffers, and those that will return to it when their operations end.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::comm::{Call, Group, Kind, ModelTag, Pending, ReduceOp};
use crate::device::{Buffer, DType, Pool};
use crate::error::Result;
use crate::model::Sharding;

pub(super) struct Recycler {
    sharding: Arc<Sharding>,
    pub pool: Pool,
    pub busy: VecDeque<Pending<Buffer>>,
}

impl Recycler {
    pub fn new(sharding: &Arc<Sharding>) -> Self {
        Self {
            sharding: Arc::clone(sharding),
            pool: Pool::new(sharding.mesh.device()),
            busy: VecDeque::new(),
        }
    }

    /// Lets one buffer stay busy while this one is filled. That is all that overlap needs, and it
    /// keeps a fast backward from running ahead until it holds the whole model's gradient.
    pub fn take(&mut self, len: usize) -> Result<Buffer> {
        self.reclaim(1)?;
        self.pool.take(DType::F32, len)
    }

    pub fn reclaim(&mut self, leaving: usize) -> Result<()> {
        for pending in self.busy.drain(..self.busy.len().saturating_sub(leaving)) {
            self.pool.give_back(self.sharding.wait(pending)?);
        }
        Ok(())
    }

    /// Starts a reduce-scatter of `input` into a new buffer, and returns both.
    pub fn scatter(
        &mut self,
        group: &Group,
        (unit, tag): (usize, ModelTag),
        input: Pending<Buffer>,
        len: usize,
    ) -> Result<(Pending<Buffer>, Pending<Buffer>)> {
        let (name, dtype) =
            (self.sharding.unit_name(unit).to_owned(), self.sharding.settings.reduce_dtype);
        Ok(group.start_on_both(
            input,
            Pending::ready(self.take(len)?),
            move |channel, input, output| {
                let call =
                    Call::new(Kind::ReduceScatter(ReduceOp::Sum), input.view(), output.view_mut());
                channel.run(call.sent_as(dtype).of_unit(&name).of_model(tag))
            },
        ))
    }

    /// Adds `slice` to `total` on the group's queue, behind the collective that produces it.
    pub fn add(
        &mut self,
        group: &Group,
        slice: Pending<Buffer>,
        total: &mut Option<Pending<Buffer>>,
    ) {
        *total = Some(match total.take() {
            None => slice,
            Some(earlier) => {
                let (sum, spent) = group.start_on_both(earlier, slice, |channel, sum, slice| {
                    channel.add(sum.view_mut(), slice.view())
                });
                self.busy.push_back(spent);
                sum
            }
        });
    }
}

//! The sum of gradients between the replicas of an elastic run.

use std::sync::Arc;

use crate::comm::{Call, Group, Kind, ModelTag, Pending, ReduceOp};
use crate::device::{Buffer, DType, DeviceKind, ViewMut};
use crate::error::Result;

/// This rank, and the same rank of each other replica that takes part in a step.
///
/// Its group belongs to an expendable job. So a call that fails returns no error: it leaves garbage, and backward goes
/// on, since the ranks within a replica must keep making the same calls. [`check`](Self::check) tells at the end.
#[derive(Clone)]
pub(crate) struct Link(pub Group);

impl Link {
    pub fn is_first(&self) -> bool {
        self.0.rank() == 0
    }

    /// Sums `data` in place, once the operation that now has it has ended.
    pub fn start_sum(
        &self,
        data: Pending<Buffer>,
        name: String,
        tag: ModelTag,
        sent_as: DType,
    ) -> Pending<Buffer> {
        let client = Arc::clone(self.0.world().client());
        self.0.start(data, move |channel, data| {
            if client.check().is_err() {
                return Ok(());
            }
            let call = Call::in_place(Kind::AllReduce(ReduceOp::Sum), data.view_mut());
            if let Err(cause) =
                channel.run(call.sent_as(sent_as).of_unit(&name).of_model(across_replicas(tag)))
            {
                client.fail(cause);
                // Shared memory has retired the buffer, whose later sums would all be copied.
                if data.device().kind() == DeviceKind::Cpu {
                    *data = Buffer::zeros(data.device(), data.dtype(), data.len())?;
                }
            }
            Ok(())
        })
    }

    /// Makes a blocking call in place.
    pub fn run(&self, kind: Kind, data: ViewMut<'_>, name: &str, tag: ModelTag) {
        if let Err(cause) =
            self.0.run(Call::in_place(kind, data).of_unit(name).of_model(across_replicas(tag)))
        {
            self.0.world().fail(cause);
        }
    }

    /// Waits for all calls, and fails unless each has ended well and was the same on all members.
    pub fn check(&self) -> Result<()> {
        let world = self.0.world();
        world.settle().and_then(|()| world.check())
    }
}

/// Each replica numbers its own models.
fn across_replicas(tag: ModelTag) -> ModelTag {
    ModelTag { model: 1, ..tag }
}

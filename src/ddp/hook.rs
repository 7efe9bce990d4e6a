//! How one bucket is summed over the ranks.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Bucket;
use crate::comm::{Call, Group, Kind, ModelTag, Pending, ReduceOp};
use crate::device::{Buffer, DType, kernels};
use crate::error::Result;

/// Takes the place of the all-reduce of each bucket.
///
/// ```
/// use devicemesh::ddp::{Bucket, CommHook, Reduction};
/// use devicemesh::{Buffer, Group, ReduceOp, Result};
///
/// struct Counted(usize);
///
/// impl CommHook for Counted {
///     fn start(&mut self, group: &Group, _bucket: &Bucket, gradients: Buffer) -> Result<Reduction> {
///         self.0 += gradients.len();
///         Ok(group.start_all_reduce(gradients, ReduceOp::Sum).into())
///     }
/// }
/// ```
pub trait CommHook: Send {
    /// Starts turning this rank's `gradients` into the sum over `group`, and returns without waiting.
    /// It is called for the buckets in the plan's order, on every rank. An error fails the job.
    ///
    /// The gradients of the bucket's [parameters](Bucket::params) lie one after the other, with no
    /// padding. That costs a copy each way, unless their sizes are multiples of 8.
    ///
    /// If a step reduces more than once, the results are added in `f32`, which takes a second copy of the
    /// gradients. Accumulating under [`no_sync`](crate::DataParallel::no_sync) takes none.
    fn start(&mut self, group: &Group, bucket: &Bucket, gradients: Buffer) -> Result<Reduction>;

    /// Whether it treats all elements alike and leaves zeros as they are, and so needs no such copy.
    #[doc(hidden)]
    fn takes_padding(&self) -> bool {
        false
    }
}

/// The rest of a bucket's reduction, which is done when the step needs the sum.
pub struct Reduction(pub(super) Box<dyn FnOnce() -> Result<Buffer> + Send>);

impl Reduction {
    /// `finish` waits, and returns a buffer like the one that the hook was given. Its values must be
    /// the same on every rank, which only [`check_replicas`](crate::DataParallel::check_replicas) can see.
    pub fn new(finish: impl FnOnce() -> Result<Buffer> + Send + 'static) -> Self {
        Self(Box::new(finish))
    }
}

impl From<Pending<Buffer>> for Reduction {
    fn from(pending: Pending<Buffer>) -> Self {
        Self::new(|| pending.wait())
    }
}

impl fmt::Debug for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Reduction")
    }
}

/// An all-reduce in place. Hooks have no `tag`; the step's statistics compare it in any case.
pub(super) fn start_sum(
    group: &Group,
    bucket: &Bucket,
    data: Buffer,
    tag: Option<ModelTag>,
) -> Pending<Buffer> {
    let name = format!("bucket {}", bucket.number());
    group.start(Pending::ready(data), move |channel, data| {
        let call = Call::in_place(Kind::AllReduce(ReduceOp::Sum), data.view_mut()).of_unit(&name);
        channel.run(match tag {
            Some(tag) => call.of_model(tag),
            None => call,
        })
    })
}

/// A hook that sends gradients in 16 bits. That halves the traffic, for half their memory again.
#[derive(Debug)]
pub struct Compress {
    dtype: DType,
    /// The narrow copy of each bucket that is not on its way.
    idle: Arc<Mutex<HashMap<usize, Buffer>>>,
}

impl Compress {
    /// Keeps the range of `f32`, and 8 bits of precision.
    pub fn bf16() -> Self {
        Self { dtype: DType::BF16, idle: Arc::default() }
    }

    /// Keeps 11 bits of precision, for gradients up to 65,504.
    pub fn f16() -> Self {
        Self { dtype: DType::F16, idle: Arc::default() }
    }
}

impl CommHook for Compress {
    fn start(
        &mut self,
        group: &Group,
        bucket: &Bucket,
        mut gradients: Buffer,
    ) -> Result<Reduction> {
        let number = bucket.number();
        let kept = self.idle.lock().remove(&number);
        let mut narrow =
            kept.map_or_else(|| Buffer::zeros(group.device(), self.dtype, gradients.len()), Ok)?;
        // Divided first, so that the sum cannot overflow; by a power of two, which is undone exactly.
        let divisor = group.size().next_power_of_two() as f32;
        kernels::cast(narrow.view_mut(), gradients.view(), divisor)?;
        let (sum, idle) = (start_sum(group, bucket, narrow, None), Arc::clone(&self.idle));
        Ok(Reduction::new(move || {
            let narrow = sum.wait()?;
            kernels::cast(gradients.view_mut(), narrow.view(), divisor.recip())?;
            idle.lock().insert(number, narrow);
            Ok(gradients)
        }))
    }

    fn takes_padding(&self) -> bool {
        true
    }
}

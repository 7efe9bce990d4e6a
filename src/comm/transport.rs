//! What a channel needs from the engine that moves its data.

use super::active_call::ActiveCall;
use super::call::Call;
#[cfg(feature = "cuda")]
use super::nccl::Fence;
use crate::device::{StampSource, View, ViewMut, kernels};
use crate::error::Result;

/// Moves the data of one group's calls: shared memory, TCP, MPI or NCCL.
///
/// A transport on the host implements [`run`](Self::run) alone. It gets operands in host memory, already
/// cast to their type on the wire, and returns when the call has ended. The channel fails the job with
/// any error that it returns.
///
/// A transport on a GPU only puts the call on its stream. It does its own copies and casts there, and
/// since the call outlives `run`, it also keeps the call's deadline and fails the job by itself.
pub(super) trait Transport: Send {
    /// Makes a call whose operands have been checked. It must find out if the members' calls differ.
    fn run(&mut self, active: &ActiveCall<'_>, call: Call<'_>) -> Result<()>;

    fn is_on_gpu(&self) -> bool {
        false
    }

    /// The clock by which its calls are timed.
    fn stamp_source(&self) -> StampSource {
        StampSource::Host
    }

    /// Adds `term` to `sum`, in order with its calls.
    fn add(&mut self, sum: ViewMut<'_>, term: View<'_>) -> Result<()> {
        kernels::add(sum, term)
    }

    /// Orders the work that follows after all that the main stream has been given, and after `earlier`.
    #[cfg(feature = "cuda")]
    fn begin_launch(&mut self, _earlier: &mut dyn Iterator<Item = &Fence>) -> Result<()> {
        Ok(())
    }

    /// The end of the work since [`begin_launch`](Self::begin_launch). On the host that has ended already.
    #[cfg(feature = "cuda")]
    fn end_launch(&mut self) -> Result<Option<Fence>> {
        Ok(None)
    }
}

//! Operands that an operation has taken, and gives back when it ends.

use std::sync::Arc;
use std::{fmt, mem};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::deadlock::Operation;
use crate::error::Result;

/// How an operation ended, once it has. On a GPU the result is known once the operation has been
/// launched.
#[derive(Default)]
pub(super) struct Outcome {
    pub result: OnceCell<Result<()>>,
    /// Its place in a queue, unless it runs on a GPU.
    pub operation: OnceCell<Operation>,
    #[cfg(feature = "cuda")]
    pub fence: OnceCell<super::nccl::Fence>,
}

/// An operation under way, which owns its operands until [`wait`](Self::wait) returns them.
///
/// Dropping it does not cancel the operation, since the other members count on this one.
/// [`Group::start_all_reduce`](super::Group::start_all_reduce) has an example.
#[must_use = "the operands come back, and errors show, only through `wait`"]
pub struct Pending<T> {
    /// `Some` until `self` is consumed.
    operands: Arc<Mutex<Option<T>>>,
    outcome: Arc<Outcome>,
}

/// An operation's hold on the operands of a [`Pending`].
pub(super) struct Loan<T>(Arc<Mutex<Option<T>>>);

impl<T> Pending<T> {
    /// Operands that no operation is using.
    pub(crate) fn ready(operands: T) -> Self {
        let outcome = Arc::<Outcome>::default();
        let _ = outcome.result.set(Ok(()));
        Self { operands: Arc::new(Mutex::new(Some(operands))), outcome }
    }

    /// Passes the operands on to a further operation, which will end with `outcome`. That operation
    /// must wait for the returned outcome, which is that of the operands' last user.
    pub(super) fn lend(&mut self, outcome: &Arc<Outcome>) -> (Loan<T>, Arc<Outcome>) {
        (Loan(Arc::clone(&self.operands)), mem::replace(&mut self.outcome, Arc::clone(outcome)))
    }

    /// Whether the operation has ended, well or badly.
    pub fn is_finished(&self) -> bool {
        #[cfg(feature = "cuda")]
        if let Some(fence) = self.outcome.fence.get() {
            return fence.is_reached();
        }
        self.outcome.result.get().is_some()
    }

    /// Waits for the operation, which has the group's timeout, and returns its operands.
    ///
    /// On a GPU it is the stream that waits, and not this thread, except for a barrier. An error may
    /// then show only in a later call, but no wrong value can be read back.
    pub fn wait(self) -> Result<T> {
        let (operands, result) = self.recover();
        result.map(|()| operands)
    }

    /// As [`wait`](Self::wait), but returns the operands of a failed operation too.
    pub fn recover(self) -> (T, Result<()>) {
        let result = self.outcome.wait();
        (self.operands.lock().take().expect("only this call takes the operands"), result)
    }
}

/// The operands are about to be freed, which a GPU must not do while it uses them.
#[cfg(feature = "cuda")]
impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.outcome.fence.get().map(super::nccl::Fence::join);
    }
}

impl Outcome {
    pub fn wait(&self) -> Result<()> {
        let result = self.wait_on_host().clone();
        #[cfg(feature = "cuda")]
        let result = result.and(self.fence.get().map_or(Ok(()), super::nccl::Fence::wait));
        result
    }

    pub fn wait_on_host(&self) -> &Result<()> {
        self.result.get().unwrap_or_else(|| {
            let _blocked = self.operation.get().map(Operation::block);
            self.result.wait()
        })
    }
}

impl<T> Loan<T> {
    pub fn with(self, work: impl FnOnce(&mut T) -> Result<()>) -> Result<()> {
        work(self.0.lock().as_mut().expect("operands are taken only after their operation"))
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending")
            .field("outcome", &self.outcome.result.get())
            .finish_non_exhaustive()
    }
}

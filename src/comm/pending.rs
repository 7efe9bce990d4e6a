//! Operands that an operation has taken, and gives back when it ends.

use std::fmt;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::error::Result;

/// How an operation ended, once it has.
pub(super) type Outcome = Arc<OnceCell<Result<()>>>;

/// An operation under way, which owns its operands until [`wait`](Self::wait) returns them.
///
/// Dropping it does not cancel the operation, since the other members count on this one.
#[must_use = "the operands come back, and errors show, only through `wait`"]
pub struct Pending<T> {
    /// `Some` until `self` is consumed.
    operands: Arc<Mutex<Option<T>>>,
    outcome: Outcome,
}

/// The operation's hold on the operands of a [`Pending`].
pub(super) struct Loan<T> {
    operands: Arc<Mutex<Option<T>>>,
    /// The previous operation on them.
    previous: Outcome,
}

impl<T> Pending<T> {
    /// Operands that no operation is using.
    pub(crate) fn ready(operands: T) -> Self {
        Self {
            operands: Arc::new(Mutex::new(Some(operands))),
            outcome: Arc::new(OnceCell::with_value(Ok(()))),
        }
    }

    /// Passes the operands on to a further operation, which will end with `outcome`.
    pub(super) fn lend(self, outcome: &Outcome) -> (Self, Loan<T>) {
        let loan = Loan { operands: Arc::clone(&self.operands), previous: self.outcome };
        (Self { operands: self.operands, outcome: Arc::clone(outcome) }, loan)
    }

    /// Whether the operation has ended, well or badly.
    pub fn is_finished(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Waits for the operation, which has the group's timeout, and returns its operands.
    pub fn wait(self) -> Result<T> {
        let (operands, result) = self.recover();
        result.map(|()| operands)
    }

    /// As [`wait`](Self::wait), but returns the operands of a failed operation too.
    pub fn recover(self) -> (T, Result<()>) {
        let result = self.outcome.wait().clone();
        (self.operands.lock().take().expect("only this call takes the operands"), result)
    }
}

impl<T> Loan<T> {
    /// Runs `work` on the operands, once the previous operation has succeeded.
    pub fn with(self, work: impl FnOnce(&mut T) -> Result<()>) -> Result<()> {
        self.previous.wait().clone()?;
        work(self.operands.lock().as_mut().expect("operands are taken only after their operation"))
    }
}

/// An operation that never uses its operands must still not end before the previous one on them.
impl<T> Drop for Loan<T> {
    fn drop(&mut self) {
        self.previous.wait();
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("outcome", &self.outcome.get()).finish_non_exhaustive()
    }
}

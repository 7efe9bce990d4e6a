//! The operations that a rank has started and that have not ended. It says goodbye only after them.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::client::CoordinatorClient;
use crate::error::{Error, Result};

pub(crate) struct InFlight {
    client: Arc<CoordinatorClient>,
    state: Mutex<State>,
    none_left: Condvar,
}

#[derive(Default)]
struct State {
    operations: usize,
    /// Whether the job had failed by the time that some operation ended.
    any_cut_short: bool,
    postponed: Vec<Postponed>,
}

/// The failure of an operation, which fails the job at its end unless it has been taken by then.
#[derive(Clone)]
pub(crate) struct Postponed(Arc<Mutex<Option<Error>>>);

impl Postponed {
    pub fn take(&self) -> Option<Error> {
        self.0.lock().take()
    }
}

/// One operation, which counts as in flight until this is dropped.
pub(crate) struct InFlightGuard(Arc<InFlight>);

impl InFlight {
    pub(super) fn new(client: Arc<CoordinatorClient>) -> Self {
        Self { client, state: Mutex::default(), none_left: Condvar::new() }
    }

    pub fn begin(self: &Arc<Self>) -> InFlightGuard {
        self.state.lock().operations += 1;
        InFlightGuard(Arc::clone(self))
    }

    /// Waits for all operations, which keep their own deadlines. It returns the job's failure only if
    /// that came before one of them had ended.
    pub(super) fn wait(&self) -> Result<()> {
        let mut state = self.state.lock();
        self.none_left.wait_while(&mut state, |state| state.operations > 0);
        if let Some(cause) = state.postponed.iter().find_map(Postponed::take) {
            return Err(self.client.fail(cause));
        }
        if state.any_cut_short { self.client.check() } else { Ok(()) }
    }
}

impl InFlightGuard {
    /// Keeps a failure of this operation that no caller knows of yet.
    pub fn postpone(&self, cause: Error) -> Postponed {
        let (postponed, mut state) = (Postponed(Arc::new(Some(cause).into())), self.0.state.lock());
        state.postponed.retain(|earlier| earlier.0.lock().is_some());
        state.postponed.push(postponed.clone());
        postponed
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.operations -= 1;
        state.any_cut_short |= self.0.client.check().is_err();
        if state.operations == 0 {
            self.0.none_left.notify_all();
        }
    }
}

//! The first cause of the job's failure, as this rank knows it. Every later call repeats it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use once_cell::sync::OnceCell;

use super::error_file;
use super::store::LauncherStore;
use crate::error::{Error, Result};

pub(super) struct FirstCause {
    rank: usize,
    /// Our own launcher prints the first cause, so that the ranks need not.
    launcher: Option<Arc<LauncherStore>>,
    failure: OnceCell<Failure>,
    /// Whether the process outlives this job, so that neither the error file nor the log is to hear of its failure.
    pub is_expendable: AtomicBool,
}

struct Failure {
    cause: Error,
    reached_launcher: bool,
}

impl FirstCause {
    pub fn new(rank: usize, launcher: Option<Arc<LauncherStore>>) -> Self {
        Self { rank, launcher, failure: OnceCell::new(), is_expendable: false.into() }
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.cause.clone()))
    }

    /// Keeps `cause` unless there is an earlier one, and returns the one that is kept.
    pub fn record(&self, cause: Error) -> Error {
        let failure = self.failure.get_or_init(|| {
            if self.is_expendable.load(Ordering::Relaxed) {
                return Failure { cause, reached_launcher: false };
            }
            // The launcher hears first, so that no consequence of this failure can overtake it.
            let reached_launcher =
                self.launcher.as_ref().is_some_and(|store| store.report_cause(&cause).is_ok());
            error_file::write(&cause);
            tracing::error!(rank = self.rank, %cause, "the job has failed");
            Failure { cause, reached_launcher }
        });
        failure.cause.clone()
    }

    /// As [`record`](Self::record), but tells neither the launcher nor the log.
    pub fn keep_to_itself(&self, cause: Error) {
        self.failure.get_or_init(|| Failure { cause, reached_launcher: false });
    }

    pub fn reached_launcher(&self) -> bool {
        self.failure.get().is_some_and(|failure| failure.reached_launcher)
    }
}

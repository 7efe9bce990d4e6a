//! How a job ended, in the form that `main` returns.

use std::io::{self, Write};
use std::process::{ExitCode, Termination};

use rustix::process::Signal;

use crate::world::error_file;
use crate::{Error, ErrorKind, Result};

/// The status of a run that was pre-empted: that of a process which SIGTERM has ended.
pub(super) const PREEMPTED: u8 = 143;

/// How a job, or this process's part in it, ended.
///
/// Returned from `main`, it prints a failure to stderr as `error: <sentence>`, unless the launcher
/// is about to, and sets the exit status: 0, 1 for a failure, 143 for a run that is
/// [unfinished](crate::checkpoint::Preemption::unfinished), or 128 plus the signal that stopped the
/// job. Any error or message converts into one, for what goes wrong before the launch:
///
/// ```
/// use devicemesh::launch::Exit;
///
/// let exit = Exit::from("--batch must be at least 1");
/// assert_eq!(exit.into_result().unwrap_err().to_string(), "--batch must be at least 1");
/// ```
#[derive(Debug)]
#[must_use = "return this from `main`, or a failed job looks like a success"]
pub struct Exit {
    result: Result<()>,
    status: u8,
    quiet: bool,
    /// What went wrong without failing the job.
    warning: Option<Error>,
}

impl Exit {
    /// Nothing went wrong.
    pub const SUCCESS: Self = Self { result: Ok(()), status: 0, quiet: false, warning: None };

    /// The outcome, for a caller that reports it in its own way.
    pub fn into_result(self) -> Result<()> {
        self.result
    }

    /// The same exit, with the status that a shell gives to a command which `signal` ended.
    pub(super) fn by_signal(self, signal: Signal) -> Self {
        Self { status: 128 + signal.as_raw() as u8, ..self }
    }

    /// The same exit, with the status of a failure whatever the error's kind.
    pub(super) fn with_status_of_failure(self) -> Self {
        Self { status: 1, ..self }
    }

    pub(super) fn with_warning(self, warning: Option<Error>) -> Self {
        Self { warning, ..self }
    }

    pub(super) fn quietly(self) -> Self {
        Self { quiet: true, ..self }
    }
}

/// A failure. One that is not this crate's [`Error`] becomes an [`ErrorKind::Invalid`].
impl<E: Into<Box<dyn std::error::Error>>> From<E> for Exit {
    fn from(error: E) -> Self {
        let error = match error.into().downcast::<Error>() {
            Ok(ours) => *ours,
            Err(other) => Error::new(ErrorKind::Invalid, other),
        };
        let status = if error.kind() == ErrorKind::Preempted { PREEMPTED } else { 1 };
        Self { result: Err(error), status, ..Self::SUCCESS }
    }
}

impl Termination for Exit {
    fn report(self) -> ExitCode {
        // A line is written at once, since other launchers let ranks share a stderr.
        let print = |line: String| _ = io::stderr().write_all(line.as_bytes());
        if let Some(warning) = self.warning {
            print(format!("warning: {warning}\n"));
        }
        if let (Err(error), false) = (self.result, self.quiet) {
            error_file::write(&error);
            print(format!("error: {error}\n"));
        }
        self.status.into()
    }
}

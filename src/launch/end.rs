//! How a process ended, and the words for that.

use std::fmt;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use signal_hook::consts::SIGKILL;

/// How a process ended. Its text completes "rank 3 ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Status(i32),
    Signal(i32),
    /// Someone else reaped it, as the kernel does for a parent that ignores SIGCHLD.
    Unknown,
}

impl End {
    pub const SUCCESS: Self = Self::Status(0);

    /// Waits for the process to end, and leaves it to be reaped.
    pub fn wait_for(pid: Pid) -> Self {
        let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let Ok(Some(status)) = retry_on_intr(|| waitid(WaitId::Pid(pid), unreaped)) else {
            return Self::Unknown;
        };
        (status.exit_status().map(Self::Status))
            .or(status.terminating_signal().map(Self::Signal))
            .unwrap_or(Self::Unknown)
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::Signal(SIGKILL) => f.write_str(
                "was killed by SIGKILL (if nobody sent that, look for the out-of-memory killer in \
                 `dmesg`)",
            ),
            Self::Signal(signal) => write!(f, "was killed by {}", signal_name(signal)),
            Self::Unknown => f.write_str("ended with an unknown status (is SIGCHLD ignored?)"),
        }
    }
}

/// `SIGKILL` for 9.
pub(super) fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), String::from)
}

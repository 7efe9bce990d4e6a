//! One rank's process, together with the children that it starts.

use std::fmt;
use std::io::{self, IsTerminal};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use signal_hook::consts::SIGKILL;

use super::event::{self, Event};
use super::{parent_death, signals};
use crate::error::error;
use crate::{Error, Result};

/// A rank, as the leader of a process group. Dropping it kills the group.
///
/// Only then is the leader reaped. Until that, its id cannot be reused, so a signal to the group
/// never reaches a stranger.
pub(super) struct RankProcess(Child);

impl RankProcess {
    /// Starts `command`, whose end will be sent to `events`.
    pub fn start(
        rank: usize,
        mut command: Command,
        [stdout, stderr]: [OwnedFd; 2],
        events: Sender<Event>,
    ) -> Result<Self> {
        command.process_group(0).stdout(stdout).stderr(stderr);
        if io::stdin().is_terminal() {
            // Outside the foreground group, reading the terminal would suspend the rank.
            command.stdin(Stdio::null());
        }
        parent_death::die_with_parent(&mut command);
        let process = Self(command.spawn().map_err(|cause| cannot_start(&command, &cause))?);

        let pid = Pid::from_child(&process.0);
        event::spawn_source("waiter", move || {
            let _ = events.send(Event::Ended { rank, end: End::wait_for(pid) });
        })?;
        Ok(process)
    }

    pub fn signal(&self, signal: Signal) {
        // Fails only if nobody is left whom we may signal.
        let _ = kill_process_group(Pid::from_child(&self.0), signal);
    }
}

impl Drop for RankProcess {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.0.wait();
    }
}

fn cannot_start(command: &Command, cause: &io::Error) -> Error {
    let program = command.get_program();
    let advice = match cause.kind() {
        io::ErrorKind::NotFound if !program.as_encoded_bytes().contains(&b'/') => {
            "; it is not on PATH, and a program in this folder needs ./ before its name"
        }
        io::ErrorKind::NotFound => "; check the path, and that the program has been built",
        io::ErrorKind::PermissionDenied => "; it must be an executable file",
        _ => "",
    };
    error!(System, "cannot start {program:?}: {cause}{advice}")
}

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

    fn wait_for(pid: Pid) -> Self {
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
            Self::Signal(signal) => write!(f, "was killed by {}", signals::name(signal)),
            Self::Unknown => f.write_str("ended with an unknown status (is SIGCHLD ignored?)"),
        }
    }
}

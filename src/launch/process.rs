//! One rank's process, together with the children that it starts.

use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;

use rustix::process::{Pid, Signal, kill_process_group};

use super::binding::Cpus;
use super::end::End;
use super::event::Event;
use super::parent_death;
use super::threads::spawn_source;
use crate::error::error;
use crate::{Error, Result};

/// A rank, as the leader of a process group. Dropping it kills the group.
///
/// The leader is reaped only then. Until that, its id cannot be reused, so a signal to the group
/// never reaches an unrelated process.
pub(super) struct RankProcess(Child);

impl RankProcess {
    /// Starts `command`, whose end will be sent to `events`. With `cpus` it runs on those alone.
    pub fn start(
        rank: usize,
        mut command: Command,
        cpus: Option<&Cpus>,
        events: Sender<Event>,
    ) -> Result<Self> {
        command.process_group(0);
        if io::stdin().is_terminal() {
            // Outside the foreground group, reading the terminal would suspend the rank.
            command.stdin(Stdio::null());
        }
        parent_death::die_with_parent(&mut command);
        let mut spawn = || command.spawn().map(Self).map_err(|cause| cannot_start(&command, cause));
        let process = match cpus {
            // A process inherits the binding of the thread that starts it.
            Some(cpus) => cpus.bind_during(spawn)??,
            None => spawn()?,
        };

        let pid = Pid::from_child(&process.0);
        spawn_source("waiter", move || {
            let _ = events.send(Event::Ended { rank, end: End::wait_for(pid) });
        })?;
        Ok(process)
    }

    pub fn signal(&self, signal: Signal) {
        // This fails only if the group has no process left that we may signal.
        let _ = kill_process_group(Pid::from_child(&self.0), signal);
    }
}

impl Drop for RankProcess {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.0.wait();
    }
}

fn cannot_start(command: &Command, cause: io::Error) -> Error {
    let program = command.get_program();
    let advice = match cause.kind() {
        io::ErrorKind::NotFound if !program.as_encoded_bytes().contains(&b'/') => {
            "; it is not on PATH, and a program in this folder needs ./ before its name"
        }
        io::ErrorKind::NotFound => "; check the path, and that the program has been built",
        io::ErrorKind::PermissionDenied => "; it must be an executable file",
        _ => return Error::system(format_args!("start {program:?}"), cause),
    };
    error!(System, "cannot start {program:?}: {cause}{advice}")
}

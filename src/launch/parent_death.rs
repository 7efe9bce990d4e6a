//! Ties a rank's life to its launcher's, which cannot clean up after its own SIGKILL.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::Errno;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

/// Has the kernel kill the child when the *thread* that spawns it ends.
pub(super) fn die_with_parent(command: &mut Command) {
    let launcher = getpid();
    let ask_kernel = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // No signal comes for a parent that died before we asked.
        if getppid() == Some(launcher) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: between fork and exec only async-signal-safe code may run. The closure makes two
    // system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(ask_kernel) };
}

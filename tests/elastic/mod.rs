//! Runs that lose replicas.

mod campaign;
mod launching;
mod misuse;
mod programs;
mod trainee;

use std::fs;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::common::process::Background;
use crate::common::{TIMEOUT, device};

const BINARY: &str = env!("CARGO_BIN_EXE_devicemesh");

/// `devicemesh run` with these flags, for so many `ranks`.
fn launcher(mut command: Command, ranks: usize, flags: &str) -> Command {
    command
        .args([BINARY, "run", "--nproc-per-node", &ranks.to_string()])
        .args(flags.split_whitespace());
    let gpus = std::env::var("DEVICEMESH_TEST_GPUS").map_or(ranks, |count| count.parse().unwrap());
    command.args((device() != "cpu" && gpus < ranks).then_some("--share-gpu"));
    command
}

/// It becomes the program that its arguments name.
fn here() -> Command {
    let mut command = Command::new("env");
    command.env("DEVICEMESH_TIMEOUT", TIMEOUT.as_secs().to_string());
    command
}

/// Signals one rank of a `launcher`, as its user would find it.
fn signal_rank(launcher: &Background, [replica, rank]: [usize; 2], signal: Signal) {
    let tasks = fs::read_dir(format!("/proc/{}/task", launcher.pid().as_raw_nonzero())).unwrap();
    let children = tasks
        .map(|task| fs::read_to_string(task.unwrap().path().join("children")).unwrap_or_default());
    let wanted = [format!("DEVICEMESH_REPLICA={replica}"), format!("RANK={rank}")];
    let is_wanted = |pid: &&str| {
        let variables = fs::read_to_string(format!("/proc/{pid}/environ")).unwrap_or_default();
        wanted.iter().all(|one| variables.split('\0').any(|it| it == one))
    };
    let children = String::from_iter(children);
    let pid = children.split_whitespace().find(is_wanted).expect("that rank runs");
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
}

//! However a job is told to stop, it saves, and its status says that it is unfinished.

use std::os::unix::process::CommandExt;

use devicemesh::checkpoint::Checkpoints;
use rustix::process::kill_process_group;
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use super::*;
use crate::common::command::bare;
use crate::common::process::{Background, reserve_port};

/// The `hsdp` example, with more steps than it will ever take.
struct Endless(TempDir);

impl Endless {
    fn new() -> Self {
        Self(tempdir().unwrap())
    }

    fn program(&self, mesh: &str) -> Command {
        let mut command = bare("hsdp");
        command.args(["--device", "cpu", "--batch", "4", "--steps", "1000000", "--mesh", mesh]);
        command.arg("--checkpoint").arg(self.0.path());
        command
    }

    fn launched(&self, flags: &str, mesh: &str) -> Command {
        let (mut command, program) = (launcher(flags), self.program(mesh));
        command.arg(program.get_program()).args(program.get_args());
        command
    }

    /// What is said of the run, given its latest checkpoint, which must be there.
    #[track_caller]
    fn unfinished(&self) -> String {
        let latest = Checkpoints::new(self.0.path()).latest().unwrap().expect("a checkpoint");
        let step: u64 = latest.to_str().unwrap().rsplit('-').next().unwrap().parse().unwrap();
        format!("the run is unfinished: it was pre-empted after step {step}\n")
    }
}

#[test]
fn sigterm_to_a_pipeline_saves() {
    for mesh in ["1", "2"] {
        let run = Endless::new();
        let mut job = Running::start(run.program(mesh).process_group(0));
        job.read_lines(1);
        let group = Pid::from_child(&job.child);
        let mut reader = Command::new("cat");
        reader.stdin(job.stdout.take().unwrap().into_inner()).stdout(Stdio::null());
        let mut cat = reader.process_group(group.as_raw_pid()).spawn().unwrap();
        drop(reader);
        kill_process_group(group, Signal::TERM).unwrap();
        cat.wait().unwrap();
        let ended = job.wait();
        let said = format!("error: the job was stopped by SIGTERM; {}", run.unfinished());
        assert_eq!(ended, (Some(143), said));
    }
}

#[test]
fn a_rank_may_print_for_as_long_as_it_ends_whether_the_signal_or_the_reader_s_end_is_first() {
    for reader_first in [false, true] {
        let folder = tempdir().unwrap();
        let script = "set -e; trap 'touch heard' TERM; echo up; until [ -e closed ]; do sleep 0.02 || :; done
                      echo more; until [ -e go ]; do sleep 0.02 || :; done; seq 100000; touch saved";
        let mut running = Running::start(job("", script).current_dir(&folder));
        let has = |name| folder.path().join(name).exists();
        let touch = |name| fs::write(folder.path().join(name), "").unwrap();
        running.read_lines(1);
        if !reader_first {
            running.signal(Signal::TERM);
            eventually("the rank has the signal", || has("heard"));
        }
        running.stdout = None;
        touch("closed");
        eventually("the rank has a signal", || has("heard"));
        running.signal(Signal::TERM);
        touch("go");
        assert_eq!((running.wait().0, has("saved")), (Some(143), true));
    }
}

#[test]
fn a_job_that_loses_its_output_saves() {
    let run = Endless::new();
    let mut job = Running::start(&mut run.program("2"));
    job.read_lines(1);
    job.stdout = None;
    let ended = job.wait();
    let cause = "the job was stopped, as its output was closed";
    assert_eq!(ended, (Some(141), format!("error: {cause}; {}", run.unfinished())));

    let (endless, full) = (Endless::new(), fs::File::options().write(true).open("/dev/full"));
    let ended = super::run(endless.program("2").stdout(full.unwrap()));
    ended.assert_error("cannot write to stdout: No space left");
    ended.assert_error(&endless.unfinished());
}

#[test]
fn so_does_one_whose_other_host_loses_its_output() {
    let (run, (_held, port)) = (Endless::new(), reserve_port());
    let start = |node| {
        let flags = format!("--nnodes 2 --node-rank {node} --master-port {port}");
        Running::start(run.launched(&flags, "2").env("DEVICEMESH_HOST", format!("h{node}")))
    };
    let [mut first, mut second] = [0, 1].map(start);
    first.read_lines(1);
    first.stdout = None;
    assert_eq!(first.wait().0, Some(141));
    let cause = "on host h0, the job was stopped, as its output was closed";
    assert_eq!(second.wait(), (Some(1), format!("error: {cause}; {}", run.unfinished())));
}

/// Under other launchers, a rank writes to the pipe itself.
#[test]
fn a_rank_with_no_launcher_outlives_its_reader_and_says_143() {
    let (run, errors) = (Endless::new(), tempdir().unwrap());
    let (mut program, file) = (run.program("1"), errors.path().join("error.json"));
    program.envs([("RANK", "0"), ("WORLD_SIZE", "1")]).env("TORCHELASTIC_ERROR_FILE", &file);
    let mut rank = Running::start(&mut program);
    rank.read_lines(1);
    rank.stdout = None;
    rank.signal(Signal::TERM);
    let ended = rank.wait();
    assert_eq!(ended, (Some(143), format!("error: {}", run.unfinished())));
    let written: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    assert_eq!(written["message"]["message"], run.unfinished().trim());
}

#[test]
fn every_handled_signal_but_ctrl_c_saves() {
    for (flags, signal, name) in [
        ("", Signal::QUIT, "SIGQUIT"),
        ("", Signal::HUP, "SIGHUP"),
        ("--signals-to-handle SIGINT,SIGUSR1", Signal::USR1, "SIGUSR1"),
        ("", Signal::INT, "SIGINT"),
    ] {
        let run = Endless::new();
        let mut job =
            Running::start(&mut run.launched(&format!("--nproc-per-node 2 {flags}"), "2"));
        job.read_lines(1);
        job.signal(signal);
        let ended = job.wait();
        let rest =
            if signal == Signal::INT { "\n".into() } else { format!("; {}", run.unfinished()) };
        let said = format!("error: the job was stopped by {name}{rest}");
        assert_eq!(ended, (Some(128 + signal.as_raw()), said));
    }
}

#[test]
fn a_signal_to_one_rank_is_followed_by_a_restart_or_by_143() {
    let run = Endless::new();
    let job = Background::start(&mut run.launched("--nproc-per-node 2 --max-restarts 1", "2"));
    job.await_words("step 1 ", 1);
    kill_process(job.children()[1], Signal::TERM).unwrap();
    job.await_words("resumed from", 1);
    let first = run.unfinished();
    kill_process(job.children()[0], Signal::TERM).unwrap();
    let ended = job.finish();
    assert_eq!(ended.stderr, format!("restart 1 of 1: {first}error: {}", run.unfinished()));
    assert_eq!(ended.status, Some(143));
}

#[test]
fn the_shutdown_timeout_replaces_the_five_seconds() {
    let script = "trap '' TERM; echo up; sleep 2; echo late";
    let mut running = Running::start(&mut job("--shutdown-timeout 0", script));
    running.read_lines(1);
    running.signal(Signal::TERM);
    assert_eq!((running.wait().0, running.read_lines(1)), (Some(143), String::new()));
}

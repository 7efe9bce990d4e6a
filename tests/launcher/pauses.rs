//! A reader that pauses and a job that is suspended are no rank's fault.

use std::io::Write;
use std::thread;

use devicemesh::{Group, World};

use super::*;
use crate::common::process::{Background, reserve_port};
use crate::common::{Outcome, rerun};

const LINE: [u8; 1024] = {
    let mut line = [b'x'; 1024];
    line[1023] = b'\n';
    line
};

/// Rank 0 prints so many MiB while rank 1 waits for it. Each then leaves a file.
fn print_and_meet(world: &World, mib: usize) -> Outcome {
    let group = Group::new(world, "cpu", 0..2)?;
    if world.rank() == 0 {
        (0..mib).try_for_each(|_| std::io::stdout().write_all(&LINE.repeat(1024)))?;
    }
    group.barrier()?;
    Ok(fs::write(format!("met-{}", world.rank()), "")?)
}

/// The bytes of `x` lines that come out, and stderr, if stdout is read only after the ranks have met.
fn with_a_paused_reader(rank: &[&str]) -> (usize, String) {
    let folder = tempfile::tempdir().unwrap();
    let mut job = launcher("--nproc-per-node 2 env");
    let mut job =
        Running::start(job.args(rank).env("DEVICEMESH_TIMEOUT", "8").current_dir(&folder));
    eventually("the ranks have met", || folder.path().join("met-1").exists());
    let mut stdout = String::new();
    job.stdout.take().unwrap().read_to_string(&mut stdout).unwrap();
    let (status, stderr) = job.wait();
    assert_eq!(status, Some(0), "{stderr}");
    (stdout.lines().filter(|line| line.ends_with("xxxx")).count() * LINE.len(), stderr)
}

#[test]
fn a_paused_reader_holds_up_no_rank_and_loses_nothing() {
    let outcome = rerun(with_a_paused_reader, |world| print_and_meet(world, 4));
    assert_eq!(outcome, (4 << 20, String::new()));
}

#[test]
fn what_the_backlog_has_no_room_for_is_dropped_and_counted() {
    let (shown, stderr) = rerun(with_a_paused_reader, |world| print_and_meet(world, 40));
    let note = " bytes of the ranks' output were dropped, as nobody read them";
    let count = |line: &str| line.strip_prefix("warning: ")?.strip_suffix(note)?.parse().ok();
    let dropped: usize = stderr.lines().map(|line| count(line).unwrap_or(0)).sum();
    assert!(shown > 30 << 20 && dropped > 0, "{shown} {stderr}");
    // The test runner's own lines may be among those that were dropped.
    assert_eq!((shown + dropped) / LINE.len(), 40 << 10);
}

fn is_stopped(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap().contains(") T ")
}

#[test]
fn ctrl_z_suspends_the_ranks_too() {
    let job = Background::start(&mut job("--nproc-per-node 2", "echo up; exec sleep 60"));
    job.await_words("up", 2);
    job.signal(Signal::TSTP);
    eventually("all are suspended", || {
        job.children().into_iter().chain([job.pid()]).all(is_stopped)
    });
    job.signal(Signal::CONT);
    eventually("all go on", || !job.children().into_iter().any(is_stopped));
    job.signal(Signal::TERM);
    assert_eq!(job.finish().status, Some(143));
}

/// Stops the launchers and their ranks for longer than the timeouts of these tests. The first
/// launcher goes on before the others, and so finds that it has not heard of them.
fn suspend(launchers: &[Background]) {
    let all =
        Vec::from_iter(launchers.iter().flat_map(|it| [vec![it.pid()], it.children()].concat()));
    all.iter().for_each(|&pid| kill_process(pid, Signal::STOP).unwrap());
    sleep(Duration::from_secs(4));
    for &pid in &all {
        kill_process(pid, Signal::CONT).unwrap();
        sleep(Duration::from_millis(150));
    }
}

#[test]
fn time_in_which_the_job_stood_still_counts_for_no_deadline_of_a_launcher() {
    let folder = tempfile::tempdir().unwrap();
    let node = |port, node, script| {
        let flags = format!("--nnodes 2 --node-rank {node} --master-port {port}");
        Background::start(job(&flags, script).env("DEVICEMESH_TIMEOUT", "3").current_dir(&folder))
    };
    let go = |name| fs::write(folder.path().join(name), "").unwrap();
    let succeed = |launchers: [Background; 2]| launchers.map(|it| it.finish().lines().len());
    thread::scope(|scope| {
        scope.spawn(|| {
            let (_held, port) = reserve_port();
            let script = "echo up; until [ -e running ]; do sleep 0.02; done";
            let launchers = [0, 1].map(|number| node(port, number, script));
            launchers.iter().for_each(|it| it.await_words("up", 1));
            suspend(&launchers);
            go("running");
            assert_eq!(succeed(launchers), [1, 1]);
        });
        scope.spawn(|| {
            let (_held, port) = reserve_port();
            let waiting = [node(port, 0, "echo")];
            eventually("it listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
            suspend(&waiting);
            let [first] = waiting;
            assert_eq!(succeed([first, node(port, 1, "echo")]), [1, 1]);
        });
        let script = "trap 'echo heard' TERM; echo up; until [ -e ending ]; do sleep 0.02; done; echo tidied";
        let ending = [Background::start(job("--shutdown-timeout 3", script).current_dir(&folder))];
        ending[0].await_words("up", 1);
        ending[0].signal(Signal::TERM);
        ending[0].await_words("heard", 1);
        suspend(&ending);
        go("ending");
        assert_eq!(ending.map(|it| it.finish().stdout), ["up\nheard\ntidied\n"]);
    });
}

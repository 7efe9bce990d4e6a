//! Starting replicas, starting them again, and the ways in which a run cannot go on.

use std::process::Command;

use devicemesh::checkpoint::Checkpoints;
use rustix::process::Signal;

use super::trainee::{Folder, undisturbed};
use super::{BINARY, here, launcher};
use crate::cluster::hosts::{Hosts, followed_by, succeed};
use crate::common::command::run;
use crate::common::process::{Background, eventually, reserve_port};

fn start(mut launcher: Command, folder: &Folder, quirks: &str) -> Background {
    Background::start(followed_by(&mut launcher, &folder.program(quirks)))
}

fn await_members(folder: &Folder, replica: usize, members: usize) {
    let now = folder.status(replica).step;
    eventually("so many replicas train", || {
        folder.status(replica).step > now + 3 && folder.status(replica).members == members
    });
}

fn saved_step(folder: &Folder) -> Option<u64> {
    let latest = Checkpoints::new(folder.path("checkpoints")).latest().unwrap()?;
    latest.file_name()?.to_str()?.split('-').nth(1)?.parse().ok()
}

/// A coordinator, and replicas of one rank that share nothing but its address.
struct Separate {
    coordinator: Background,
    address: String,
}

impl Separate {
    fn new(flags: &str) -> Self {
        let (_reserved, port) = reserve_port();
        let (address, mut command) = (format!("127.0.0.1:{port}"), here());
        command.args([BINARY, "coordinator", "--listen", &address]).args(flags.split(' '));
        let coordinator = Background::start(
            command.env("DEVICEMESH_TOKEN", "secret").env("DEVICEMESH_REPLICA_TIMEOUT", "1"),
        );
        coordinator.await_words("listening on", 1);
        Self { coordinator, address }
    }

    fn replica(&self, number: usize, ranks: usize) -> Command {
        let mut command = launcher(here(), ranks, "");
        command.env("DEVICEMESH_COORDINATOR", &self.address).env("DEVICEMESH_TOKEN", "secret");
        command.env("DEVICEMESH_REPLICA", number.to_string());
        command
    }
}

#[test]
fn a_replica_that_does_not_fit_is_turned_away_and_the_run_goes_on() {
    let (folder, run) = (Folder::new(), Separate::new("--replicas 2"));
    let first = start(run.replica(0, 1), &folder, "");
    await_members(&folder, 0, 1);
    let refused =
        |command, quirks, words| start(command, &folder, quirks).finish().assert_error(words);
    let mut stranger = run.replica(1, 1);
    stranger.env("DEVICEMESH_TOKEN", "another");
    refused(stranger, "", "has another DEVICEMESH_TOKEN");
    refused(
        run.replica(1, 2),
        "",
        "replica 1 is turned away: it has 2 ranks, and the other replicas have 1",
    );
    refused(run.replica(1, 1), "wide", "but the run has weights and");
    refused(run.replica(1, 1), "rate", "differs from");

    let second = start(run.replica(1, 1), &folder, "");
    await_members(&folder, 0, 2);
    refused(run.replica(2, 1), "", "the run has all its 2 replicas already");
    folder.stop();
    succeed([first, second, run.coordinator].into());
    let ending = folder.ending(0);
    assert_eq!(ending, folder.ending(1));
    assert!((ending.loss - undisturbed(ending.steps).loss).abs() < 1e-4);
}

#[test]
fn with_too_few_replicas_the_run_saves_and_waits_up_to_its_deadline() {
    let (folder, run) = (Folder::new(), Separate::new("--replicas 2 --min-replicas 2"));
    let mut impatient = run.replica(0, 1);
    impatient.env("DEVICEMESH_TIMEOUT", "6");
    let first = start(impatient, &folder, "");
    for round in 1..=2 {
        let _second = start(run.replica(1, 1), &folder, "");
        await_members(&folder, 0, 2);
        folder.signal([1, 0], Signal::KILL);
        run.coordinator.await_words("the run waits, since 1 of its 2 replicas are too few", round);
        eventually("the run has saved", || saved_step(&folder) == Some(folder.status(0).step));
    }
    first
        .finish()
        .assert_error("waited 6s for enough replicas; the last news was that the run waits");
    run.coordinator.finish().assert_error("no replica is left that has the run's state");
}

#[test]
fn half_of_the_replicas_cannot_go_on_with_a_new_coordinator() {
    let (folder, run) = (Folder::new(), Separate::new("--replicas 2"));
    let replicas = [0, 1].map(|number| start(run.replica(number, 1), &folder, ""));
    await_members(&folder, 1, 2);
    drop(run.coordinator);
    folder.signal([0, 0], Signal::STOP);
    let mut command = here();
    command.args([BINARY, "coordinator", "--replicas", "2", "--listen", &run.address]);
    let again = Background::start(
        command.env("DEVICEMESH_TOKEN", "secret").env("DEVICEMESH_REPLICA_TIMEOUT", "1"),
    );
    again.await_words("the run waits for a majority", 1);
    assert!(!again.so_far().stderr.contains(" had "), "{:?}", again.so_far());
    folder.signal([0, 0], Signal::CONT);
    await_members(&folder, 1, 2);
    folder.stop();
    succeed(replicas.into());
    assert_eq!(folder.ending(0), folder.ending(1));
}

#[test]
fn a_pre_empted_replica_leaves_and_a_pre_empted_job_saves_and_resumes() {
    let folder = Folder::new();
    let job = start(launcher(here(), 2, "--replicas-per-node 2"), &folder, "");
    await_members(&folder, 1, 2);
    folder.signal([0, 0], Signal::TERM);
    job.await_words("replica 0 starts again: the run is unfinished", 1);
    job.await_words("replica 0 came back", 1);
    job.signal(Signal::TERM);
    let ended = job.finish();
    let step = saved_step(&folder).unwrap();
    assert_eq!(ended.status, Some(143), "{ended:?}");
    assert_eq!(step, folder.status(0).step.max(folder.status(1).step), "{ended:?}");

    folder.stop();
    start(launcher(here(), 2, "--replicas-per-node 2"), &folder, "").finish().lines();
    assert_eq!(folder.ending(1).ledger, undisturbed(step + 1).ledger);
}

#[test]
fn a_run_whose_replicas_all_die_ends_and_says_so() {
    let folder = Folder::new();
    let job = start(launcher(here(), 2, "--replicas-per-node 2"), &folder, "");
    await_members(&folder, 1, 2);
    [Signal::STOP, Signal::KILL]
        .iter()
        .for_each(|&signal| (0..2).for_each(|replica| folder.signal([replica, 0], signal)));
    let ended = job.finish();
    ended.assert_error("no replica is left that has the run's state");
    assert!(ended.stderr.contains("error: rank 0 was killed by SIGKILL"), "{ended:?}");
}

#[test]
fn a_replica_that_keeps_dying_is_started_again_with_growing_pauses_up_to_the_limit() {
    let script = "test $DEVICEMESH_REPLICA.$RANK.$LOCAL_RANK.$WORLD_SIZE = 1.1.3.2 && kill -9 $$; test $DEVICEMESH_REPLICA = 1 || exec sleep 60";
    let job = Background::start(
        launcher(here(), 4, "--replicas-per-node 2 --max-restarts 3").args(["sh", "-c", script]),
    );
    job.await_words("given up", 1);
    let news = job.so_far().stderr;
    let news =
        Vec::from_iter(news.lines().map(|line| line.split_once(": rank 1 was killed").unwrap().0));
    let again =
        ["", " in 250ms", " in 500ms"].map(|pause| format!("replica 1 starts again{pause}"));
    assert_eq!(
        news,
        [&again[..], &["replica 1 is given up after 3 restarts in a row".into()]].concat()
    );
}

#[test]
fn a_program_that_fails_before_the_first_step_is_not_started_again() {
    let ended = run(launcher(here(), 3, "--replicas-per-node 3").args(["sh", "-c", "exit 3"]));
    assert_eq!(ended.stderr, "error: rank 0 exited with status 3\n");
}

#[test]
fn flags_that_make_no_run_are_refused() {
    for (flags, words) in [
        ("--replicas-per-node 3", "4 ranks cannot be 3 equal replicas"),
        ("--replicas-per-node 0", "4 ranks cannot be 0 equal replicas"),
        ("--replicas-per-node 2 --min-replicas 3", "must be from 1 to the run's 2 replicas, not 3"),
        ("--min-replicas 1", "--min-replicas is for an elastic job"),
        ("--nnodes 3:2", "MIN from 1 to MAX"),
        ("--nnodes 1:2", "set one DEVICEMESH_TOKEN on all hosts, or at least --rdzv-id"),
    ] {
        run(launcher(here(), 4, flags).arg("true")).assert_error(words);
    }
    let coordinator = |listen| {
        run(here()
            .args([BINARY, "coordinator", "--replicas", "2", "--listen", listen])
            .env_remove("DEVICEMESH_TOKEN"))
    };
    coordinator("127.0.0.1:0").assert_error("needs a DEVICEMESH_TOKEN");
    coordinator("127.0.0.1").assert_error("it must be HOST:PORT");
}

#[test]
fn a_host_joins_a_running_job_which_outlives_that_host() {
    let folder = Folder::new();
    let Some(hosts) = Hosts::new(3) else { return };
    let on = |host| {
        let mut command = launcher(
            hosts.on(host),
            2,
            "--nnodes 1:3 --rdzv-backend c10d --rdzv-endpoint a --rdzv-id 7",
        );
        command.env("DEVICEMESH_REPLICA", host.to_string()).env("DEVICEMESH_REPLICA_TIMEOUT", "1");
        start(command, &folder, "")
    };
    let (first, second) = (on(0), on(1));
    await_members(&folder, 0, 2);
    let third = on(2);
    await_members(&folder, 0, 3);
    drop(second);
    await_members(&folder, 0, 2);
    first.await_words("replica 1 on host b left after step", 1);
    folder.stop();
    succeed([first, third].into());
    let ending = folder.ending(2);
    assert_eq!((&ending, &ending.ledger), (&folder.ending(0), &undisturbed(ending.steps).ledger));
}

#[test]
fn on_one_host_all_listen_on_loopback() {
    let folder = Folder::new();
    let Some(hosts) = Hosts::new(1) else { return };
    let _job = start(
        launcher(hosts.on(0), 4, "--replicas-per-node 2 --master-addr 10.0.0.1"),
        &folder,
        "",
    );
    await_members(&folder, 0, 2);
    let listeners = hosts.listeners(0);
    assert!(
        listeners.len() > 4 && listeners.iter().all(|it| it.starts_with("127.")),
        "{listeners:?}"
    );
}

#[test]
fn a_replica_that_ends_well_before_the_run_does_ends_no_other() {
    let script = "test $DEVICEMESH_REPLICA = 0 || { sleep 5.5; kill -9 $$; }";
    let ended =
        run(launcher(here(), 2, "--replicas-per-node 2 --max-restarts 0")
            .args(["sh", "-c", script]));
    ended.assert_error("error: rank 0 was killed by SIGKILL");
    assert!(ended.stderr.starts_with("replica 1 is given up after 0 restarts"), "{ended:?}");
}

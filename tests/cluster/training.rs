//! The examples end with the same bits, wherever their ranks are and whatever befalls them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use devicemesh::checkpoint::Checkpoints;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rustix::process::{Signal, kill_process};
use tempfile::{TempDir, tempdir};

use crate::cluster::hosts::{Hosts, command, succeed};
use crate::common::command::{bare, run};
use crate::common::process::{Background, eventually};

struct Training {
    command: Command,
    folder: TempDir,
}

impl Training {
    fn new(example: &str, flags: &str) -> Self {
        let (mut command, folder) = (bare(example), tempdir().unwrap());
        command.args(["--device", "cpu", "--batch", "16", "--checkpoint"]).arg(folder.path());
        command.args(flags.split(' '));
        Self { command, folder }
    }

    fn weights(&self) -> BTreeMap<OsString, Vec<u8>> {
        let latest = Checkpoints::new(self.folder.path()).latest().unwrap().unwrap();
        let files = fs::read_dir(latest).unwrap().map(|entry| entry.unwrap().path());
        let files = files.filter(|path| path.extension().is_some_and(|it| it == "safetensors"));
        let weights = BTreeMap::from_iter(
            files.map(|path| (path.file_name().unwrap().into(), fs::read(path).unwrap())),
        );
        assert!(!weights.is_empty());
        weights
    }

    #[track_caller]
    fn assert_as_on_one_host(&self, example: &str, flags: &str) {
        let mut undisturbed = Self::new(example, flags);
        run(&mut undisturbed.command).lines();
        assert!(self.weights() == undisturbed.weights(), "{example} {flags}");
    }
}

#[test]
fn two_hosts_give_the_bits_of_one_by_ipv4_and_ipv6() {
    let Some(hosts) = Hosts::new(2) else { return };
    for (example, flags, address) in [
        ("hsdp", "--steps 6 --mesh 2x4", "a"),
        ("hsdp", "--steps 6 --mesh 1x8 --bf16", "fd00::1"),
        ("ddp", "--steps 6 --mesh 8", "10.0.0.1"),
    ] {
        let training = Training::new(example, flags);
        let launchers =
            hosts.launch(&format!("--nproc-per-node 4 --master-addr {address}"), &training.command);
        assert_eq!(succeed(launchers).stderr, "");
        training.assert_as_on_one_host(example, flags);
    }
}

#[test]
fn shards_across_hosts_with_replicas_inside_them_earn_a_warning() {
    let Some(hosts) = Hosts::new(2) else { return };
    let training = Training::new("hsdp", "--steps 1 --mesh 2x2");
    let said = succeed(hosts.by_hand(&[0, 1, 0, 1], &training.command)).stderr;
    assert_eq!(said.matches("this mesh shards across hosts").count(), 1, "{said}");
}

#[test]
fn ten_random_kills_change_no_bit() {
    let Some(hosts) = Hosts::new(2) else { return };
    let (flags, mut chance) = ("--mesh 2x2 --steps 200", Xoshiro256PlusPlus::seed_from_u64(1));
    let training = Training::new("hsdp", &format!("{flags} --save-every 3"));
    let launchers = hosts.launch("--nproc-per-node 2 --max-restarts 10", &training.command);
    for restart in 1..=10 {
        eventually("all ranks run", || launchers.iter().all(|it| it.children().len() == 2));
        // The others come during start-up.
        if restart % 5 != 2 {
            launchers[0]
                .await_words("saved", launchers[0].so_far().stdout.matches("saved").count() + 1);
        }
        thread::sleep(Duration::from_millis(chance.random_range(0..30)));
        let ranks = Vec::from_iter(launchers.iter().flat_map(Background::children));
        kill_process(*ranks.choose(&mut chance).unwrap(), Signal::KILL).unwrap();
        launchers.iter().for_each(|it| it.await_words(&format!("restart {restart} of 10: "), 1));
    }
    // Each wait has its own deadline, and on a busy machine the rest of the run takes longer than one.
    for line in ["step 80 ", "step 140 "] {
        launchers[0].await_words(line, 1);
    }
    assert_eq!(succeed(launchers).stderr.matches("killed by SIGKILL").count(), 20);
    training.assert_as_on_one_host("hsdp", flags);
}

#[test]
fn sigterm_on_one_host_has_all_save_one_step_and_leave() {
    let Some(hosts) = Hosts::new(2) else { return };
    let training = Training::new("hsdp", "--mesh 2x2 --steps 1000000");
    let launchers = hosts.launch("--nproc-per-node 2 --max-restarts 1", &training.command);
    launchers[0].await_words("step 1 ", 1);
    launchers[1].signal(Signal::TERM);
    for (launcher, place) in launchers.into_iter().zip([" on host b", ""]) {
        let ended = launcher.finish();
        let said = format!("error: the job was stopped by SIGTERM{place}; the run is unfinished");
        assert!(ended.stderr.starts_with(&said) && ended.stderr.lines().count() == 1, "{ended:?}");
        assert_eq!(ended.status, Some(143));
    }
    let latest = Checkpoints::new(training.folder.path()).latest().unwrap().unwrap();
    let step = latest.to_str().unwrap().rsplit('-').next().unwrap();
    training.assert_as_on_one_host("hsdp", &format!("--mesh 2x2 --steps {step}"));
}

#[test]
fn sigterm_to_one_rank_does_the_same_with_no_launcher() {
    let Some(hosts) = Hosts::new(2) else { return };
    let training = Training::new("ddp", "--mesh 4 --steps 1000000");
    let ranks = hosts.by_hand(&[0, 1, 1, 1], &training.command);
    ranks[0].await_words("step 1 ", 1);
    ranks[2].signal(Signal::TERM);
    let ends = Vec::from_iter(ranks.into_iter().map(Background::finish));
    assert!(ends.iter().all(|end| end.status == Some(143)), "{ends:#?}");
    assert_eq!(ends.iter().map(|end| end.stdout.matches("saved").count()).sum::<usize>(), 1);
}

#[test]
fn a_wrapper_that_sigterm_ends_is_not_taken_for_a_save() {
    let Training { command: program, folder: _kept } =
        Training::new("hsdp", "--mesh 1 --steps 1000000");
    let mut launcher = command([crate::cluster::BINARY, "run", "sh", "-c", "\"$@\"; true", "sh"]);
    let job = Background::start(launcher.arg(program.get_program()).args(program.get_args()));
    job.await_words("step 1 ", 1);
    job.signal(Signal::TERM);
    assert!(job.finish().stderr.ends_with("SIGTERM, and then rank 0 was killed by SIGTERM\n"));
}

#[test]
fn a_save_that_fails_after_sigterm_is_not_passed_over() {
    let mut training = Training::new("hsdp", "--mesh 2 --steps 1000000");
    let job = Background::start(&mut training.command);
    job.await_words("step 1 ", 1);
    fs::create_dir(training.folder.path().join("step-99999999")).unwrap();
    job.signal(Signal::TERM);
    let said = job.finish().stderr;
    assert!(said.contains("SIGTERM, and then on rank 0, cannot save step"), "{said}");
}

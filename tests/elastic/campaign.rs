//! Seeded faults, one after the other, in a run of 3 replicas of 2 ranks.
//!
//! `DEVICEMESH_TEST_SEED` picks other moments, and `DEVICEMESH_TEST_FAULT` the kinds that have it in their name.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use devicemesh::checkpoint::Checkpoints;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;

use super::trainee::{Folder, Moment, Trap, undisturbed};
use super::{BINARY, here, launcher};
use crate::cluster::hosts::{Hosts, followed_by};
use crate::common::command::run;
use crate::common::process::{Background, reserve_port};
use crate::common::{TIMEOUT, cases, device};

const REPLICAS: usize = 3;
const RANKS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill(Moment),
    KillAnywhere,
    KillSource,
    KillTwo,
    Freeze,
    /// The leader wakes while the next one makes its save.
    FreezeInSave,
    RestartCoordinator,
    /// A replica loses its network.
    Cut,
    /// Two replicas lose each other, and both still reach the coordinator.
    CutBetween,
}

const ON_ONE_HOST: [Fault; 10] = [
    Fault::Kill(Moment::Sum),
    Fault::Kill(Moment::Vote),
    Fault::Kill(Moment::Healing),
    Fault::Kill(Moment::Save),
    Fault::KillAnywhere,
    Fault::KillSource,
    Fault::KillTwo,
    Fault::Freeze,
    Fault::FreezeInSave,
    Fault::RestartCoordinator,
];

struct Campaign {
    folder: Folder,
    /// The coordinator has the first, and each replica one of the others.
    hosts: Option<Hosts>,
    address: String,
    coordinator: Option<Background>,
    launchers: Vec<Background>,
    random: Xoshiro256PlusPlus,
}

impl Campaign {
    fn on(&self, host: usize) -> Command {
        let mut command = self.hosts.as_ref().map_or_else(here, |hosts| hosts.on(host));
        command.env("DEVICEMESH_TOKEN", "secret").env("DEVICEMESH_COORDINATOR", &self.address);
        command.env("DEVICEMESH_REPLICA_TIMEOUT", "1");
        command
    }

    fn start_coordinator(&mut self) {
        self.coordinator = None;
        let flags = ["coordinator", "--replicas", "3", "--listen", &self.address];
        self.coordinator = Some(Background::start(self.on(0).arg(BINARY).args(flags)));
    }

    fn start_replicas(&mut self, quirks: &str) {
        let (program, per_host) =
            (self.folder.program(quirks), if self.hosts.is_some() { 1 } else { REPLICAS });
        for host in 0..REPLICAS / per_host {
            let mut command = launcher(
                self.on(host + 1),
                per_host * RANKS,
                &format!("--replicas-per-node {per_host}"),
            );
            command.envs((per_host == 1).then(|| ("DEVICEMESH_REPLICA", host.to_string())));
            self.launchers.push(Background::start(followed_by(&mut command, &program)));
        }
    }

    fn news(&self) -> String {
        self.coordinator.as_ref().unwrap().so_far().stderr
    }

    /// It gives up long before the ranks would.
    #[track_caller]
    fn until(&self, what: &str, holds: impl Fn() -> bool) {
        let start = Instant::now();
        while !holds() {
            if start.elapsed() > TIMEOUT * 2 / 3 {
                let errors =
                    Vec::from_iter(self.launchers.iter().map(|it| tail(&it.so_far().stderr)));
                let ranks = String::from_iter(
                    (1..=self.launchers.len())
                        .map(|host| run(self.on(host).args([BINARY, "doctor", "--job"])).stdout),
                );
                let (step, news) = (self.step(), tail(&self.news()));
                panic!(
                    "after step {step}, gave up waiting until {what}:\n{news}\n{}\n{ranks}",
                    errors.join("\n")
                );
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn step(&self) -> u64 {
        (0..REPLICAS).map(|replica| self.folder.status(replica).step).max().unwrap()
    }

    #[track_caller]
    fn await_steps(&self, members: usize) {
        let now = self.step();
        let has_stepped = |&replica: &usize| {
            let status = self.folder.status(replica);
            status.step > now + 2 && status.members == members
        };
        self.until(&format!("{members} replicas train"), || {
            (0..REPLICAS).filter(has_stepped).count() >= members
        });
    }

    fn ip(&self, replica: usize, words: &str) {
        run(self.on(replica + 1).arg("ip").args(words.split(' '))).lines();
    }

    fn inflict(&mut self, fault: Fault) {
        let (replica, rank) =
            (self.random.random_range(0..REPLICAS), self.random.random_range(0..RANKS));
        let other = (replica + self.random.random_range(1..REPLICAS)) % REPLICAS;
        let delay = Duration::from_micros(self.random.random_range(0..2000));
        let known = self.news().len();
        let await_departures = |count| {
            self.until("a replica leaves", || {
                self.news()[known..].matches(" left after step").count() >= count
            })
        };
        match fault {
            Fault::Kill(moment) => {
                // Only the leader saves.
                let replicas =
                    if moment == Moment::Save { (0..REPLICAS).collect() } else { vec![replica] };
                self.folder.set(&Trap {
                    moment,
                    replicas,
                    rank,
                    freezes: false,
                    delay: if moment == Moment::Vote { delay / 4 } else { delay },
                });
                if moment == Moment::Healing {
                    self.folder.signal([replica, rank], Signal::KILL);
                }
                self.until("the trap springs", || !self.folder.has_trap());
                await_departures(if moment == Moment::Healing { 2 } else { 1 });
            }
            Fault::KillAnywhere | Fault::KillTwo => {
                thread::sleep(3 * delay);
                let victims = &[replica, other][..if fault == Fault::KillTwo { 2 } else { 1 }];
                victims.iter().for_each(|&victim| self.folder.signal([victim, rank], Signal::KILL));
                await_departures(victims.len());
            }
            Fault::KillSource => {
                const WORDS: &str = "state from replica ";
                self.folder.signal([replica, rank], Signal::KILL);
                let source = || self.news()[known..].split_once(WORDS)?.1.get(..1)?.parse().ok();
                self.until("healing begins", || source().is_some());
                thread::sleep(delay);
                self.folder.signal([source().unwrap(), rank], Signal::KILL);
                await_departures(2);
            }
            Fault::Freeze => {
                self.folder.signal([replica, rank], Signal::STOP);
                self.await_steps(REPLICAS - 1);
                self.folder.signal([replica, rank], Signal::CONT);
            }
            Fault::FreezeInSave => {
                self.folder.set(&Trap {
                    moment: Moment::Save,
                    replicas: (0..REPLICAS).collect(),
                    rank,
                    freezes: true,
                    delay,
                });
                await_departures(1);
                thread::sleep(delay);
                (0..REPLICAS).for_each(|replica| self.folder.signal([replica, rank], Signal::CONT));
            }
            Fault::RestartCoordinator => self.start_coordinator(),
            Fault::Cut => {
                self.ip(replica, "link set eth0 down");
                self.await_steps(REPLICAS - 1);
                self.ip(replica, "link set eth0 up");
            }
            Fault::CutBetween => {
                let route = format!("blackhole 10.0.0.{}", other + 2);
                self.ip(replica, &format!("route add {route}"));
                await_departures(1);
                self.ip(replica, &format!("route del {route}"));
            }
        }
    }

    fn run(mut self, quirks: &str, kinds: &[Fault], count: usize) {
        self.start_coordinator();
        self.start_replicas(quirks);
        self.await_steps(REPLICAS);
        let mut faults = Vec::from_iter(kinds.iter().copied().cycle().take(count));
        faults.shuffle(&mut self.random);
        let mut slowest = BTreeMap::<_, Duration>::new();
        for &fault in &faults {
            println!("after step {}: {fault:?}", self.step());
            let start = Instant::now();
            self.inflict(fault);
            self.await_steps(REPLICAS);
            let longest = slowest.entry(format!("{fault:?}")).or_default();
            *longest = start.elapsed().max(*longest);
        }
        self.folder.stop();

        let mut printed = Vec::new();
        for ended in self.launchers.drain(..).map(Background::finish) {
            printed.extend(
                ended
                    .lines()
                    .into_iter()
                    .filter_map(|line| line.split_once("step ")?.1.parse::<u64>().ok()),
            );
        }
        self.coordinator.take().unwrap().finish().lines();
        let (ending, lines) = (self.folder.ending(0), printed.len() as u64);
        assert!(
            (1..REPLICAS).all(|replica| self.folder.ending(replica) == ending),
            "the replicas differ"
        );
        let expected = undisturbed(ending.steps);
        assert_eq!((&ending.ledger, ending.counts), (&expected.ledger, expected.counts));
        assert_eq!(ending.ledger.iter().map(|&count| count as u64).sum::<u64>(), 32 * ending.steps);
        let error = (ending.loss - expected.loss).abs();
        assert!(
            error < if quirks.contains("hook") { 1e-2 } else { 1e-4 },
            "{} is not {}",
            ending.loss,
            expected.loss
        );
        assert_eq!(ending.weights.iter().filter(|&&bits| bits == 7.0_f32.to_bits()).count(), 2 * 5);

        printed.sort_unstable();
        printed.dedup();
        assert!(printed.into_iter().eq(1..=ending.steps), "a step was not printed");
        let twice = lines - ending.steps;
        assert!(twice <= count as u64, "{twice} steps were printed twice");
        let latest = Checkpoints::new(self.folder.path("checkpoints")).latest().unwrap();
        let due = format!("step-{:08}", ending.steps / 25 * 25);
        assert!(ending.steps < 25 || latest.unwrap().to_str().unwrap().contains(&due));
        println!(
            "{count} faults in {} steps, of which {twice} were printed twice; the loss is off by {error:.1e}",
            ending.steps
        );
        println!("the longest times until all replicas trained again: {slowest:.2?}");
    }
}

fn campaign(folder: Folder, hosts: Option<Hosts>, quirks: &str, kinds: &[Fault], count: u32) {
    let (_reserved, port) = reserve_port();
    let address = format!("{}:{port}", if hosts.is_some() { "a" } else { "127.0.0.1" });
    let seed = env::var("DEVICEMESH_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let random = Xoshiro256PlusPlus::seed_from_u64(seed + quirks.len() as u64);
    let only = env::var("DEVICEMESH_TEST_FAULT").unwrap_or_default();
    let kinds =
        Vec::from_iter(kinds.iter().copied().filter(|kind| format!("{kind:?}").contains(&only)));
    let campaign =
        Campaign { folder, hosts, address, coordinator: None, launchers: Vec::new(), random };
    campaign.run(quirks, &kinds, cases(count) as usize);
}

fn tail(text: &str) -> String {
    let lines = Vec::from_iter(text.lines());
    lines[lines.len().saturating_sub(12)..].join("\n")
}

#[test]
fn hsdp_on_one_host_makes_the_undisturbed_run() {
    campaign(Folder::new(), None, "", &ON_ONE_HOST, 10);
}

#[test]
fn ddp_on_one_host_makes_the_undisturbed_run() {
    campaign(Folder::new(), None, "ddp", &ON_ONE_HOST, 4);
}

#[test]
fn a_hook_s_sums_cross_to_the_other_replicas() {
    campaign(Folder::new(), None, "ddp hook", &[Fault::Kill(Moment::Sum)], 1);
}

#[test]
fn hsdp_on_three_hosts_makes_the_undisturbed_run() {
    let folder = Folder::new();
    if let (true, hosts @ Some(_)) = (device() == "cpu", Hosts::new(REPLICAS + 1)) {
        campaign(
            folder,
            hosts,
            "",
            &[&[Fault::Cut, Fault::CutBetween], &ON_ONE_HOST[..]].concat(),
            6,
        );
    }
}

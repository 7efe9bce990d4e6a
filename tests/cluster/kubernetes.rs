//! The manual's recipe for Kubernetes, with hosts for pods: names that come late, and a service's address.

use std::process::Command;
use std::thread;
use std::time::Duration;

use rustix::process::{Signal, kill_process};

use crate::cluster::BINARY;
use crate::cluster::hosts::{Hosts, succeed};
use crate::cluster::networks::{be_a_service, start_service};
use crate::common::command::{bare, run};
use crate::common::process::{Background, eventually, part};

const RECIPE: &str = include_str!("../../docs/kubernetes.md");

/// The variables that the recipe shows for its second pod.
fn variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    RECIPE.lines().filter(|line| line.starts_with("PET_")).map(|it| it.split_once('=').unwrap())
}

fn name_of_first_pod() -> &'static str {
    variables().find(|(name, _)| *name == "PET_MASTER_ADDR").unwrap().1
}

/// The recipe's container. Its program is the `hsdp` example, and its volume is `volume`.
fn container(mut on: Command, node: usize, volume: &str) -> Command {
    let line = RECIPE.lines().find_map(|line| line.trim().strip_prefix("command: ")).unwrap();
    for word in serde_json::from_str::<Vec<String>>(line).unwrap() {
        match word.as_str() {
            "devicemesh" => on.arg(BINARY),
            "/app/train" => on.arg(bare("hsdp").get_program()),
            _ => on.arg(word.replace("/data", volume)),
        };
    }
    on.args(["--device", "cpu", "--batch", "8", "--steps", "1000000", "--mesh", "2x2"]);
    on.envs(variables()).env("PET_NODE_RANK", node.to_string());
    on
}

fn publish(hosts: &Hosts, host: usize, address: &str, name: &str) {
    run(hosts.on(host).args(["sh", "-c", &format!("echo {address} {name} >> /etc/hosts")])).lines();
}

#[test]
fn the_recipe_s_pods_wait_for_their_names_save_when_one_is_evicted_and_resume() {
    let Some(hosts) = Hosts::new(2) else { return };
    let volume = tempfile::tempdir().unwrap();
    let start = |node| {
        Background::start(&mut container(hosts.on(node), node, volume.path().to_str().unwrap()))
    };
    for (attempt, words) in ["step 1 ", "resumed from"].into_iter().enumerate() {
        let mut pods = [0, 1].map(start);
        if attempt == 0 {
            thread::sleep(Duration::from_secs(2));
            assert!(pods.iter_mut().all(|pod| !pod.has_ended()), "{:?}", pods[0].so_far());
            (0..2).for_each(|host| publish(&hosts, host, "10.0.0.1", name_of_first_pod()));
        }
        pods[0].await_words(words, 1);
        pods[1].signal(Signal::TERM);
        for ended in pods.map(Background::finish) {
            assert!(ended.stderr.contains("; the run is unfinished"), "{ended:?}");
            assert_eq!(ended.status, Some(143));
        }
    }
}

#[test]
fn sigterm_ends_a_waiting_launcher_that_is_its_container_s_first_process() {
    let Some(hosts) = Hosts::new(1) else { return };
    let mut on = hosts.on(0);
    on.args(["unshare", "--pid", "--fork", "--kill-child"]);
    let pod = Background::start(&mut container(on, 0, "/absent"));
    eventually("it listens", || !hosts.listeners(0).is_empty());
    kill_process(pod.children()[0], Signal::TERM).unwrap();
    assert_eq!(pod.finish().status, Some(143));
}

#[test]
fn hosts_meet_at_a_service_that_forwards_one_port() {
    if part().is_some() {
        return be_a_service();
    }
    let Some(hosts) = Hosts::new(3) else { return };
    let service = start_service(&hosts);
    (0..2).for_each(|host| publish(&hosts, host, "10.0.0.3", "first"));
    for flags in [
        "--node-rank NODE",
        "--rdzv-backend c10d --rdzv-conf is_host=FIRST",
        // Host a goes by the service's name, as the first pod of a PyTorchJob does.
        "--rdzv-backend c10d",
    ] {
        let start = |node: usize| {
            let flags = (flags.replace("NODE", &node.to_string()))
                .replace("FIRST", &(node == 0).to_string());
            let mut command = hosts.on(node);
            command.args([BINARY, "run", "--nnodes=2", "--nproc-per-node=2"]);
            command.args(["--rdzv-endpoint=first:29500"]).args(flags.split(' '));
            if node == 0 && flags.ends_with("c10d") {
                command.env("DEVICEMESH_HOST", "first");
            }
            command.arg(bare("hsdp").get_program());
            Background::start(
                command.args("--device cpu --batch 8 --steps 1 --mesh 2x2".split(' ')),
            )
        };
        let (hang_ups, early) = (service.so_far().stdout.matches("hung up").count(), start(1));
        service.await_words("hung up", hang_ups + 1);
        assert!(succeed(vec![start(0), early]).stdout.contains("step 1 "), "{flags}");
    }
}

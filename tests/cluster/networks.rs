//! Ranks join over networks whose names come late, whose addresses are translated, or whose links fail.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use devicemesh::Group;

use crate::cluster::BINARY;
use crate::cluster::hosts::{Hosts, command};
use crate::cluster::joining::{assert_one_job, count_ranks};
use crate::common::command::run;
use crate::common::process::{Background, eventually, part, this_test_as};
use crate::common::{RAN, rerun};

fn with(variable: &str, program: &[&str]) -> Command {
    command(["env", variable].iter().chain(program))
}

#[test]
fn the_name_of_rank_0_s_host_may_resolve_late() {
    let start = |program: &[&str]| {
        let Some(hosts) = Hosts::new(2) else { return };
        let ranks = hosts.by_hand(&[0, 0, 1, 1], &with("MASTER_ADDR=late", program));
        ranks.iter().for_each(|rank| rank.await_words(RAN, 1));
        thread::sleep(Duration::from_secs(2));
        for host in [0, 1] {
            run(hosts.on(host).args(["sh", "-c", "echo 10.0.0.1 late >>/etc/hosts"])).lines();
        }
        assert_one_job(ranks);
    };
    rerun(start, count_ranks);
}

/// Runs the current test again on host c, where it is to [`be_a_service`].
pub fn start_service(hosts: &Hosts) -> Background {
    let (mut on_c, itself) = (hosts.on(2), this_test_as("service"));
    on_c.env("DEVICEMESH_TEST_PART", "service").arg(itself.get_program());
    let service = Background::start(on_c.args(itself.get_args()));
    service.await_words("serving", 1);
    service
}

/// Passes port 29500 on to host a, and no other port. It hangs up while nothing listens there.
pub fn be_a_service() {
    let listener = TcpListener::bind("10.0.0.3:29500").unwrap();
    println!("serving");
    for caller in listener.incoming().flatten() {
        let Ok(served) = TcpStream::connect("10.0.0.1:29500") else {
            println!("hung up");
            continue;
        };
        let back = (served.try_clone().unwrap(), caller.try_clone().unwrap());
        for (mut from, mut to) in [(caller, served), back] {
            thread::spawn(move || {
                let _ = io::copy(&mut from, &mut to);
                to.shutdown(Shutdown::Both)
            });
        }
    }
}

#[test]
fn rank_0_may_be_reached_by_an_address_that_its_host_does_not_have() {
    if part().is_some() {
        return be_a_service();
    }
    let start = |program: &[&str]| {
        let Some(hosts) = Hosts::new(3) else { return };
        let service = start_service(&hosts);
        let rank_0_is_late = r#"[ $RANK != 0 ] || sleep 0.5; exec env MASTER_ADDR=c "$@""#;
        let program = command(["sh", "-c", rank_0_is_late, "sh"].iter().chain(program));
        assert_one_job(hosts.by_hand(&[0, 1, 0, 1], &program));
        service.await_words("hung up", 1);
    };
    rerun(start, count_ranks);
}

#[test]
fn a_second_host_that_takes_itself_for_the_first_is_told_so() {
    let Some(hosts) = Hosts::new(2) else { return };
    let launcher = |host| {
        let flags = "run --nnodes 2 --master-addr a true".split(' ');
        Background::start(hosts.on(host).arg(BINARY).args(flags))
    };
    let _first = launcher(0);
    eventually("it listens", || !hosts.listeners(0).is_empty());
    launcher(1).finish().assert_error("a is another host, where a job listens on port 29500");
}

/// The store is on eth0, and all else on eth1.
#[test]
fn a_link_may_be_down_while_ranks_connect() {
    let set_link =
        |mut ip: Command, state| _ = run(ip.args(["link", "set", "eth1", state])).lines();
    let start = |program: &[&str]| {
        let Some(hosts) = Hosts::new(2) else { return };
        let ip = || {
            let mut ip = hosts.on(1);
            ip.arg("ip");
            ip
        };
        set_link(ip(), "down");
        let ranks = hosts.by_hand(&[0, 1], &with("DEVICEMESH_INTERFACE=eth1", program));
        ranks.iter().for_each(|rank| rank.await_words(RAN, 1));
        thread::sleep(Duration::from_millis(500));
        set_link(ip(), "up");
        ranks[1].await_words("down again", 1);
        thread::sleep(Duration::from_secs(5));
        set_link(ip(), "up");
        assert_one_job(ranks);
    };
    rerun(start, |world| {
        // A pair connects in its first call.
        let group = Group::new(world, "cpu", 0..2)?;
        if world.rank() == 1 {
            set_link(Command::new("ip"), "down");
            println!("down again");
        }
        group.barrier()?;
        count_ranks(world)
    });
}

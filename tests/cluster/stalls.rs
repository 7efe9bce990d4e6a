//! The report on a job that does not move.

use std::thread;
use std::time::Duration;

use devicemesh::model::{Init, Units};
use devicemesh::{DataParallel, DeviceMesh, Group, Hsdp, HsdpConfig, ReduceOp};

use crate::cluster::BINARY;
use crate::cluster::hosts::{Hosts, command, succeed};
use crate::common::command::run;
use crate::common::process::eventually;
use crate::common::rerun;

#[test]
fn the_doctor_and_the_deadline_both_say_where_each_rank_is() {
    let start = |program: &[&str]| {
        let Some(hosts) = Hosts::new(2) else { return };
        let job = hosts.launch(
            "--nproc-per-node 2",
            command(["env"]).args(program).env("DEVICEMESH_TIMEOUT", "6"),
        );
        job[1].await_words("asleep", 1);
        let pid = job[1].children()[1];
        let report = format!(
            "ranks 0-2 wait in all_reduce #12 of unit layers.3 on shard; rank 3 (host b, pid {pid}) last \
             finished #11 (all_reduce of unit layers.3 on shard)"
        );
        let doctor =
            |host, flags: &str| run(hosts.on(host).args([BINARY, "doctor"]).args(flags.split(' ')));
        eventually("the others wait for rank 3", || {
            doctor(0, "--job").stdout.contains("calls of rank 3")
        });
        let said = doctor(1, &format!("--job {pid}")).stdout;
        assert!(
            said.contains(&report)
                && said.contains("the last calls of rank 3:\n    all_reduce #4 of"),
            "{said}"
        );
        doctor(0, &format!("--job {pid}")).assert_error("no rank with the pid");
        for ended in job.into_iter().map(|launcher| launcher.finish()) {
            let cause = ended.stderr.lines().last().unwrap();
            assert!(cause.starts_with("error: ") && cause.ends_with(&report), "{ended:?}");
        }
    };
    rerun(start, |world| {
        let mut units = Units::new();
        let unit = units.add_unit("layers.3");
        let param = units.add_param(unit, "layers.3", [8], Init::Constant(1.0));
        let model =
            Hsdp::new(&DeviceMesh::new("cpu", [4], ["shard"])?, units, HsdpConfig::default())?;
        for call in 1..=12 {
            if (world.rank(), call) == (3, 12) {
                println!("asleep");
                thread::sleep(Duration::from_secs(9));
            }
            model.read(param)?;
        }
        Ok(())
    });
}

#[test]
fn once_rank_0_has_gone_it_is_not_blamed_and_asking_does_no_harm() {
    let start = |program: &[&str]| {
        let Some(hosts) = Hosts::new(2) else { return };
        let mut ranks =
            hosts.by_hand(&[0, 1, 1], command(["env", "DEVICEMESH_TIMEOUT=3"]).args(program));
        succeed(vec![ranks.remove(0)]);
        let said = run(hosts.on(1).args([BINARY, "doctor", "--job"])).stdout;
        assert!(said.contains("has left the job"), "{said}");
        ranks
            .remove(0)
            .finish()
            .assert_error("error: rank 1 timed out after 6s waiting for rank 2 in barrier");
    };
    rerun(start, |world| {
        if world.rank() > 0 {
            let group = Group::new(&world.with_timeout(Duration::from_secs(6)), "cpu", [1, 2])?;
            if world.rank() == 1 {
                group.barrier()?
            } else {
                thread::sleep(Duration::from_secs(60))
            }
        }
        Ok(())
    });
}

#[test]
fn a_failure_elsewhere_ends_a_call_whose_bytes_still_move() {
    let start = |program: &[&str]| {
        let Some(hosts) = Hosts::new(2) else { return };
        // At this rate the call would take ten minutes.
        run(hosts
            .on(0)
            .args("tc qdisc add dev eth0 root tbf rate 4mbit burst 4kb latency 20ms".split(' ')))
        .lines();
        for rank in hosts.by_hand(&[0, 1, 1], command(["env"]).args(program)) {
            assert!(rank.finish().stderr.contains("failed: no data"));
        }
    };
    rerun(start, |world| {
        if world.rank() == 2 {
            thread::sleep(Duration::from_secs(1));
            Err("no data")?;
        }
        Ok(Group::new(world, "cpu", [0, 1])?
            .all_reduce(&mut vec![0_u8; 300 << 20], ReduceOp::Sum)?)
    });
}

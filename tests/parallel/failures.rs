//! A rank that dies or stalls in the middle of training is named, whichever dimension it shares with the others.

use std::thread;
use std::time::Duration;

use devicemesh::ErrorKind::{RankFailed, Timeout};
use devicemesh::mesh::Parallelism;
use devicemesh::optim::{Sgd, SgdConfig};
use devicemesh::{DeviceMesh, HsdpConfig, World};
use rustix::process::Signal;

use super::run::Recipe;
use crate::common::{Outcome, device, job};

/// Each with the rank that is lost. In the last mesh, most ranks share no group with it.
const CASES: [(&str, usize); 5] =
    [("pp=3", 2), ("pp=3", 0), ("cp=3", 1), ("tp=3", 1), ("pp=2,cp=2,tp=2", 5)];

fn train(
    world: &World,
    (sizes, victim): (Parallelism, usize),
    fate: impl Fn() -> Outcome,
) -> Outcome {
    let mesh = DeviceMesh::from_layout(world, device(), sizes.layout()?)?;
    let run = Recipe::default().start(&mesh, HsdpConfig::default())?;
    let mut sgd = Sgd::new(&run.model, 0.01, SgdConfig::default())?;
    for step in 0..3 {
        if (step, world.rank()) == (1, victim) {
            fate()?;
        }
        run.step(step, &mut [&mut sgd])?;
    }
    Ok(())
}

/// All of them on the CPU, and one elsewhere, where a job takes long to start.
fn cases() -> impl Iterator<Item = (Parallelism, usize)> {
    let count = if device() == "cpu" { CASES.len() } else { 1 };
    CASES.into_iter().take(count).map(|(sizes, victim)| (sizes.parse().unwrap(), victim))
}

#[test]
fn a_killed_rank_is_named_by_every_survivor() {
    for case @ (sizes, victim) in cases() {
        let kill = || Ok(signal_hook::low_level::raise(Signal::KILL.as_raw())?);
        let report = job(sizes.size(), |world| train(world, case, kill));
        let cause = report.result.unwrap_err();
        assert_eq!((cause.kind(), cause.rank()), (RankFailed, Some(victim)), "{sizes}: {cause}");
        for (rank, said) in report.stderr.iter().enumerate().filter(|&(rank, _)| rank != victim) {
            assert!(
                said.contains(&format!("returned: rank {victim} (host ")),
                "{sizes}: rank {rank} said {said}"
            );
        }
    }
}

#[test]
fn a_stalled_rank_is_named_by_the_timeout() {
    for case @ (sizes, victim) in cases() {
        let timeout = Duration::from_secs(if device() == "cpu" { 3 } else { 15 });
        let report = job(sizes.size(), |world| {
            let stall = || {
                thread::sleep(timeout + Duration::from_secs(2));
                Ok(())
            };
            train(&world.with_timeout(timeout), case, stall)
        });
        let cause = report.result.unwrap_err();
        assert_eq!((cause.kind(), cause.rank()), (Timeout, Some(victim)), "{sizes}: {cause}");
    }
}

//! `--elastic` as its users meet it: a rank is killed, and the output goes on.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use rustix::process::Signal;

use super::{BINARY, here, launcher, signal_rank};
use crate::cluster::hosts::followed_by;
use crate::common::command::{Ended, example, run, steps};
use crate::common::process::Background;

/// Kills the leader's last rank, and pre-empts the `job` once that replica is back. Returns each step's loss.
fn lose_the_leader(
    job: Background,
    ranks: usize,
    meanwhile: impl FnOnce(&Background),
) -> BTreeMap<u64, f64> {
    job.await_words("step 1 loss", 1);
    signal_rank(&job, [0, ranks - 1], Signal::KILL);
    job.await_words("replica 0 came back", 1);
    job.await_words(" loss ", job.so_far().stdout.matches(" loss ").count() + 1);
    meanwhile(&job);
    job.signal(Signal::TERM);
    let ended = job.finish();
    assert_eq!(ended.status, Some(143), "{ended:?}");
    for words in [
        "replica 0 left after step ",
        "replica 0 starts again: ",
        "was killed by SIGKILL",
        "replica 0 takes the run's state from",
    ] {
        assert!(ended.stderr.contains(words), "{words:?} is not in {}", ended.stderr);
    }
    losses(&Ended { status: Some(0), ..ended })
}

fn losses(ended: &Ended) -> BTreeMap<u64, f64> {
    steps(ended).into_iter().map(|[step, loss, _]| (step as u64, loss)).collect()
}

#[track_caller]
fn assert_same_run(found: &BTreeMap<u64, f64>, plain: impl FnOnce(u64) -> Command, tolerance: f64) {
    let expected = losses(&run(&mut plain(*found.keys().last().unwrap())));
    assert!(found.keys().eq(expected.keys()), "{found:?}");
    assert!(
        found.iter().all(|(step, loss)| (loss - expected[step]).abs() < tolerance),
        "{found:?}\n{expected:?}"
    );
}

#[test]
fn the_hsdp_example_goes_on_after_a_kill_which_the_doctor_and_the_timeline_show() {
    let folder = tempfile::tempdir().unwrap();
    let (flags, trace) = (
        format!("--checkpoint {}", folder.path().join("run").display()),
        folder.path().join("trace.json"),
    );
    let mut job =
        launcher(here(), 4, &format!("--replicas-per-node 2 --trace {}", trace.display()));
    let job = followed_by(
        &mut job,
        &example("hsdp", &format!("--elastic --mesh 2x2 --batch 8 --steps 100000 {flags}")),
    );
    let found = lose_the_leader(Background::start(job), 2, |_| {
        let report = run(Command::new(BINARY).args(["doctor", "--job"])).stdout;
        assert!(
            report.contains("this job is replica 1 of an elastic run")
                && report.contains("replica 0 came back"),
            "{report}"
        );
    });
    assert_same_run(
        &found,
        |last| example("hsdp", &format!("--mesh 1x1 --batch 8 --steps {last}")),
        1e-2,
    );

    let steps = format!("1-{}", found.keys().last().unwrap());
    let summary = run(Command::new(BINARY)
        .arg("trace")
        .arg(&trace)
        .args(["--ranks", "2,0", "--step", &steps]));
    assert!(
        summary.lines().concat().contains("4 of them took the run's state from another replica"),
        "{summary:?}"
    );
    let picture = fs::read_to_string(trace.with_added_extension("svg")).unwrap();
    assert!(
        ["replicas", "regroup", "serve", "heal", "vote"]
            .iter()
            .all(|word| picture.contains(&format!(">{word}<")))
    );
}

#[test]
fn the_examples_start_their_own_replicas() {
    let expected = steps(&run(&mut example("hsdp", "--mesh 1x1 --batch 12 --steps 3")));
    for name in ["hsdp", "ddp"] {
        let mut command = example(name, "--elastic --mesh 3x1 --batch 12 --steps 3");
        let ended = run(&mut command);
        let found = steps(&ended);
        assert!(
            found.len() == 2
                && found.concat().iter().zip(expected.concat()).all(|(a, b)| (a - b).abs() < 1e-4),
            "{ended:?}"
        );
        assert!(
            ended.stdout.matches("sample: ").count() == 1
                && ended.stderr.contains("3 of 3 replicas"),
            "{ended:?}"
        );
    }
}

#[test]
fn a_program_that_is_not_elastic_is_refused_as_a_replica() {
    let mut job = launcher(here(), 2, "--replicas-per-node 2");
    run(followed_by(&mut job, &example("hsdp", "--mesh 1x1 --batch 4")))
        .assert_error("and would train alone");
}

#[cfg(feature = "train")]
mod train {
    use super::*;
    use crate::common::{Outcome, device};
    use crate::train::chat::{Workplace, assert_as_recorded};

    #[test]
    fn chats_train_as_under_transformers_and_resume_and_export() -> Outcome {
        let place = Workplace::new()?;
        let flags = "--elastic --checkpoint run --validate chats.jsonl --metrics metrics";
        assert_as_recorded(&place.train(&format!("{flags} --mesh 3x1 --steps 4")), "full", 1..=4);
        let ended = place.train(&format!("{flags} --mesh replicate=2,tp=2 --out tuned"));
        assert_as_recorded(&ended, "full", 5..=8);
        assert_eq!(ended.stdout.matches("validation 8 loss").count(), 1, "{ended:?}");
        assert!(
            place.read("metrics/metrics.jsonl").lines().count() == 8
                && place.path("tuned/config.json").exists()
        );
        Ok(())
    }

    #[test]
    fn a_replica_with_any_dimensions_comes_back() -> Outcome {
        let place = Workplace::new()?;
        for (index, (mesh, ranks, flags)) in [
            ("pp=2,shard=2", 4, "--optimizer muon"),
            ("cp=2", 2, "--strategy ddp --adapter adapter --data chats.jsonl --weights 3,1"),
        ]
        .into_iter()
        .enumerate()
        {
            let usual = format!(
                "train --device {} --model model --data chats.jsonl --batch 6 --lr 1e-5 {flags}",
                device()
            );
            let own = format!(
                "--elastic --mesh replicate=2,{mesh} --steps 100000 --checkpoint run{index} --metrics metrics{index}"
            );
            // With no step in between, the state is served just after an attempt has been given up.
            let mut paused = launcher(here(), 2 * ranks, "--replicas-per-node 2 --min-replicas 2");
            let mut program = place.command(&format!("{usual} {own}"));
            let job = if index == 0 {
                &mut program
            } else {
                followed_by(paused.current_dir(place.path("")), &program)
            };
            let found = lose_the_leader(Background::start(job), ranks, |_| ());
            assert_same_run(
                &found,
                |last| place.command(&format!("{usual} --mesh 1 --steps {last}")),
                1e-4,
            );
            assert_eq!(
                place.read(&format!("metrics{index}/metrics.jsonl")).lines().count(),
                found.len()
            );
        }
        Ok(())
    }
}

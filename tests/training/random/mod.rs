//! Random programs on random meshes, against a serial reference. Ranks are threads, so this is for the CPU.

mod coverage;
mod deviation;
mod draw;
mod program;
mod reference;
mod run;

use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

use devicemesh::ErrorKind;
use rand::SeedableRng;

use self::deviation::{Deviation, KINDS};
use self::draw::Rng;
use self::program::{Call, Job, Model, Program};
use self::reference::{Reference, Tensors};
use crate::common::{TIMEOUT, cases, device};

/// What is wrong with a case, in one line.
type Verdict<T = ()> = Result<T, String>;

#[test]
fn random_programs_give_what_the_serial_reference_gives() {
    const QUICK: u32 = 40;
    if device() != "cpu" {
        return;
    }
    let draw =
        |seed: u32| draw::program(&mut Rng::seed_from_u64(seed.into()), 1 + seed as usize % 2, 1);
    let mut failures = Failures::default();
    for seed in 0..cases(QUICK) {
        let program = draw(seed);
        failures.check(seed, &program, None, || check_program(&program));
    }
    failures.assert_none();
    let missing = coverage::missing(&Vec::from_iter((0..cases(QUICK).max(QUICK)).map(draw)));
    assert!(missing.is_empty(), "no program had {missing:?}");
}

/// Every value that any rank is lent or given must be the reference's.
fn check_program(program: &Program) -> Verdict {
    let folder = tempfile::tempdir().unwrap();
    let mut references = references(&program.models, folder.path());
    for (index, job) in program.jobs.iter().enumerate() {
        let expected = expectations(&mut references, job, None);
        let ranks = run::job(&program.models, job, |_| &job.calls, folder.path(), TIMEOUT);
        for (rank, seen) in ranks.into_iter().enumerate() {
            let seen = seen.map_err(|cause| format!("job {index}, rank {rank}: {cause}"))?;
            for (at, seen) in seen.iter().enumerate() {
                compare(seen, &expected[at][rank])
                    .map_err(|fault| format!("job {index}, rank {rank}, call {at}: {fault}"))?;
            }
        }
    }
    check_checkpoints(&program.models, &references, folder.path())
}

/// The *right* weights are those of the program that the other ranks run. Only what the straying rank adds to
/// the sums is its own affair: if it [changes its gradients](deviation::Kind::changes_own_gradients), the
/// reference takes that rank's forwards, backwards, counts and `zero_grad`s as it made them.
#[test]
fn a_rank_that_strays_gets_a_named_error_or_the_right_weights() {
    const QUICK: u32 = 3 * KINDS.len() as u32;
    if device() != "cpu" {
        return;
    }
    let (mut failures, mut endings) = (Failures::default(), Vec::new());
    for seed in 0..cases(QUICK) {
        let (rng, kind) =
            (&mut Rng::seed_from_u64(seed.into()), KINDS[seed as usize % KINDS.len()]);
        let draw = |_| {
            let program = draw::program(rng, 1, 2);
            Deviation::draw(rng, kind, &program.models, &program.jobs[0]).map(|it| (program, it))
        };
        let (program, deviation) =
            (0..1000).find_map(draw).expect("some program has a place for it");
        failures.check(seed, &program, Some(&deviation), || {
            check_deviation(&program, &deviation).map(|ending| endings.push((kind, ending)))
        });
    }
    failures.assert_none();
    if cases(QUICK) >= QUICK {
        for kind in KINDS {
            assert!(endings.iter().any(|(drawn, _)| drawn == kind), "no rank {kind:?}");
        }
        for wanted in [Ending::RightWeights, Ending::NamedError] {
            assert!(endings.iter().any(|&(_, ending)| ending == wanted), "no job had {wanted:?}");
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    RightWeights,
    NamedError,
}

fn check_deviation(program: &Program, deviation: &Deviation) -> Verdict<Ending> {
    let (folder, job) = (tempfile::tempdir().unwrap(), &program.jobs[0]);
    let mut references = references(&program.models, folder.path());
    let expected = expectations(
        &mut references,
        job,
        Some(deviation).filter(|it| it.kind.changes_own_gradients()),
    );
    let strayed = deviation.calls(job);
    let calls_of = |rank| if rank == deviation.rank { &strayed[..] } else { &job.calls };
    let timeout = Duration::from_secs(10);
    let ranks = run::job(&program.models, job, calls_of, folder.path(), timeout);

    let mut ending = Ending::RightWeights;
    for (rank, seen) in ranks.into_iter().enumerate() {
        match seen {
            Err(cause) if cause.kind() == ErrorKind::Timeout => return Err(cause.to_string()),
            Err(_) => ending = Ending::NamedError,
            Ok(seen) => {
                let last_calls = seen.iter().rev().zip(expected[job.ending..].iter().rev());
                for (seen, expected) in last_calls {
                    compare(seen, &expected[rank])
                        .map_err(|fault| format!("rank {rank} ends with wrong weights: {fault}"))?;
                }
            }
        }
    }
    // A job that fails must not leave a wrong checkpoint either.
    check_checkpoints(&program.models, &references, folder.path()).map(|()| ending)
}

/// They start from the initial weights of a job of one rank.
fn references<'a>(models: &'a [Model], folder: &Path) -> Vec<Reference<'a>> {
    let reference = |(index, model): (usize, &'a Model)| {
        let reads = Vec::from_iter((0..model.params.len()).map(|param| Call::Read { param }));
        Reference::new(model, run::alone(model, &run::checkpoints(folder, index), &reads))
    };
    models.iter().enumerate().map(reference).collect()
}

/// For each call of a job, what each rank must see.
fn expectations(
    references: &mut [Reference<'_>],
    job: &Job,
    deviation: Option<&Deviation>,
) -> Vec<Tensors> {
    references.iter_mut().for_each(|reference| reference.begin(job));
    let mut expected = Vec::new();
    for (at, &(model, call)) in job.calls.iter().enumerate() {
        for data_rank in 0..job.data_ranks() {
            let own = deviation.filter(|it| it.rank / job.tensor_ranks == data_rank);
            for &(model, call) in own.iter().filter(|it| it.at == at).flat_map(|it| &it.added) {
                references[model].run_on_rank(call, data_rank);
            }
            if own.is_none_or(|it| !it.skipped.contains(&at)) {
                references[model].run_on_rank(call, data_rank);
            }
        }
        references[model].run_together(call);
        expected.push((0..job.ranks()).map(|rank| references[model].seen(call, rank)).collect());
    }
    expected
}

/// One rank loads each model's latest checkpoint, if there is one, and compares the weights and their average.
fn check_checkpoints(models: &[Model], references: &[Reference<'_>], folder: &Path) -> Verdict {
    for (index, (model, reference)) in models.iter().zip(references).enumerate() {
        let checkpoints = run::checkpoints(folder, index);
        let Some(latest) = checkpoints.latest().unwrap() else { continue };
        let mut saved = reference.checkpoints.iter();
        let saved = saved.find(|(step, _)| latest.ends_with(format!("step-{step:08}")));
        let (_, saved) = saved.ok_or(format!("the program never saves {latest:?}"))?;

        let mut calls = vec![Call::Resume, Call::ReadAll];
        let mut expected = saved.weights.concat();
        for block in (0..model.blocks.len()).filter(|_| model.has_average) {
            let average = saved.average.as_ref().unwrap_or(&saved.weights);
            calls.push(Call::EvaluateAverage { block });
            expected.extend(model.params_of(block).into_iter().flat_map(|param| &average[param]));
        }
        compare(&run::alone(model, &checkpoints, &calls).concat(), &expected)
            .map_err(|fault| format!("{latest:?} is wrong: {fault}"))?;
    }
    Ok(())
}

fn compare(seen: &[f64], expected: &[f64]) -> Verdict {
    if seen.len() != expected.len() {
        return Err(format!("there are {} values, not {}", seen.len(), expected.len()));
    }
    let is_close =
        |at: &usize| (seen[*at] - expected[*at]).abs() <= 2e-5 * (1.0 + expected[*at].abs());
    match (0..seen.len()).find(|at| !is_close(at)) {
        Some(at) => Err(format!("value {at} is {}, not {}", seen[at], expected[at])),
        None => Ok(()),
    }
}

/// The first few cases that have failed, so that the shortest program can be shown.
#[derive(Default)]
struct Failures {
    summaries: Vec<String>,
    listings: Vec<String>,
}

impl Failures {
    const ENOUGH: usize = 10;

    fn check(
        &mut self,
        seed: u32,
        program: &Program,
        deviation: Option<&Deviation>,
        check: impl FnOnce() -> Verdict,
    ) {
        if self.summaries.len() == Self::ENOUGH {
            return;
        }
        let verdict = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
        let Err(fault) = verdict.unwrap_or(Err("it panicked".into())) else { return };
        let mut listing = format!("seed {seed}: {deviation:?}\n");
        program.models.iter().for_each(|model| writeln!(listing, "{model:?}").unwrap());
        for Job { replicas, shards, tensor_ranks, strategies, calls, .. } in &program.jobs {
            writeln!(
                listing,
                "a job on {replicas} x {shards} x {tensor_ranks} with {strategies:?}"
            )
            .unwrap();
            for (at, (model, call)) in calls.iter().enumerate() {
                writeln!(listing, "{at:4}  model {model}: {call:?}").unwrap();
            }
        }
        self.summaries.push(format!("seed {seed}: {fault}"));
        self.listings.push(listing);
    }

    #[track_caller]
    fn assert_none(&self) {
        if let Some(shortest) = self.listings.iter().min_by_key(|listing| listing.len()) {
            panic!("{}\n\nThe shortest is {shortest}", self.summaries.join("\n"));
        }
    }
}

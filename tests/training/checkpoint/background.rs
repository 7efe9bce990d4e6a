//! Saves that go on while the model trains, and saves by several threads.

use std::thread;
use std::time::{Duration, Instant};

use devicemesh::ErrorKind::{Invalid, Mismatch};
use devicemesh::checkpoint::{Checkpoints, Preemption, State};
use devicemesh::model::ParamId;
use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Result};
use signal_hook::consts::SIGTERM;

use super::{contents, in_folder, names, run, share_folder};
use crate::common::{Outcome, TIMEOUT, assert_error, on_processes};
use crate::training::support::{
    Strategy, hsdp, layers, mesh, under_each_strategy, vectors, weights,
};

fn the_folder_is_that_of_a_blocking_save_whatever_is_trained_meanwhile(strategy: impl Strategy) {
    in_folder(&[2, 2], |mesh, shared| {
        let mut run = run(mesh, strategy)?;
        let [at_once, later] =
            ["at once", "later"].map(|name| Checkpoints::new(shared.path.join(name)));
        // The optimizer has no slots at first, so the second snapshot is larger.
        for step in 0..3 {
            let own = mesh.rank() + step as usize;
            let expected =
                at_once.save(step, run.state().rank_value("own", &own).file("a/b", b"c"))?;
            let saving =
                later.start_save(step, run.state().rank_value("own", &own).file("a/b", b"c"))?;
            run.train(2)?;
            assert_eq!(saving.step(), step);
            assert!(contents(&saving.wait()?) == contents(&expected), "step {step}");
        }
        Ok(())
    });
}

under_each_strategy!(the_folder_is_that_of_a_blocking_save_whatever_is_trained_meanwhile);

#[test]
fn a_checkpoint_appears_with_no_further_call() {
    in_folder(&[2], |mesh, shared| {
        let (mut run, checkpoints) =
            (run(mesh, HsdpConfig::default())?, Checkpoints::new(&shared.path));
        let (saving, start) = (checkpoints.start_save(1, run.state())?, Instant::now());
        while !saving.is_finished() {
            assert!(start.elapsed() < TIMEOUT);
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(checkpoints.latest()?, Some(shared.path.join("step-00000001")));
        Ok(())
    });
}

#[test]
fn the_next_save_a_resume_and_the_model_s_end_wait_for_it() {
    in_folder(&[2], |mesh, shared| {
        let (mut run, checkpoints) =
            (run(mesh, HsdpConfig::default())?, Checkpoints::new(&shared.path));
        let first = checkpoints.start_save(1, run.state())?;
        let _second = checkpoints.start_save(2, run.state())?;
        assert!(first.is_finished());
        assert_eq!(checkpoints.resume(run.state())?.unwrap().step(), 2);
        drop(checkpoints.start_save(3, run.state())?);
        drop(run);
        assert_eq!(names(&shared.path), ["step-00000001", "step-00000002", "step-00000003"]);
        Ok(())
    });
}

#[test]
fn a_preemption_waits_for_it() -> Result<()> {
    on_processes(2, |world| {
        share_folder(&mesh(world, &[2])?, |mesh, shared| {
            let (model, preemption) =
                (hsdp(mesh, layers([1 << 20; 4]).0)?, Preemption::watch(mesh)?);
            signal_hook::low_level::raise(SIGTERM)?;
            let saving = Checkpoints::new(&shared.path).start_save(1, State::of(&model))?;
            assert!(preemption.is_due()? && saving.is_finished());
            Ok(())
        })
    })
}

/// A model that cannot be saved, which only the rank that writes its file finds out.
fn with_a_nan(mesh: &DeviceMesh) -> Result<(Hsdp, ParamId)> {
    let (units, [a]) = vectors([2]);
    let model = hsdp(mesh, units)?;
    model.write(a, [1.0, f32::NAN].as_slice().into()).map(|()| (model, a))
}

#[test]
fn a_failure_comes_once_from_wait_or_else_from_the_next_save() {
    in_folder(&[3], |mesh, shared| {
        let ((model, a), checkpoints) = (with_a_nan(mesh)?, Checkpoints::new(&shared.path));
        let set = |value: f32| model.write(a, [value; 2].as_slice().into());
        for (step, ranks_that_wait) in [(10, 3), (20, 1), (30, 0)] {
            set(f32::NAN)?;
            let failing = checkpoints.start_save(step, State::of(&model))?;
            set(1.0)?;
            if mesh.rank() < ranks_that_wait {
                assert_error(failing.wait(), Invalid, r#"on rank 0, "a" holds a NaN"#);
            }
            let next = checkpoints.save(step + 1, State::of(&model));
            if ranks_that_wait == 3 {
                next?;
            } else {
                assert_error(
                    next.clone(),
                    Invalid,
                    &format!("step {step} was not saved: on rank 0"),
                );
                assert_error(next, Invalid, &format!("step {} has been saved", step + 1));
            }
        }
        assert_eq!(names(&shared.path), ["step-00000011", "step-00000021", "step-00000031"]);
        Ok(checkpoints.start_save(40, State::of(&model))?.wait().map(drop)?)
    });
}

#[test]
fn a_failure_that_nobody_asks_for_fails_the_job_at_its_end() {
    for end in [drop, std::mem::forget] {
        let result = on_processes(2, |world| {
            share_folder(&mesh(world, &[2])?, |mesh, shared| {
                let (model, _) = with_a_nan(mesh)?;
                let saving = Checkpoints::new(&shared.path).start_save(7, State::of(&model))?;
                while !saving.is_finished() {
                    thread::yield_now();
                }
                end(model);
                Ok(())
            })
        });
        assert_error(result, Invalid, r#"step 7 was not saved: on rank 0, "a" holds a NaN"#);
    }
}

#[test]
fn each_rank_copies_its_share_into_memory_that_is_used_again() -> Result<()> {
    const LEN: usize = 1 << 19;

    on_processes(4, |world| {
        share_folder(&mesh(world, &[2, 2])?, |mesh, shared| {
            let (model, checkpoints) =
                (hsdp(mesh, layers([LEN; 16]).0)?, Checkpoints::new(&shared.path).keep(1));
            let used = || -> Outcome<f64> {
                shared.everyone.barrier()?;
                // The share of the program's own pages changes as other tests come and go, so those are left out.
                let sizes = std::fs::read_to_string("/proc/self/smaps_rollup")?;
                let kib = |label| {
                    sizes.split_once(label)?.1.split_whitespace().next()?.parse::<usize>().ok()
                };
                let bytes = (kib("Pss_Anon:").unwrap() + kib("Pss_Shmem:").unwrap()) << 10;
                shared.everyone.barrier()?;
                Ok(bytes as f64 / (16 * LEN * size_of::<f32>() / 4) as f64)
            };
            let save = |step| checkpoints.start_save(step, State::of(&model))?.wait();
            let before = used()?;
            save(0)?;
            let first = used()?;
            (1..4).try_for_each(|step| save(step).map(drop))?;
            let (shares, growth) = (first - before, used()? - first);
            assert!(
                (0.75..1.5).contains(&shares) && growth < 0.25,
                "{shares} shares, and then {growth}"
            );
            Ok(())
        })
    })
}

#[test]
fn two_threads_save_two_models_of_one_mesh() {
    in_folder(&[2], |mesh, shared| {
        let (actor, critic) = (hsdp(mesh, layers([1000; 3]).0)?, hsdp(mesh, layers([1000; 3]).0)?);
        critic.write(critic.units().find("b")?, vec![2.0_f32; 1000].as_slice().into())?;
        let expected = [weights(&actor)?, weights(&critic)?];
        let save = |name: &str, model: &Hsdp| {
            // Each rank is ready for another model first.
            if (name == "actor") == (mesh.rank() == 0) {
                thread::sleep(Duration::from_millis(20));
            }
            let checkpoints = Checkpoints::new(shared.path.join(name)).keep(1);
            for step in 0..5 {
                checkpoints.save(2 * step, State::of(model))?;
                drop(checkpoints.start_save(2 * step + 1, State::of(model))?);
            }
            checkpoints.resume(State::of(model)).map(|loaded| loaded.unwrap().step())
        };
        let steps = thread::scope(|scope| {
            let other = scope.spawn(|| save("critic", &critic));
            [save("actor", &actor), other.join().unwrap()]
        });
        assert_eq!(steps, [Ok(9), Ok(9)]);
        assert_eq!([weights(&actor)?, weights(&critic)?], expected);
        Ok(())
    });
}

#[test]
fn one_thread_that_saves_two_models_in_another_order_is_named() {
    let result = on_processes(2, |world| {
        let (mesh, folder) = (mesh(world, &[2])?, tempfile::tempdir()?);
        let models = [hsdp(&mesh, vectors([4]).0)?, hsdp(&mesh, vectors([4]).0)?];
        Ok(Checkpoints::new(&folder).save(1, State::of(&models[mesh.rank()])).map(drop)?)
    });
    assert_error(
        result.clone(),
        Mismatch,
        "rank 0 waits for rank 1 in a save or a load of model 1",
    );
    assert_error(result, Mismatch, "rank 1 waits for rank 0 in a save or a load of model 2");
}

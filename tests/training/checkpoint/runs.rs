//! Whose a folder of checkpoints is.

use std::fs::File;

use devicemesh::ErrorKind::Invalid;
use devicemesh::checkpoint::{Checkpoints, State, load};
use devicemesh::{DataParallel, HsdpConfig, Optimizer};

use super::{in_folder, names, run};
use crate::common::assert_error;
use crate::training::support::{Strategy, under_each_strategy};
use crate::training::toy::Batch;

#[test]
fn an_actor_and_a_critic_cannot_share_a_folder() {
    in_folder(&[2], |mesh, shared| {
        let (mut actor, mut critic) =
            (run(mesh, HsdpConfig::default())?, run(mesh, HsdpConfig::default())?);
        let [start, fresh, used] =
            ["start", "fresh", "used"].map(|name| Checkpoints::new(shared.path.join(name)));
        let taken = "another model of this program saves in";
        assert!(fresh.resume(actor.state())?.is_none());
        assert_error(fresh.resume(critic.state()), Invalid, taken);

        // Not even if both have begun with one checkpoint.
        let first = start.save(0, actor.state())?;
        load(first, critic.state())?;
        used.save(5, actor.state())?;
        assert_error(used.save(5, critic.state()), Invalid, taken);
        assert_error(used.start_save(5, critic.state()), Invalid, taken);
        assert_error(used.claim(&critic.model), Invalid, taken);
        assert_eq!(names(&shared.path.join("used")), ["step-00000005"]);

        // Nor if both have resumed this very folder.
        used.resume(actor.state())?;
        used.resume(critic.state())?;
        used.save(6, critic.state())?;
        assert_error(used.save(6, actor.state()), Invalid, taken);
        Ok(())
    });
}

#[test]
fn a_run_replaces_and_removes_only_its_own_checkpoints() {
    in_folder(&[2], |mesh, shared| {
        let checkpoints = Checkpoints::new(&shared.path).keep(1);
        checkpoints.save(5, run(mesh, HsdpConfig::default())?.state())?;
        let mut second = run(mesh, HsdpConfig::default())?;
        checkpoints.save(5, second.state())?;
        checkpoints.save(5, second.state())?;
        assert_eq!(names(&shared.path), ["step-00000005", "step-00000005-2"]);

        // A model that resumes a run goes on with it, and the one that it takes over from may still live.
        let mut resumed = run(mesh, HsdpConfig::default())?;
        checkpoints.resume(resumed.state())?;
        checkpoints.save(6, resumed.state())?;
        assert_eq!(names(&shared.path), ["step-00000005", "step-00000006"]);
        Ok(())
    });
}

#[test]
fn runs_that_have_loaded_one_checkpoint_are_that_run_only_in_its_own_folder() {
    in_folder(&[2], |mesh, shared| {
        let [base, out] =
            ["base", "out"].map(|name| Checkpoints::new(shared.path.join(name)).keep(1));
        let start = base.save(1, run(mesh, HsdpConfig::default())?.state())?;
        for (series, step) in [(&out, 5), (&out, 5), (&base, 2)] {
            let mut fork = run(mesh, HsdpConfig::default())?;
            load(&start, fork.state())?;
            series.save(step, fork.state())?;
        }
        assert_eq!(names(&shared.path.join("out")), ["step-00000005", "step-00000005-1"]);
        assert_eq!(names(&shared.path.join("base")), ["step-00000002"]);
        Ok(())
    });
}

#[test]
fn a_checkpoint_of_what_trains_never_pushes_out_a_whole_one() {
    in_folder(&[2], |mesh, shared| {
        let (mut run, whole) =
            (run(mesh, HsdpConfig::default())?, Checkpoints::new(&shared.path).keep(1));
        whole.save(1, run.state())?;
        for step in [1, 2, 3] {
            whole.clone().trainable_only("step 1").save(step, run.state())?;
        }
        assert_eq!(names(&shared.path), ["step-00000001", "step-00000003"]);
        Ok(())
    });
}

#[test]
fn a_second_job_is_refused_at_its_start_unless_it_only_reads() {
    in_folder(&[1], |mesh, shared| {
        let (checkpoints, mut first) =
            (Checkpoints::new(&shared.path), run(mesh, HsdpConfig::default())?);
        checkpoints.save(1, first.state())?;
        // A lock through another open file is as one of another process.
        let other_job = File::open(&shared.path)?;
        assert!(other_job.try_lock().is_err(), "the folder is held between saves");
        drop(first);
        other_job.try_lock()?;

        let mut second = run(mesh, HsdpConfig::default())?;
        assert_error(checkpoints.resume(second.state()), Invalid, "another job is saving in");
        assert_error(checkpoints.claim(&second.model), Invalid, "another job");
        assert_eq!(checkpoints.resume(State::of(&second.model))?.unwrap().step(), 1);
        Ok(load(checkpoints.latest()?.unwrap(), second.state()).map(drop)?)
    });
}

fn a_sampler_is_not_saved_between_two_microbatches(strategy: impl Strategy) {
    in_folder(&[2], |mesh, shared| {
        let (mut run, checkpoints) = (run(mesh, strategy)?, Checkpoints::new(&shared.path));
        run.sampler.next_batch();
        run.model.no_sync(|| run.toy.learn(&run.model, &Batch::random(2, 0), 1.0))?;
        assert_error(checkpoints.save(1, run.state()), Invalid, "would lose those samples");
        assert_error(checkpoints.start_save(1, run.state()), Invalid, "would lose those samples");
        run.toy.learn(&run.model, &Batch::random(2, 1), 1.0)?;
        run.optimizer.step(&run.model)?;
        Ok(checkpoints.save(1, run.state()).map(drop)?)
    });
}

under_each_strategy!(a_sampler_is_not_saved_between_two_microbatches);

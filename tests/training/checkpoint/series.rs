//! A folder of checkpoints: what stays in it, and saves that fail.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use devicemesh::ErrorKind::{Invalid, System};
use devicemesh::checkpoint::{Checkpoints, State, load};
use devicemesh::{DataParallel, HsdpConfig, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{in_folder, names, run, share_folder};
use crate::common::{assert_error, on_processes};
use crate::training::support::{Strategy, layers, mesh};
use crate::training::toy::Batch;

#[test]
fn the_last_few_are_kept_and_nothing_of_the_user_s_is_removed() {
    in_folder(&[2], |mesh, shared| {
        let (folder, mut run) = (&shared.path, run(mesh, HsdpConfig::default())?);
        let checkpoints = Checkpoints::new(folder).keep(2);
        let mut save = |step| {
            checkpoints.save(
                step,
                run.state().file("config.json", b"{}").file("templates/chat.jinja", b""),
            )
        };
        let (first, second) = (save(1)?, save(2)?);
        assert!(second.join("templates/chat.jinja").is_file());
        shared.first(|| {
            fs::write(first.join("notes.txt"), "mine")?;
            fs::write(second.join("config.json"), "edited")?;
            for name in ["step-00000000", "step-00000001.being-written", "step-7"] {
                fs::create_dir(folder.join(name))?;
                fs::write(folder.join(name).join("model-00001-of-00003.safetensors"), "mine")?;
            }
            Ok(())
        })?;
        for step in [3, 99_999_999, 100_000_000, 100_000_000] {
            save(step)?;
        }
        let kept = [
            "00000000",
            "00000001.being-removed",
            "00000001.being-written",
            "00000002.being-removed",
            "100000000-1",
            "7",
            "99999999",
        ];
        assert_eq!(names(folder), kept.map(|name| format!("step-{name}")));
        assert_eq!(
            [first, second].map(|old| names(&old.with_extension("being-removed"))),
            [["notes.txt"], ["config.json"]]
        );
        assert_eq!(checkpoints.latest()?, Some(folder.join("step-100000000-1")));
        assert_error(save(5), Invalid, "step-100000000-1\" is later");
        assert_error(
            checkpoints.clone().keep(0).save(u64::MAX, run.state()),
            Invalid,
            "at least one",
        );
        Ok(())
    });
}

#[test]
fn neither_a_renamed_checkpoint_nor_one_that_cannot_be_removed_troubles_a_save() {
    in_folder(&[1], |mesh, shared| {
        let mut run = run(mesh, HsdpConfig::default())?;
        let checkpoints = Checkpoints::new(&shared.path).keep(1);
        for (step, suffix) in [(1, "old"), (2, "partial")] {
            let saved = checkpoints.save(step, run.state())?;
            fs::rename(&saved, saved.with_extension(suffix))?;
        }
        let stuck = checkpoints.save(3, run.state())?.join("model.safetensors.index.json");
        fs::remove_file(&stuck).and_then(|()| fs::create_dir(&stuck))?;
        checkpoints.save(4, run.state())?;
        checkpoints.save(5, run.state())?;
        let kept = ["1.old", "2.partial", "3.being-removed", "5"];
        assert_eq!(names(&shared.path), kept.map(|name| format!("step-0000000{name}")));
        Ok(load(shared.path.join("step-00000001.old"), run.state()).map(drop)?)
    });
}

#[test]
fn a_half_updated_model_does_not_take_the_place_of_a_sound_one() {
    in_folder(&[2], |mesh, shared| {
        let mut run = run(mesh, HsdpConfig::default())?;
        run.toy.learn(&run.model, &Batch::random(2, 0), 1.0)?;
        let failure = mesh.group("none").map(drop);
        assert!(run.model.update(&mut |_| failure.clone()).is_err());
        assert_error(Checkpoints::new(&shared.path).save(1, run.state()), Invalid, "half updated");
        Ok(())
    });
}

#[test]
fn a_path_that_rank_1_cannot_write_is_every_rank_s_error() {
    in_folder(&[3], |mesh, shared| {
        let mut run = run(mesh, HsdpConfig::default())?;
        let blocked = shared.path.join("file");
        shared.first(|| Ok(fs::write(&blocked, "")?))?;
        let folder = if mesh.rank() == 1 { blocked } else { shared.path.join("run") };
        let result = Checkpoints::new(folder).save(1, run.state());
        assert_eq!(result.as_ref().unwrap_err().rank(), Some(1));
        assert_error(result, System, "Not a directory");
        shared.everyone.barrier()?;
        assert!(names(&shared.path.join("run")).is_empty());
        Ok(run.train(1)?)
    });
}

#[test]
fn a_write_that_fails_loses_nothing_and_the_job_goes_on() -> Result<()> {
    on_processes(2, |world| {
        share_folder(&mesh(world, &[2])?, |mesh, shared| {
            let model = HsdpConfig::default().build(mesh, layers([1000; 6]).0)?;
            let checkpoints = Checkpoints::new(&shared.path).keep(1);
            checkpoints.save(1, State::of(&model))?;

            let usual = getrlimit(Resource::Fsize);
            if mesh.rank() == 1 {
                setrlimit(Resource::Fsize, Rlimit { current: Some(2000), ..usual })?;
            }
            let result = checkpoints.save(2, State::of(&model));
            setrlimit(Resource::Fsize, usual)?;
            ["on rank 1, cannot write", "File too large", "`ulimit -f`"]
                .iter()
                .for_each(|words| assert_error(result.clone(), System, words));
            assert_eq!(checkpoints.resume(State::of(&model))?.unwrap().step(), 1);
            assert_eq!(names(&shared.path), ["step-00000001"]);
            Ok(checkpoints.save(2, State::of(&model)).map(drop)?)
        })
    })
}

#[test]
fn programs_that_are_started_during_a_save_do_not_keep_its_lock() {
    in_folder(&[1], |mesh, shared| {
        let (mut run, done) = (run(mesh, HsdpConfig::default())?, AtomicBool::new(false));
        let checkpoints = Checkpoints::new(&shared.path).keep(1);
        // A long search for the program keeps each child from its `exec` for a while.
        let path = "/none:".repeat(10_000) + "/bin";
        let start_programs = || {
            while !done.load(Ordering::Relaxed) {
                assert!(Command::new("true").env("PATH", &path).status().unwrap().success());
            }
        };
        thread::scope(|scope| {
            scope.spawn(start_programs);
            let saved = (0..30).try_for_each(|step| checkpoints.save(step, run.state()).map(drop));
            done.store(true, Ordering::Relaxed);
            Ok(saved?)
        })
    });
}

#[test]
fn a_folder_that_another_job_is_saving_in_is_refused() {
    in_folder(&[1], |mesh, shared| {
        let other = fs::File::open(&shared.path)?;
        other.lock()?;
        assert_error(
            Checkpoints::new(&shared.path).save(1, run(mesh, HsdpConfig::default())?.state()),
            Invalid,
            "another job",
        );
        Ok(())
    });
}

//! Folders and mounts that cannot take a checkpoint.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::{env, thread};

use devicemesh::ErrorKind::{BadFile, Invalid, System};
use devicemesh::checkpoint::{Checkpoints, Export, Pretrained, State, load};
use devicemesh::{DType, HsdpConfig};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::{in_folder, names, run};
use crate::common::assert_error;

const RENAMES: &[libc::c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
    libc::SYS_renameat,
    libc::SYS_renameat2,
];
const NEW_FOLDERS: &[libc::c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_mkdir,
    libc::SYS_mkdirat,
];

/// Does `work` on a thread for which these system `calls` fail, as they would on such a mount. Root is no exception.
fn refusing<T: Send>(calls: &[libc::c_long], errno: i32, work: impl FnOnce() -> T + Send) -> T {
    let rules = BTreeMap::from_iter(calls.iter().map(|&call| (call, Vec::new())));
    let (refusal, processor) =
        (SeccompAction::Errno(errno.cast_unsigned()), env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, processor).unwrap();
    let filter = BpfProgram::try_from(filter).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| seccompiler::apply_filter(&filter).map(|()| work())).join().unwrap().unwrap()
    })
}

#[test]
fn a_mount_that_cannot_be_written_or_cannot_rename_is_found_before_the_first_step() {
    in_folder(&[2], |mesh, shared| {
        let mut run = run(mesh, HsdpConfig::default())?;
        let (checkpoints, export) =
            (Checkpoints::new(&shared.path), Export::new(shared.path.join("out"), DType::F32));
        for (calls, errno, words) in [
            (NEW_FOLDERS, libc::EROFS, "Read-only file system"),
            (RENAMES, libc::EPERM, "can rename folders"),
        ] {
            refusing(calls, errno, || {
                assert_error(checkpoints.resume(run.state()), System, words);
                assert_error(checkpoints.claim(&run.model), System, words);
                assert_error(export.check(&run.model), System, words);
            });
            assert_eq!(names(&shared.path), [""; 0]);
            shared.everyone.barrier()?;
        }
        checkpoints.save(1, run.state())?;
        refusing(NEW_FOLDERS, libc::EROFS, || {
            assert_eq!(checkpoints.resume(run.state()).unwrap().unwrap().step(), 1);
            assert_error(checkpoints.claim(&run.model), System, "Read-only file system");
        });
        checkpoints.claim(&run.model)?;
        assert_eq!(names(&shared.path), ["step-00000001"]);
        Ok(())
    });
}

#[test]
fn finished_files_outlive_a_commit_that_fails() {
    in_folder(&[2], |mesh, shared| {
        let mut run = run(mesh, HsdpConfig::default())?;
        let checkpoints = Checkpoints::new(shared.path.join("run")).keep(1);
        let export = Export::new(shared.path.join("out"), DType::F32);
        let kept = "its files are complete, and stay there";
        refusing(RENAMES, libc::EXDEV, || {
            assert_error(checkpoints.save(1, run.state()), System, kept);
            assert_error(checkpoints.start_save(2, run.state()).unwrap().wait(), System, kept);
            assert_error(export.save(&run.model), System, kept);
        });
        checkpoints.save(3, run.state())?;
        assert_error(export.save(&run.model), Invalid, "has the files of an earlier export");
        for step in [1, 2] {
            let folder = shared.path.join(format!("run/step-0000000{step}.being-written"));
            assert_eq!(load(folder, run.state())?.step(), step);
        }
        Ok(Pretrained::new(shared.path.join("out.being-written")).load(&run.model).map(drop)?)
    });
}

#[test]
fn a_dangling_link_is_not_taken_for_a_new_run() {
    in_folder(&[2], |mesh, shared| {
        let (run, link) = (run(mesh, HsdpConfig::default())?, shared.path.join("link"));
        shared.first(|| Ok(symlink("not/mounted", &link)?))?;
        let words = r#"link" is a link to "not/mounted", which does not exist"#;
        for folder in [link.clone(), link.join(""), link.join("run")] {
            let checkpoints = Checkpoints::new(&folder);
            assert_error(checkpoints.latest(), BadFile, words);
            assert_error(checkpoints.resume(State::of(&run.model)), BadFile, words);
            assert_error(checkpoints.save(1, State::of(&run.model)), BadFile, words);
            assert_error(Export::new(&folder, DType::F32).check(&run.model), BadFile, words);
        }
        Ok(())
    });
}

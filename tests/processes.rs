//! What else happens to a rank's process, and must not harm its job: children, forks, threads that
//! outlive `main`, and being stopped.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, process, thread};

use devicemesh::ErrorKind::Invalid;
use devicemesh::ReduceOp::Sum;
use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::launch::{self, Job};
use devicemesh::{Buffer, DType, Device, DeviceMesh, Group, World};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};

use crate::common::command::run;
use crate::common::process::{
    Background, assert_gone, eventually, lacks_user_namespaces, part, reserve_port, this_test_as,
};
use crate::common::{Outcome, assert_error, job, job_with};
use crate::training::support::{hsdp, vectors};

/// Enough elements that peers use a buffer where it lies.
const LEN: usize = 10_000;

fn assert_sums(group: &Group) -> Outcome {
    let ones = Buffer::from_slice(&Device::CPU, &[1_i32; LEN])?;
    let sums = group.start_all_reduce(ones, Sum).wait()?;
    assert!(sums.as_slice::<i32>()? == [group.size() as i32; LEN]);
    Ok(())
}

#[test]
fn a_program_that_a_rank_starts_is_no_rank_of_its_job() {
    match part().as_deref() {
        Some("fail alone") => {
            let world = World::global().unwrap();
            return println!("{world:?}: {}", world.abort("on purpose"));
        }
        Some(_) => {
            let main = |world: &World| {
                println!("{world:?}");
                assert_sums(&Group::new(world, "cpu", 0..3)?)
            };
            return launch::run(3, main).into_result().unwrap();
        }
        None => {}
    }
    let folder = tempfile::tempdir().unwrap();
    let trace = format!("DEVICEMESH_TRACE={}", folder.path().join("trace").display());
    // The launcher itself runs under srun, whose place the child must not take either.
    let variables = [trace.as_str(), "SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID=0"];
    let report = job_with(&variables, 2, |world| {
        let (group, trace) = (Group::new(world, "cpu", 0..2)?, env::var("DEVICEMESH_TRACE")?);
        if world.rank() == 0 {
            fs::remove_file(&trace)?;
        }
        group.barrier()?;
        let alone = run(&mut this_test_as("fail alone")).lines().concat();
        assert!(alone.contains("World(rank 0 of 1): rank 0 failed: on purpose"), "{alone}");
        // As `sbatch` starts it, with the rank's variables and not those of Slurm's step.
        let mut submitted = this_test_as("fail alone");
        submitted.env("SLURM_JOB_ID", "2").env_remove("SLURM_STEP_NUM_TASKS");
        assert!(run(&mut submitted).lines().concat().contains("World(rank 0 of 1)"));
        let own_job = run(&mut this_test_as("launch")).lines().concat();
        assert_eq!(own_job.matches(" of 3)").count(), 3, "{own_job}");
        assert!(!Path::new(&trace).exists(), "a child has written the job's trace");
        assert_sums(&group)
    });
    report.result.unwrap();
}

/// Leaves the mesh to a thread that never ends. Rank 0 goes on until rank 1's process has gone, and
/// for long enough to hear if that was a death.
fn leave_the_mesh_behind() -> Outcome {
    let (mesh, mut pids) = (DeviceMesh::new("cpu", [2], ["all"])?, [0; 2]);
    mesh.group(0)?.all_gather(&[process::id() as i32], &mut pids)?;
    let rank = mesh.rank();
    thread::spawn(move || {
        let _held = mesh;
        thread::sleep(Duration::MAX);
    });
    if rank == 0 {
        assert_gone(&pids[1].to_string(), 1);
        thread::sleep(Duration::from_millis(300));
        Group::new(&World::global()?, "cpu", [0])?.barrier()?;
    }
    Ok(())
}

#[test]
fn a_rank_that_returns_ends_cleanly_while_another_thread_holds_its_mesh() {
    job(2, |_| leave_the_mesh_behind()).result.unwrap();
}

#[test]
#[cfg(target_env = "gnu")]
fn so_does_one_whose_main_has_no_launch_run() {
    if part().is_some() {
        leave_the_mesh_behind().unwrap();
        return println!("left it behind");
    }
    let (rank, logs) = (this_test_as("rank"), tempfile::tempdir().unwrap());
    let job = Job::new("env").args(["DEVICEMESH_TEST_PART=rank".as_ref(), rank.get_program()]);
    let job = job.args(rank.get_args()).ranks(2).log_dir(logs.path()).show_only([]);
    job.run().into_result().unwrap();
    let said = fs::read_to_string(logs.path().join("attempt_0/0/stdout.log")).unwrap();
    assert!(said.contains("left it behind"), "{said}");
}

/// Runs `child` on a copy of `value` in a forked process, which must succeed.
#[allow(unsafe_code)]
fn in_a_fork<T>(value: T, child: impl FnOnce(T) -> Outcome) -> T {
    unsafe extern "C" {
        fn fork() -> i32;
    }
    // SAFETY: The other threads are asleep, so they hold no lock that the child needs.
    let Some(pid) = Pid::from_raw(unsafe { fork() }) else {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| child(value)));
        process::exit(if matches!(outcome, Ok(Ok(()))) { 0 } else { 1 })
    };
    let (_, status) = waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    value
}

#[test]
fn a_forked_child_leaves_its_parent_s_buffers_and_job_untouched() {
    // With `launch::run` the child could not drop the last handle of the job.
    let Some(transport) = part() else {
        for transport in ["builtin", "tcp"] {
            for rank in by_hand(transport, |_| {}).map(Background::finish) {
                assert!(rank.lines().concat().contains("untouched"), "{rank:?}");
            }
        }
        return;
    };
    let rank = || -> Outcome {
        let mesh = DeviceMesh::new("cpu", [2], ["all"])?;
        assert_sums(mesh.group(0)?)?;
        let sevens = || Buffer::from_slice(&Device::CPU, &[7_i32; LEN]);
        let owned = (mesh, [sevens()?, sevens()?]);
        thread::sleep(Duration::from_millis(100));
        let (mesh, buffers) = in_a_fork(owned, |(mesh, [dropped, mut written])| {
            drop(dropped);
            written.as_slice_mut::<i32>()?[0] = 9;
            assert_eq!(written.as_slice::<i32>()?[..2], [9, 7]);
            std::mem::forget(sevens()?);
            assert_error(mesh.group(0)?.barrier(), Invalid, "is a fork of rank");
            let started = mesh.group(0)?.start_all_reduce(written, Sum).wait();
            assert_error(started, Invalid, "is a fork of rank");
            mesh.world().abort("in the child");
            Ok(())
        });
        assert!(buffers.iter().all(|it| it.as_slice::<i32>() == Ok(&[7; LEN])));
        let fresh = Buffer::zeros(&Device::CPU, DType::I32, LEN)?;
        assert!(fresh.as_slice::<i32>()? == [0; LEN]);
        assert_sums(mesh.group(0)?)?;
        // A new group needs the coordinator, and over TCP the listener too.
        assert_sums(&Group::new(mesh.world(), "cpu", [1, 0])?)
    };
    rank().unwrap();
    println!("untouched over {transport}");
}

#[test]
fn a_forked_child_that_drops_a_model_leaves_it_its_folder() -> devicemesh::Result<()> {
    let report = job(1, |_| {
        let model = hsdp(&DeviceMesh::new("cpu", [1], ["shard"])?, vectors([4]).0)?;
        let folder = tempfile::tempdir()?;
        Checkpoints::new(&folder).start_save(1, State::of(&model))?.wait()?;
        thread::sleep(Duration::from_millis(100));
        let model = in_a_fork(model, |_| Ok(()));
        assert!(fs::File::open(&folder)?.try_lock().is_err());
        Ok(Checkpoints::new(&folder).save(2, State::of(&model)).map(drop)?)
    });
    report.result
}

/// Starts this test as two ranks with no launcher. They use TCP if that is their `part`.
fn by_hand(part: &str, adjust: impl Fn(&mut process::Command)) -> [Background; 2] {
    let (held, port) = reserve_port();
    // The ranks have yet to take the port.
    std::mem::forget(held);
    ["0", "1"].map(|rank| {
        let mut command = this_test_as(part);
        command.envs([("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1")]);
        command.env("MASTER_PORT", port.to_string()).env("DEVICEMESH_TIMEOUT", "30");
        command.env("DEVICEMESH_TRANSPORT", if part == "tcp" { "tcp" } else { "builtin" });
        adjust(&mut command);
        Background::start(&mut command)
    })
}

const PATIENCE: Duration = Duration::from_secs(3);

/// One rank waits for the other at this `place`, from when the file `wait` appears until `come` does.
fn wait_at(place: &str) -> Outcome {
    let folder = PathBuf::from(env::var("FOLDER")?);
    let is_late = env::var("RANK")? == if place == "store" { "0" } else { "1" };
    let gate = |here: &[&str]| {
        if here.contains(&place) {
            println!("ready");
            let file = folder.join(if is_late { "come" } else { "wait" });
            eventually("the file appears", || file.exists());
            println!("going");
        }
    };
    gate(&["store", "coordinator"]);
    let world = World::global()?.with_timeout(PATIENCE);
    gate(&["meeting"]);
    let group = Group::new(&world, "cpu", 0..2)?;
    gate(&["shared memory", "tcp"]);
    assert_sums(&group)
}

#[test]
fn a_job_that_is_stopped_for_longer_than_its_timeout_goes_on() {
    if let Some(place) = part() {
        return wait_at(&place).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let jobs = ["store", "coordinator", "meeting", "shared memory", "tcp"].map(|place| {
        by_hand(place, |rank| {
            rank.env("FOLDER", folder.path());
            if ["store", "coordinator"].contains(&place) {
                rank.env("DEVICEMESH_TIMEOUT", PATIENCE.as_secs().to_string());
            }
        })
    });
    let (ranks, moment) = (jobs.as_flattened(), Duration::from_millis(300));
    ranks.iter().for_each(|rank| rank.await_words("ready", 1));
    fs::write(folder.path().join("wait"), "").unwrap();
    let goes = |rank: &&Background| rank.so_far().stdout.contains("going");
    eventually("a rank of each job waits", || ranks.iter().filter(goes).count() == jobs.len());
    for (signal, time) in [(Signal::STOP, PATIENCE), (Signal::CONT, Duration::ZERO)] {
        thread::sleep(moment);
        ranks.iter().for_each(|rank| rank.signal(signal));
        thread::sleep(time);
    }
    thread::sleep(moment);
    fs::write(folder.path().join("come"), "").unwrap();
    for ended in jobs.into_iter().flatten().map(Background::finish) {
        assert_eq!(ended.status, Some(0), "{ended:?}");
    }
}

#[test]
fn ranks_in_separate_user_namespaces_are_one_host_and_reach_each_other() {
    if lacks_user_namespaces() {
        return;
    }
    let report = job_with(&["unshare", "-Ur", "env"], 2, |_| {
        let mesh = DeviceMesh::over_hosts("cpu", ["replicate", "shard"])?;
        assert_eq!(mesh.group("shard")?.size(), 2);
        assert_sums(mesh.group("shard")?)
    });
    report.result.unwrap();
}

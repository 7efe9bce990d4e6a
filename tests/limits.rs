//! Ranks that reach a limit of the system name it. They do so at once, and not at a deadline.

use std::fs;

use devicemesh::ErrorKind::{OutOfMemory, RankFailed, System};
use devicemesh::ReduceOp::Sum;
use devicemesh::{Buffer, DType, Device, Group, Result};
use rustix::process::{Resource, Rlimit, Uid, geteuid, getrlimit, setrlimit};

use crate::common::process::lacks_user_namespaces;
use crate::common::{Outcome, assert_error, job, job_with};

fn limit(resource: Resource, to: u64) -> Outcome {
    Ok(setrlimit(resource, Rlimit { current: Some(to), maximum: Some(to) })?)
}

fn allocate(mib: usize) -> Result<Buffer> {
    Buffer::zeros(&Device::CPU, DType::U8, mib << 20)
}

/// Makes 80 connections between two ranks, of which `victim` calls `restrict` first.
fn connect_often(victim: usize, restrict: impl FnOnce() -> Outcome) -> Result<()> {
    let report = job_with(&["DEVICEMESH_TRANSPORT=tcp"], 2, |world| {
        if world.rank() == victim {
            restrict()?;
        }
        let connect = |_| Group::new(world, "cpu", 0..2).and_then(|it| it.barrier().map(|()| it));
        Ok((0..80).map(connect).collect::<Result<Vec<_>>>().map(drop)?)
    });
    report.result
}

#[test]
fn the_limit_on_open_files_is_raised_for_tcp_or_else_named() {
    // Rank 0 accepts the connections, and rank 1 makes them.
    for victim in [0, 1] {
        let result = connect_often(victim, || limit(Resource::Nofile, 64));
        assert_eq!(result.as_ref().unwrap_err().rank(), Some(victim));
        assert_error(result, System, "the limit of 64 open files (`ulimit -n`)");
    }
    let soft = Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) };
    connect_often(0, || Ok(setrlimit(Resource::Nofile, soft)?)).unwrap();
}

#[test]
fn the_limit_on_the_size_of_files_allows_what_fits_and_is_named() {
    let report = job(2, |world| {
        limit(Resource::Fsize, 4 << 20)?;
        let mut ones = Buffer::from_slice(&Device::CPU, &vec![1_u8; 1 << 20])?;
        Group::new(world, "cpu", 0..2)?.all_reduce(&mut ones, Sum)?;
        assert!(ones.as_slice::<u8>()?.iter().all(|&sum| sum == 2));
        assert_error(allocate(4), OutOfMemory, "4096 KiB in a file (`ulimit -f`)");
        limit(Resource::Fsize, 64 << 10)?;
        Ok(Group::new(world, "cpu", 0..2).map(drop)?)
    });
    assert_error(report.result, RankFailed, "64 KiB in a file (`ulimit -f`)");
}

#[test]
fn the_limit_on_threads_is_named() {
    let report = job(1, |world| {
        let (group, buffer) = (Group::new(world, "cpu", [0])?, allocate(1)?);
        limit(Resource::Nproc, 1)?;
        // Root is exempt.
        if geteuid().is_root() {
            rustix::thread::set_thread_uid(Uid::from_raw(65_534))?;
        }
        Ok(group.start_all_reduce(buffer, Sum).wait().map(drop)?)
    });
    assert_error(report.result, System, "1 processes and threads of this user (`ulimit -u`)");
}

#[test]
fn the_limit_on_address_space_is_named() {
    let report = job(1, |_| {
        let pages: u64 =
            fs::read_to_string("/proc/self/statm")?.split(' ').next().unwrap().parse()?;
        limit(Resource::As, pages * rustix::param::page_size() as u64 + (256 << 20))?;
        assert_error(allocate(512), OutOfMemory, "KiB of address space (`ulimit -v`)");
        Ok(allocate(1).map(drop)?)
    });
    report.result.unwrap();
}

/// A folder of files stands in for the cgroups of both versions, in the rank's own mount namespace.
#[test]
fn the_memory_limit_of_a_cgroup_is_named() {
    if lacks_user_namespaces() {
        return;
    }
    let root = tempfile::tempdir().unwrap();
    for (folder, file) in [("", "memory.max"), ("memory", "memory.limit_in_bytes")] {
        let (folder, limit) = (root.path().join(folder), (100 << 20).to_string());
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(file), &limit).unwrap();
        fs::write(folder.join("memory.memsw.limit_in_bytes"), &limit).unwrap();
        fs::write(folder.join("memory.swap.max"), "0").unwrap();
        let held = format!("active_anon {}\ninactive_anon 0\n", 90 << 20);
        fs::write(folder.join("memory.stat"), held).unwrap();
    }
    let mount = r#"mount --bind "$0" /sys/fs/cgroup && exec env "$@""#;
    let inside = ["unshare", "-Urm", "sh", "-c", mount, root.path().to_str().unwrap()];
    let report = job_with(&inside, 1, |_| {
        assert_error(
            allocate(11),
            OutOfMemory,
            "hold 90 MiB, and may hold 100 MiB (/sys/fs/cgroup",
        );
        Ok(allocate(9).map(drop)?)
    });
    report.result.unwrap();
}

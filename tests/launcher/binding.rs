//! `--bind-to`, on whatever cores this host has. The library's own tests have larger hosts.

use std::collections::BTreeSet;

use super::*;

/// The CPUs of each rank.
fn cpus(flags: &str) -> Result<Vec<BTreeSet<usize>>, Ended> {
    let ended = run(&mut job(flags, "grep Cpus_allowed_list /proc/self/status | cut -f2"));
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().unwrap()..=last.parse().unwrap()
    };
    let parse = |list: &str| list.split(',').flat_map(range).collect();
    if ended.status == Some(0) { Ok(ended.stdout.lines().map(parse).collect()) } else { Err(ended) }
}

#[test]
fn ranks_that_are_bound_to_cores_share_out_all() {
    let all = cpus("").unwrap().remove(0);
    assert_eq!(cpus("--nproc-per-node 2 --bind-to none").unwrap(), [all.clone(), all.clone()]);
    assert!(cpus("--bind-to numa").unwrap()[0].is_subset(&all));
    match cpus("--nproc-per-node 2 --bind-to core") {
        Ok(two) => assert!(two[0].is_disjoint(&two[1]) && &two[0] | &two[1] == all, "{two:?}"),
        Err(ended) => ended.assert_error("this process may use 1 on this host"),
    }
    let too_many = format!("--nproc-per-node {} --bind-to core", all.len() + 1);
    cpus(&too_many).unwrap_err().assert_error("cores of their own");
}

#[test]
fn binding_near_a_gpu_needs_one() {
    run(job("--numa-binding node", "true").env("CUDA_VISIBLE_DEVICES", ""))
        .assert_error("cannot bind ranks near their GPUs: ");
}

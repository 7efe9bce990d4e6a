//! What Slurm's variables say about a step, beyond its ranks.

use std::fs::File;

use rustix::process::{Pid, getpgid, getpgrp};

use super::variables::variable;

/// Whether this program was started from a shell such as that of `srun -n4 --pty bash`. The step has
/// 4 tasks, but only the first has a terminal, and the others are not running this program.
///
/// `srun -n4 --pty ./train` has the same variables, and so has a step that is started from that shell. But
/// only an interactive shell gives its commands a terminal, and a process group other than the task's.
pub(super) fn is_in_interactive_shell() -> bool {
    let task = variable("SLURM_TASK_PID").and_then(|pid| pid.parse::<u32>().ok());
    let task = task.and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
    variable("SLURM_PTY_PORT").is_some()
        && variable("SLURM_PROCID").is_some_and(|rank| rank == "0")
        && File::open("/dev/tty").is_ok()
        && task.is_none_or(|task| getpgid(Some(task)) != Ok(getpgrp()))
}

/// Whether this is the first task on `host`, which need not have rank 0. `None` unless `host` is the
/// first of the step, since the other hosts could not tell whether it names any.
pub(super) fn is_first_task_on(host: &str) -> Option<bool> {
    let first = first_host(&variable("SLURM_STEP_NODELIST")?)?;
    let is_first = host.strip_prefix(&first).is_some_and(|it| it.is_empty() || it.starts_with('.'));
    let (node, task) = (variable("SLURMD_NODENAME")?, variable("SLURM_LOCALID")?);
    is_first.then(|| node == first && task == "0")
}

/// `gpu03` for `gpu[03-05,09],other`.
pub(super) fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        host += plain;
        let Some(rest) = rest.strip_prefix('[') else { return (!host.is_empty()).then_some(host) };
        let (ranges, rest) = rest.split_once(']')?;
        host += ranges.split([',', '-']).next()?;
        list = rest;
    }
}

#[test]
fn the_first_host_keeps_its_zeros_and_hyphens() {
    for (list, first) in [
        ("a", Some("a")),
        ("gpu-a,gpu-b[1-2]", Some("gpu-a")),
        ("gpu[03-05,09],other", Some("gpu03")),
        ("r[2,4]-n[10-11].ib", Some("r2-n10.ib")),
        ("gpu[03", None),
        ("", None),
    ] {
        assert_eq!(first_host(list).as_deref(), first);
    }
}

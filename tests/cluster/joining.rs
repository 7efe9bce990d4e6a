//! Ranks make one job, or are refused at once, under the variables and stores of other launchers.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use devicemesh::{Group, ReduceOp, World};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::cluster::hosts::{Hosts, command, succeed};
use crate::common::command::run;
use crate::common::process::{Background, reserve_port};
use crate::common::{Outcome, rerun};

pub fn count_ranks(world: &World) -> Outcome {
    let mut count = [1];
    Group::new(world, "cpu", 0..world.size())?.all_reduce(&mut count, ReduceOp::Sum)?;
    println!("counted {}", count[0]);
    Ok(())
}

/// Asserts that these processes are all the ranks of one job, which ran [`count_ranks`].
#[track_caller]
pub fn assert_one_job(ranks: Vec<Background>) {
    let (size, ended) = (ranks.len(), succeed(ranks));
    assert_eq!(ended.stdout.matches(&format!("counted {size}\n")).count(), size, "{ended:?}");
}

/// `env` with these variables, in which `@` stands for the rank.
fn with(variables: &str, rank: usize) -> Command {
    let mut env = command(["env", "DEVICEMESH_TRANSPORT=builtin", "DEVICEMESH_TIMEOUT=30"]);
    env.args(variables.replace('@', &rank.to_string()).split_whitespace());
    env
}

#[test]
fn ranks_of_an_unknown_mpi_launcher_make_one_job_or_are_refused() {
    let start = |program: &[&str]| {
        for variables in [
            "PMI_RANK=@ PMI_SIZE=2",
            "MV2_COMM_WORLD_RANK=@ MV2_COMM_WORLD_SIZE=2",
            "PMIX_RANK=@ WORLD_SIZE=2",
            // srun has started the launcher's daemon.
            "PMI_RANK=@ PMI_SIZE=2 SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=0",
        ] {
            let (_held, port) = reserve_port();
            let variables = format!("{variables} MASTER_ADDR=127.0.0.1 MASTER_PORT={port}");
            let start = |rank| Background::start(with(&variables, rank).args(program));
            assert_one_job((0..2).map(start).collect());
        }
        for (variables, words) in [
            ("PMI_RANK=@ PMI_SIZE=2", "MASTER_ADDR is not set; PMI_RANK shows"),
            ("PMIX_RANK=@", "WORLD_SIZE is not set; PMIX_RANK shows"),
            ("PALS_RANKID=@", "WORLD_SIZE is not set; PALS_RANKID shows"),
            ("ALPS_APP_PE=@", "WORLD_SIZE is not set; ALPS_APP_PE shows"),
        ] {
            (0..2).for_each(|rank| run(with(variables, rank).args(program)).assert_error(words));
        }
    };
    rerun(start, count_ranks);
}

#[test]
fn a_single_task_runs_alone() {
    let start = |program: &[&str]| {
        for variables in [
            "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 WORLD_SIZE=1",
            "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMIX_RANK=0",
            "PMI_RANK=0 PMI_SIZE=1",
        ] {
            assert_one_job(vec![Background::start(with(variables, 0).args(program))]);
        }
    };
    rerun(start, count_ranks);
}

#[test]
fn a_shell_from_srun_with_a_terminal_is_no_rank_but_a_script_is() {
    let start = |program: &[&str]| {
        let (_held, port) = reserve_port();
        let variables = format!(
            "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 SLURM_PROCID=@ SLURM_PTY_PORT=1 \
             PMI_RANK=@ PMI_SIZE=2 MASTER_PORT={port}"
        );
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let screens = [(); 2].map(|()| openpt(flags).unwrap());
        // `set -m` is the job control of an interactive shell.
        let first_task = |screen, first_line| {
            unlockpt(screen).unwrap();
            let script = format!(r#"{first_line}; SLURM_TASK_PID=$$ env "$@"; exit"#);
            let mut task = with(&variables, 0);
            task.args(["setsid", "--ctty", "--wait", "bash", "-c", &script, "bash"]);
            Background::start(task.args(program).stdin(ioctl_tiocgptpeer(screen, flags).unwrap()))
        };
        assert_one_job(vec![first_task(&screens[0], "set -m")]);
        let second_task = Background::start(with(&variables, 1).args(program));
        assert_one_job(vec![first_task(&screens[1], "true"), second_task]);
    };
    rerun(start, count_ranks);
}

#[test]
fn under_slurm_rank_0_need_not_be_on_the_first_host() {
    let start = |program: &[&str]| {
        let Some(hosts) = Hosts::new(2) else { return };
        for (step, address) in ["", "MASTER_ADDR=a"].into_iter().enumerate() {
            let start = |(rank, host): (usize, usize)| {
                let variables = format!(
                    "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=@ SLURM_LOCALID={} SLURMD_NODENAME={} \
                     SLURM_STEP_NODELIST=a,b SLURM_JOB_ID=1 SLURM_STEP_ID={step} {address}",
                    rank / 2,
                    ["a", "b"][host]
                );
                let env = with(&variables, rank);
                Background::start(hosts.on(host).arg("env").args(env.get_args()).args(program))
            };
            assert_one_job([1, 0, 0, 1].into_iter().enumerate().map(start).collect());
        }
    };
    rerun(start, count_ranks);
}

type Table = (Mutex<HashMap<Vec<u8>, Vec<u8>>>, Condvar);

/// Serves one client as the store of PyTorch 2.4 would, which hangs up on a ping.
fn serve_as_old_store(mut client: &TcpStream, (table, changed): &Table) -> io::Result<()> {
    fn take<const N: usize>(mut client: &TcpStream) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        client.read_exact(&mut bytes).map(|()| bytes)
    }
    let blob = |mut client: &TcpStream| {
        let mut bytes = vec![0; u64::from_le_bytes(take(client)?) as usize];
        client.read_exact(&mut bytes).map(|()| bytes)
    };
    let [validate, set, get, add, wait] = [0, 1, 3, 4, 6];
    loop {
        match take::<1>(client)?[0] {
            request if request == validate => _ = take::<4>(client)?,
            request if request == set => {
                let (key, value) = (blob(client)?, blob(client)?);
                table.lock().unwrap().insert(key, value);
                changed.notify_all();
            }
            request if request == get => {
                let key = blob(client)?;
                let value = table.lock().unwrap()[&key].clone();
                client.write_all(&[&(value.len() as u64).to_le_bytes(), &value[..]].concat())?;
            }
            request if request == add => {
                let (key, amount) = (blob(client)?, i64::from_le_bytes(take(client)?));
                let mut table = table.lock().unwrap();
                let held = table.entry(key).or_insert(vec![0; 8]);
                let sum = i64::from_le_bytes(held[..].try_into().unwrap()) + amount;
                *held = sum.to_le_bytes().into();
                client.write_all(held)?;
            }
            request if request == wait => {
                let (_count, key) = (take::<8>(client)?, blob(client)?);
                drop(changed.wait_while(table.lock().unwrap(), |it| !it.contains_key(&key)));
                client.write_all(&[0])?;
            }
            _ => return Ok(()),
        }
    }
}

#[test]
fn a_store_that_has_no_ping_serves() {
    let start = |program: &[&str]| {
        let (store, table) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Table>::default());
        let variables = format!(
            "RANK=@ WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True \
             MASTER_ADDR=127.0.0.1 MASTER_PORT={}",
            store.local_addr().unwrap().port()
        );
        thread::spawn(move || {
            for client in store.incoming().flatten().take(2) {
                let table = Arc::clone(&table);
                thread::spawn(move || serve_as_old_store(&client, &table));
            }
        });
        let start = |rank| Background::start(with(&variables, rank).args(program));
        assert_one_job((0..2).map(start).collect());
    };
    rerun(start, count_ranks);
}

//! The rest of torchrun's flags, its `PET_*` variables, and its file for a rank's error.

use std::collections::BTreeMap;

use devicemesh::World;
use serde_json::Value;

use super::*;
use crate::common::command::bare;
use crate::common::process::{Background, part, reserve_port, this_test_as};
use crate::common::rerun;

const BOTH_STREAMS: &str = "echo out$RANK; echo err$RANK >&2";

/// The flags in the reference's table that has this first heading, each with the words after it.
fn table(heading: &str) -> BTreeMap<String, String> {
    let reference = include_str!("../../docs/reference.md");
    let rows = reference.split_once(&format!("| {heading} |")).unwrap().1.lines().skip(2);
    let mut flags = BTreeMap::new();
    for row in rows.take_while(|row| row.starts_with('|')) {
        for usage in row.split('|').nth(1).unwrap().split('`').filter(|it| it.starts_with("--")) {
            let (flag, value) = usage.split_once(' ').unwrap_or((usage, ""));
            flags.insert(flag.into(), value.into());
        }
    }
    flags
}

#[test]
fn the_reference_lists_every_flag_and_says_what_becomes_of_it() {
    let tables = ["torchrun's flag", "Our own flag", "Has no effect", "Is refused"].map(table);
    let help = run(&mut launcher("--help")).stdout;
    let usages = help.lines().map(str::trim).filter(|line| line.starts_with('-'));
    let flags = usages.filter_map(|line| line.split(' ').find(|word| word.starts_with("--")));
    let mut offered = Vec::from_iter(flags.filter(|&flag| flag != "--help"));
    let mut listed = Vec::from_iter(tables.iter().flat_map(BTreeMap::keys));
    offered.sort_unstable();
    listed.sort_unstable();
    assert_eq!(offered, listed);

    let [.., no_effect, refused] = tables;
    assert_eq!(help.matches("No effect: ").count(), no_effect.len());
    assert_eq!(help.matches("Refused: ").count(), refused.len());
    for (flag, value) in no_effect {
        assert_eq!(run(&mut launcher(&format!("{flag} {value} echo ran"))).lines(), ["ran"]);
    }
    for (flag, value) in refused {
        run(&mut launcher(&format!("{flag} {value} true")))
            .assert_error(&format!("{flag} is not supported: "));
    }
}

#[test]
fn a_command_that_was_written_for_torchrun_runs() {
    let flags = "--nnode=1 --nproc 2 --rdzv_conf join_timeout=900,read_timeout=60 --role trainer \
                 --monitor-interval 5 --local-addr 127.0.0.1 --master-addr [127.0.0.1] \
                 --log-dir /dev/null --rdzv-endpoint= --local-ranks-filter=";
    let ended = run(&mut job(flags, "echo $ROLE_NAME $ROLE_RANK $MASTER_ADDR"));
    assert_eq!(ended.lines(), ["trainer 0 127.0.0.1", "trainer 1 127.0.0.1"]);
    if TcpListener::bind("[::1]:0").is_ok() {
        assert_eq!(run(&mut job("--master-addr [::1]", "echo $MASTER_ADDR")).lines(), ["::1"]);
    }
}

#[test]
fn a_bad_value_is_named_with_its_flag_or_variable() {
    for (flags, words) in [
        ("--tee 4", "for --tee: expected 0, 1 for stdout"),
        ("-r 0:1,x", "for --redirects"),
        ("--rdzv-conf timeout", "expected KEY=VALUE"),
        ("--rdzv-conf timeout=soon", "\"soon\" is no number of seconds"),
        ("--rdzv-conf store_type=file", "store_type must be tcp"),
        ("--rdzv-backend etcd", "give static or c10d"),
        ("--signals-to-handle SIGTERM,SIGKILL", "\"SIGKILL\" is none of SIGTERM,"),
        ("--shutdown-timeout nan", "for --shutdown-timeout"),
        ("--numa-binding near", "expected node, socket"),
        ("-m", "--module is not supported"),
    ] {
        run(&mut job(flags, "true")).assert_error(words);
    }
    for (variable, words) in [
        (("PET_NNODES", "4:1"), "for PET_NNODES: expected a number of hosts"),
        (("PET_MODULE", "1"), "PET_MODULE is not supported"),
        (("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "x"), "for TORCH_ELASTIC_SHUTDOWN_TIMEOUT"),
    ] {
        run(job("", "true").envs([variable])).assert_error(words);
    }
    run(&mut launcher("--print-completion zsh")).assert_error("devicemesh completions");
}

#[test]
fn redirects_hide_a_stream_and_tee_marks_it() {
    let logs = tempfile::tempdir().unwrap();
    let shown = |flags: &str| {
        let mut command = job(&format!("--nproc-per-node 2 --log-dir . {flags}"), BOTH_STREAMS);
        let ended = run(command.current_dir(&logs).env("DEVICEMESH_HOST", "a"));
        let log = fs::read_to_string(logs.path().join("attempt_0/1/stderr.log")).unwrap();
        assert_eq!(log, "err1\n");
        let mut errors = Vec::from_iter(ended.stderr.lines());
        errors.sort_unstable();
        [ended.lines(), errors].concat().join(" ")
    };
    assert_eq!(shown("-r 3"), "");
    assert_eq!(shown("--redirects 0:1,1:2"), "out1 err0");
    assert_eq!(shown("-r 3 -t 1"), "[default0]:out0 [default1]:out1");
    assert_eq!(shown("--tee 3 --role rank --local-ranks-filter 1"), "[rank1]:out1 [rank1]:err1");
    let flags = "--tee 1:2 --log-line-prefix-template ${hostname}/$rank:";
    assert_eq!(shown(flags), "out0 out1 a/1:err1 err0");
}

#[test]
fn redirects_with_no_folder_say_where_the_logs_are() {
    let temporary = tempfile::tempdir().unwrap();
    let ended = run(job("-r 3", BOTH_STREAMS).env("TMPDIR", temporary.path()));
    let folder = fs::read_dir(&temporary).unwrap().next().unwrap().unwrap().path();
    assert_eq!(ended.stderr, format!("the ranks' logs are in {folder:?}\n"));
    assert_eq!(fs::read_to_string(folder.join("attempt_0/0/stdout.log")).unwrap(), "out0\n");
}

#[test]
fn a_flag_counts_before_its_variable() {
    let variables = [("PET_NPROC_PER_NODE", "2"), ("PET_ROLE", "a"), ("PET_MODULE", "0")];
    let ended = run(job("--role b", "echo $WORLD_SIZE $ROLE_NAME").envs(variables));
    assert_eq!(ended.lines(), ["2 b", "2 b"]);
}

#[test]
fn a_job_inside_a_pod_s_job_or_beside_it_stays_on_its_host() {
    for (flags, run_id) in
        [("--standalone --nproc-per-node 2", ""), ("--nproc-per-node 2", "outer")]
    {
        let variables =
            [("PET_NNODES", "2"), ("PET_NODE_RANK", "1"), ("TORCHELASTIC_RUN_ID", run_id)];
        assert_eq!(run(job(flags, "echo $WORLD_SIZE").envs(variables)).lines(), ["2", "2"]);
    }
}

/// What the commands print, when each is started as a pod of one job.
fn as_pods<const N: usize>(pods: [Command; N]) -> Vec<String> {
    let (_held, port) = reserve_port();
    let start = |(node, mut pod): (usize, Command)| {
        pod.env("PET_NNODES", N.to_string()).env("PET_NODE_RANK", node.to_string());
        pod.env("PET_MASTER_ADDR", "localhost").env("PET_MASTER_PORT", port.to_string());
        Background::start(pod.env("DEVICEMESH_TIMEOUT", "30"))
    };
    let pods = Vec::from_iter(pods.into_iter().enumerate().map(start));
    pods.into_iter().map(|pod| pod.finish().lines().join("; ")).collect()
}

#[test]
fn ranks_are_counted_within_their_role() {
    let script = "echo $RANK $ROLE_NAME $ROLE_RANK $ROLE_WORLD_SIZE";
    let pods = ["a", "b", "a"].map(|role| job(&format!("--role {role}"), script));
    assert_eq!(as_pods(pods), ["0 a 0 2", "1 b 0 1", "2 a 1 2"]);
}

#[test]
fn programs_that_start_themselves_are_one_job_under_the_variables() {
    let program = |mesh| {
        let mut command = bare("2d_setup");
        command.args(["--device", "cpu", "--mesh", mesh]);
        command
    };
    let expected = ["rank 0: dim0 [0, 1]", "rank 1: dim0 [0, 1]"];
    assert_eq!(as_pods([program("2"), program("2")]), expected);
    let on_one_host = run(program("2").envs([("PET_NNODES", "1"), ("PET_NPROC_PER_NODE", "7")]));
    assert_eq!(on_one_host.lines(), expected);
    run(program("3").env("PET_NNODES", "2")).assert_error("does not divide the program's 3 ranks");
}

#[test]
fn a_program_that_starts_no_ranks_refuses_to_be_a_pod() {
    if part().is_some() {
        return println!("{}", World::global().unwrap_err());
    }
    let said = run(this_test_as("pod").env("PET_NNODES", "2")).stdout;
    assert!(said.contains("PET_NNODES is \"2\", but no launcher has started"), "{said}");
}

#[test]
fn the_rendezvous_config_sets_the_wait_and_the_first_host() {
    let (_held, port) = reserve_port();
    let alone = |config| {
        let flags = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1";
        run(&mut job(&format!("{flags}:{port} --rdzv-conf {config}"), "true"))
    };
    alone("is_host=1,join_timeout=0.3").assert_error("waited 300ms for the launcher on node 1");
    alone("is_host=false,timeout=0.3").assert_error("no launcher answered on 127.0.0.1");
}

#[test]
fn each_rank_leaves_the_first_cause_for_torchrun() {
    let start = |program: &[&str]| {
        let (folder, (_held, port)) = (tempfile::tempdir().unwrap(), reserve_port());
        let file = |rank| folder.path().join(format!("{rank}.json"));
        let start = |rank: usize| {
            let mut command = Command::new("env");
            command.envs([("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1")]);
            command.env("RANK", rank.to_string()).env("MASTER_PORT", port.to_string());
            Background::start(command.env("TORCHELASTIC_ERROR_FILE", file(rank)).args(program))
        };
        for (rank, process) in [0, 1].map(start).into_iter().enumerate() {
            process.finish();
            let written: Value = serde_json::from_slice(&fs::read(file(rank)).unwrap()).unwrap();
            assert_eq!(written["message"]["message"], "rank 1 failed: no \"data\"");
            let time = written["message"]["extraInfo"]["timestamp"].as_str().unwrap();
            assert!(time.parse::<u64>().unwrap() > 1_700_000_000);
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    };
    rerun(start, |world| {
        let group = devicemesh::Group::new(world, "cpu", 0..2);
        if world.rank() == 1 {
            Err("no \"data\"")?;
        }
        assert!(group.and_then(|group| group.barrier()).is_err());
        // torchrun may end a rank before its `main` has returned.
        std::process::exit(1)
    });
}

//! What `devicemesh bench` reports. How fast anything is does not matter here.

use std::process::Command;

use serde_json::Value;

use crate::common::command::{Ended, run};
use crate::common::device;

fn bench(flags: &str) -> Ended {
    let mut command = Command::new(env!("CARGO_BIN_EXE_devicemesh"));
    run(command.arg("bench").args(flags.split(' ')).args(["--device", &device()]))
}

fn json(flags: &str) -> Vec<Value> {
    let ended = bench(&format!("{flags} --json"));
    assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    ended.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn figure(row: &Value, name: &str) -> f64 {
    row[name].as_f64().unwrap()
}

#[test]
fn a_sweep_has_one_checked_row_for_each_size() {
    for (collective, counts, passes) in [
        ("all-reduce", [24.0, 1536.0, 98_304.0], 2.0),
        ("reduce-scatter", [8.0, 512.0, 32_768.0], 1.0),
        ("all-gather", [8.0, 512.0, 32_768.0], 1.0),
    ] {
        let rows = json(&format!("{collective} --ranks 3 -b 96 -e 1MiB -f 64 -n 3 -w 1"));
        let column = |name| Vec::from_iter(rows.iter().map(|row| figure(row, name)));
        assert_eq!(column("bytes"), [96.0, 6144.0, 393_216.0]);
        assert_eq!((column("count"), column("wrong")), (counts.to_vec(), vec![0.0; 3]));
        let [bytes, time, busbw] = ["bytes", "time_us", "busbw"].map(|name| figure(&rows[2], name));
        assert!((busbw * time * 1e3 / bytes - passes * 2.0 / 3.0).abs() < 1e-9);
    }
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let plain = if device() == "cpu" { " --plain" } else { "" };
    let ended = bench(&format!("all-reduce -b 300K -e 300k -d bfloat16{plain}"));
    let rows =
        Vec::from_iter(ended.stdout.lines().map(|line| Vec::from_iter(line.split_whitespace())));
    assert_eq!(
        rows[1],
        ["#", "size", "count", "type", "redop", "time", "algbw", "busbw", "#wrong"]
    );
    assert_eq!((&rows[3][..4], rows[3][7]), (&["307200", "153600", "bf16", "sum"][..], "0"));
}

#[test]
fn a_step_learns_and_stays_within_its_memory() {
    let model = "step --mesh 2x2 --width 1024 --layers 6 --rows 2 --warmup 1 --steps 3";
    let [hsdp, local] =
        ["hsdp", "local"].map(|name| json(&format!("{model} --strategy {name}")).remove(0));
    for report in [&hsdp, &local] {
        assert!(figure(report, "last_loss") < figure(report, "first_loss"), "{report}");
        assert!(figure(report, "wait_ms") < figure(report, "step_ms"), "{report}");
    }
    // Shards of weights, gradients and AdamW's two moments; and four whole units.
    let unit = 1025.0 * 1024.0 * 4.0 / f64::from(1 << 20);
    let (shards, used) =
        (4.0 * 6.0 * unit / 2.0, figure(&hsdp, "peak_mib") - figure(&hsdp, "idle_mib"));
    assert!(shards < used && used < 1.1 * (shards + 4.0 * unit), "{hsdp}");
}

#[test]
fn ddp_learns_as_hsdp_does_whatever_its_buckets() {
    let last_loss = |flags: &str| {
        figure(
            &json(&format!("step --width 64 --layers 4 --steps 3 --strategy {flags}"))[0],
            "last_loss",
        )
    };
    let expected = last_loss("hsdp");
    for flags in [
        "ddp",
        "ddp --first-bucket-cap 1K --bucket-cap 20K",
        "ddp --bucket-cap 1 --no-optimize-ddp",
    ] {
        assert!((last_loss(flags) - expected).abs() < 1e-6);
    }
    bench("step --strategy ddp --first-bucket-cap 0").assert_error("the first bucket cap is zero");
}

#[test]
fn a_checkpoint_is_set_against_a_copy_and_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let report =
        json(&format!("checkpoint --mb 3 --rounds 1 --dir {}", folder.path().display())).remove(0);
    assert!((figure(&report, "bytes") / 3e6 - 1.0).abs() < 0.05, "{report}");
    assert!(
        [
            "copy_s",
            "save_s",
            "load_s",
            "cold_load_s",
            "memory_copy_s",
            "stall_s",
            "overlapped_step_s"
        ]
        .iter()
        .all(|time| figure(&report, time) > 0.0)
    );
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn each_kernel_is_set_against_a_copy() {
    let rows = json("kernels --mib 1 --at-least 0");
    assert_eq!((rows.len(), rows[5]["kernel"].as_str()), (12, Some("adamw")));
    let ratio = figure(&rows[5], "gb_per_s") / figure(&rows[0], "gb_per_s");
    assert!((figure(&rows[5], "of_copy") / ratio - 1.0).abs() < 1e-9);
}

#[test]
fn a_decoder_step_is_set_against_its_products() {
    let rows = json("decoder --model tests/reference/llama/qwen3 --tokens 16 --steps 2");
    // For each token: two layers of 1,419 weights and 16 x 24 for attention, and a head of 67 x 11.
    let flops = figure(&rows[0], "gflops") * figure(&rows[0], "step_ms") * 1e6;
    assert!((flops / f64::from(6 * 16 * (2 * (1419 + 384) + 737)) - 1.0).abs() < 1e-9);
    let share = figure(&rows[0], "gflops") / figure(&rows[0], "product_gflops");
    assert!((figure(&rows[0], "of_products") / share - 1.0).abs() < 1e-9);
}

#[test]
fn kernels_below_the_least_share_fail_by_name() {
    let ended = bench("kernels --mib 1 --at-least 4000000000");
    for kernel in
        ["scale", "add", "sum of squares", "sgd", "adamw", "f32 to bf16", "bf16 to f32", "silu"]
    {
        ended.assert_error(&format!(" {kernel} ("));
    }
    ended.assert_error("below 4000000000% of a copy's bandwidth: scale (");
    assert!(ended.stdout.contains("bias gradient") && !ended.stderr.contains("gradient"));
}

#[test]
fn impossible_requests_are_refused() {
    bench("all-reduce -b 2K -e 1K").assert_error("more than -e");
    bench("all-reduce -b lots").assert_error("'lots'");
    bench("all-gather -b 900T").assert_error("cannot allocate");
    bench("all-reduce --ranks 0").assert_error("cannot start 0 ranks");
    bench("step --mesh 2x2x2").assert_error("1 or 2 dimensions");
}

#[test]
fn the_coordinator_serves_more_ranks_than_it_may_open_files_at_first_or_names_the_limit() {
    let under = |limit: &str| {
        let script = format!(
            "ulimit {limit} 256 && exec \"$0\" bench coordinator --replicas 40 --repeats 2"
        );
        run(Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_devicemesh")]))
    };
    // It fails unless every step is matched, and the one rank that strays is named.
    let ended = under("-S -n");
    assert_eq!(ended.lines().len(), 7);
    assert!(ended.stdout.contains("for 320 simulated ranks"), "{ended:?}");
    under("-n").assert_error(
        "320 ranks need 352 open files, but the limit is 256; raise it with `ulimit -n`",
    );
}

#[test]
fn adapters_beside_a_frozen_model_are_all_that_trains() {
    let of =
        |flags| json(&format!("optimizer tests/reference/llama/tied --steps 1 {flags}")).remove(0);
    let (whole, adapted) = (of("--muon"), of("--lora 1"));
    assert_eq!(
        (figure(&whole, "frozen"), figure(&adapted, "frozen")),
        (0.0, figure(&whole, "trainable"))
    );
    assert!(
        (1.0..figure(&adapted, "frozen") / 4.0).contains(&figure(&adapted, "trainable")),
        "{adapted}"
    );
}

//! `devicemesh run --trace`, and `devicemesh trace`.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use devicemesh::model::{Init, Units};
use devicemesh::optim::{Sgd, SgdConfig};
use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Optimizer};
use serde_json::{Value, json};

use crate::cluster::hosts::Hosts;
use crate::common::command::{Ended, run};
use crate::common::{Outcome, device, job_with};

const BINARY: &str = env!("CARGO_BIN_EXE_devicemesh");
const ODD: &str = "a\"<b>&'\u{1b}";

fn summary(file: &Path, flags: &str) -> Ended {
    run(Command::new(BINARY).arg("trace").arg(file).args(flags.split_whitespace()))
}

fn events(file: &Path) -> Vec<Value> {
    serde_json::from_str(&(fs::read_to_string(file).unwrap() + "]")).unwrap()
}

/// Three steps on 2x2, in each of which rank 2 does `meanwhile`.
fn train(meanwhile: fn(usize)) -> Outcome {
    let (mesh, mut units) =
        (DeviceMesh::new(device(), [2, 2], ["replicate", "<shard>"])?, Units::new());
    let unit = units.add_unit(ODD);
    let param = units.add_param(unit, "w", [1000], Init::Constant(1.0));
    let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
    let mut optimizer = Sgd::new(&model, 1.0, SgdConfig::default())?;
    for step in 1..=3 {
        model.forward(unit, |_| Ok((mesh.rank() == 2).then(|| meanwhile(step))))?;
        model.backward(unit, |_, grads| grads.add_to(param).map(drop))?;
        model.clip_grad_norm(1.0)?;
        optimizer.step(&model)?;
    }
    Ok(())
}

#[test]
fn a_slow_rank_is_named_and_names_stay_text() {
    let file =
        tempfile::tempdir().map(|folder| (folder.path().join("trace.json"), folder)).unwrap();
    let variable = format!("DEVICEMESH_TRACE={}", file.0.display());
    // On the CPU, two of the ranks are on another host.
    let hosts = ["sh", "-c", "DEVICEMESH_HOST=$((RANK / 2)) exec env \"$@\"", "sh"];
    let variables = [&[&*variable][..], if device() == "cpu" { &hosts[..] } else { &[] }].concat();
    job_with(&variables, 4, |_| train(|_| thread::sleep(Duration::from_millis(300))))
        .result
        .unwrap();

    let gathers =
        Vec::from_iter(events(&file.0).into_iter().filter(|it| it["name"] == "all_gather"));
    // The 1,000 elements are padded to two shards of 504.
    let described = |it: &Value| {
        [&it["args"]["unit"], &it["args"]["group"], &it["args"]["bytes"]]
            == [&json!(ODD), &json!("<shard>"), &json!(4032)]
    };
    assert!(gathers.len() == 4 * 3 && gathers.iter().all(described), "{gathers:?}");

    let said = summary(&file.0, "").lines().join("\n");
    // The stand-ins' events keep no real time.
    assert!(device() != "cpu" || said.contains("the slowest is rank 2:"), "{said}");
    let picture = fs::read_to_string(file.0.with_added_extension("svg")).unwrap();
    assert!(
        picture.contains("forward a\"&lt;b&gt;&amp;'\u{fffd}")
            && picture.contains(">&lt;shard&gt;<")
    );
    assert!(
        picture.contains(">step 3, ") && !picture.contains("<b>") && !picture.contains('\u{1b}')
    );
}

#[test]
fn a_trace_survives_a_killed_rank_and_being_cut_anywhere() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trace.json");
    let die =
        |step| (step == 3).then(|| signal_hook::low_level::raise(9)).map_or((), Result::unwrap);
    job_with(&[&format!("DEVICEMESH_TRACE={}", file.display())], 4, |_| train(die))
        .result
        .unwrap_err();
    assert!(summary(&file, "--ranks 2 --step 1").lines().concat().contains("drew step 1"));
    summary(&file, "--ranks 2 --step 3").assert_error("there is no step 3");
    summary(&file, "--ranks 0,3-4").assert_error("the trace has no rank 4");
    summary(&file, "--ranks 9").assert_error("the trace has no rank 9");
    summary(&file, &format!("--svg {}", file.display())).assert_error("names the trace itself");

    let whole = fs::read(&file).unwrap();
    for cut in (1..100).step_by(7) {
        fs::write(&file, &whole[..whole.len() - cut]).unwrap();
        summary(&file, "").lines();
    }
    for (text, words) in
        [("", "has no spans"), ("{}", "is no trace of devicemesh"), ("[1]", "is no trace")]
    {
        fs::write(&file, text).unwrap();
        summary(&file, "").assert_error(words);
    }
}

#[test]
fn the_figures_of_a_trace_that_is_written_by_hand() {
    let span = |rank, category, [start, length]: [u64; 2], args: Value| json!({"pid": rank, "cat": category, "name": "all_reduce", "ts": start, "dur": length, "args": args});
    let call = json!({"group": "g", "bytes": 8_000_000});
    let trace = json!([
        span(0, "compute", [0, 3000], json!({})),
        span(0, "collective", [1000, 6000], call.clone()),
        span(0, "wait", [3000, 4000], json!({})),
        span(1, "compute", [0, 5000], json!({})),
        span(1, "collective", [5000, 2000], call),
        span(1, "wait", [5000, 2000], json!({})),
    ]);
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("t"), format!("\u{feff}{trace:#}").replace('\n', "\r\n")).unwrap();
    let said =
        Vec::from_iter(summary(&folder.path().join("t"), "").stdout.split_whitespace()).join(" ");
    for words in [
        "4.0 ms on average, and 25% of that",
        "rank 1: it waited 2.0 ms, and the others a median of 4.0",
        "g all_reduce 1 7.6 MiB 3.7 GiB/s",
    ] {
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn the_launcher_s_flag_names_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let traced = |file: &str| {
        let flags = format!(
            "run --nproc-per-node 2 --trace {file} {BINARY} bench step --width 8 --steps 1"
        );
        run(Command::new(BINARY).args(flags.split(' ')).current_dir(&folder))
    };
    traced("t.json").lines();
    assert_eq!(
        events(&folder.path().join("t.json")).iter().filter(|it| it["cat"] == "step").count(),
        2 * 3
    );
    run(Command::new(BINARY).args(["run", "--trace", "t.json", "false"]).current_dir(&folder));
    summary(&folder.path().join("t.json"), "").assert_error("has no spans");
    fs::write(folder.path().join("train"), "#!/bin/sh").unwrap();
    traced("train").assert_error("which is no trace");
    assert_eq!(fs::read(folder.path().join("train")).unwrap(), b"#!/bin/sh");
    traced("absent/t.json").assert_error("cannot write the trace");
}

/// `devicemesh bench step`, which writes far more spans than a pipe holds.
fn long_traced(launcher: &str) -> String {
    format!("{launcher} {BINARY} bench step --mesh 2 --width 8 --steps 40")
}

#[test]
fn a_pipe_gets_the_trace_and_one_that_nobody_reads_is_named() {
    let traced = |reader: &str| {
        let folder = tempfile::tempdir().unwrap();
        let job = long_traced(&format!("{BINARY} run --nproc-per-node 2 --trace pipe"));
        let script = format!("mkfifo pipe; {reader} {job}; status=$?; wait; exit $status");
        (run(Command::new("sh").args(["-c", &script]).current_dir(&folder)), folder)
    };
    let [read, unopened, unread] = thread::scope(|scope| {
        ["cat pipe > copy &", "", "exec 3<> pipe;"]
            .map(|reader| scope.spawn(move || traced(reader)))
            .map(|trial| trial.join().unwrap())
    });
    assert_eq!((read.0.status, &*read.0.stderr), (Some(0), ""));
    assert!(events(&read.1.path().join("copy")).len() > 1000);
    unopened.0.assert_error("/pipe\": nobody reads that pipe");
    assert_eq!(unread.0.status, Some(0));
    assert!(unread.0.stderr.starts_with("warning: the trace "), "{:?}", unread.0);
    assert!(unread.0.stderr.ends_with("is cut short: nobody reads that pipe\n"));
}

#[test]
fn a_full_disk_cuts_the_trace_short_with_a_warning() {
    let Some(hosts) = Hosts::new(1) else { return };
    let folder = tempfile::tempdir().unwrap();
    let disk = folder.path().display();
    for job in [
        long_traced(&format!("{BINARY} run --nproc-per-node 2 --trace {disk}/t")),
        long_traced(&format!("RANK=0 WORLD_SIZE=1 DEVICEMESH_TRACE={disk}/t"))
            .replace("mesh 2", "mesh 1"),
    ] {
        let mount = format!("mount -t tmpfs -o size=32k small {disk}");
        let script = format!("{mount} && {job} && {BINARY} trace {disk}/t --svg /dev/null");
        let ended = run(hosts.on(0).args(["sh", "-c", &script]));
        let said = format!("warning: the trace \"{disk}/t\" is cut short: No space left on device");
        assert!(ended.stderr.starts_with(&said) && ended.stderr.lines().count() == 1, "{ended:?}");
        assert_eq!(ended.status, Some(0));
    }
}

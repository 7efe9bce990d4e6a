//! The examples, run as the manual says.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::common::command::{bare, example, run, stderr_on_a_terminal, steps};
use crate::common::device;

#[track_caller]
fn assert_alike(found: &[[f64; 3]], expected: &[[f64; 3]]) {
    let mut pairs = found.as_flattened().iter().zip(expected.as_flattened());
    let close = pairs.all(|(a, b)| (a - b).abs() < 1e-3);
    assert!(close && found.len() == expected.len(), "{found:?} {expected:?}");
}

#[test]
fn a_mesh_makes_the_groups_that_are_made_by_hand() {
    let ended = run(&mut example("2d_setup", ""));
    assert_eq!(ended.lines().len(), 8);
    assert_eq!(ended.lines()[5], "rank 5: replicate [1, 5] shard [4, 5, 6, 7]");
    assert_eq!(run(&mut example("2d_setup_manual", "")).lines(), ended.lines());
}

#[test]
fn slices_have_the_groups_of_their_mesh() {
    let ended = run(&mut example("3d_slicing", ""));
    assert_eq!(ended.lines()[5], "rank 5: replicate [1, 5] shard [5, 7] tp [4, 5]");
    let whole = run(&mut example("2d_setup", "--mesh 2x2x2 --names replicate,shard,tp"));
    assert_eq!(whole.lines(), ended.lines());
}

#[test]
fn the_device_that_was_picked_is_named_once() {
    let ended = run(bare("2d_setup").args(["--mesh", "3"]));
    assert_eq!(ended.lines()[2], "rank 2: dim0 [0, 1, 2]");
    assert_eq!(ended.stderr.matches("using device ").count(), 1, "{ended:?}");
}

#[test]
#[cfg(feature = "cli")]
fn the_launcher_starts_an_example_if_the_mesh_fits() {
    let launch = |flags: &str| {
        let (mut launcher, program) =
            (Command::new(env!("CARGO_BIN_EXE_devicemesh")), example("2d_setup", ""));
        run(launcher
            .arg("run")
            .args(flags.split(' '))
            .arg(program.get_program())
            .args(program.get_args()))
    };
    let recipe = launch("--nnodes=1 --nproc_per_node=8 --rdzv_id=100 --rdzv_endpoint=localhost:0");
    assert_eq!(recipe.lines(), run(&mut example("2d_setup", "")).lines());
    launch("--nproc-per-node 3").assert_error("mesh [2, 4] needs 8 ranks, but this job has 3");
}

#[test]
fn the_loss_falls_alike_on_every_mesh() {
    let ended = run(&mut example("hsdp", "--steps 40"));
    let all = steps(&ended);
    let ([first, start, _], [last, end, _]) = (all[0], all[all.len() - 1]);
    assert_eq!([first, last], [1.0, 40.0]);
    assert!(end < 0.9 * start, "{all:?}");
    assert!(ended.stdout.contains("memory per rank") && ended.stdout.contains("sample: \""));

    for mesh in ["1x1", "2x3"] {
        assert_alike(
            &steps(&run(&mut example("hsdp", &format!("--steps 40 --mesh {mesh}")))),
            &all,
        );
    }
    assert_eq!(steps(&run(&mut example("hsdp", "--steps 20"))), all[..2]);
}

#[test]
fn ddp_prints_its_plan_and_trains_as_hsdp_does() {
    let expected = steps(&run(&mut example("hsdp", "--steps 20")));
    let caps = "--steps 20 --first-bucket-cap 16K --bucket-cap 0.25MiB";
    for (flag, segment) in [("", 1), ("--no-optimize-ddp", 0)] {
        let ended = run(&mut example("ddp", &format!("{caps} {flag}")));
        let row = format!("1        {segment}   257.0 KiB  blocks.1.weight, blocks.1.bias\n");
        assert_eq!(ended.stdout.matches(&row).count(), 1, "{ended:?}");
        assert_alike(&steps(&ended), &expected);
    }
}

#[test]
fn a_run_resumes_exactly_and_on_any_mesh() {
    let train = |name, flags: &str, folder: &tempfile::TempDir| {
        run(example(name, flags).arg("--checkpoint").arg(folder.path()))
    };
    let [straight, stopped] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let expected = steps(&train("hsdp", "--steps 20 --save-every 6 --batch 48", &straight));
    let manifest = |folder: &tempfile::TempDir| {
        crate::common::command::manifest_of_any_run(&folder.path().join("step-00000012"))
    };
    train("hsdp", "--steps 5 --batch 48", &stopped);
    assert!(train("hsdp", "--steps 12 --batch 48", &stopped).stdout.starts_with("resumed from"));
    assert!(device() != "cpu" || manifest(&straight) == manifest(&stopped));

    train("hsdp", "--steps 14 --batch 48 --mesh 1x3", &stopped);
    train("hsdp", "--steps 16 --batch 48 --mesh 4x2", &stopped);
    assert_alike(&steps(&train("ddp", "--steps 20 --batch 48 --mesh 2", &stopped)), &expected[1..]);
    assert_eq!(steps(&train("ddp", "--steps 19 --batch 48 --mesh 2", &stopped)).len(), 0);
    assert_eq!(fs::read_dir(&stopped).unwrap().count(), 3);
    train("hsdp", "--mesh 2 --text LICENSE", &stopped).assert_error("is of other data");
}

const STORY: &str = include_str!("../examples/language/story.txt");

/// Checkpoints keep a place in the text, so it must never change.
#[test]
fn the_default_text_is_the_same_story() {
    let hash = String::from_iter(Sha256::digest(STORY).iter().map(|byte| format!("{byte:02x}")));
    assert_eq!(hash, "87230745803a62e1c7c1096821384e2c38102c37e6e7f20bfa3ed5d01d3a4f2f");
    let train =
        |flag| steps(&run(&mut example("hsdp", &format!("--mesh 1 --steps 2 --batch 8 {flag}"))));
    assert_eq!(train(""), train("--text examples/language/story.txt"));
}

fn edit_manifest(checkpoint: &Path, edit: impl FnOnce(&mut Value)) {
    let path = checkpoint.join("manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    edit(&mut manifest["checkpoint"]);
    manifest["crc32"] = crc32fast::hash(manifest["checkpoint"].to_string().as_bytes()).into();
    fs::write(path, manifest.to_string()).unwrap();
}

#[test]
fn only_a_checkpoint_of_an_earlier_default_text_resumes_with_new_data() {
    let folder = tempfile::tempdir().unwrap();
    let train = |series: &str, flags: &str| {
        let mut command = example("hsdp", &format!("--mesh 2 --batch 8 {flags}"));
        run(command.args(["--checkpoint", series]).current_dir(&folder))
    };
    let edit = |series: &str, edit: &dyn Fn(&mut Value)| {
        edit_manifest(&folder.path().join(series).join("step-00000003"), edit);
    };
    // As long as the default text of release 0.1.0.
    fs::write(folder.path().join("old.txt"), &STORY.repeat(2)[..30823]).unwrap();
    fs::write(folder.path().join("story.txt"), STORY).unwrap();
    for series in ["old", "expected"] {
        steps(&train(series, "--steps 3 --text old.txt"));
    }
    train("old", "--steps 5").assert_error("is of other data");

    // That release did not record whether the text was the user's.
    edit("old", &|it| (it["values"], it["sampler"]["samples"]) = (json!({}), json!(30810)));
    train("old", "--steps 5").assert_error("is of other data");
    edit("old", &|it| it["sampler"]["samples"] = json!(30811));
    train("old", "--steps 5 --text story.txt").assert_error("is of other data");
    let resumed = train("old", "--steps 5");
    assert_eq!(resumed.stdout.matches("the data starts anew").count(), 1, "{resumed:?}");

    let start = json!({"samples": STORY.len() - 12, "seed": 0, "epoch": 0, "dealt": 0});
    edit("expected", &|it| it["sampler"] = start.clone());
    assert_eq!(steps(&resumed), [steps(&train("expected", "--steps 5"))[0]]);
    assert!(!train("old", "--steps 6").lines().concat().contains("anew"));
}

#[test]
fn bf16_changes_the_loss_by_little() {
    let last = |name, flag| {
        steps(&run(&mut example(name, &format!("--steps 20 --batch 48 --mesh 2 {flag}"))))[1][1]
    };
    let exact = last("hsdp", "");
    for rounded in [last("hsdp", "--bf16"), last("ddp", "--bf16")] {
        assert!(rounded != exact && (rounded / exact - 1.0).abs() < 0.02, "{rounded} {exact}");
    }
}

#[test]
fn a_text_trains_alike_however_it_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let train = |name: &str, text: &[u8]| {
        fs::write(folder.path().join(name), text).unwrap();
        run(example("hsdp", "--mesh 2 --steps 2 --batch 8 --text").arg(folder.path().join(name)))
    };
    let clean = steps(&train("clean.txt", "naïve café\nopens\nlate\n".as_bytes()));
    assert_eq!(clean.len(), 2);
    assert_eq!(
        steps(&train("my notes.txt", "\u{feff}naïve café\r\nopens\r\nlate\r\n".as_bytes())),
        clean
    );
    assert_ne!(steps(&train("other.txt", b"thirteen byte")), clean);
    train("latin1.txt", b"na\xefve caf\xe9\nopens\nlate\n").assert_error("valid UTF-8");
    train("short.txt", b"twelve bytes").assert_error("too short: it has 12 bytes");
}

#[test]
fn mistakes_are_named_once() {
    for (name, flags, words) in [
        ("hsdp", "--text /no/such.txt", r#""/no/such.txt": No such file"#),
        ("hsdp", "--text /dev/zero", "not a regular file"),
        ("hsdp", "--batch 100", "8 ranks cannot share a batch of 100"),
        ("hsdp", "--batch 0", "--batch must be from 1 to 65536"),
        ("hsdp", "--mesh 2x0", "zero dimension"),
        ("hsdp", "--mesh 2x2x2", "replicas x shards"),
        ("hsdp", "--save-every 5", "required arguments were not provided"),
        ("hsdp", "--steps 1 --checkpoint LICENSE", r#"cannot list "LICENSE": Not a directory"#),
        ("ddp", "--bucket-cap 0", "the bucket cap is zero"),
        ("ddp", "--first-bucket-cap big", "'big'"),
        ("2d_setup", "--mesh 4294967296x4294967296", "overflows"),
        ("2d_setup", "--mesh 100x100", "cannot start 10000 ranks"),
        ("2d_setup", "--names dp,dp", r#""dp" is repeated"#),
    ] {
        run(&mut example(name, flags)).assert_error(words);
    }
    run(bare("hsdp").args(["--device", "tpu"])).assert_error(r#"unknown device "tpu""#);
    run(bare("hsdp").envs([("RANK", "first"), ("WORLD_SIZE", "8")]))
        .assert_error(r#"RANK is "first""#);
}

#[test]
fn only_a_terminal_gets_a_progress_bar() {
    let short = || example("hsdp", "--mesh 2 --steps 4 --batch 8");
    assert!(stderr_on_a_terminal(short()).contains("[##########..........] 2/4"));
    assert_eq!(run(&mut short()).stderr, "");
}

#[test]
fn tensor_parallelism_with_hsdp_matches_one_process() {
    let on = |mesh| steps(&run(&mut example("hsdp_tp", &format!("--mesh {mesh}"))));
    let alone = on("1x1x1");
    // The norm is one that gets clipped, so a wrong one would change the losses too.
    assert!(alone.len() == 5 && alone[4][1] < alone[0][1] && alone[0][2] > 0.02, "{alone:?}");
    for found in ["2x2x2", "1x2x3"].map(on) {
        let mut pairs = found.as_flattened().iter().zip(alone.as_flattened());
        assert!(
            pairs.all(|(a, b)| (a - b).abs() < 1e-5) && found.len() == 5,
            "{found:?} {alone:?}"
        );
    }
}

#[test]
fn tensor_parallelism_resumes_on_any_mesh() {
    let folder = tempfile::tempdir().unwrap();
    let go_on = |mesh, until| {
        let flags = format!("--mesh {mesh} --steps {until}");
        steps(&run(example("hsdp_tp", &flags).arg("--checkpoint").arg(folder.path())))
    };
    let found = [go_on("2x2x2", 2), go_on("1x2x3", 4), go_on("1x1x1", 6)].concat();
    let undisturbed = steps(&run(&mut example("hsdp_tp", "--mesh 1x1x1 --steps 6")));
    let mut pairs = found.as_flattened().iter().zip(undisturbed.as_flattened());
    assert!(
        pairs.all(|(a, b)| (a - b).abs() < 1e-5) && found.len() == 6,
        "{found:?} {undisturbed:?}"
    );
}

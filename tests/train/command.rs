//! The command's flags, output and refusals.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::tempdir;

use super::train;
use crate::common::command::{Ended, run, stderr_on_a_terminal, steps};
use crate::common::llama::{as_recorded, assert_as_recorded, copy_of, recorded};
use crate::common::{Outcome, device};

#[test]
fn every_strategy_and_way_to_save_memory_gives_the_recorded_steps() {
    let ways = [
        ("qwen3", "--mesh 2x2 --accumulate 2 --recompute"),
        ("mistral", "--mesh 1x2 --strategy ddp --accumulate 9 --recompute-layers 1"),
        ("untied", "--mesh 1"),
    ];
    for (name, flags) in ways {
        let ended = run(&mut train(recorded(name), flags));
        assert_as_recorded(&steps(&ended), name, 1..=8);
        assert_eq!(ended.stderr.matches(" s left, peak ").count(), 8);
    }
}

#[test]
fn in_bf16_the_losses_stay_close() {
    let [narrow, wide] =
        ["--bf16", ""].map(|flag| steps(&run(&mut train(recorded("qwen2"), flag))));
    let is_close =
        |(narrow, wide): (&[f64; 3], &[f64; 3])| (narrow[1] / wide[1] - 1.0).abs() < 0.01;
    assert!(
        narrow != wide && narrow.len() == 8 && narrow.iter().zip(&wide).all(is_close),
        "{narrow:?} {wide:?}"
    );
}

/// The ranks that a run has had, by its last line.
fn ranks(ended: &Ended) -> usize {
    assert_as_recorded(&steps(ended), "tied", 1..=1);
    ended.stdout.lines().last().unwrap().split(", ").skip(1).count()
}

#[test]
fn with_no_mesh_it_takes_the_launchers_ranks_else_all_gpus_else_two() {
    let (program, device) = (env!("CARGO_BIN_EXE_devicemesh"), device());
    let start = |launcher: &[&str]| {
        let mut command = Command::new(program);
        command
            .args(launcher)
            .args(["train", "--device", &device, "--steps", "1"])
            .env("STAND_IN_GPUS", "4");
        ranks(&run(&mut as_recorded(command, recorded("tied"), "--steps")))
    };
    assert_eq!(start(&["run", "--nproc-per-node", "3", program]), 3);
    assert_eq!(start(&[]), if device == "cpu" { 2 } else { 4 });
}

#[test]
fn a_terminal_gets_a_bar_and_idle_ranks_get_a_warning() {
    let shown = stderr_on_a_terminal(train(recorded("tied"), "--steps 2 --batch 1"));
    assert!(shown.contains("[############------------] 1/2 in "), "{shown:?}");
    assert!(
        shown.contains("warning: --batch 1 leaves some of the 2 ranks with no sample"),
        "{shown:?}"
    );
}

#[test]
fn a_run_goes_on_from_its_checkpoint_and_both_that_and_its_result_are_models() -> Outcome {
    let folder = tempdir()?;
    let (series, out) = (folder.path().join("series"), folder.path().join("out"));
    let resume = |flags| {
        let mut command = train(recorded("tied"), flags);
        command.arg("--checkpoint").arg(&series);
        command
    };
    assert_as_recorded(&steps(&run(&mut resume("--steps 3"))), "tied", 1..=3);
    let mut rest = resume("--mesh 1x3 --strategy ddp");
    assert_as_recorded(&steps(&run(rest.arg("--out").arg(&out))), "tied", 4..=8);
    run(&mut rest).assert_error("is not empty");

    let config: Value = serde_json::from_slice(&fs::read(out.join("config.json"))?)?;
    assert_eq!([&config["dtype"], &config["torch_dtype"]], ["float32"; 2]);
    assert!(out.join("tokenizer_config.json").exists());
    let [exported, saved] = [out, series.join("step-00000008")]
        .map(|model| steps(&run(&mut train(model, "--steps 1"))));
    assert!(exported == saved && saved[0][1] < 4.0, "{exported:?} {saved:?}");
    Ok(())
}

#[test]
fn files_with_a_byte_order_mark_and_crlf_train_like_clean_ones() -> Outcome {
    let folder = copy_of("untied")?;
    let text = folder.path().join("text.txt");
    fs::copy(recorded("text.txt"), &text)?;
    for name in ["text.txt", "config.json", "tokenizer.json"] {
        let path = folder.path().join(name);
        fs::write(&path, format!("\u{feff}{}", fs::read_to_string(&path)?.replace('\n', "\r\n")))?;
    }
    let ended = run(&mut train(&folder, &format!("--data {}", text.display())));
    assert_as_recorded(&steps(&ended), "untied", 1..=8);
    Ok(())
}

#[test]
fn bad_input_is_one_clear_error() -> Outcome {
    let folder = copy_of("tied")?;
    let text = folder.path().join("text.txt");
    for (contents, words) in [(&b"caf\xe9"[..], "valid UTF-8"), (b"", "it has 0 tokens")] {
        fs::write(&text, contents)?;
        run(&mut train(&folder, &format!("--data {}", text.display()))).assert_error(words);
    }
    run(&mut train(&folder, "--seq-len 2049")).assert_error("max_position_embeddings, 2048");
    run(&mut train(&folder, "--lr 1e30")).assert_error("try a lower --lr");
    let inside = format!("--out {0}/out --checkpoint {0}/out/series", folder.path().display());
    run(&mut train(&folder, &inside)).assert_error("--checkpoint lies in --out");
    run(&mut train(&folder, "--lr -1")).assert_error("learning rate");

    let path = folder.path().join("config.json");
    let usual: Value = serde_json::from_slice(&fs::read(&path)?)?;
    let settings = [
        ("model_type", json!("gpt2"), r#"model_type "gpt2" is not implemented"#),
        ("is_causal", json!(false), "is_causal false is not implemented"),
        ("attention_dropout", json!(0.1), "attention_dropout 0.1 is not implemented"),
        ("rope_scaling", json!({"type": "yarn"}), r#"rope_type "yarn" is not implemented"#),
        ("num_attention_heads", json!(0), "num_attention_heads must be from 1"),
        ("num_key_value_heads", json!(2), "does not divide the 3 heads"),
        ("hidden_size", json!("18"), "hidden_size has an invalid type"),
        ("vocab_size", json!(5), "but the model has 5"),
        ("tie_word_embeddings", json!(false), r#"missing: "lm_head.weight""#),
    ];
    for (name, value, words) in settings {
        let mut config = usual.clone();
        config[name] = value;
        fs::write(&path, config.to_string())?;
        run(&mut train(&folder, "")).assert_error(words);
    }
    fs::remove_file(folder.path().join("tokenizer.json"))?;
    run(&mut train(&folder, "")).assert_error("has no tokenizer: tokenizer.json is missing");
    run(&mut train("./nowhere", "")).assert_error("is neither a folder nor the id of a model");
    Ok(())
}

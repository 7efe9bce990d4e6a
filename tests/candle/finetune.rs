//! The examples, on the small Llamas that `scripts/peers/llama.py` has recorded.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::common::command::{example, run, steps};
use crate::common::{Outcome, device};

pub const REFERENCE: &str = "tests/reference/llama";

/// The command that was recorded, unless `flags` say otherwise.
pub fn finetune(model: impl AsRef<Path>, flags: &str) -> Command {
    let text = format!("{REFERENCE}/text.txt");
    let usual = [
        ["--text", &text],
        ["--seq-len", "17"],
        ["--batch", "7"],
        ["--steps", "8"],
        ["--lr", "0.01"],
    ];
    let mut command = example("finetune", flags);
    command.args(usual.iter().filter(|[flag, _]| !flags.contains(flag)).flatten());
    command.arg("--no-shuffle").arg("--model").arg(model.as_ref());
    command
}

fn recorded(name: &str) -> String {
    format!("{REFERENCE}/{name}")
}

#[track_caller]
pub fn assert_as_recorded(found: &[[f64; 3]], name: &str, numbers: impl Iterator<Item = u32>) {
    let all: Value = serde_json::from_slice(&fs::read(recorded("expected.json")).unwrap()).unwrap();
    assert!(found.iter().map(|step| step[0]).eq(numbers.map(f64::from)), "{found:?}");
    for &[step, loss, norm] in found {
        let expected = &all["steps"][name][step as usize - 1];
        let close =
            |at: usize, value: f64| (value / expected[at].as_f64().unwrap() - 1.0).abs() < 1e-3;
        assert!(
            close(0, loss) && close(1, norm),
            "{name}, step {step}: {loss} and {norm}, not {expected}"
        );
    }
}

/// Under `gpu-check`, ranks share a GPU if there are too few.
fn on_enough_gpus(command: Command, ranks: usize) -> Command {
    let gpus = env::var("DEVICEMESH_TEST_GPUS").map_or(ranks, |gpus| gpus.parse().unwrap());
    if gpus >= ranks {
        return command;
    }
    let mut launcher = Command::new("./devicemesh");
    launcher.args(["run", "--share-gpu", "--nproc-per-node", &ranks.to_string()]);
    launcher.arg(command.get_program()).args(command.get_args());
    launcher
}

fn copy_of(name: &str) -> Outcome<TempDir> {
    let folder = tempdir()?;
    for file in fs::read_dir(recorded(name))? {
        let file = file?;
        fs::copy(file.path(), folder.path().join(file.file_name()))?;
    }
    Ok(folder)
}

fn assert_trains_as_under_transformers(name: &str) {
    let ways = [
        (1, "--mesh 1x1"),
        (6, "--mesh 2x3"),
        (4, "--mesh 1x4"),
        (3, "--mesh 1x3 --strategy ddp"),
        (4, "--mesh 2x2 --accumulate 2 --recompute"),
        (2, "--mesh 1x2 --strategy ddp --accumulate 9 --recompute"),
    ];
    for (ranks, flags) in ways {
        let ended = run(&mut on_enough_gpus(finetune(recorded(name), flags), ranks));
        assert_as_recorded(&steps(&ended), name, 1..=8);
        assert_eq!(ended.stderr.matches(" tokens/s, ").count(), 8);
    }
}

#[test]
fn the_tied_llama_trains_as_under_transformers() {
    assert_trains_as_under_transformers("tied");
}

#[test]
fn the_untied_llama_trains_as_under_transformers() {
    assert_trains_as_under_transformers("untied");
}

#[test]
fn the_grouped_llama_trains_as_under_transformers() {
    assert_trains_as_under_transformers("grouped");
}

#[test]
fn in_bf16_a_gpu_stays_close_and_the_cpu_says_that_it_cannot() {
    let [narrow, wide] =
        ["--bf16", ""].map(|flag| run(&mut on_enough_gpus(finetune(recorded("tied"), flag), 2)));
    if device() == "cpu" {
        return narrow.assert_error("cannot multiply bf16 matrices on the cpu");
    }
    assert!((steps(&narrow)[7][1] / steps(&wide)[7][1] - 1.0).abs() < 0.03, "{narrow:?} {wide:?}");
}

#[test]
fn a_run_goes_on_from_its_checkpoint_and_both_that_and_its_result_are_models() -> Outcome {
    let folder = tempdir()?;
    let (series, out) = (folder.path().join("series"), folder.path().join("out"));
    let resume = |flags| {
        let mut command = finetune(recorded("tied"), flags);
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
        .map(|model| steps(&run(&mut finetune(model, "--steps 1"))));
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
    let ended = run(&mut finetune(&folder, &format!("--text {}", text.display())));
    assert_as_recorded(&steps(&ended), "untied", 1..=8);
    Ok(())
}

#[test]
fn bad_input_is_one_clear_error() -> Outcome {
    let folder = copy_of("tied")?;
    let text = folder.path().join("text.txt");
    for (contents, words) in [(&b"caf\xe9"[..], "valid UTF-8"), (b"", "it has 0 tokens")] {
        fs::write(&text, contents)?;
        run(&mut finetune(&folder, &format!("--text {}", text.display()))).assert_error(words);
    }
    run(&mut finetune(&folder, "--seq-len 2049")).assert_error("max_position_embeddings, 2048");
    run(&mut finetune(&folder, "--lr 1e30")).assert_error("try a lower --lr");
    let inside = format!("--out {0}/out --checkpoint {0}/out/series", folder.path().display());
    run(&mut finetune(&folder, &inside)).assert_error("--checkpoint lies in --out");
    run(&mut finetune(&folder, "--lr -1")).assert_error("learning rate");

    let path = folder.path().join("config.json");
    let usual: Value = serde_json::from_slice(&fs::read(&path)?)?;
    let settings = [
        ("model_type", json!("gpt2"), r#"model_type "gpt2" is not implemented"#),
        ("hidden_act", json!("gelu"), r#"hidden_act "gelu" is not implemented"#),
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
        run(&mut finetune(&folder, "")).assert_error(words);
    }
    fs::remove_file(folder.path().join("tokenizer.json"))?;
    run(&mut finetune(&folder, "")).assert_error("has no tokenizer: tokenizer.json is missing");
    run(&mut finetune("./nowhere", "")).assert_error("is neither a folder nor the id of a model");
    Ok(())
}

#[test]
fn the_convolutional_network_learns() {
    let ended = run(&mut on_enough_gpus(example("convnet", ""), 2));
    let right: u32 = ended.lines()[0].split(' ').next().unwrap().parse().unwrap();
    assert!(right >= 190, "{ended:?}");
}

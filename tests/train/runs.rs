//! A run as a whole: its config file, its resumes, what it shows, and pretraining.

use std::fs;

use serde_json::Value;

use super::chat::{Workplace, assert_as_recorded};
use super::tuning::assert_close;
use crate::common::command::{run, steps};
use crate::common::{Outcome, device};

#[test]
fn a_config_file_has_the_flags_settings_and_flags_win() -> Outcome {
    let place = Workplace::new()?;
    let config = "\u{feff}model = 'model'\r\ndata = [\"chats.jsonl\"]  # one file\nbatch = 0x3\nsteps = 8\nlr = 1_0e-3\n\
        no_shuffle = true\nschedule = \"cosine\"\nwarmup = 2\nbetas = [0.8, 0.9]\nweight-decay = 0.5\n\
        decay-matrices-only = true\nclip = 0.5\nmesh = [1, 2]\nbf16 = false\nrecompute = true\n";
    let train = |config: &str, flags: &str| {
        place.write("run.toml", config);
        run(&mut place.command(&format!("train --config run.toml --device {} {flags}", device())))
    };
    assert_as_recorded(&train(config, ""), "tuned", 1..=8);
    let back = "--schedule constant --warmup 0 --betas 0.9,0.999 --weight-decay 0.01 --decay-matrices-only=false --clip 1";
    assert_as_recorded(
        &train(config, &format!("{back} --recompute-layers 1 --data chats.jsonl")),
        "full",
        1..=8,
    );
    assert_eq!(steps(&train(config, "--epochs 1")).len(), 5);
    let adapted =
        train(&format!("{config}lora = 1"), "--from-scratch=false --merge=false --dry-run");
    assert!(adapted.stdout.contains("8 steps of 3 samples train 80 of "), "{adapted:?}");

    let faults = [
        ("\nlearning_rate = 1", r#"line 2: there is no setting "learning_rate""#),
        ("\n\nbatch = 0", "line 3: invalid value '0' for '--batch <N>'"),
        ("bf16 = 'yes'", "bf16 is true or false"),
        ("lr = [1]", "lr cannot have the type array"),
        ("[train]\nlr = 1", "not in a table [train]"),
        ("seq_len = 4\nseq-len = 5", "is set twice"),
        ("lr = 1\nmodel = a/b", "line 2: "),
    ];
    for (config, words) in faults {
        train(config, "--data chats.jsonl").assert_error(words);
    }
    Ok(())
}

#[test]
fn a_resume_takes_the_very_next_sample_names_what_has_changed_and_notices_other_data() -> Outcome {
    let place = Workplace::new()?;
    let whole = steps(&place.train("--seed 5 --epochs 2"));
    assert_eq!(whole.len(), 10);
    let first = place.train("--seed 5 --epochs 2 --steps 3 --checkpoint series");
    fs::rename(place.path("chats.jsonl"), place.path("moved.jsonl"))?;
    let same = "--seed 5 --checkpoint series --data moved.jsonl";
    let rest = place.train(&format!("{same} --epochs 2 --mesh 3x1 --lr 1e-2"));
    assert_close(&[steps(&first), steps(&rest)].concat(), &whole);
    let changes = Vec::from_iter(rest.stdout.lines().filter(|line| line.contains("has changed")));
    let expected = [
        "--data has changed: it was chats.jsonl, and is moved.jsonl",
        "--mesh has changed: it was 1x2, and is 3x1",
        "--steps has changed: it was 3, and is not set",
    ];
    assert_eq!(changes, expected);

    place.train(&format!("{same} --lora 2 --dry-run")).assert_error("holds a whole model");
    place.write(
        "model/chat_template.jinja",
        format!("a{}", place.read("model/chat_template.jinja")),
    );
    let other = place.train(&format!("{same} --steps 11 --optimizer muon"));
    assert!(other.stderr.contains("warning: the same records now give other tokens"), "{other:?}");
    assert!(other.lines().contains(&"the optimizer starts anew"), "{other:?}");
    place.write("moved.jsonl", place.read("moved.jsonl").replacen("mesh", "rank", 1));
    place.train(&format!("{same} --steps 12")).assert_error("is of other data");
    let anew = place.train(&format!("{same} --epochs 1 --new-data"));
    assert!(anew.lines().contains(&"the data starts anew") && steps(&anew).len() == 5, "{anew:?}");
    Ok(())
}

#[test]
fn metrics_have_each_step_once_after_a_resume_and_the_run_ends_with_its_picture_and_answer()
-> Outcome {
    let place = Workplace::new()?;
    let flags = "--metrics metrics --checkpoint metrics --save-every 4 --validate chats.jsonl --validate-every 4";
    assert_as_recorded(&place.train(&format!("{flags} --steps 6")), "full", 1..=6);
    // As after a kill in the middle of a line.
    fs::remove_dir_all(place.path("metrics/step-00000006"))?;
    place.write("metrics/metrics.jsonl", place.read("metrics/metrics.jsonl") + "{\"step\":7,");
    let ended = place.train(&format!("{flags} --prompt mesh\u{1b} --answer-tokens 3"));
    assert_as_recorded(&ended, "full", 5..=8);

    let lines = place
        .read("metrics/metrics.jsonl")
        .lines()
        .map(str::parse)
        .collect::<Result<Vec<Value>, _>>()?;
    assert!(lines.iter().map(|line| line["step"].as_u64().unwrap()).eq(1..=8));
    for (line, step) in lines.iter().zip(1..) {
        let figure = |name: &str| line[name].as_f64().unwrap();
        assert!(
            ["loss", "grad_norm", "tokens_per_second", "peak_memory_mib"]
                .iter()
                .all(|it| figure(it) > 0.0)
        );
        assert!(figure("lr") == 0.01 && (0.0..=1.0).contains(&figure("waiting_share")));
        assert_eq!(line["validation_loss"].is_f64(), step % 4 == 0);
    }
    assert_eq!(place.read("metrics/metrics.jsonl.superseded").lines().count(), 3);
    let files = fs::read_dir(place.path("metrics"))?.flatten();
    let events = Vec::from_iter(
        files.filter(|file| file.file_name().to_string_lossy().contains("tfevents")),
    );
    let bytes = fs::read(events[0].path())?;
    assert_eq!(
        (events.len(), bytes.windows(9).filter(|name| name == b"grad_norm").count()),
        (1, 8)
    );
    assert_eq!(place.read("metrics/loss.svg").matches("<circle").count(), 8 + 2);
    let picture = ended.stdout.split_once("o in validation:\n").unwrap().1;
    assert!(
        picture.lines().next().unwrap().ends_with("|*")
            && picture.contains("\nprompt: mesh\\u{1b}\nanswer: "),
        "{picture}"
    );
    Ok(())
}

#[test]
fn a_dry_run_shows_a_sample_and_finds_mistakes_without_reading_a_weight() -> Outcome {
    let place = Workplace::new()?;
    place.write("one.jsonl", r#"{"instruction": "a mesh", "output": "of ranks"}"#);
    let ended = place.train(
        "--dry-run --data one.jsonl chats.jsonl --seq-len 40 --lora 2 --mesh auto --out out",
    );
    assert!(
        ended.lines().contains(&"  ⟦of ranks<end>") && ended.stdout.contains("a rank needs about"),
        "{ended:?}"
    );
    assert!(
        ended.stderr.contains(" of the 14 samples are longer than --seq-len 40, and are cut"),
        "{ended:?}"
    );
    assert!(steps(&ended).is_empty() && !place.path("out").exists());

    place
        .train("--dry-run --schedule linear --warmup 9")
        .assert_error("a warmup of 9 steps does not fit");
    place.train("--dry-run --seq-len 3").assert_error("no sample of --data has a trained token");
    place.train("--dry-run --out model").assert_error("is not an empty folder");
    place.edit("model/config.json", serde_json::json!({"intermediate_size": 20}));
    place.train("--dry-run").assert_error("has the shape [19, 12], and not [20, 12]");
    Ok(())
}

#[test]
fn a_batch_with_nothing_to_train_is_skipped() -> Outcome {
    let place = Workplace::new()?;
    place.write("texts.jsonl", r#"{"text": "a mesh"} {"text": ""} {"text": "of ranks"}"#);
    let ended = place.train("--data texts.jsonl --batch 1 --epochs 1");
    assert!(ended.lines().contains(&"batch 2 has no trained token, and is skipped"), "{ended:?}");
    assert_eq!(Vec::from_iter(steps(&ended).iter().map(|step| step[0])), [1.0, 3.0]);
    Ok(())
}

#[test]
fn a_config_alone_is_pretrained_on_mixed_token_files_on_the_planners_mesh() -> Outcome {
    let place = Workplace::new()?;
    for (name, words) in [("a", "the mesh of a rank "), ("b", "a step of the shard ")] {
        place.write("text.txt", words.repeat(100));
        let made =
            run(&mut place
                .command(&format!("tokenize --model model --data text.txt --out {name}.bin")));
        assert!(made.lines()[0].ends_with(" tokens"), "{made:?}");
    }
    fs::create_dir(place.path("bare"))?;
    fs::copy(place.path("model/config.json"), place.path("bare/config.json"))?;
    let flags = "--from-scratch --model bare/config.json --data a.bin b.bin --weights 2,1 --seq-len 12 --seed 1";
    let whole = place
        .train(&format!("{flags} --mesh auto --batch 4 --lr 0.05 --out out --tokenizer model"));
    assert_eq!(place.read("out/tokenizer.json"), place.read("model/tokenizer.json"));
    assert!(
        whole.stdout.contains("the planner takes ")
            && steps(&whole)[7][1] < 0.6 * steps(&whole)[0][1],
        "{whole:?}"
    );
    let parts = [3, 8].map(|last| {
        steps(
            &place
                .train(&format!("{flags} --batch 4 --lr 0.05 --steps {last} --checkpoint series")),
        )
    });
    assert_close(&parts.concat(), &steps(&whole));
    place.train(&flags.replace("2,1", "2")).assert_error("each file needs one weight");
    Ok(())
}

#[test]
fn a_validation_that_fails_at_the_end_loses_nothing() -> Outcome {
    let place = Workplace::new()?;
    // A token that the model lacks, beyond the stretch that is checked at the start.
    let file = place.write("large.bin", [vec![0; 20_000], vec![255; 2]].concat());
    fs::File::options().write(true).open(file)?.set_len(1 << 25)?;
    let flags = "--validate large.bin --seq-len 99 --steps 1 --checkpoint series --out out --metrics metrics";
    place.train(flags).assert_error("its token 10000 is 65535");
    assert!(place.path("series/step-00000001").exists() && place.path("out/config.json").exists());

    let again = || {
        place.train(
            "--validate chats.jsonl --seq-len 99 --steps 1 --checkpoint series --metrics metrics",
        )
    };
    assert_eq!(
        [again(), again()].map(|ended| ended.lines().concat().matches("validation 1 loss").count()),
        [1, 0]
    );
    let line: Value = place.read("metrics/metrics.jsonl").parse()?;
    assert!(line["loss"].is_f64() && line["validation_loss"].is_f64(), "{line}");
    Ok(())
}

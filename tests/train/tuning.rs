//! `devicemesh train` on chats, in full and with LoRA.

use devicemesh::checkpoint::Pretrained;
use serde_json::{Value, json};

use super::chat::{Workplace, assert_as_recorded};
use crate::common::Outcome;
use crate::common::command::{Ended, steps};

/// With batches of 3, one rank of the last has no sample.
const MESHES: [&str; 3] =
    ["--mesh 1x2 --accumulate 2", "--mesh 3x1 --strategy ddp", "--mesh 2x2 --recompute"];

#[track_caller]
pub fn assert_close(found: &[[f64; 3]], expected: &[[f64; 3]]) {
    let mut pairs = found.iter().flatten().zip(expected.iter().flatten());
    assert!(
        !found.is_empty()
            && found.len() == expected.len()
            && pairs.all(|(a, b)| (a / b - 1.0).abs() < 1e-4),
        "{found:?} is not {expected:?}"
    );
}

fn validation_loss(ended: &Ended) -> f64 {
    let line =
        ended.stdout.lines().rfind(|line| line.starts_with("validation ")).expect(&ended.stderr);
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn chats_train_as_under_transformers_and_peft_on_any_mesh() -> Outcome {
    let place = Workplace::new()?;
    for mesh in MESHES {
        assert_as_recorded(&place.train(mesh), "full", 1..=8);
        assert_as_recorded(&place.train(&format!("{mesh} --adapter adapter")), "lora", 1..=8);
    }
    Ok(())
}

#[test]
fn the_optimizers_flags_mean_what_they_do_in_pytorch() -> Outcome {
    let flags = "--schedule cosine --warmup 2 --betas 0.8,0.9 --weight-decay 0.5 --decay-matrices-only --clip 0.5";
    assert_as_recorded(&Workplace::new()?.train(flags), "tuned", 1..=8);
    Ok(())
}

#[test]
fn an_adapter_and_its_merged_model_both_have_the_loss_that_the_run_ended_with() -> Outcome {
    let place = Workplace::new()?;
    let run = "--lora 2 --lora-targets all-linear --lora-alpha 3 --checkpoint series --validate chats.jsonl";
    let trained = place.train(&format!("{run} --out tuned"));
    assert!(
        place
            .train(&format!("{run} --mesh 3 --merge --out merged"))
            .lines()
            .contains(&r#"the tuned model is in "merged""#)
    );
    for start in ["--adapter tuned --lora-targets all-linear", "--model merged"] {
        let loss = steps(&place.train(&format!("{start} --batch 13 --steps 1")))[0][1];
        assert!(
            (loss / validation_loss(&trained) - 1.0).abs() < 1e-5,
            "{start}: {loss}, {trained:?}"
        );
    }

    let names = |path| {
        Ok::<_, devicemesh::Error>(Vec::from_iter(
            Pretrained::new(place.path(path)).shapes()?.into_keys(),
        ))
    };
    assert_eq!(names("merged")?, names("model")?);
    assert_eq!(
        names("tuned/adapter_model.safetensors")?[0],
        "base_model.model.model.layers.0.mlp.down_proj.lora_A.weight"
    );
    assert_eq!(
        [names("series/step-00000008")?.len(), names("tuned/adapter_model.safetensors")?.len()],
        [28; 2]
    );
    let config: Value = place.read("tuned/adapter_config.json").parse()?;
    assert_eq!(
        [&config["r"], &config["lora_alpha"], &config["target_modules"]],
        [&json!(2), &json!(3), &json!("all-linear")]
    );
    assert!(
        place.path("tuned/chat_template.jinja").exists()
            && !place.path("tuned/config.json").exists()
    );
    Ok(())
}

#[test]
fn dropout_and_muon_are_the_same_on_any_mesh_and_after_a_resume() -> Outcome {
    let place = Workplace::new()?;
    let plain = steps(&place.train("--adapter adapter --steps 4"));
    let ways = [
        "--adapter adapter --lora-dropout 0.3",
        "--adapter adapter --optimizer muon",
        "--optimizer muon",
    ];
    for (series, way) in ways.into_iter().enumerate() {
        let whole = steps(&place.train(&format!("{way} --steps 4 --mesh 1")));
        let parts = [(2, MESHES[0]), (4, MESHES[2])].map(|(last, mesh)| {
            steps(&place.train(&format!("{way} {mesh} --steps {last} --checkpoint {series}")))
        });
        assert_close(&parts.concat(), &whole);
        assert!((whole[3][2] / plain[3][2] - 1.0).abs() > 1e-3, "{way}");
    }
    Ok(())
}

#[test]
fn an_adapters_config_counts_only_where_it_matters() -> Outcome {
    let (place, config) = (Workplace::new()?, "adapter/adapter_config.json");
    let usual = place.read(config);
    let harmless = [
        json!({"base_model_name_or_path": "elsewhere", "inference_mode": true, "a": null, "b": false, "c": [], "d": {}}),
        json!({"target_modules": r".*\.(q|v|o|up|down)_proj"}),
        json!({"target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "wqkv"]}),
        json!({"use_rslora": true, "lora_alpha": 5.0 / 3.0_f64.sqrt()}),
    ];
    for fields in harmless {
        place.write(config, &usual);
        place.edit(config, fields);
        assert_as_recorded(
            &place.train("--adapter adapter --lora 3 --steps 1 --mesh 1"),
            "lora",
            1..=1,
        );
    }
    let refused = [
        (json!({"use_dora": true}), "use_dora true is not implemented"),
        (json!({"modules_to_save": ["lm_head"]}), "modules_to_save"),
        (json!({"init_lora_weights": "pissa"}), "init_lora_weights"),
        (json!({"bias": "all"}), r#"bias "all" is not implemented"#),
        (json!({"r": 4}), "adapter_model.safetensors"),
        (json!({"target_modules": "all-linear", "peft_type": "IA3"}), "peft_type"),
        (
            json!({"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"]}),
            "k_proj.lora_A",
        ),
    ];
    for (fields, words) in refused {
        place.write(config, &usual);
        place.edit(config, fields);
        place.train("--adapter adapter --mesh 1").assert_error(words);
    }
    place.write(config, &usual);
    place.train("--adapter adapter --lora 5").assert_error("has the rank 3");
    place
        .train("--lora 2 --lora-targets lm_head")
        .assert_error(r#"target "lm_head" is not implemented"#);
    place.train("--lora 2 --lora-dropout 1").assert_error("dropout's probability");
    Ok(())
}

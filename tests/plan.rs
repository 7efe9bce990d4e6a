//! `devicemesh plan`. Its bytes are checked in `cluster/traffic.rs`.

use std::process::Command;

use serde_json::Value;

use crate::common::command::{Ended, run};

fn devicemesh(words: &str) -> Ended {
    run(Command::new(env!("CARGO_BIN_EXE_devicemesh")).args(words.split(' ')))
}

#[track_caller]
fn assert_says(flags: &str, words: &str) {
    let said = devicemesh(&format!("plan {flags}")).lines().join("\n");
    assert!(said.contains(words), "{said}");
}

#[test]
fn it_recommends_the_fewest_shards_that_fit() {
    assert_says(
        "--params 7e9 --hosts 4 --devices-per-host 8 --memory 80GiB",
        r#"DeviceMesh::new("cuda", [16, 2], ["#,
    );
    assert_says("--params 1B --hosts 4 --memory 80GB", "Take 32x1 with Ddp");
    assert_says(
        "--params 1.005B --units 9 --memory 80GB",
        "for 1,005,000,000 parameters in 9 units",
    );
    let json = devicemesh("plan --params 7e9 --hosts 4 --memory 80GiB --json");
    let taken = json.lines().into_iter().map(|line| line.contains(r#""recommended":true"#));
    assert_eq!(Vec::from_iter(taken), [false, true, false, false, false, false]);
    assert_says("--params 70B --hosts 12500 --memory 80GiB", "Take ");
}

#[test]
fn a_model_that_fits_nowhere_gets_the_smallest_cluster() {
    let flags = "--params 70B --layers 80 --memory 80GiB";
    assert_says(flags, "The smallest cluster that would do has 3 such hosts, as 1x24");
    assert_says(&format!("{flags} --hosts 2"), "No mesh fits");
    assert_says(&format!("{flags} --hosts 3"), "Take 1x24");
    assert_says("--params 70B --layers 2 --memory 80GiB", "No cluster would do");
}

#[test]
fn a_model_s_folder_gives_its_units() {
    assert_says("--model tests/reference/llama/tied --memory 80GiB", " in 4 units");
    let series = tempfile::tempdir().unwrap();
    let saved = std::path::absolute("tests/reference/checkpoint-v1").unwrap();
    std::os::unix::fs::symlink(saved, series.path().join("step-00000003")).unwrap();
    assert_says(&format!("--model {} --memory 80GiB", series.path().display()), "Take 8x1");
    for (model, words) in [
        ("tied/config.json", "give its folder"),
        ("untied/model-00001-of-00002.safetensors", "give its folder"),
        ("an/id", "fetches none"),
    ] {
        let flags = format!("plan --model tests/reference/llama/{model} --memory 80GiB");
        devicemesh(&flags).assert_error(words);
    }
    devicemesh("plan --model tests --memory 80GiB").assert_error("has neither model.safetensors");
    devicemesh("plan --params 7B --hosts 4000000000 --memory 1GB")
        .assert_error("a mesh holds at most");
}

#[test]
fn its_memory_is_within_a_tenth_of_the_measured() {
    let json = |line: &str| serde_json::from_str::<Value>(line).unwrap();
    let flags =
        format!("--params {} --layers 8 --devices-per-host 4 --activations 0", 8 * 1024 * 1025);
    let planned = devicemesh(&format!("plan --json --memory 1GB {flags}"));
    assert_eq!(planned.lines().len(), 3);
    for mesh in planned.lines().into_iter().map(json) {
        let flags = format!(
            "--width 1024 --rows 1 --steps 1 --mesh {}x{}",
            mesh["replicas"], mesh["shards"]
        );
        let measured = json(devicemesh(&format!("bench step --json {flags}")).lines()[0]);
        let [peak, idle, planned] = [&measured["peak_mib"], &measured["idle_mib"], &mesh["memory"]]
            .map(|it| it.as_f64().unwrap());
        let ratio = planned / f64::from(1 << 20) / (peak - idle);
        println!("{flags}: {ratio:.3}");
        assert!((0.9..1.1).contains(&ratio), "{mesh} {measured}");
    }
}

#[test]
fn with_a_length_it_adds_the_dimensions_that_the_model_needs() -> crate::common::Outcome {
    let folder = tempfile::tempdir()?;
    let llama_70b = r#"{"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}"#;
    std::fs::write(folder.path().join("config.json"), llama_70b)?;
    let flags =
        |more: &str| format!("--model {} --memory 80GiB --bf16 {more}", folder.path().display());
    let meshes = |more: &str| -> Vec<Value> {
        let ended = devicemesh(&format!("plan {} --json", flags(more)));
        ended.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let sizes = |mesh: &Value| {
        mesh["mesh"].as_str().unwrap().parse::<devicemesh::mesh::Parallelism>().unwrap()
    };

    let usual = meshes("--hosts 16 --seq-len 8192");
    assert!(
        usual
            .iter()
            .all(|mesh| sizes(mesh).size() == 128
                && (mesh["bubble"] == 0.0) == (sizes(mesh).pp == 1))
    );
    assert!(
        usual
            .iter()
            .filter(|mesh| sizes(mesh).is_data_parallel())
            .all(|mesh| mesh["fits"] == false)
    );
    let best = sizes(&usual[0]);
    assert!(usual[0]["recommended"] == true && best.pp > 1 && best.tp <= 8, "{}", usual[0]);
    assert_says(
        &flags("--hosts 16 --seq-len 8192"),
        &format!("--mesh {best} --seq-len 8192 --batch 512 --accumulate"),
    );
    assert_says(&flags("--hosts 16 --seq-len 8192"), "for 70,553,706,496 parameters");
    assert!(sizes(&meshes("--hosts 32 --seq-len 131072 --batch 16")[0]).cp > 1);
    assert_says(&flags("--seq-len 8192"), "No mesh fits in 80.0 GiB. Try --recompute, more hosts");
    Ok(())
}

//! Going on from an import.

use std::fs;
use std::process::Command;

use super::{Place, assert_has, json};
use crate::common::command::{Ended, run, steps};
use crate::common::llama::REFERENCE;

fn train(place: &Place, flags: &str) -> Ended {
    fs::copy(format!("{REFERENCE}/tied/tokenizer.json"), place.path("model/tokenizer.json"))
        .unwrap();
    let usual =
        format!("train --data {REFERENCE}/text.txt --seq-len 17 --batch 4 --no-shuffle --mesh 1x1");
    let mut command = Command::new(env!("CARGO_BIN_EXE_devicemesh"));
    command.args(format!("{usual} --device cpu {flags}").split_whitespace());
    run(command.arg("--model").arg(place.path("model")).arg("--checkpoint").arg(place.path("out")))
}

/// The largest difference of a loss or a norm from that of PyTorch's steps 4 to 6.
fn distance(place: &Place, found: &[[f64; 3]]) -> f64 {
    let expected: [[f64; 3]; 3] = serde_json::from_value(json(&place.path("steps.json"))).unwrap();
    assert_eq!(found.len(), 3);
    let pairs = found.as_flattened().iter().zip(expected.as_flattened());
    pairs.map(|(found, expected)| (found - expected).abs()).max_by(f64::total_cmp).unwrap()
}

#[test]
fn train_goes_on_as_pytorch_did_also_after_its_own_checkpoint() {
    let place = Place::with("llama");
    place.import("dcp", "").lines();
    let first = train(&place, "--steps 4");
    assert_has(&first.stdout, "AdamW goes on at the rate 0.005, and the data at batch 4 of");
    let found = [steps(&first), steps(&train(&place, "--steps 6"))].concat();
    assert!(distance(&place, &found) < 1e-4, "{found:?}");

    place.import("dcp", "--weights-only --step 3").lines();
    assert_has(&train(&place, "--steps 3").stdout, "there is nothing to train");
    let anew = train(&place, "--steps 6 --lr 0.005");
    assert_has(&anew.stdout, "AdamW starts anew at the rate 0.005");
    assert!(distance(&place, &steps(&anew)) > 1e-3, "{anew:?}");
}

#[test]
fn train_goes_on_as_torchtitan_did_but_not_with_other_heads() {
    let place = Place::with("titan");
    place.import("dcp", "--heads 4").lines();
    let found = steps(&train(&place, "--steps 6"));
    assert!(distance(&place, &found) < 1e-4, "{found:?}");
    place.import("dcp", "--heads 2").lines();
    train(&place, "").assert_error("imported with --heads 2, and --model has 4");
}

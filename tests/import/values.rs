//! What an import holds, and what it says.

use std::fs;

use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::model::{Init, Units};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DeviceMesh, Hsdp, HsdpConfig};
use serde_json::json;

use super::{Place, assert_has};
use crate::common::command::stderr_on_a_terminal;
use crate::common::on_threads;

#[test]
fn each_layout_of_fsdp2_with_tensor_parallelism_gives_pytorch_s_bits() {
    let place = Place::with("toy");
    for (from, flags) in [("dcp", ""), ("by-rank", ""), ("shards", "--lr 0.25")] {
        let said = place.assert_exact(from, flags);
        assert_has(&said, "weights: 3 tensors of 16 values, from app.model.*\n");
        assert_has(&said, "step 2 is in \"out/step-00000002\"\n");
        assert_eq!(said.contains("left out:\n") && said.contains("\n  epoch\n"), from != "shards");
        let optimizer = &place.manifest()["optimizers"][0];
        assert_eq!(optimizer["lr"], 0.25);
        assert_eq!(optimizer["steps"], json!({"0.weight": 2, "0.bias": 2, "1.weight": 2}));
    }
    place.assert_refused("shards", "", "give one with --lr");
    place.import("dcp", "--lr 0.5 --step 70").lines();
    assert_eq!(
        [&place.manifest()["step"], &place.manifest()["optimizers"][0]["lr"]],
        [&json!(70), &json!(0.5)]
    );
    assert_has(
        &place.import("dcp", "--weights-only").stdout,
        "  app.optim.state.*.weight.exp_avg (2 entries)\n",
    );
    assert_eq!((place.tensors().len(), &place.manifest()["optimizers"]), (3, &json!([])));
}

#[test]
fn a_program_resumes_an_import_on_another_mesh_and_saves_the_same_state() {
    let place = Place::with("toy");
    place.assert_exact("dcp", "");
    let imported = place.tensors();
    on_threads(3, |world| {
        let mut units = Units::new();
        for (name, shape) in [("0.weight", &[2, 4][..]), ("0.bias", &[2]), ("1.weight", &[3, 2])] {
            let unit = units.add_unit(name);
            units.add_param(unit, name, shape, Init::Constant(0.0));
        }
        let mesh = DeviceMesh::from_layout(world, "cpu", devicemesh::mesh::Layout::new([3])?)?;
        let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
        let mut optimizer = AdamW::new(&model, 1.0, AdamWConfig::default())?;
        let checkpoints = Checkpoints::new(place.path("out")).keep(1);
        let loaded = checkpoints.resume(State::of(&model).optimizer(&mut optimizer))?;
        assert_eq!((loaded.unwrap().step(), optimizer.lr()), (2, 0.25));
        Ok(checkpoints.save(3, State::of(&model).optimizer(&mut optimizer))?)
    });
    assert!(place.result().ends_with("step-00000003"));
    assert_eq!(place.tensors(), imported);
}

#[test]
fn every_type_and_order_of_elements_is_read_and_no_pickle_is_run() {
    let place = Place::with("types");
    let said = place.assert_exact("dcp", "");
    assert_has(&said, "from model.module.*\n");
    assert_has(&said, "now f32: model.module.block.as_int64 (int64)\n");
    assert_has(&said, "left out:\n  hook\n");
    assert!(!place.path("ran").exists());
    place.import("unchecked", "").lines();
    assert_eq!(
        place.tensors()["model x"],
        super::json(&place.path("tensors.json"))["model block.as_float32"]
    );

    place.assert_refused("refused", "", "\"complex\" as complex64, which cannot be imported");
    place.assert_refused(
        "refused",
        "--leave-out complex",
        "\"count\" holds 1.6777217e7, which f32 cannot keep",
    );
    place.assert_refused("refused", "--leave-out comp", "--leave-out names \"comp\"");
    let ended = place.import("refused", "--leave-out complex --leave-out count");
    assert_has(&ended.stdout, "left out:\n  complex\n  count\n");
}

#[test]
fn a_tied_head_is_stored_once_and_each_group_keeps_its_settings() {
    let place = Place::with("llama");
    let said = place.assert_exact("dcp", "");
    assert_has(&said, "lm_head.weight is tied to model.embed_tokens.weight");
    assert_has(&said, "  8 with rate 0.005, betas 0.9 and 0.95, eps 1e-6, weight decay 0.1\n");
    assert_has(&said, "  3 with rate 0.002, betas 0.9 and 0.95, eps 1e-6, weight decay 0.0\n");
    assert_eq!(place.manifest()["optimizers"][0]["lr"], 0.005);
    place.import("dcp", "--untied").lines();
    assert_eq!(
        place.tensors()["model lm_head.weight"],
        place.tensors()["model model.embed_tokens.weight"]
    );
}

#[test]
fn progress_is_shown_on_a_terminal_and_in_a_log() {
    let place = Place::with("toy");
    let logged = place.import("dcp", "").stderr;
    assert!(
        logged.ends_with("\nwrote 192 B of 192 B (100%)\n") && !logged.contains('\r'),
        "{logged}"
    );
    fs::remove_dir_all(place.path("out")).unwrap();
    let drawn = stderr_on_a_terminal(place.command("dcp out"));
    assert!(
        drawn.ends_with("\rwrote 192 B of 192 B (100%)\x1b[K\r\n") && drawn.lines().count() == 1,
        "{drawn:?}"
    );
}

//! The examples. `finetune` shares its loop and its flags with `devicemesh train`, whose tests cover those.

use std::env;
use std::process::Command;

use crate::common::command::{example, run, steps};
use crate::common::llama::{as_recorded, assert_as_recorded, recorded};
use crate::common::{Outcome, device};

/// The command that was recorded, unless `flags` say otherwise.
fn finetune(model: String, flags: &str) -> Command {
    as_recorded(example("finetune", flags), model, flags)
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
fn the_other_architectures_train_as_under_transformers() {
    for name in ["mistral", "qwen2", "qwen3", "smollm3"] {
        let ended = run(&mut on_enough_gpus(finetune(recorded(name), ""), 2));
        assert_as_recorded(&steps(&ended), name, 1..=8);
    }
}

#[test]
fn a_run_goes_on_from_its_checkpoint_and_exports_a_model() -> Outcome {
    let folder = tempfile::tempdir()?;
    let resume = |flags: &str| {
        run(&mut finetune(
            recorded("tied"),
            &format!("--checkpoint {}/series {flags}", folder.path().display()),
        ))
    };
    assert_as_recorded(&steps(&resume("--steps 3")), "tied", 1..=3);
    let out = folder.path().join("out").display().to_string();
    assert_as_recorded(
        &steps(&resume(&format!("--mesh 1x3 --strategy ddp --out {out}"))),
        "tied",
        4..=8,
    );
    assert!(steps(&run(&mut finetune(out, "--steps 1")))[0][1] < 4.0);
    Ok(())
}

#[test]
fn the_convolutional_network_learns() {
    let ended = run(&mut on_enough_gpus(example("convnet", ""), 2));
    let right: u32 = ended.lines()[0].split(' ').next().unwrap().parse().unwrap();
    assert!(right >= 190, "{ended:?}");
}

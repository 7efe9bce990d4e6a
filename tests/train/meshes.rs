//! `devicemesh train` with pipelines, and with tensor and context parallelism.

use super::chat::{Workplace, assert_as_recorded};
use crate::common::Outcome;
use crate::common::command::{Ended, steps};

#[test]
fn chats_train_as_under_transformers_and_peft_with_every_dimension() -> Outcome {
    let place = Workplace::new()?;
    for mesh in ["--mesh tp=2,pp=2,cp=2", "--mesh cp=3,replicate=2 --strategy ddp --recompute"] {
        assert_as_recorded(&place.train(mesh), "full", 1..=8);
    }
    assert_as_recorded(
        &place.train("--mesh shard=2,pp=2,tp=2 --accumulate 2 --adapter adapter"),
        "lora",
        1..=8,
    );
    Ok(())
}

#[test]
fn muon_bf16_validation_and_answers_are_those_of_one_rank() -> Outcome {
    let place = Workplace::new()?;
    let figures = |ended: &Ended| {
        let validation =
            ended.lines().into_iter().rfind(|line| line.starts_with("validation ")).unwrap();
        let steps = steps(ended).into_iter().flatten();
        Vec::from_iter(steps.chain(validation.rsplit(' ').next().unwrap().parse()))
    };
    // Muon rounds to bf16 too.
    for (flags, tolerance) in [("--optimizer muon", 5e-3), ("--bf16", 3e-2)] {
        let flags =
            format!("{flags} --steps 3 --validate chats.jsonl --prompt hi --answer-tokens 3");
        let [one, split] = ["1", "pp=2,cp=2,tp=2"]
            .map(|mesh| figures(&place.train(&format!("{flags} --mesh {mesh}"))));
        assert_eq!((one.len(), split.len()), (10, 10));
        assert!(
            one.iter().zip(&split).all(|(a, b)| (a / b - 1.0).abs() < tolerance),
            "{flags}: {one:?} and {split:?}"
        );
    }
    Ok(())
}

#[test]
fn a_mesh_that_does_not_fit_is_refused_before_the_weights_are_looked_at() -> Outcome {
    let place = Workplace::new()?;
    place.write("model/model.safetensors", "these are no weights");
    place.train("--mesh pp=64").assert_error("pp=64 does not fit this model");
    place.train("--mesh tp=64 --dry-run").assert_error("tp can be from 1 to");
    place.train("--interleave 2").assert_error("--interleave needs a pipeline");
    Ok(())
}

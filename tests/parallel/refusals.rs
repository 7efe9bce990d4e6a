//! Meshes, stages and calls that cannot work.

use devicemesh::ErrorKind::{Invalid, Mismatch};
use devicemesh::mesh::Layout;
use devicemesh::models::{Decoder, DecoderConfig, PackedBatch, Partition, Staging};
use devicemesh::pipeline::Pipeline;
use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Result, World};

use super::on_sizes;
use super::run::Recipe;
use crate::common::{Outcome, TIMEOUT, assert_error};
use crate::training::support::{hsdp, layers};

#[test]
fn a_mesh_that_does_not_fit_the_model_is_refused_with_the_sizes_that_would() -> Outcome {
    let config = DecoderConfig::from_json(&Recipe::default().config.to_string())?;
    for (sizes, interleave, words) in [
        ("tp=7", 1, "one of its 6 heads, so tp can be from 1 to 6"),
        ("pp=6", 1, "one of its 5 layers, so pp can be from 1 to 5"),
        ("pp=2", 3, "with pp=2, the interleave can be from 1 to 2"),
        ("pp=2", 0, "must be from 1 to"),
    ] {
        let mut staging = Staging::default();
        staging.interleave = interleave;
        assert_error(
            Partition::new(config.architecture(), sizes.parse()?, staging),
            Invalid,
            words,
        );
    }
    Ok(())
}

#[test]
fn a_unit_needs_one_stage_or_two_and_is_entered_only_there() {
    on_sizes("pp=3", |mesh| {
        let pipeline = Pipeline::new(mesh, 1)?;
        let build = |stages: &[(usize, usize)]| {
            let (mut units, layers) = layers([2, 3]);
            stages
                .iter()
                .for_each(|&(layer, stage)| pipeline.assign(&mut units, stage, layers[layer].0));
            hsdp(mesh, units).map(|model| (model, layers))
        };
        assert_error(build(&[(0, 0)]), Invalid, r#"unit "b" is in no stage"#);
        assert_error(build(&[(0, 0), (1, 3)]), Invalid, "there is no stage 3");
        assert_error(build(&[(0, 0), (1, 0), (1, 1), (1, 2)]), Invalid, "at most two ranks");
        let (model, [(first, _), _]) = build(&[(0, 0), (1, 1)])?;
        if mesh.rank() > 0 {
            assert_error(
                model.evaluate(first, |_| Ok(())),
                Invalid,
                r#"unit "a" is on pipeline rank 0"#,
            );
        }
        Ok(())
    });
}

/// What each of two pipeline ranks on the CPU returns.
fn on_two_stages(main: impl Fn(&DeviceMesh) -> Result<()> + Sync) -> Vec<Result<()>> {
    let rank = |world: World| {
        main(&DeviceMesh::from_layout(
            &world.with_timeout(TIMEOUT),
            "cpu",
            Layout::new([2])?.named(["pp"])?,
        )?)
    };
    World::on_threads(2, rank).unwrap()
}

#[test]
fn ranks_that_cut_a_model_differently_are_told_so() {
    for result in on_two_stages(|mesh| {
        let (pipeline, (mut units, layers)) = (Pipeline::new(mesh, 1)?, layers([2, 3]));
        layers.iter().for_each(|&(unit, _)| pipeline.assign(&mut units, mesh.rank(), unit));
        hsdp(mesh, units).map(drop)
    }) {
        assert_error(
            result,
            Mismatch,
            r#"rank 0 has unit "a" on pipeline ranks [0], but rank 1 has"#,
        );
    }
}

#[test]
fn ranks_with_different_numbers_of_microbatches_are_told_so() {
    for result in on_two_stages(|mesh| {
        let (decoder, units) =
            Decoder::new(mesh, &DecoderConfig::from_json(&Recipe::default().config.to_string())?)?;
        let model = Hsdp::new(mesh, units, HsdpConfig::default().divide_by_count())?;
        decoder
            .learn_microbatches(&model, &vec![PackedBatch::from_iter([[1, 2, 3]]); 2 + mesh.rank()])
            .map(drop)
    }) {
        assert_error(result, Mismatch, "(3 microbatches through 2 stages)");
    }
}

#[test]
fn a_strategy_that_would_not_sum_over_cp_is_refused() {
    on_sizes("shard=2,cp=2", |mesh| {
        let (_, units) =
            Decoder::new(mesh, &DecoderConfig::from_json(&Recipe::default().config.to_string())?)?;
        assert_error(
            hsdp(&mesh.slice(["replicate", "shard"])?, units),
            Invalid,
            "build it on the whole mesh",
        );
        Ok(())
    });
}

#[test]
fn a_layer_past_the_limit_of_a_unit_is_refused() -> Outcome {
    let config = r#"{"model_type": "llama", "hidden_size": 16777216, "num_attention_heads": 16777216, "head_dim": 65536}"#;
    let config = DecoderConfig::from_json(config)?;
    assert_error(
        Partition::new(config.architecture(), "1".parse()?, Staging::default()),
        Invalid,
        "past 2^40",
    );
    Ok(())
}

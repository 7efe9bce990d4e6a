//! Checkpoints and exports move between meshes.

use std::path::Path;

use devicemesh::checkpoint::{Checkpoints, Export, Pretrained, State};
use devicemesh::model::Param;
use devicemesh::models::Lora;
use devicemesh::optim::{AdamW, AdamWConfig, Muon, MuonConfig};
use devicemesh::{DType, DataParallel, DeviceMesh, HsdpConfig, Result};
use tempfile::tempdir;

use super::run::Recipe;
use super::{alone, on_sizes};
use crate::common::{Outcome, device};
use crate::training::support::{assert_close, weights};

/// Goes on from the latest checkpoint up to step `last`, and returns the weights.
fn go_on(mesh: &DeviceMesh, recipe: &Recipe, folder: &Path, last: u64) -> Result<Vec<f32>> {
    let run = recipe.start(mesh, HsdpConfig::default())?;
    let is_matrix = |param: &&Param| param.name().contains("proj.weight");
    let matrices = run.model.units().params().iter().filter(is_matrix).map(Param::id);
    let mut muon = Muon::new(&run.model, matrices, 1e-3, MuonConfig::default())?;
    // With the usual epsilon, a gradient that is zero but for rounding would move its weight by the whole rate.
    let mut adamw =
        AdamW::for_params(&run.model, muon.other_params(), 1e-3, AdamWConfig::default().eps(1e-4))?;
    let series = Checkpoints::new(folder);
    let resumed =
        series.resume(State::of(&run.model).optimizer(&mut muon).optimizer(&mut adamw))?;
    for step in resumed.map_or(0, |loaded| loaded.step())..last {
        run.step(step, &mut [&mut muon, &mut adamw])?;
    }
    let state = State::of(&run.model).optimizer(&mut muon).optimizer(&mut adamw);
    if last.is_multiple_of(4) {
        series.save(last, state)?
    } else {
        series.start_save(last, state)?.wait()?
    };
    weights(&run.model)
}

#[test]
fn a_run_that_moves_over_four_meshes_ends_as_an_undisturbed_one() -> Outcome {
    // Ranks that are processes would each make a folder of their own.
    if device() != "cpu" {
        return Ok(());
    }
    let (folder, recipe) = (tempdir()?, Recipe::default());
    let meshes = [
        "pp=2,shard=2,tp=3",
        "replicate=2,cp=3,tp=2",
        "pp=3,shard=3",
        "pp=2,replicate=2,cp=2,tp=2",
    ];
    for (sizes, last) in meshes.into_iter().zip([2, 4, 6, 8]) {
        on_sizes(sizes, |mesh| {
            let found = go_on(mesh, &recipe, &folder.path().join("moved"), last)?;
            if mesh.rank() == 0 && last == 8 {
                assert_close(
                    &found,
                    &go_on(&alone(mesh)?, &recipe, &folder.path().join("undisturbed"), last)?,
                    1e-5,
                );
            }
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn one_file_and_a_merged_model_have_the_tensors_of_all_stages() -> Outcome {
    if device() != "cpu" {
        return Ok(());
    }
    let mut lora = Lora::new(2);
    lora.targets = vec![Lora::ALL_LINEAR.into()];
    let (folder, recipe) = (tempdir()?, Recipe { lora: Some(lora), ..Recipe::default() });
    let export = |mesh: &DeviceMesh, name: &str| {
        let run = recipe.start(mesh, HsdpConfig::default())?;
        let one_file =
            Export::new(folder.path().join(name), DType::F32).single_file("all.safetensors");
        one_file.save(&run.model)?;
        let merged = run.decoder.merge(&run.model, DType::F32)?;
        Export::new(folder.path().join(format!("{name}-merged")), DType::F32)
            .save(&merged)
            .map(|()| merged)
    };
    on_sizes("pp=3,shard=2,tp=2", |mesh| {
        export(mesh, "split")?;
        if mesh.rank() == 0 {
            let merged = export(&alone(mesh)?, "whole")?;
            let [split, whole] = ["split", "whole"]
                .map(|name| std::fs::read(folder.path().join(name).join("all.safetensors")));
            assert!(split? == whole?);
            let expected = weights(&merged)?;
            Pretrained::new(folder.path().join("split-merged")).load(&merged)?;
            assert_eq!(weights(&merged)?, expected);
        }
        Ok(())
    });
    Ok(())
}

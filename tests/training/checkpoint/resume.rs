//! What is saved comes back, on any mesh.

use devicemesh::checkpoint::{Checkpoints, State, load};
use devicemesh::mesh::Layout;
use devicemesh::model::{Init, Units};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DeviceMesh, HsdpConfig, Optimizer};

use super::{Shared, contents, in_folder, run};
use crate::common::{Outcome, device};
use crate::training::support::{
    Strategy, assert_close, backward, fine, noise, read, under_each_strategy, vectors, weights,
};

fn resuming_on_one_mesh_is_like_never_stopping(strategy: impl Strategy) {
    in_folder(&[2, 2], |mesh, shared| {
        let checkpoints = Checkpoints::new(shared.path.join("new/run"));
        let mut straight = run(mesh, strategy)?;
        assert!(checkpoints.resume(straight.state())?.is_none());
        straight.train(3)?;
        checkpoints.save(3, straight.state().value("rank", &(mesh.rank(), 0.1 + 0.2)))?;
        straight.train(4)?;

        // It has gone elsewhere, and is in the middle of a step.
        let mut resumed = run(mesh, strategy.with_seed(1))?;
        resumed.train(1)?;
        backward(&resumed.model, resumed.toy.net2.1.bias().unwrap(), &[9.0; 5])?;
        let loaded = checkpoints.resume(resumed.state())?.unwrap();
        assert_eq!(
            (loaded.step(), loaded.value("rank")?, loaded.value::<u8>("other")?),
            (3, Some((0, 0.1 + 0.2)), None)
        );
        resumed.train(4)?;
        assert_close(
            &weights(&resumed.model)?,
            &weights(&straight.model)?,
            if device() == "cpu" { 0.0 } else { 1e-5 },
        );
        Ok(())
    });
}

under_each_strategy!(resuming_on_one_mesh_is_like_never_stopping);

/// Runs `main` on a mesh of the first few ranks.
fn on_some(
    all: &DeviceMesh,
    shared: &Shared,
    shape: [usize; 2],
    main: impl FnOnce(&DeviceMesh) -> Outcome,
) -> Outcome {
    let mesh = DeviceMesh::subset(all.world(), device(), Layout::new(shape)?)?;
    if mesh.is_member() {
        main(&mesh)?;
    }
    Ok(shared.everyone.barrier()?)
}

#[test]
fn every_mesh_and_strategy_restores_the_state_exactly_and_goes_on_alike() {
    /// Resumes, shows that saving again gives the same files, and makes two steps.
    fn stint(mesh: &DeviceMesh, shared: &Shared, strategy: impl Strategy, seed: u64) -> Outcome {
        let (checkpoints, mut run) =
            (Checkpoints::new(shared.path.join("run")), run(mesh, strategy.with_seed(seed))?);
        let mut step = 0;
        if let Some(loaded) = checkpoints.resume(run.state())? {
            step = loaded.step();
            let again = Checkpoints::new(shared.path.join("again")).save(step, run.state())?;
            assert_eq!(tensors(&again), tensors(loaded.folder()));
        }
        run.train(2)?;
        Ok(checkpoints.save(step + 2, run.state()).map(drop)?)
    }

    in_folder(&[8], |all, shared| {
        let config = HsdpConfig::default();
        on_some(all, shared, [2, 4], |mesh| stint(mesh, shared, config, 0))?;
        on_some(all, shared, [1, 3], |mesh| stint(mesh, shared, config, 1))?;
        on_some(all, shared, [4, 2], |mesh| {
            stint(mesh, shared, config.shard_optimizer_over_replicas(true), 2)
        })?;
        on_some(all, shared, [1, 2], |mesh| stint(mesh, shared, fine(), 3))?;
        on_some(all, shared, [1, 1], |mesh| {
            let (mut straight, mut resumed) = (run(mesh, config)?, run(mesh, config)?);
            straight.train(8)?;
            Checkpoints::new(shared.path.join("run")).resume(resumed.state())?;
            assert_close(&weights(&resumed.model)?, &weights(&straight.model)?, 1e-5);
            Ok(())
        })
    });
}

/// All that a checkpoint holds, whatever the order of the tensors in its files.
fn tensors(folder: &std::path::Path) -> Vec<String> {
    let mut all = Vec::new();
    for (file, bytes) in contents(folder) {
        if file == "manifest.json" {
            let manifest =
                &serde_json::from_slice::<serde_json::Value>(&bytes).unwrap()["checkpoint"];
            all.extend(
                [
                    &manifest["sampler"],
                    &manifest["optimizers"][0]["steps"],
                    &manifest["optimizers"][0]["lr"],
                ]
                .map(ToString::to_string),
            );
        } else if !file.ends_with(".json") {
            let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
            all.extend(tensors.iter().map(|(name, tensor)| {
                format!("{file} {name} {:?} {:?}", tensor.shape(), tensor.data())
            }));
        }
    }
    all.sort();
    // Three from the manifest, 5 weights and buffers, and two slots for each of 3 trained parameters.
    assert_eq!(all.len(), 14);
    all
}

#[test]
fn five_rows_with_adam_state_pass_through_2_4_3_and_1_shards() {
    in_folder(&[4], |all, shared| {
        let checkpoints = Checkpoints::new(&shared.path);
        for (step, shards) in (0..).zip([2, 4, 3, 1]) {
            on_some(all, shared, [1, shards], |mesh| {
                let mut units = Units::new();
                let unit = units.add_unit("only");
                let rows = units.add_param(unit, "rows", [5, 1], Init::Normal { std: 1.0 });
                let model = HsdpConfig::default().seed(step).build(mesh, units)?;
                let mut optimizer = AdamW::new(&model, 0.1, AdamWConfig::default())?;
                let earlier = checkpoints.resume(State::of(&model).optimizer(&mut optimizer))?;
                if earlier.is_none() {
                    backward(&model, rows, &noise(5, 0))?;
                    optimizer.step(&model)?;
                }
                let mut saved =
                    contents(&checkpoints.save(step, State::of(&model).optimizer(&mut optimizer))?);
                saved.remove("manifest.json");
                assert_eq!((saved.len(), step > 0), (4, earlier.is_some()));
                earlier.iter().for_each(|earlier| {
                    saved.iter().for_each(|(name, bytes)| {
                        assert_eq!(&contents(earlier.folder())[name], bytes)
                    })
                });
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn units_may_be_regrouped_and_a_thawed_parameter_starts_afresh() {
    in_folder(&[2], |mesh, shared| {
        // Longer than a piece that is read or written at once.
        let lens = [300_001, 2];
        let (mut units, [a, b]) = vectors(lens);
        units.freeze(b);
        let model = HsdpConfig::default().build(mesh, units)?;
        let mut optimizer = AdamW::new(&model, 0.5, AdamWConfig::default().weight_decay(0.0))?;
        backward(&model, a, &noise(lens[0], 0))?;
        optimizer.step(&model)?;
        let saved =
            Checkpoints::new(&shared.path).save(1, State::of(&model).optimizer(&mut optimizer))?;

        let (units, [_, (_, thawed)]) = crate::training::support::layers(lens);
        let other = HsdpConfig::default().build(mesh, units)?;
        let mut optimizer = AdamW::new(&other, 9.0, AdamWConfig::default().weight_decay(0.0))?;
        backward(&other, thawed, &[-7.0; 2])?;
        optimizer.step(&other)?;
        load(saved, State::of(&other).optimizer(&mut optimizer))?;
        assert!(weights(&other)? == weights(&model)?);
        backward(&other, thawed, &[3.0; 2])?;
        optimizer.step(&other)?;
        assert_close(&read(&other, thawed)?, &[0.5; 2], 1e-6);
        Ok(())
    });
}

/// Every release must pass this, with these files and these numbers.
#[test]
fn a_checkpoint_of_format_version_1_loads() {
    in_folder(&[1, 2], |mesh, shared| {
        macro_rules! fixture {
            ($($name:literal),+) => { [$(($name, &include_bytes!(concat!("../../reference/checkpoint-v1/", $name))[..])),+] };
        }
        let files = fixture!(
            "config.json",
            "manifest.json",
            "model-00001-of-00003.safetensors",
            "model-00002-of-00003.safetensors",
            "model-00003-of-00003.safetensors",
            "model.safetensors.index.json",
            "optimizer-exp_avg-00001-of-00002.state",
            "optimizer-exp_avg-00002-of-00002.state",
            "optimizer-exp_avg_sq-00001-of-00002.state",
            "optimizer-exp_avg_sq-00002-of-00002.state"
        );
        shared.first(|| {
            Ok(files
                .iter()
                .try_for_each(|(name, bytes)| std::fs::write(shared.path.join(name), bytes))?)
        })?;
        let mut run = run(mesh, HsdpConfig::default().seed(9))?;
        let loaded = load(&shared.path, run.state())?;
        assert_eq!((loaded.step(), loaded.value("note")?), (3, Some("version 1".to_owned())));
        assert_eq!(
            run.sampler.clone().next_batch().indices[..3],
            [[50, 89, 29], [30, 42, 2]][mesh.rank()]
        );
        run.train(4)?;
        let mut straight = super::run(mesh, HsdpConfig::default())?;
        straight.train(7)?;
        assert_close(&weights(&run.model)?, &weights(&straight.model)?, 1e-5);
        Ok(())
    });
}

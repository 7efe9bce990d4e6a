//! Checkpoints and exports that leave the frozen weights out.

use std::collections::BTreeMap;

use devicemesh::ErrorKind::{BadFile, Invalid, Mismatch};
use devicemesh::checkpoint::{Checkpoints, Export, Pretrained, State};
use devicemesh::model::{Init, Units};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DType, DataParallel};

use super::in_folder;
use super::placed::{build, reshaped, step};
use crate::common::assert_error;
use crate::training::support::{Strategy, hsdp, read, under_each_strategy, vectors, weights};

fn a_checkpoint_of_what_trains_resumes_only_over_its_base(strategy: impl Strategy) {
    in_folder(&[1, 2, 2], |mesh, shared| {
        let (model, checkpoints) =
            (build(mesh, strategy)?, Checkpoints::new(&shared.path).trainable_only("base-1"));
        let mut optimizer = AdamW::new(&model, 0.1, AdamWConfig::default())?;
        checkpoints.save(0, State::of(&model))?;
        // The base is that of the latest save, not of the first.
        let mut base = Vec::from_iter((0..55).map(|it| it as f32));
        model.write(model.units().find("frozen")?, base.as_slice().into())?;
        step(&model, &mut optimizer)?;
        let saved =
            checkpoints.start_save(1, State::of(&model).optimizer(&mut optimizer))?.wait()?;
        let stored = Vec::from_iter(Pretrained::new(saved).shapes()?.into_keys());
        assert_eq!(stored, ["heads", "rows", "tiny", "whole"]);

        let other = build(&reshaped(mesh, [2, 2, 1])?, strategy.with_seed(9))?;
        let (frozen, mut other_optimizer) =
            (other.units().find("frozen")?, AdamW::new(&other, 0.1, AdamWConfig::default())?);
        base[54] += 1.0;
        other.write(frozen, base.as_slice().into())?;
        let before = weights(&other)?;
        let refused = checkpoints.resume(State::of(&other));
        assert_error(refused.clone(), BadFile, r#"needs the frozen weights of "base-1""#);
        assert_error(refused, BadFile, r#"other values in this model, such as "frozen""#);
        assert_eq!(weights(&other)?, before);

        base[54] -= 1.0;
        other.write(frozen, base.as_slice().into())?;
        Checkpoints::new(&shared.path).resume(State::of(&other).optimizer(&mut other_optimizer))?;
        assert_eq!(other_optimizer.lr(), 0.1);
        assert_eq!(step(&other, &mut other_optimizer)?, step(&model, &mut optimizer)?);
        assert_eq!(weights(&other)?, weights(&model)?);
        Ok(())
    });
}

under_each_strategy!(a_checkpoint_of_what_trains_resumes_only_over_its_base);

#[test]
fn the_base_may_be_held_in_another_type_or_be_thawed_but_must_be_there() {
    in_folder(&[2], |mesh, shared| {
        let with = |change: &dyn Fn(&mut Units)| {
            let mut units = vectors([3]).0;
            change(&mut units);
            hsdp(mesh, units)
        };
        let add_base = |units: &mut Units| {
            let unit = units.add_unit("base");
            units.add_param(unit, "base", [9], Init::Constant(0.5))
        };
        let frozen_as = |dtype| {
            with(&|units| {
                let base = add_base(units);
                units.freeze_as(base, dtype);
            })
        };
        let checkpoints = Checkpoints::new(&shared.path).trainable_only("halves");
        checkpoints.save(1, State::of(&frozen_as(DType::BF16)?))?;
        for model in [frozen_as(DType::F32)?, with(&|units| _ = add_base(units))?] {
            assert_eq!(checkpoints.resume(State::of(&model))?.unwrap().step(), 1);
        }
        assert_error(
            checkpoints.resume(State::of(&with(&|_| ())?)),
            BadFile,
            r#"this model has no "base""#,
        );
        Ok(())
    });
}

#[test]
fn an_export_filters_and_renames() {
    in_folder(&[1, 2, 2], |mesh, shared| {
        let (model, out) =
            (build(mesh, devicemesh::HsdpConfig::default())?, shared.path.join("out"));
        let export = Export::new(&out, DType::F32);
        assert_error(
            export.clone().rename(|_| None).check(&model),
            Invalid,
            "leaves out all 5 tensors",
        );
        assert_error(
            export.clone().rename(|_| Some("x".into())).save(&model),
            Invalid,
            r#"are all renamed to "x""#,
        );
        let rank = mesh.rank();
        let by_rank = export.clone().rename(move |name| Some(format!("{name}{rank}")));
        assert_error(by_rank.save(&model), Mismatch, "tensors whose names have the hash");

        export.rename(|name| (name == "heads").then(|| "adapter.heads".into())).save(&model)?;
        assert_eq!(
            Pretrained::new(&out).shapes()?,
            BTreeMap::from([("adapter.heads".into(), vec![3, 10, 2])])
        );
        let other = build(mesh, devicemesh::HsdpConfig::default().seed(9))?;
        Pretrained::new(&out).rename(|_| Some("heads".into())).allow_missing().load(&other)?;
        assert_eq!(
            read(&other, other.units().find("heads")?)?,
            read(&model, model.units().find("heads")?)?
        );
        Ok(())
    });
}

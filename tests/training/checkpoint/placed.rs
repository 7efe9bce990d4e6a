//! Parameters that are split along an axis, or frozen in bf16, are saved and loaded as whole tensors.

use std::path::Path;

use devicemesh::ErrorKind::{BadFile, Invalid};
use devicemesh::checkpoint::{self, Checkpoints, Export, Pretrained, State};
use devicemesh::mesh::{Layout, Placement};
use devicemesh::model::{Init, Units};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DType, DataParallel, DeviceMesh, Optimizer, Result};
use half::bf16;
use safetensors::{Dtype, SafeTensors};

use super::{contents, in_folder};
use crate::common::{assert_error, device};
use crate::training::support::{Strategy, hsdp, under_each_strategy, vectors, weights};

/// On a mesh of replicas, shards and tensor-parallel ranks. No size divides, and `tiny` has empty parts.
pub fn build<S: Strategy>(mesh: &DeviceMesh, strategy: S) -> Result<S::Model> {
    let (mut units, init) = (Units::new(), Init::NormalAround { mean: 0.5, std: 1.0 });
    let [first, second] = ["first", "second"].map(|name| units.add_unit(name));
    for (unit, name, shape, placement) in [
        (first, "rows", &[7, 5][..], Placement::split(0)),
        (first, "frozen", &[5, 11], Placement::split(1)),
        (first, "whole", &[13], Placement::Whole),
        (second, "heads", &[3, 10, 2], Placement::split_in_blocks(1, 4)),
        (second, "tiny", &[1], Placement::split(0)),
    ] {
        let param = units.add_param(unit, name, shape, init);
        units.place(param, placement, mesh.group(2)?);
    }
    units.freeze_as(units.find("frozen")?, DType::BF16);
    strategy.build(&mesh.slice([0, 1])?, units)
}

/// A step in which each gradient is its weights.
pub fn step(model: &impl DataParallel, optimizer: &mut AdamW) -> Result<f32> {
    for param in model.units().params().iter().filter(|param| param.is_trainable()) {
        let (unit, id) = (param.unit(), param.id());
        model.backward(unit, |params, grads| grads.add_to(id)?.copy_from(&params.get(id)?))?;
    }
    let norm = model.clip_grad_norm(f32::INFINITY)?;
    optimizer.step(model).map(|()| norm)
}

fn alone(mesh: &DeviceMesh) -> Result<DeviceMesh> {
    let layout = Layout::from_ranks(&ndarray::arr3(&[[[mesh.rank()]]]))?;
    DeviceMesh::subset(mesh.world(), device(), layout)
}

pub fn reshaped(mesh: &DeviceMesh, shape: [usize; 3]) -> Result<DeviceMesh> {
    DeviceMesh::from_layout(mesh.world(), device(), Layout::new(shape)?)
}

fn any_mesh_trains_saves_and_resumes_as_one_rank_does(strategy: impl Strategy) {
    in_folder(&[4], |all, shared| {
        let adamw = |model: &dyn DataParallel| AdamW::new(model, 0.1, AdamWConfig::default());
        let (serial, checkpoints) =
            (build(&alone(all)?, strategy)?, Checkpoints::new(&shared.path));
        let mut serial_optimizer = adamw(&serial)?;
        for (number, shape) in (0..).zip([[1, 2, 2], [1, 1, 4], [2, 1, 2], [2, 2, 1]]) {
            let model = build(&reshaped(all, shape)?, strategy)?;
            let mut optimizer = adamw(&model)?;
            checkpoints.resume(State::of(&model).optimizer(&mut optimizer))?;
            assert_eq!(weights(&model)?, weights(&serial)?, "{shape:?}");
            assert_eq!(step(&model, &mut optimizer)?, step(&serial, &mut serial_optimizer)?);
            model.check_replicas()?;
            let state = State::of(&model).optimizer(&mut optimizer);
            match number % 2 {
                0 => checkpoints.start_save(number, state)?.wait()?,
                _ => checkpoints.save(number, state)?,
            };
        }
        Ok(())
    });
}

fn stored(folder: &Path, name: &str) -> (Dtype, Vec<usize>, Vec<u8>) {
    let bytes = &contents(folder)["model-00001-of-00002.safetensors"];
    let tensor = SafeTensors::deserialize(bytes).unwrap().tensor(name).unwrap();
    (tensor.dtype(), tensor.shape().into(), tensor.data().into())
}

fn files_hold_whole_tensors_in_their_own_type(strategy: impl Strategy) {
    in_folder(&[1, 2, 2], |mesh, shared| {
        let model = build(mesh, strategy)?;
        let (frozen, values) =
            (model.units().find("frozen")?, Vec::from_iter((0..55).map(|it| it as f32)));
        model.write(frozen, values.as_slice().into())?;
        let lent = model
            .evaluate(model.units().param(frozen)?.unit(), |it| it.get(frozen)?.to_vec::<bf16>())?;
        assert_eq!(lent[0].to_f32(), [0.0, 6.0][mesh.dim_rank(2)?]);

        let (saved, exported) =
            (Checkpoints::new(&shared.path).save(1, State::of(&model))?, shared.path.join("out"));
        Export::new(&exported, DType::F32).save(&model)?;
        let narrow =
            Vec::from_iter(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()));
        assert_eq!(stored(&saved, "frozen"), (Dtype::BF16, vec![5, 11], narrow));
        assert_eq!(
            stored(&exported, "frozen"),
            (Dtype::F32, vec![5, 11], bytemuck::cast_slice(&values).into())
        );

        let other = build(&reshaped(mesh, [1, 1, 4])?, strategy.with_seed(9))?;
        Pretrained::new(&exported).load(&other)?;
        assert_eq!(weights(&other)?, weights(&model)?);

        // The last element is in the last rank's part alone.
        shared.first(|| {
            let path = saved.join("model-00001-of-00002.safetensors");
            let mut bytes = std::fs::read(&path)?;
            *bytes.last_mut().unwrap() ^= 1;
            Ok(std::fs::write(path, bytes)?)
        })?;
        assert_error(
            checkpoint::load(&saved, State::of(&other)),
            BadFile,
            r#"checksum of tensor "frozen""#,
        );
        Ok(())
    });
}

#[test]
fn a_placement_or_a_type_that_cannot_be_is_named() {
    in_folder(&[1], |mesh, _| {
        let (mut units, [a]) = vectors([4]);
        let mut other = units.clone();
        units.place(a, Placement::split(1), mesh.group(0)?);
        assert_error(
            hsdp(mesh, units),
            Invalid,
            r#"cannot place "a": a tensor of shape [4] has no axis 1"#,
        );
        other.freeze_as(a, DType::F16);
        assert_error(hsdp(mesh, other), Invalid, "can be frozen as f32 or bf16, not as f16");
        Ok(())
    });
}

#[test]
fn each_rank_s_own_value_comes_back_on_any_mesh() {
    in_folder(&[3], |mesh, shared| {
        let (model, cursor) = (hsdp(mesh, vectors([1]).0)?, 10 * mesh.rank());
        let folder = Checkpoints::new(&shared.path)
            .save(1, State::of(&model).rank_value("cursor", &cursor))?;
        let loaded =
            checkpoint::load(folder, State::of(&hsdp(&alone(mesh)?.slice([0])?, vectors([1]).0)?))?;
        assert_eq!(loaded.rank_values("cursor")?, Some(vec![0, 10, 20]));
        assert_eq!(loaded.rank_values::<usize>("other")?, None);
        Ok(())
    });
}

under_each_strategy!(
    any_mesh_trains_saves_and_resumes_as_one_rank_does,
    files_hold_whole_tensors_in_their_own_type,
);

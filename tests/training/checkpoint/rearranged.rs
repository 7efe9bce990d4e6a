//! Pretrained tensors that are stored in another order or type than the model has them in.

use std::path::Path;

use devicemesh::ErrorKind::{BadFile, Invalid};
use devicemesh::checkpoint::Pretrained;
use devicemesh::half::bf16;
use devicemesh::mesh::Placement;
use devicemesh::model::{Init, Units};
use devicemesh::{DType, DataParallel};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::in_folder;
use crate::common::{Outcome, assert_error};
use crate::training::support::{Strategy, hsdp, read, under_each_strategy};

/// As GPT-2 has them, `qk` is the transpose of two matrices, one above the other.
fn write(path: &Path, count: i64) -> Outcome {
    let (qk, gate) =
        (Vec::from_iter((0..10).map(|it| it as f32)), [20.0, 21.0].map(bf16::from_f32));
    let (up, count) = ([30.0_f32, 31.0, 32.0, 33.0], [count]);
    let tensors: [(_, _, &[usize], &[u8]); 5] = [
        ("qk", Dtype::F32, &[2, 5], bytemuck::cast_slice(&qk)),
        ("gate", Dtype::BF16, &[2, 1], bytemuck::cast_slice(&gate)),
        ("up", Dtype::F32, &[2, 2], bytemuck::cast_slice(&up)),
        ("count", Dtype::I64, &[], bytemuck::cast_slice(&count)),
        ("mask", Dtype::BOOL, &[3], &[1, 0, 1]),
    ];
    let views = tensors.map(|(name, dtype, shape, bytes)| {
        (name, TensorView::new(dtype, shape.into(), bytes).unwrap())
    });
    Ok(safetensors::serialize_to_file(views, None, path)?)
}

fn units() -> Units {
    let mut units = Units::new();
    let unit = units.add_unit("only");
    for (name, shape) in [("q", [3, 2]), ("k", [2, 2]), ("gate_up", [2, 3])] {
        units.add_param(unit, name, shape, Init::Constant(0.0));
    }
    units
}

fn rearranged(file: &Path) -> Pretrained<'static> {
    Pretrained::new(file).transpose(|name| name == "qk").split("qk", 0, ["q", "k"]).join(
        ["gate", "up"],
        1,
        "gate_up",
    )
}

fn tensors_are_transposed_split_and_joined_and_counters_load(strategy: impl Strategy) {
    in_folder(&[1, 2, 2], |mesh, shared| {
        let (file, mut units) = (shared.path.join("model.safetensors"), units());
        shared.first(|| write(&file, 70_001))?;
        let [q, k, gate_up] = ["q", "k", "gate_up"].map(|name| units.find(name).unwrap());
        units.place(q, Placement::split(1), mesh.group(2)?);
        units.freeze_as(k, DType::BF16);
        let count = units.add_buffer("count", [0_usize; 0], Init::Constant(0.0));
        let mask = units.add_buffer("mask", [3], Init::Constant(0.0));
        let model = strategy.build(&mesh.slice([0, 1])?, units)?;
        rearranged(&file).load(&model)?;
        assert_eq!(read(&model, q)?, [0.0, 5.0, 1.0, 6.0, 2.0, 7.0]);
        assert_eq!(read(&model, k)?, [3.0, 8.0, 4.0, 9.0]);
        assert_eq!(read(&model, gate_up)?, [20.0, 30.0, 31.0, 21.0, 32.0, 33.0]);
        assert_eq!(model.buffer(count)?.view().to_vec::<f32>()?, [70_001.0]);
        assert_eq!(model.buffer(mask)?.view().to_vec::<f32>()?, [1.0, 0.0, 1.0]);

        shared.first(|| write(&file, (1 << 24) + 1))?;
        assert_error(rearranged(&file).load(&model), BadFile, r#"has 16777217 in tensor "count""#);
        Ok(())
    });
}

under_each_strategy!(tensors_are_transposed_split_and_joined_and_counters_load);

#[test]
fn what_cannot_be_rearranged_is_named() {
    in_folder(&[2], |mesh, shared| {
        let (file, model) = (shared.path.join("model.safetensors"), hsdp(mesh, units())?);
        shared.first(|| write(&file, 0))?;
        let plain = || Pretrained::new(&file).allow_extra().allow_missing();
        for (weights, kind, words) in [
            (
                plain().transpose(|name| name == "mask"),
                Invalid,
                r#"cannot transpose "mask", which has the shape [3]"#,
            ),
            (
                plain().split("qk", 0, ["q", "k"]),
                Invalid,
                "shape [2, 5], into parts of [3, 2] along axis 0",
            ),
            (plain().split("qk", 2, ["q", "k"]), Invalid, r#"the model has no "q" with an axis 2"#),
            (plain().split("qkv", 0, ["q", "k"]), BadFile, r#"has no tensor "qkv" to split"#),
            (plain().join(["gate", "up"], 0, "gate_up"), Invalid, "[[2, 1], [2, 2]] along axis 0"),
            (plain().join(["gate", "up"], 2, "gate_up"), Invalid, "along axis 2"),
            (plain().join([""; 0], 0, "gate_up"), Invalid, "of the shapes []"),
            (
                plain().join(["gate", "up"], 1, "qk"),
                Invalid,
                r#"makes "qk", which is there already"#,
            ),
            (plain().join(["gate", "up"], 1, "k"), BadFile, r#""k" is [2, 3] and not [2, 2]"#),
        ] {
            assert_error(weights.load(&model), kind, words);
        }
        Ok(())
    });
}

//! Operands that do not fit are errors that say why.

use devicemesh::DType::{BF16, F16};
use devicemesh::DataParallel;
use devicemesh::ErrorKind::Invalid;
use devicemesh::model::{Init, Units};
use devicemesh::nn::{
    Attention, Dropout, Embedding, HeadLoss, LayerNorm, Linear, LoraLinear, Matrix, Randomness,
    RmsNorm, Rotary, Sequences, SwiGlu, Targets,
};

use crate::common::assert_error;
use crate::training::support::{hsdp, on_mesh};

#[test]
fn operations_without_parameters_name_what_does_not_fit() {
    on_mesh(&[1], |mesh| {
        let device = mesh.device();
        let (x, four) = (&Matrix::zeros(device, [4, 6])?, &Sequences::new([4])?);
        let narrow = &x.try_clone()?.into_dtype(BF16)?;
        assert_error(x.try_clone()?.into_dtype(F16), Invalid, "of f32 or bf16, not of f16");
        assert_error(x.try_clone()?.add(narrow), Invalid, "must be of f32, not of bf16");
        assert_error(x.rows(2..5), Invalid, "has no rows 2..5");
        assert_error(x.stack(&Matrix::zeros(device, [1, 5])?), Invalid, "must have shape [1, 6]");
        assert_error(
            SwiGlu.forward(x, &x.rows(0..3)?),
            Invalid,
            "must have shape [4, 6], not [3, 6]",
        );

        let attend = |attention: Attention, keys| attention.forward([x, keys, x], four);
        for [heads, key_heads, width] in
            [[3, 2, 2], [3, 0, 2], [0, 0, 2], [3, 3, 0], [usize::MAX, 1, 2]]
        {
            assert_error(
                attend(Attention::causal(heads, key_heads, width), x),
                Invalid,
                "attention cannot have",
            );
        }
        assert_error(
            attend(Attention::causal(3, 3, 2).with_window(0), x),
            Invalid,
            "at least one token",
        );
        assert_error(attend(Attention::causal(3, 1, 2), x), Invalid, "keys must have shape [4, 2]");
        assert_error(
            attend(Attention::causal(3, 3, 2), narrow),
            Invalid,
            "cannot mix f32 and bf16",
        );
        let attended = attend(Attention::causal(3, 3, 2), x)?;
        assert_error(
            Attention::causal(1, 1, 6).backward([x; 3], four, &attended, x),
            Invalid,
            "shape [1, 4]",
        );

        assert_error(Sequences::new([usize::MAX, 2]), Invalid, "at most 2147483647 tokens");
        for queries in [[2..4, 0..1], [0..1, 2..5]] {
            assert_error(
                four.clone().with_queries(queries),
                Invalid,
                "not in order among 4 tokens",
            );
        }
        assert_error(Rotary::new(device, &[], 0..4), Invalid, "at least one frequency");
        assert_error(
            Rotary::new(device, &[1.0; 2], 0..4)?.forward(x.try_clone()?),
            Invalid,
            "heads of width 4 cannot",
        );
        assert_error(Dropout::new("all", 1.0), Invalid, "below 1, not 1");
        Ok(())
    });
}

#[test]
fn layers_name_what_does_not_fit() {
    on_mesh(&[1], |mesh| {
        let (device, mut units) = (mesh.device(), Units::new());
        let unit = units.add_unit("only");
        let (rms, centred) = (
            RmsNorm::new(&mut units, unit, "rms", 4, 1e-6),
            LayerNorm::new(&mut units, unit, "centred", 6, -1.0),
        );
        let layer = Linear::new(&mut units, unit, "layer", 6, 3);
        assert_error(
            LoraLinear::new(&mut units, "layer", layer, 0, 1.0),
            Invalid,
            "a rank above 0",
        );
        let table = Embedding::new(&mut units, unit, "table", [3, 2], Init::Constant(0.0));
        assert_error(table.with_padding(&mut units, 3), Invalid, "not among the 3 tokens");

        let (model, x) = (hsdp(mesh, units)?, &Matrix::zeros(device, [2, 6])?);
        assert_error(
            Randomness::new(&model, &Sequences::new([1, 1])?, &[0]),
            Invalid,
            "2 sequences need as many",
        );
        let (head, targets) = (HeadLoss::new(layer), |ids: &[u32]| {
            Targets::new(device, ids.iter().copied().map(Some))
        });
        Ok(model.evaluate(unit, |params| {
            assert_error(rms.forward(params, x), Invalid, "must have shape [2, 4], not [2, 6]");
            assert_error(rms.per_head().forward(params, x), Invalid, "whole heads of width 4");
            assert_error(centred.forward(params, x), Invalid, "eps must be at least 0");
            assert_error(
                head.forward(params, x, &targets(&[0, 3])?),
                Invalid,
                "no token 3 among 3 classes",
            );
            assert_error(
                head.forward(params, x, &targets(&[0])?),
                Invalid,
                "with 1 targets cannot take",
            );
            assert_error(
                head.with_z_loss(f32::NAN).forward(params, x, &targets(&[0, 1])?),
                Invalid,
                "z-loss",
            );
            Ok(())
        })?)
    });
}

#[test]
fn a_split_weight_is_refused_where_a_part_would_give_wrong_numbers() {
    on_mesh(&[2], |mesh| {
        let mut units = Units::new();
        let unit = units.add_unit("only");
        let layer = Linear::no_bias(&mut units, unit, "layer", 2, 4);
        units.split(layer.weight(), mesh.group(0)?);
        assert_error(
            LoraLinear::new(&mut units, "layer", layer, 1, 1.0),
            Invalid,
            "a base that is split",
        );
        let alone = mesh.unflatten(0, [1, 2], ["shard", "tp"])?.slice(["shard"])?;
        let (x, targets) =
            (Matrix::zeros(mesh.device(), [1, 2])?, Targets::new(mesh.device(), [Some(0)])?);
        let loss = hsdp(&alone, units)?
            .evaluate(unit, |params| HeadLoss::new(layer).forward(params, &x, &targets));
        assert_error(loss, Invalid, "is split, and its loss needs it whole");
        Ok(())
    });
}

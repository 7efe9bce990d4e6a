//! What could be written and not read again is refused when it is saved.

use devicemesh::ErrorKind::Invalid;
use devicemesh::checkpoint::{Checkpoints, Export, Pretrained, State};
use devicemesh::model::{Init, Units};
use devicemesh::{DType, DataParallel};

use super::{in_folder, names};
use crate::common::assert_error;
use crate::training::support::{hsdp, read, vectors};

#[test]
fn a_tensor_has_at_most_64_dimensions() {
    in_folder(&[2], |mesh, shared| {
        let with_dims = |dims| {
            let mut units = Units::new();
            let unit = units.add_unit("only");
            units.add_param(unit, "deep", vec![1; dims], Init::Constant(1.0));
            hsdp(mesh, units)
        };
        let (checkpoints, deeper) = (Checkpoints::new(&shared.path), with_dims(65)?);
        let words = r#"cannot save "deep": it has 65 dimensions"#;
        assert_error(checkpoints.save(1, State::of(&deeper)), Invalid, words);
        assert_error(Export::new(&shared.path, DType::F32).check(&deeper), Invalid, words);
        let deep = with_dims(64)?;
        checkpoints.save(1, State::of(&deep))?;
        Ok(checkpoints.resume(State::of(&deep)).map(drop)?)
    });
}

#[test]
fn a_header_has_at_most_100_mb() {
    in_folder(&[1], |mesh, shared| {
        let export = Export::new(shared.path.join("out"), DType::F32)
            .rename(|name| Some(name.repeat(100_000_000)));
        let result = export.save(&hsdp(mesh, vectors([1]).0)?);
        assert_error(
            result.clone(),
            Invalid,
            "the header of model-00001-of-00001.safetensors would have",
        );
        assert_error(result, Invalid, "the limit is 100000000");
        assert_eq!(names(&shared.path), [""; 0]);
        Ok(())
    });
}

#[test]
fn an_export_turns_no_finite_value_into_an_infinite_one() {
    in_folder(&[2], |mesh, shared| {
        let (units, [_, b]) = vectors([3, 2]);
        let model = hsdp(mesh, units)?;
        let largest_bf16 = half::bf16::MAX.to_f32();
        for (dtype, [too_large, largest, stored]) in [
            (DType::F16, [70000.0, 65519.0, 65504.0]),
            (DType::F16, [-65520.0, f32::NEG_INFINITY, f32::NEG_INFINITY]),
            (DType::BF16, [f32::MAX, f32::from_bits(0x7f7f_7fff), largest_bf16]),
        ] {
            let folder = shared.path.join(format!("{dtype} {stored}"));
            model.write(b, [1.0, too_large].as_slice().into())?;
            let words = format!(r#""b" holds {too_large}, which would become infinite as {dtype}"#);
            assert_error(Export::new(&folder, dtype).save(&model), Invalid, &words);
            model.write(b, [1.0, largest].as_slice().into())?;
            Export::new(&folder, dtype).save(&model)?;
            Pretrained::new(&folder).load(&model)?;
            assert_eq!(read(&model, b)?, [1.0, stored]);
        }
        Ok(())
    });
}

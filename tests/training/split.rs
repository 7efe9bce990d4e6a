//! Parameters that tensor parallelism splits. The example `hsdp_tp` checks the norm.

use devicemesh::ErrorKind::Invalid;
use devicemesh::checkpoint::{Checkpoints, Export, State};
use devicemesh::model::{Init, Units};
use devicemesh::{Buffer, DType, DataParallel, Ddp, DdpConfig, Hsdp, HsdpConfig};

use crate::common::assert_error;
use crate::support::{hsdp, on_mesh};

#[test]
fn parts_start_apart_and_what_cannot_take_them_says_so() {
    let folder = tempfile::tempdir().unwrap();
    on_mesh(&[2, 2], |mesh| {
        let (data, tp, mut units) = (mesh.slice([0])?, mesh.group(1)?, Units::new());
        let unit = units.add_unit("only");
        let [whole, part] = ["whole", "part"]
            .map(|name| units.add_param(unit, name, [1], Init::Normal { std: 1.0 }));
        units.split(part, tp);
        let model =
            Hsdp::new(&data, units.clone(), HsdpConfig::default().seed(mesh.rank() as u64))?;
        for (param, alike) in [(whole, true), (part, false)] {
            let mut both = Buffer::zeros(mesh.device(), DType::F32, 2)?;
            tp.all_gather(&model.read(param)?, &mut both)?;
            assert_eq!(both.to_vec::<f32>().map(|it| it[0] == it[1])?, alike);
        }

        let words = "cannot take \"part\", which tensor parallelism splits";
        assert_error(Checkpoints::new(folder.path()).save(1, State::of(&model)), Invalid, words);
        assert_error(Checkpoints::new(folder.path()).resume(State::of(&model)), Invalid, words);
        assert_error(
            Export::new(folder.path().join("out"), DType::F32).save(&model),
            Invalid,
            words,
        );
        assert_error(Ddp::new(&data, units.clone(), DdpConfig::default()), Invalid, words);
        assert_error(hsdp(mesh, units.clone()), Invalid, "HSDP needs the other dimensions alone");
        units.split(whole, mesh.group(0)?);
        assert_error(hsdp(&data, units), Invalid, "but others are over");
        Ok(())
    });
}

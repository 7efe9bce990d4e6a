//! Parameters that tensor parallelism splits. The example `hsdp_tp` checks the norm.

use devicemesh::ErrorKind::{Invalid, Mismatch};
use devicemesh::checkpoint::{Checkpoints, Export, State};
use devicemesh::model::{Init, Shard, Units};
use devicemesh::{Buffer, DType, DataParallel, Hsdp, HsdpConfig, Optimizer};

use crate::common::assert_error;
use crate::training::support::{backward, hsdp, on_mesh, vectors};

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
        let export = Export::new(folder.path().join("out"), DType::F32);
        assert_error(export.check(&model), Invalid, words);
        assert_error(export.save(&model), Invalid, words);
        assert_eq!(hsdp(mesh, units.clone())?.mesh().shape(), data.shape());
        assert_error(
            hsdp(&mesh.flatten(0..2)?, units.clone()),
            Invalid,
            "the strategy needs the other dimensions alone",
        );
        units.split(whole, mesh.group(0)?);
        assert_error(hsdp(&data, units), Invalid, "but others are over");
        Ok(())
    });
}

#[test]
fn what_is_not_split_is_compared_between_the_parts() {
    on_mesh(&[2, 2], |mesh| {
        let (data, tp) = (mesh.slice([0])?, mesh.group(1)?);
        // Uneven parts, so that the two members shard `b` differently.
        let (mut units, [part, whole]) = vectors([1 + 16 * tp.rank(), 15]);
        units.split(part, tp);
        let model = hsdp(&data, units)?;
        model.check_replicas()?;
        model.write(whole, [tp.rank() as f32; 15].as_slice().into())?;
        assert_error(model.check_replicas(), Mismatch, "replicas differ: parameter \"b\" on rank");
        Ok(())
    });
}

/// Spoils the shard of one rank.
struct Stray(bool);

impl Optimizer for Stray {
    fn update(&mut self, mut shard: Shard<'_>) -> devicemesh::Result<()> {
        let values = vec![f32::from(self.0); shard.weights.len()];
        shard.weights.copy_from(&values)
    }
}

#[test]
fn a_rank_that_only_gathers_a_stray_shard_is_not_blamed() {
    on_mesh(&[2, 2, 2], |mesh| {
        let (mut units, [part, whole]) = vectors([1, 7]);
        units.split(part, mesh.group(2)?);
        let model = hsdp(&mesh.slice([0, 1])?, units)?;
        backward(&model, whole, &[1.0; 7])?;
        Stray(mesh.rank() == 7).step(&model)?;
        assert_eq!(model.check_replicas().map_err(|error| error.rank()), Err(Some(7)));
        Ok(())
    });
}

//! Muon, and other rules that take whole matrices.

use devicemesh::ErrorKind::{Invalid, RankFailed};
use devicemesh::device::{View, ViewMut};
use devicemesh::mesh::{Layout, Placement};
use devicemesh::model::{Init, Param, ParamId, Units};
use devicemesh::nn::Matrix;
use devicemesh::optim::{AdjustLr, MatrixPiece, MatrixRule, Muon, MuonConfig, WholeMatrix};
use devicemesh::{DataParallel, DeviceMesh, Group, HsdpConfig, Optimizer, ReduceOp, Result};

use crate::common::{assert_error, device, on_processes};
use crate::training::support::{
    Strategy, backward, fine, hsdp, mesh, noise, on_mesh, read, vectors, weights,
};

/// On a mesh of replicas, shards and tensor-parallel ranks: a unit for each two matrices. Every third is whole,
/// and the others are split by rows or by columns.
fn build<S: Strategy>(mesh: &DeviceMesh, strategy: S, shapes: &[[usize; 2]]) -> Result<S::Model> {
    let (mut units, mut placements) = (
        Units::new(),
        [Placement::split(0), Placement::split(1), Placement::Whole].into_iter().cycle(),
    );
    for (block, pair) in shapes.chunks(2).enumerate() {
        let unit = units.add_unit(format!("block {block}"));
        for (index, shape) in pair.iter().enumerate() {
            let param =
                units.add_param(unit, format!("{block}.{index}"), shape, Init::Normal { std: 0.1 });
            units.place(param, placements.next().unwrap(), mesh.group(2)?);
        }
    }
    strategy.build(&mesh.slice([0, 1])?, units)
}

fn all_params(model: &dyn DataParallel) -> Vec<ParamId> {
    model.units().params().iter().map(Param::id).collect()
}

/// Every rank has the same gradient, and their number is a power of two, so the mean is exact.
fn step(model: &impl DataParallel, optimizer: &mut impl Optimizer, seed: usize) -> Result<()> {
    for param in model.units().params() {
        let whole = noise(param.part().global_len(), seed);
        let part = param.part().runs(0..param.len()).flat_map(|run| whole[run.global].to_vec());
        backward(model, param.id(), &Vec::from_iter(part))?;
    }
    optimizer.step(model)
}

fn one_rank(mesh: &DeviceMesh) -> Result<DeviceMesh> {
    DeviceMesh::subset(
        mesh.world(),
        device(),
        Layout::from_ranks(&ndarray::arr3(&[[[mesh.rank()]]]))?,
    )
}

const SHAPES: [[usize; 2]; 7] = [[9, 5], [6, 13], [1, 1], [17, 17], [3, 20], [12, 2], [8, 8]];

fn two_steps_of_muon(mesh: &DeviceMesh, strategy: impl Strategy) -> Result<Vec<f32>> {
    let model = build(mesh, strategy, &SHAPES)?;
    let mut muon = Muon::new(&model, all_params(&model), 0.02, MuonConfig::default())?;
    (1..=2).try_for_each(|seed| step(&model, &mut muon, seed))?;
    weights(&model)
}

#[test]
fn the_update_is_equal_on_every_mesh() {
    on_mesh(&[4], |all| {
        let (config, mesh) = (HsdpConfig::default(), |shape: [usize; 3]| mesh(all.world(), &shape));
        let expected = two_steps_of_muon(&one_rank(all)?, config)?;
        for shape in [[1, 4, 1], [2, 2, 1], [1, 2, 2], [2, 1, 2]] {
            let mesh = mesh(shape)?;
            assert_eq!(two_steps_of_muon(&mesh, config)?, expected, "{shape:?}");
            assert_eq!(
                two_steps_of_muon(&mesh, config.shard_optimizer_over_replicas(true))?,
                expected,
                "{shape:?}"
            );
            assert_eq!(two_steps_of_muon(&mesh, fine())?, expected, "{shape:?}");
        }
        Ok(())
    });
}

#[test]
fn the_update_is_within_3_percent_of_pytorch_s() {
    let recorded: Vec<Vec<Vec<f32>>> =
        serde_json::from_str(include_str!("../reference/muon.json")).unwrap();
    let default = MuonConfig::default();
    let configs = [
        default,
        default.nesterov(false).momentum(0.8).adjust_lr(AdjustLr::MatchRmsAdamW),
        default.weight_decay(2.0).ns_steps(3).adjust_lr(AdjustLr::SpectralUnclamped),
    ];
    on_mesh(&[1, 2, 1], |mesh| {
        for (config, changes) in configs.into_iter().zip(&recorded) {
            let model = build(mesh, HsdpConfig::default(), &[[24, 40], [40, 16]])?;
            let start =
                |param: &Param| Vec::from_iter(noise(param.len(), 0).iter().map(|it| 0.1 * it));
            for param in model.units().params() {
                model.write(param.id(), start(param).as_slice().into())?;
            }
            let mut muon = Muon::new(&model, all_params(&model), 0.02, config)?;
            (1..=3).try_for_each(|seed| step(&model, &mut muon, seed))?;
            for (param, expected) in model.units().params().iter().zip(changes) {
                let found = ndarray::Array1::from(read(&model, param.id())?)
                    - ndarray::Array1::from(start(param));
                let expected = ndarray::arr1(expected) / 1e6;
                let off = ((found - &expected).pow2().sum() / expected.pow2().sum()).sqrt();
                assert!(off < 0.03, "{config:?}: {} is off by {off}", param.name());
            }
        }
        Ok(())
    });
}

/// Counts the matrices that this rank gets, and fails on those of one shape.
#[derive(Default)]
struct Counting {
    transformed: i32,
    fails_on: [usize; 2],
}

impl MatrixRule for Counting {
    const NAME: &str = "counting";

    fn prepare(&mut self, piece: MatrixPiece<'_>, mut input: ViewMut<'_>) -> Result<()> {
        input.copy_from(&piece.gradient)
    }

    fn transform(&mut self, _: &Param, matrix: Matrix) -> Result<Matrix> {
        self.transformed += 1;
        if matrix.shape() == self.fails_on { matrix.reshape([0, 0]) } else { Ok(matrix) }
    }

    fn apply(&mut self, mut piece: MatrixPiece<'_>, result: View<'_>) -> Result<()> {
        piece.weights.copy_from(&result)
    }
}

#[test]
fn each_matrix_is_transformed_once_in_a_replica_and_owners_are_balanced() {
    on_mesh(&[4], |all| {
        let everyone = Group::new(all.world(), "cpu", 0..4)?;
        // The mesh, whether replicas share the optimizer's work, and how many of 8 matrices each rank then gets.
        for (shape, shares, each) in [
            ([1, 4, 1], false, 2),
            ([2, 2, 1], false, 4),
            ([2, 2, 1], true, 2),
            ([1, 2, 2], false, 2),
        ] {
            let config = HsdpConfig::default().shard_optimizer_over_replicas(shares);
            let model = build(&mesh(all.world(), &shape)?, config, &[[6, 6]; 8])?;
            let mut optimizer =
                WholeMatrix::new(&model, all_params(&model), 1.0, Counting::default())?;
            step(&model, &mut optimizer, 0)?;
            let mut most = [optimizer.rule().transformed];
            everyone.all_reduce(&mut most, ReduceOp::Max)?;
            assert_eq!((optimizer.rule().transformed, most), (each, [each]), "{shape:?}");
        }
        Ok(())
    });
}

#[test]
fn a_rule_that_fails_on_its_owner_ends_the_wait_of_the_others() {
    let result = on_processes(2, |world| {
        let model = build(&mesh(world, &[1, 2, 1])?, HsdpConfig::default(), &SHAPES)?;
        let rule = Counting { fails_on: [17, 17], ..Counting::default() };
        step(&model, &mut WholeMatrix::new(&model, all_params(&model), 1.0, rule)?, 0)?;
        Ok(weights(&model).map(drop)?)
    });
    assert_error(result, RankFailed, "counting failed: cannot reshape");
}

#[test]
fn vectors_and_bad_settings_are_refused() {
    on_mesh(&[1], |mesh| {
        let (units, [a]) = vectors([4]);
        let (model, config) = (hsdp(mesh, units)?, MuonConfig::default());
        assert_error(
            Muon::new(&model, [a], 1.0, config),
            Invalid,
            r#"only matrices, but "a" has shape [4]"#,
        );
        assert_error(Muon::new(&model, [a], 1.0, config.momentum(1.0)), Invalid, "momentum");
        assert_error(Muon::new(&model, [a], 1.0, config.ns_steps(100)), Invalid, "ns_steps");
        Ok(())
    });
}

//! Small models whose gradients a test dictates.

use devicemesh::mesh::Layout;
use devicemesh::model::{Init, ParamId, UnitId, Units, Write};
use devicemesh::optim::{Sgd, SgdConfig};
use devicemesh::{
    DType, DataParallel, Ddp, DdpConfig, DeviceMesh, Hsdp, HsdpConfig, Optimizer, Result, World,
};

use crate::common::{self, Outcome, device};

pub fn mesh(world: &World, shape: &[usize]) -> Result<DeviceMesh> {
    DeviceMesh::from_layout(world, device(), Layout::new(shape)?)
}

/// Runs `main` on every rank of a mesh: as threads on the CPU, and as processes otherwise.
pub fn on_mesh(shape: &[usize], main: impl Fn(&DeviceMesh) -> Outcome + Sync) {
    let (ranks, rank) = (shape.iter().product(), |world: &World| main(&mesh(world, shape)?));
    match device().as_str() {
        "cpu" => drop(common::on_threads(ranks, rank)),
        _ => common::on_processes(ranks, rank).unwrap(),
    }
}

/// One unit of vectors that start as ones, named `a`, `b` and so on.
pub fn vectors<const N: usize>(lens: [usize; N]) -> (Units, [ParamId; N]) {
    let (mut units, mut names) = (Units::new(), 'a'..);
    let unit = units.add_unit("only");
    let params =
        lens.map(|len| units.add_param(unit, names.next().unwrap(), [len], Init::Constant(1.0)));
    (units, params)
}

pub fn hsdp(mesh: &DeviceMesh, units: Units) -> Result<Hsdp> {
    Hsdp::new(mesh, units, HsdpConfig::default())
}

/// Units of one vector of ones each, both named `a`, `b` and so on.
pub fn layers<const N: usize>(lens: [usize; N]) -> (Units, [(UnitId, ParamId); N]) {
    let (mut units, mut names) = (Units::new(), 'a'..);
    let layers = lens.map(|len| {
        let name = names.next().unwrap();
        let unit = units.add_unit(name);
        (unit, units.add_param(unit, name, [len], Init::Constant(1.0)))
    });
    (units, layers)
}

/// DDP with a bucket for each unit.
pub fn fine() -> DdpConfig {
    DdpConfig::default().bucket_cap(1)
}

/// The settings of a strategy.
pub trait Strategy: Copy + Sync {
    type Model: DataParallel;

    fn build(self, mesh: &DeviceMesh, units: Units) -> Result<Self::Model>;
    fn with_seed(self, seed: u64) -> Self;
    fn with_divisor(self, divisor: f64) -> Self;
    fn with_count(self) -> Self;
    fn with_dtypes(self, param: DType, reduce: DType) -> Self;
}

macro_rules! strategy {
    ($config:ty, $model:ty) => {
        impl Strategy for $config {
            type Model = $model;

            fn build(self, mesh: &DeviceMesh, units: Units) -> Result<$model> {
                <$model>::new(mesh, units, self)
            }

            fn with_seed(self, seed: u64) -> Self {
                self.seed(seed)
            }

            fn with_divisor(self, divisor: f64) -> Self {
                self.divisor(divisor)
            }

            fn with_count(self) -> Self {
                self.divide_by_count()
            }

            fn with_dtypes(self, param: DType, reduce: DType) -> Self {
                self.param_dtype(param).reduce_dtype(reduce)
            }
        }
    };
}

strategy!(HsdpConfig, Hsdp);
strategy!(DdpConfig, Ddp);

/// Makes a test for each [`Strategy`], of each function that takes one.
macro_rules! under_each_strategy {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn hsdp() {
                super::$test(devicemesh::HsdpConfig::default());
            }

            #[test]
            fn hsdp_with_the_optimizer_sharded_over_replicas() {
                super::$test(devicemesh::HsdpConfig::default().shard_optimizer_over_replicas(true));
            }

            #[test]
            fn ddp() {
                super::$test(crate::training::support::fine());
            }
        }
    )+};
}

pub(crate) use under_each_strategy;

/// A backward through the unit of `param`, in which that alone gets a gradient.
pub fn backward(model: &impl DataParallel, param: ParamId, gradient: &[f32]) -> Result<()> {
    model.backward(model.units().param(param)?.unit(), |_, grads| {
        let (mut memory, write) = grads.overwrite(param)?;
        let mut sum = gradient.to_vec();
        if write == Write::Add {
            sum.iter_mut().zip(memory.view().to_vec::<f32>()?).for_each(|(sum, old)| *sum += old);
        }
        memory.copy_from(&sum)
    })
}

/// Enters the units as a step would, and computes nothing.
pub fn forward_and_backward(model: &impl DataParallel, units: &[UnitId]) -> Result<()> {
    units.iter().try_for_each(|unit| model.forward(unit, |_| Ok(())))?;
    units.iter().rev().try_for_each(|unit| model.backward(unit, |_, _| Ok(())))
}

/// Subtracts the gradients from the weights.
pub fn descend(model: &dyn DataParallel) -> Result<()> {
    Sgd::new(model, 1.0, SgdConfig::default())?.step(model)
}

pub fn read(model: &dyn DataParallel, param: ParamId) -> Result<Vec<f32>> {
    Ok(model.read(param)?.into_iter().collect())
}

/// All parameters, one after the other.
pub fn weights(model: &dyn DataParallel) -> Result<Vec<f32>> {
    let each = model.units().params().iter().map(|param| read(model, param.id()));
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

/// Values between -1 and 1 with no pattern that a layer could exploit.
pub fn noise(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|index| ((index * index + 7 * index + 131 * seed + 1) as f32).sin()).collect()
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance, "[{index}] is {found}, not {expected}");
    }
}

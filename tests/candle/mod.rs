//! The adapter for candle, and its examples.

mod dropout;
mod finetune;
mod gradients;
mod graphs;
mod misuse;
mod model;
mod operations;
mod parallel;
mod precision;
mod schedule;
mod transformer;

use std::fmt::Debug;

use devicemesh::candle::{Blueprint, Trainer};
use devicemesh::{DataParallel, Ddp, DeviceMesh, Hsdp, HsdpConfig};

use crate::common::Outcome;
use crate::training::support::{fine, on_mesh};

#[derive(Clone, Copy, Debug)]
enum Strategy {
    Ddp,
    Hsdp,
}

type Model = Box<dyn DataParallel>;

impl Strategy {
    fn build(self, mesh: &DeviceMesh, blueprint: &Blueprint) -> Outcome<(Model, Trainer)> {
        self.build_with_seed(mesh, blueprint, 0)
    }

    fn build_with_seed(
        self,
        mesh: &DeviceMesh,
        blueprint: &Blueprint,
        seed: u64,
    ) -> Outcome<(Model, Trainer)> {
        fn with_trainer(model: impl DataParallel + Clone + 'static) -> Outcome<(Model, Trainer)> {
            Ok((Box::new(model.clone()), Trainer::new(&model)?))
        }
        let units = blueprint.units();
        match self {
            Self::Ddp => with_trainer(Ddp::new(mesh, units, fine().seed(seed))?),
            Self::Hsdp => with_trainer(Hsdp::new(mesh, units, HsdpConfig::default().seed(seed))?),
        }
    }
}

/// Runs `main` on every rank of a mesh, once with each strategy.
fn under_both(shape: &[usize], main: impl Fn(&DeviceMesh, Strategy) -> Outcome + Sync) {
    on_mesh(shape, |mesh| main(mesh, Strategy::Ddp).and_then(|()| main(mesh, Strategy::Hsdp)));
}

#[track_caller]
fn assert_says<T: Debug>(result: Result<T, impl ToString + Debug>, words: &str) {
    let said = result.unwrap_err().to_string();
    assert!(said.contains(words), "{said}");
}

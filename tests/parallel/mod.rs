//! Tensor, context and pipeline parallelism, on the device under test.

pub mod exchange;
mod failures;
mod layers;
mod random;
mod refusals;
mod resuming;
mod run;
mod stages;

use devicemesh::mesh::Parallelism;
use devicemesh::{DeviceMesh, World};

use crate::common::{self, Outcome, device};

/// Runs `main` on every rank of a mesh such as `pp=2,tp=2`: as threads on the CPU, and as processes otherwise.
pub fn on_sizes(sizes: &str, main: impl Fn(&DeviceMesh) -> Outcome + Sync) {
    let sizes: Parallelism = sizes.parse().unwrap();
    let rank = |world: &World| main(&DeviceMesh::from_layout(world, device(), sizes.layout()?)?);
    match device().as_str() {
        "cpu" => drop(common::on_threads(sizes.size(), rank)),
        _ => common::on_processes(sizes.size(), rank).unwrap(),
    }
}

/// A mesh of this rank alone, for the numbers of one process.
pub fn alone(mesh: &DeviceMesh) -> devicemesh::Result<DeviceMesh> {
    let layout = devicemesh::mesh::Layout::from_ranks(&ndarray::array![mesh.rank()])?;
    DeviceMesh::subset(mesh.world(), device(), layout)
}

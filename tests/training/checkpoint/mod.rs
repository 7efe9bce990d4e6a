//! Saving, resuming, and loading pretrained weights.

mod background;
mod damage;
mod file_systems;
mod limits;
mod placed;
mod pretrained;
mod rearranged;
mod resume;
mod runs;
mod series;
mod trainable;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use devicemesh::checkpoint::State;
use devicemesh::data::{Sampler, SamplerConfig};
use devicemesh::model::Init;
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DataParallel, DeviceMesh, Group, Optimizer, Result};

use crate::common::Outcome;
use crate::training::support::{Strategy, on_mesh};
use crate::training::toy::{Batch, Toy};

/// A temporary folder that all ranks of a mesh know.
pub struct Shared {
    pub path: PathBuf,
    everyone: Group,
}

impl Shared {
    /// Has the first rank do something while the others wait.
    fn first(&self, work: impl FnOnce() -> Outcome) -> Outcome {
        self.everyone.barrier()?;
        if self.everyone.rank() == 0 {
            work()?;
        }
        Ok(self.everyone.barrier()?)
    }
}

pub fn in_folder(shape: &[usize], main: impl Fn(&DeviceMesh, &Shared) -> Outcome + Sync) {
    on_mesh(shape, |mesh| share_folder(mesh, &main));
}

fn share_folder(mesh: &DeviceMesh, main: impl Fn(&DeviceMesh, &Shared) -> Outcome) -> Outcome {
    let (everyone, mine) = (Group::new(mesh.world(), "cpu", 0..mesh.size())?, tempfile::tempdir()?);
    // All such names are equally long.
    let mut path = Vec::from(mine.path().to_str().unwrap());
    everyone.broadcast(&mut path, 0)?;
    let shared = Shared { path: String::from_utf8(path)?.into(), everyone };
    main(mesh, &shared)?;
    Ok(shared.everyone.barrier()?)
}

pub fn names(folder: &Path) -> Vec<String> {
    let mut names = Vec::from_iter(
        fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap()),
    );
    names.sort();
    names
}

/// Of its files, without those in subfolders.
fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    names(folder)
        .into_iter()
        .filter(|name| folder.join(name).is_file())
        .map(|name| (name.clone(), fs::read(folder.join(name)).unwrap()))
        .collect()
}

/// The toy model with a buffer and a frozen weight, and all that trains it.
struct Run<M> {
    toy: Toy,
    model: M,
    optimizer: AdamW,
    sampler: Sampler,
}

fn run<S: Strategy>(mesh: &DeviceMesh, strategy: S) -> Result<Run<impl DataParallel>> {
    let (toy, mut units) = Toy::describe();
    units.freeze(toy.net2.1.weight());
    units.add_buffer("running", [2, 3], Init::Normal { std: 1.0 });
    let model = strategy.build(mesh, units)?;
    let optimizer = AdamW::new(&model, 0.01, AdamWConfig::default().eps(1e-4))?;
    Ok(Run {
        toy,
        model,
        optimizer,
        sampler: Sampler::new(mesh, 100, 24, SamplerConfig::default())?,
    })
}

impl<M: DataParallel> Run<M> {
    fn train(&mut self, steps: usize) -> Result<()> {
        for batch in self.sampler.by_ref().take(steps) {
            let rows = Vec::from_iter(batch.indices.iter().map(|&index| Batch::random(1, index)));
            let inputs = rows.iter().flat_map(|row| row.inputs.clone()).collect();
            let targets = rows.iter().flat_map(|row| row.targets.clone()).collect();
            self.toy.learn(&self.model, &Batch { inputs, targets }, 1.0)?;
            self.optimizer.step(&self.model)?;
            self.optimizer.set_lr(0.9 * self.optimizer.lr())?;
        }
        Ok(())
    }

    fn state(&mut self) -> State<'_> {
        State::of(&self.model).optimizer(&mut self.optimizer).sampler(&mut self.sampler)
    }
}

//! The time of a save and of a load, against what the disk can do.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::value_parser;
use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::launch::{self, Exit};
use devicemesh::mesh::{Layout, Shape};
use devicemesh::model::{Init, Units};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DataParallel, DeviceMesh, Group, Hsdp, HsdpConfig, Optimizer, World};
use rustix::fs::{Advice, fadvise};
use serde_json::json;

use super::{Common, Result, median};

const UNITS: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// Replicas x shards
    #[arg(long, default_value = "1x2")]
    mesh: Shape,
    /// Megabytes of weights and AdamW state together
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    mb: u32,
    /// A folder on the disk to measure. It needs room for four times as much, and is left as it was
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// Each time is the median of so many, taken in turn
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    #[command(flatten)]
    common: Common,
}

impl Args {
    pub fn run(self) -> Exit {
        launch::run(self.mesh.size(), |world| self.measure(world))
    }

    fn measure(&self, world: &World) -> Result<()> {
        let mesh = DeviceMesh::from_layout(world, self.common.device, Layout::new(&self.mesh)?)?;
        let (everyone, first) = (Group::new(world, "cpu", 0..world.size())?, world.rank() == 0);
        let len = self.mb as usize * 1_000_000 / (UNITS * 12);
        let (model, mut optimizer) = trained(&mesh, len)?;
        let bytes = UNITS * 12 * len;

        let temporary = first.then(|| tempfile::tempdir_in(&self.dir)).transpose()?;
        let folder =
            share(&everyone, temporary.as_ref().map_or(Path::new(""), |folder| folder.path()))?;
        let (source, copy) = (folder.join("source"), folder.join("copy"));
        if first {
            let (mut file, noise) = (
                File::create(&source)?,
                Vec::from_iter((0..1_u32 << 18).flat_map(|at| (at as f32).sin().to_le_bytes())),
            );
            (0..bytes)
                .step_by(noise.len())
                .try_for_each(|start| file.write_all(&noise[..noise.len().min(bytes - start)]))?;
            file.sync_all()?;
        }

        let time = |work: &mut dyn FnMut() -> Result<()>| {
            let start = everyone.barrier().map(|()| Instant::now())?;
            work()?;
            mesh.device().synchronize().and_then(|()| everyone.barrier())?;
            Result::Ok(start.elapsed().as_secs_f64())
        };
        let (series, mut rounds) = (folder.join("series"), Vec::new());
        let checkpoints = Checkpoints::new(&series);
        for _ in 0..self.rounds {
            let copied = time(&mut || if first { durable_copy(&source, &copy) } else { Ok(()) })?;
            let saved = time(&mut || {
                Ok(checkpoints.save(1, State::of(&model).optimizer(&mut optimizer)).map(drop)?)
            })?;
            let mut load =
                || Ok(checkpoints.resume(State::of(&model).optimizer(&mut optimizer)).map(drop)?);
            let loaded = time(&mut load)?;
            for file in fs::read_dir(checkpoints.latest()?.unwrap_or_default())? {
                fadvise(File::open(file?.path())?, 0, None, Advice::DontNeed)?;
            }
            rounds.push([copied, saved, loaded, time(&mut load)?]);
            if first {
                fs::remove_file(&copy).and(fs::remove_dir_all(&series))?;
                File::open(&folder)?.sync_all()?;
            }
        }
        if !first {
            return Ok(());
        }
        let [copy, save, load, cold] =
            [0, 1, 2, 3].map(|at| median(rounds.iter().map(|round| round[at]).collect()));
        let mut out = io::stdout();
        if self.common.json {
            let report = json!({ "bytes": bytes, "copy_s": copy, "save_s": save, "load_s": load, "cold_load_s": cold });
            return Ok(writeln!(out, "{report}")?);
        }
        for (name, time) in
            [("durable copy", copy), ("save", save), ("load", load), ("load, not cached", cold)]
        {
            writeln!(out, "{name:16} {time:7.3} s  {:5.2} of the copy's", time / copy)?;
        }
        Ok(())
    }
}

/// A model whose optimizer has made a step.
fn trained(mesh: &DeviceMesh, len: usize) -> Result<(Hsdp, AdamW)> {
    let mut units = Units::new();
    let layers = Vec::from_iter((0..UNITS).map(|index| {
        let unit = units.add_unit(index.to_string());
        (unit, units.add_param(unit, index.to_string(), [len], Init::Uniform { bound: 1.0 }))
    }));
    let model = Hsdp::new(mesh, units, HsdpConfig::default())?;
    let mut optimizer = AdamW::new(&model, 1e-3, AdamWConfig::default())?;
    for (unit, param) in layers {
        model.backward(unit, |params, grads| {
            grads.overwrite(param)?.0.copy_from(&params.get(param)?)
        })?;
    }
    optimizer.step(&model)?;
    Ok((model, optimizer))
}

/// The first rank's path.
fn share(everyone: &Group, path: &Path) -> Result<PathBuf> {
    let mut bytes = path.as_os_str().to_owned().into_vec();
    let mut len = [bytes.len() as i64];
    everyone.broadcast(&mut len, 0)?;
    bytes.resize(len[0] as usize, 0);
    everyone.broadcast(&mut bytes, 0)?;
    Ok(OsString::from_vec(bytes).into())
}

fn durable_copy(from: &Path, to: &Path) -> Result<()> {
    fs::copy(from, to)?;
    Ok(File::open(to)?.sync_all()?)
}

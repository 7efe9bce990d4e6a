//! The time of a save and of a load, against what the disk can do; and what a save in the background costs the training.

use std::ffi::OsString;
use std::fs::{self, File};
use std::hint::black_box;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::value_parser;
use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::launch::{self, Exit};
use devicemesh::mesh::{Layout, Shape};
use devicemesh::model::{Init, UnitId, Units};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DataParallel, DeviceMesh, Group, Hsdp, HsdpConfig, Optimizer, ReduceOp, World};
use rustix::fs::{Advice, fadvise};
use serde::Serialize;

use super::optimizer::imitate_passes;
use super::step::mib;
use super::{Common, Result, combine, median};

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

#[derive(Serialize)]
struct Report {
    bytes: usize,
    #[serde(flatten)]
    blocking: Blocking,
    #[serde(flatten)]
    background: Background,
}

#[derive(Serialize)]
struct Blocking {
    /// A copy of a file of as many bytes, which ends in `fsync`.
    copy_s: f64,
    save_s: f64,
    load_s: f64,
    cold_load_s: f64,
}

#[derive(Serialize)]
struct Background {
    /// Each rank copies its share of the bytes, within memory that it has used before.
    memory_copy_s: f64,
    /// Until `start_save` has returned on all ranks.
    stall_s: f64,
    /// From then until the checkpoint is durable.
    write_s: f64,
    step_s: f64,
    overlapped_step_s: f64,
    /// The host memory of all ranks after the first timed save, and after the last.
    first_mib: f64,
    last_mib: f64,
}

/// A model that has made a step, on each of the ranks of `everyone`.
struct Training {
    model: Hsdp,
    order: Vec<UnitId>,
    optimizer: AdamW,
    everyone: Group,
    bytes: usize,
}

impl Args {
    pub fn run(self) -> Exit {
        launch::run(self.mesh.size(), |world| self.measure(world))
    }

    fn measure(&self, world: &World) -> Result<()> {
        let mesh = DeviceMesh::from_layout(world, self.common.device, Layout::new(&self.mesh)?)?;
        let mut training = Training::new(&mesh, self.mb as usize * 1_000_000 / (UNITS * 12))?;
        let temporary = (world.rank() == 0).then(|| tempfile::tempdir_in(&self.dir)).transpose()?;
        let folder = temporary.as_ref().map_or(Path::new(""), |folder| folder.path());
        let folder = share(&training.everyone, folder)?;
        let report = Report {
            bytes: training.bytes,
            blocking: self.blocking(&mut training, &folder)?,
            background: self.background(&mut training, &folder)?,
        };
        if world.rank() == 0 {
            let text =
                if self.common.json { serde_json::to_string(&report)? } else { report.table() };
            writeln!(io::stdout(), "{text}")?;
        }
        Ok(())
    }

    fn blocking(&self, training: &mut Training, folder: &Path) -> Result<Blocking> {
        let (first, bytes) = (training.everyone.rank() == 0, training.bytes);
        let [source, copy, series] = ["source", "copy", "series"].map(|name| folder.join(name));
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
        let (checkpoints, mut rounds) = (Checkpoints::new(&series), Vec::new());
        for _ in 0..self.rounds {
            let copied =
                training.time(|_| if first { durable_copy(&source, &copy) } else { Ok(()) })?.0;
            let saved = training.time(|it| Ok(checkpoints.save(1, it.state())?))?.0;
            let load = |it: &mut Training| Ok(checkpoints.resume(it.state())?);
            let loaded = training.time(load)?.0;
            for file in fs::read_dir(checkpoints.latest()?.unwrap_or_default())? {
                fadvise(File::open(file?.path())?, 0, None, Advice::DontNeed)?;
            }
            rounds.push([copied, saved, loaded, training.time(load)?.0]);
            if first {
                fs::remove_file(&copy).and(fs::remove_dir_all(&series))?;
                File::open(folder)?.sync_all()?;
            }
        }
        let [copy_s, save_s, load_s, cold_load_s] = medians(&rounds);
        Ok(Blocking { copy_s, save_s, load_s, cold_load_s })
    }

    fn background(&self, training: &mut Training, folder: &Path) -> Result<Background> {
        let (everyone, checkpoints) =
            (training.everyone.clone(), Checkpoints::new(folder.join("series")).keep(1));
        let [from, mut to] = [1_u8, 2].map(|byte| vec![byte; training.bytes / everyone.size()]);
        // The first save allocates its memory.
        checkpoints.start_save(0, training.state())?.wait()?;
        let (mut rounds, mut memory) = (Vec::new(), Vec::new());
        for step in 1..=self.rounds.into() {
            let alone = training.time(Training::step)?.0;
            let copy = |_: &mut Training| {
                black_box(&mut to).copy_from_slice(&from);
                Ok(())
            };
            let copied = training.time(copy)?.0;
            let (stall, saving) =
                training.time(|it| Ok(checkpoints.start_save(step, it.state())?))?;
            let mut steps = Vec::new();
            while steps.is_empty()
                || combine(&everyone, ReduceOp::Min, saving.is_finished().into())? == 0.0
            {
                steps.push(training.time(Training::step)?.0);
            }
            saving.wait()?;
            let write: f64 = steps.iter().sum();
            rounds.push([copied, stall, write, alone, write / steps.len() as f64]);
            memory.push(combine(&everyone, ReduceOp::Sum, mib(&everyone)?)?);
        }
        let [memory_copy_s, stall_s, write_s, step_s, overlapped_step_s] = medians(&rounds);
        let (first_mib, last_mib) = (memory[0], memory[memory.len() - 1]);
        Ok(Background {
            memory_copy_s,
            stall_s,
            write_s,
            step_s,
            overlapped_step_s,
            first_mib,
            last_mib,
        })
    }
}

impl Report {
    fn table(&self) -> String {
        let Self { blocking: at_once, background, .. } = self;
        let rows = [
            ("durable copy", at_once.copy_s, None),
            ("save", at_once.save_s, Some(("the copy's", at_once.copy_s))),
            ("load", at_once.load_s, Some(("the copy's", at_once.copy_s))),
            ("load, not cached", at_once.cold_load_s, Some(("the copy's", at_once.copy_s))),
            ("copy in memory", background.memory_copy_s, None),
            ("start_save", background.stall_s, Some(("that copy's", background.memory_copy_s))),
            ("its write", background.write_s, None),
            ("step", background.step_s, None),
            ("step meanwhile", background.overlapped_step_s, Some(("a step's", background.step_s))),
        ];
        let lines = rows.map(|(name, time, against)| {
            let ratio =
                against.map(|(other, its_time)| format!("  {:5.2} of {other}", time / its_time));
            format!("{name:16} {time:7.3} s{}", ratio.unwrap_or_default())
        });
        lines.join("\n")
    }
}

impl Training {
    /// Each of its units has `len` parameters.
    fn new(mesh: &DeviceMesh, len: usize) -> Result<Self> {
        let mut units = Units::new();
        let order = Vec::from_iter((0..UNITS).map(|index| units.add_unit(index.to_string())));
        for (index, &unit) in order.iter().enumerate() {
            units.add_param(unit, index.to_string(), [len], Init::Uniform { bound: 1.0 });
        }
        let everyone = Group::new(mesh.world(), "cpu", 0..mesh.size())?;
        let model = Hsdp::new(mesh, units, HsdpConfig::default())?;
        let optimizer = AdamW::new(&model, 1e-3, AdamWConfig::default())?;
        let mut training = Self { model, order, optimizer, everyone, bytes: UNITS * 12 * len };
        training.step().map(|()| training)
    }

    fn step(&mut self) -> Result<()> {
        imitate_passes(&self.model, &self.order)?;
        Ok(self.optimizer.step(&self.model)?)
    }

    fn state(&mut self) -> State<'_> {
        State::of(&self.model).optimizer(&mut self.optimizer)
    }

    /// The seconds until all ranks have done the `work`, and its result.
    fn time<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<(f64, T)> {
        let start = self.everyone.barrier().map(|()| Instant::now())?;
        let result = work(self)?;
        self.model.mesh().device().synchronize().and_then(|()| self.everyone.barrier())?;
        Ok((start.elapsed().as_secs_f64(), result))
    }
}

fn medians<const N: usize>(rounds: &[[f64; N]]) -> [f64; N] {
    std::array::from_fn(|at| median(rounds.iter().map(|round| round[at]).collect()))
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

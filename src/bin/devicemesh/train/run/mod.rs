//! A run that trains a language model: its flags, its loop, its checkpoints and its output.
//!
//! The `finetune` example has this module too, with a model that is written in candle. So it uses nothing else of the
//! binary.

mod flags;
pub mod imported;
mod optimizers;
mod record;
pub mod report;
mod resume;
pub mod training;
mod tuning;

use std::error::Error;
use std::io::{self, Write};

use devicemesh::mesh::Parallelism;
use devicemesh::model::Units;
use devicemesh::train::{ModelFolder, Sample};
use devicemesh::{DataParallel, Ddp, DdpConfig, DeviceMesh, Hsdp, HsdpConfig, World};

pub use self::flags::{Flags, Strategy};
pub use self::record::Settings;
pub use self::report::{Report, Step};
pub use self::training::Training;
pub use self::tuning::Tuning;

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const DIMENSIONS: [&str; 2] = ["replicate", "shard"];

/// What a rank does with its model, under either strategy.
pub trait Program {
    fn run<Model: DataParallel + Clone + 'static>(self, model: &Model) -> Outcome;
}

/// What the loop needs from the program that runs it.
pub trait Network {
    /// Loads the weights that a new run starts from.
    fn load(&self) -> Outcome;

    /// Takes a rank's microbatches, which may be empty, through forward and backward. It counts the trained tokens, and
    /// returns the sum of the losses that this rank has computed.
    fn learn(&self, microbatches: &[Vec<Sample>]) -> Outcome<f64>;

    /// `done` steps came before this start.
    fn before_steps(&mut self, _done: u64) -> Outcome {
        Ok(())
    }

    /// Takes a step's figures, before that step's checkpoint is saved.
    fn record(&mut self, _: &Step) -> Outcome {
        Ok(())
    }

    /// Runs after a step's checkpoint and any export, so that a failure here loses neither. A resumed run calls this again
    /// for the step that it starts from.
    fn after_step(&mut self, _step: u64, _is_last: bool, _: &mut Report) -> Outcome {
        Ok(())
    }

    /// Writes `--out`, if that is given.
    fn export(&self, _: &Report) -> Outcome;
}

/// Call it before there are ranks, so that none waits for a download.
pub fn fetch_weights(folder: &ModelFolder) -> devicemesh::Result<()> {
    folder.fetch_weights(|name| _ = writeln!(io::stderr(), "fetching {name}"))
}

/// Only rank 0's files are saved. A run that saves none still fetches them, for a later one offline.
pub fn fetch_auxiliary_files(folder: &ModelFolder, flags: &Flags, report: &Report) {
    if report.prints()
        && let Err(lack) = folder.fetch_auxiliary_files()
        && (flags.out.is_some() || flags.checkpoint.is_some())
    {
        report.warn(format_args!("{lack}"));
    }
}

/// With no `sizes`, each host is a replica that is sharded over its ranks.
pub fn make_mesh(world: &World, flags: &Flags, sizes: Option<Parallelism>) -> Outcome<DeviceMesh> {
    let device = flags.device.map_or_else(|| world.best_device(), Ok)?;
    if flags.device.is_none() && world.rank() == 0 && is_first_replica() {
        let _ = writeln!(io::stderr(), "using device {device}; choose with --device");
    }
    Ok(match sizes {
        Some(sizes) => DeviceMesh::from_layout(world, device, sizes.layout()?)?,
        None => DeviceMesh::over_hosts(device, DIMENSIONS)?,
    })
}

/// What all replicas of an elastic run would say at their start, only this one does.
fn is_first_replica() -> bool {
    std::env::var_os("DEVICEMESH_REPLICA").is_none_or(|number| number == "0")
}

pub fn pipeline_ranks(mesh: &DeviceMesh) -> usize {
    mesh.dim_size("pp").unwrap_or(1)
}

/// Runs the `program` on a model of these `units`.
pub fn with_strategy(
    mesh: &DeviceMesh,
    units: Units,
    flags: &Flags,
    seed: u64,
    program: impl Program,
) -> Outcome {
    match flags.strategy {
        Strategy::Hsdp => {
            let config =
                HsdpConfig::default().param_dtype(flags.dtype()).seed(seed).divide_by_count();
            program.run(&Hsdp::new(mesh, units, config)?)
        }
        Strategy::Ddp => {
            let config =
                DdpConfig::default().param_dtype(flags.dtype()).seed(seed).divide_by_count();
            program.run(&Ddp::new(mesh, units, config)?)
        }
    }
}

pub fn trained_tokens(samples: &[Sample]) -> usize {
    let marks =
        samples.iter().flat_map(|sample| &sample.sequences).flat_map(|sequence| &sequence.trained);
    marks.filter(|&&trained| trained).count()
}

pub fn seven_digits(value: f64) -> String {
    let decimals = (6.0 - value.log10().floor()).clamp(0.0, 24.0) as usize;
    format!("{value:.decimals$}")
}

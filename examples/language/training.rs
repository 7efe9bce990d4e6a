//! The flags and the training loop, which are the same under every strategy.

use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;

use devicemesh::checkpoint::{Checkpoints, Loaded, Preemption, Saving, State};
use devicemesh::data::Sampler;
use devicemesh::mesh::Shape;
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DType, DataParallel, Optimizer, World, launch};

use super::Network;
use super::report::Report;
use super::text::Text;
use crate::common::DeviceFlag;

/// How many checkpoints stay.
const KEPT: usize = 3;
const REPORT_EVERY: u64 = 20;
/// A checkpoint's value: whether `--text` was given. Those of earlier default texts do not have it.
const OWN_TEXT: &str = "own_text";

#[derive(clap::Args)]
pub struct Training {
    /// A UTF-8 text file [default: a short story]
    #[arg(long)]
    pub(super) text: Option<PathBuf>,
    /// The ranks, as rows x columns or as one number
    #[arg(long, default_value = "2x4")]
    pub mesh: Shape,
    /// Optimizer steps, counting those of a checkpoint that is resumed
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) steps: u64,
    /// Samples in a step, over all ranks together
    #[arg(long, default_value_t = 384)]
    pub(super) batch: usize,
    /// Resume from this folder if it has a checkpoint, and save there at the end or on SIGTERM
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Also save after every N steps, in the background unless the run is elastic
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = clap::value_parser!(u64).range(1..))]
    save_every: Option<u64>,
    /// Gather and lend the weights in bf16
    #[arg(long)]
    bf16: bool,
    /// Make each row of the mesh a replica that may be lost: the others go on, and it is started again
    #[arg(long)]
    pub elastic: bool,
    #[command(flatten)]
    pub device: DeviceFlag,
}

impl Training {
    pub fn param_dtype(&self) -> DType {
        if self.bf16 { DType::BF16 } else { DType::F32 }
    }

    /// Runs `main` on all ranks.
    pub fn launch(&self, main: impl FnOnce(&World) -> Result<(), Box<dyn Error>>) -> launch::Exit {
        match (self.elastic, self.mesh.as_ref()) {
            (false, _) => launch::run(self.mesh.size(), main),
            (true, &[replicas, ranks]) => launch::run_elastic(replicas, ranks, main),
            (true, _) => {
                format!("--elastic needs replicas x ranks, such as --mesh 3x2, not {}", self.mesh)
                    .into()
            }
        }
    }

    pub fn run(&self, network: &Network, model: &impl DataParallel) -> Result<(), Box<dyn Error>> {
        if self.elastic {
            return self.run_elastic(network, model);
        }
        let (mesh, text) = (model.mesh(), Text::load(self.text.as_deref())?);
        let mut sampler = text.sampler(self.batch, mesh)?;
        let mut optimizer = AdamW::new(model, 0.0, AdamWConfig::default())?;
        let mut report = Report::new(mesh)?;
        let shows_bar = mesh.rank() == 0 && launch::stderr_is_terminal();

        let checkpoints = self.checkpoints();
        let preemption = checkpoints.as_ref().map(|_| Preemption::watch(mesh)).transpose()?;
        let done = self.start(model, &mut optimizer, &mut sampler, &report)?;

        let mut saving: Option<Saving> = None;
        for step in (done..self.steps).map(|before| before + 1) {
            let batch = text.batch(&sampler.next_batch().indices, mesh.device())?;
            let loss = network.forward_and_backward(model, &batch, 1.0)?;
            let grad_norm = update(model, &mut optimizer, step)?;
            if self.reports(step) {
                report.step(step, loss.value()?, grad_norm)?;
            }
            if shows_bar {
                draw_bar(step, self.steps);
            }

            let preempted = preemption.as_ref().map_or(Ok(false), Preemption::is_due)?;
            let is_last = preempted || step == self.steps;
            let due = preempted || self.saves(step);
            if let Some(earlier) = saving.take_if(|saving| due || saving.is_finished()) {
                report.note(format_args!("saved {:?}", earlier.wait()?));
            }
            if let Some(checkpoints) = checkpoints.as_ref().filter(|_| due) {
                let state = self.state(model, &mut optimizer, &mut sampler);
                if is_last {
                    report.note(format_args!("saved {:?}", checkpoints.save(step, state)?));
                } else {
                    saving = Some(checkpoints.start_save(step, state)?);
                }
            }
            if preempted && step < self.steps {
                return Err(Preemption::unfinished(step).into());
            }
        }
        show_result(network, model, &text, &report)
    }

    pub(super) fn checkpoints(&self) -> Option<Checkpoints> {
        self.checkpoint.as_ref().map(|folder| Checkpoints::new(folder).keep(KEPT))
    }

    pub(super) fn reports(&self, step: u64) -> bool {
        step == 1 || step == self.steps || step.is_multiple_of(REPORT_EVERY)
    }

    pub(super) fn saves(&self, step: u64) -> bool {
        step == self.steps || self.save_every.is_some_and(|every| step.is_multiple_of(every))
    }

    pub(super) fn state<'a>(
        &self,
        model: &'a impl DataParallel,
        optimizer: &'a mut AdamW,
        sampler: &'a mut Sampler,
    ) -> State<'a> {
        State::of(model).optimizer(optimizer).sampler(sampler).value(OWN_TEXT, &self.text.is_some())
    }

    /// Resumes the run if it has a checkpoint, and returns the steps that are done.
    pub(super) fn start(
        &self,
        model: &impl DataParallel,
        optimizer: &mut AdamW,
        sampler: &mut Sampler,
        report: &Report,
    ) -> devicemesh::Result<u64> {
        let Some(checkpoints) = self.checkpoints() else { return Ok(0) };
        let done = self.resume(&checkpoints, model, optimizer, sampler, report)?;
        if done < self.steps {
            checkpoints.claim(model)?;
        }
        Ok(done)
    }

    /// Loads the latest checkpoint, if there is one, and returns the steps that are done.
    fn resume(
        &self,
        checkpoints: &Checkpoints,
        model: &impl DataParallel,
        optimizer: &mut AdamW,
        sampler: &mut Sampler,
        report: &Report,
    ) -> devicemesh::Result<u64> {
        let resumed = checkpoints.resume(State::of(model).optimizer(optimizer).sampler(sampler));
        let (loaded, remark) = match resumed {
            Ok(None) => return Ok(0),
            Ok(Some(loaded)) => (loaded, ""),
            Err(refusal) if self.text.is_some() => return Err(refusal),
            Err(refusal) => match checkpoints.resume(State::of(model).optimizer(optimizer)) {
                Ok(Some(loaded)) if is_of_earlier_default(&loaded) => {
                    (loaded, "; it is of an earlier default text, so the data starts anew")
                }
                _ => return Err(refusal),
            },
        };
        report.note(format_args!("resumed from {:?}{remark}", loaded.folder()));
        Ok(loaded.step())
    }
}

/// Clips the gradients and applies them, unless their norm, which it returns, is not finite.
pub(super) fn update(
    model: &impl DataParallel,
    optimizer: &mut AdamW,
    step: u64,
) -> devicemesh::Result<f32> {
    let grad_norm = model.clip_grad_norm(1.0)?;
    if grad_norm.is_finite() {
        optimizer.set_lr(learning_rate(step))?;
        optimizer.step(model)?;
    } else {
        model.zero_grad()?;
    }
    Ok(grad_norm)
}

pub(super) fn show_result(
    network: &Network,
    model: &impl DataParallel,
    text: &Text,
    report: &Report,
) -> Result<(), Box<dyn Error>> {
    let sample = network.continue_text(model, text.opening(), 200)?;
    report.memory()?;
    // Quoted, so that no byte of it can steer the terminal.
    report.note(format_args!("sample: {:?}", String::from_utf8_lossy(&sample)));
    Ok(())
}

fn is_of_earlier_default(loaded: &Loaded) -> bool {
    matches!(loaded.value::<bool>(OWN_TEXT), Ok(None))
        && loaded.samples().is_some_and(Text::fits_earlier_default)
}

fn draw_bar(step: u64, steps: u64) {
    /// With its count, shorter than a step's line, which can then overwrite it.
    const BAR: usize = 20;

    let done = "#".repeat((BAR as f64 * step as f64 / steps as f64) as usize);
    // One piece, which the launcher keeps below the other lines.
    let bar = format!("[{done:.<BAR$}] {step}/{steps}\r");
    let _ = io::stderr().write_all(if step < steps { bar.as_bytes() } else { b"\r" });
}

/// Rises for 20 steps, then falls with the root of the step. It does not depend on the number of
/// steps, so a short run is the start of a long one.
fn learning_rate(step: u64) -> f64 {
    let progress = step as f64 / 20.0;
    1e-2 * progress.min(progress.sqrt().recip())
}

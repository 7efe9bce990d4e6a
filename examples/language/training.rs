//! The flags and the training loop, which are the same under every strategy.

use std::error::Error;
use std::path::PathBuf;

use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::mesh::Shape;
use devicemesh::optim::{AdamW, AdamWOptions};
use devicemesh::{DType, DataParallel, Optimizer};

use super::Network;
use super::report::Report;
use super::text::Text;
use crate::common::DeviceFlag;

/// How many checkpoints stay.
const KEPT: usize = 3;

#[derive(clap::Args)]
pub struct Training {
    /// A UTF-8 text file [default: this project's README and docs]
    #[arg(long)]
    text: Option<PathBuf>,
    /// The ranks, as rows x columns or as one number
    #[arg(long, default_value = "2x4")]
    pub mesh: Shape,
    /// Optimizer steps, counting those of a checkpoint that is resumed
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// Samples in a step, over all ranks together
    #[arg(long, default_value_t = 384)]
    batch: usize,
    /// Resume from this folder if it has a checkpoint, and save there at the end
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Also save after every N steps
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = clap::value_parser!(u64).range(1..))]
    save_every: Option<u64>,
    /// Gather and lend the weights in bf16
    #[arg(long)]
    bf16: bool,
    #[command(flatten)]
    pub device: DeviceFlag,
}

impl Training {
    pub fn param_dtype(&self) -> DType {
        if self.bf16 { DType::BF16 } else { DType::F32 }
    }

    pub fn run(&self, network: &Network, model: &impl DataParallel) -> Result<(), Box<dyn Error>> {
        let (mesh, text) = (model.mesh(), Text::load(self.text.as_deref())?);
        let mut sampler = text.sampler(self.batch, mesh)?;
        let mut optimizer = AdamW::new(model, 0.0, AdamWOptions::default())?;
        let mut report = Report::new(mesh, self.steps)?;

        let checkpoints =
            self.checkpoint.as_ref().map(|folder| Checkpoints::new(folder).keep(KEPT));
        let mut done = 0;
        if let Some(checkpoints) = &checkpoints
            && let Some(loaded) = checkpoints
                .resume(State::of(model).optimizer(&mut optimizer).sampler(&mut sampler))?
        {
            done = loaded.step();
            report.note(format_args!("resumed from {:?}", loaded.folder()));
        }

        for step in (done..self.steps).map(|before| before + 1) {
            let batch = text.batch(&sampler.next_batch().indices, mesh.device())?;
            let loss = network.forward_and_backward(model, &batch)?;
            let grad_norm = model.clip_grad_norm(1.0)?;
            if grad_norm.is_finite() {
                optimizer.set_lr(learning_rate(step))?;
                optimizer.step(model)?;
            } else {
                model.zero_grad()?;
            }
            report.step(step, &loss, grad_norm)?;

            let due = step == self.steps || self.save_every.is_some_and(|every| step % every == 0);
            if let Some(checkpoints) = checkpoints.as_ref().filter(|_| due) {
                let folder = checkpoints
                    .save(step, State::of(model).optimizer(&mut optimizer).sampler(&mut sampler))?;
                report.note(format_args!("saved {folder:?}"));
            }
        }
        Ok(report.finish(&network.continue_text(model, text.opening(), 200)?)?)
    }
}

/// Rises for 20 steps, then falls with the root of the step. It does not depend on the number of
/// steps, so a short run is the start of a long one.
fn learning_rate(step: u64) -> f64 {
    let progress = step as f64 / 20.0;
    1e-2 * progress.min(progress.sqrt().recip())
}

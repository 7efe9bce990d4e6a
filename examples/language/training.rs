//! The flags and the training loop, which are the same under every strategy.

use std::error::Error;
use std::path::PathBuf;

use devicemesh::mesh::Shape;
use devicemesh::optim::{AdamW, AdamWOptions};
use devicemesh::{DataParallel, Optimizer};

use super::Network;
use super::report::Report;
use super::text::{Batches, Text};
use crate::common::DeviceFlag;

#[derive(clap::Args)]
pub struct Training {
    /// A UTF-8 text file [default: this project's README and docs]
    #[arg(long)]
    text: Option<PathBuf>,
    /// The ranks, as rows x columns or as one number
    #[arg(long, default_value = "2x4")]
    pub mesh: Shape,
    /// Optimizer steps
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// Samples in a step, over all ranks together
    #[arg(long, default_value_t = 384)]
    batch: usize,
    #[command(flatten)]
    pub device: DeviceFlag,
}

impl Training {
    pub fn run(&self, network: &Network, model: &impl DataParallel) -> Result<(), Box<dyn Error>> {
        let text = Text::load(self.text.as_deref())?;
        let batches = Batches::new(&text, self.batch, model.mesh())?;
        let mut optimizer = AdamW::new(model, 0.0, AdamWOptions::default())?;
        let mut report = Report::new(model.mesh(), self.steps)?;

        for step in 1..=self.steps {
            let loss = network.forward_and_backward(model, &batches.at(step)?)?;
            let grad_norm = model.clip_grad_norm(1.0)?;
            optimizer.set_lr(learning_rate(step))?;
            optimizer.step(model)?;
            report.step(step, &loss, grad_norm)?;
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

//! The training loop of `--elastic`, in which this job is one replica of the run.

use std::error::Error;

use devicemesh::DataParallel;
use devicemesh::elastic::Elastic;
use devicemesh::optim::{AdamW, AdamWConfig};

use super::report::Report;
use super::text::Text;
use super::training::{show_result, update};
use super::{Network, Training};

impl Training {
    pub(super) fn run_elastic(
        &self,
        network: &Network,
        model: &impl DataParallel,
    ) -> Result<(), Box<dyn Error>> {
        let (mesh, text) = (model.mesh(), Text::load(self.text.as_deref())?);
        // Every replica draws the whole batch, and takes its part of that.
        let mut sampler = text.sampler(self.batch, mesh)?;
        let mut optimizer = AdamW::new(model, 0.0, AdamWConfig::default())?;
        let (mut report, checkpoints) = (Report::new(mesh)?, self.checkpoints());

        let found = || {
            self.start(model, &mut optimizer, &mut sampler, &report).map(|done| done..self.steps)
        };
        let mut elastic = Elastic::join(model, found)?;
        checkpoints.iter().try_for_each(|checkpoints| elastic.save_to(checkpoints))?;

        while let Some(attempt) = elastic.begin(self.state(model, &mut optimizer, &mut sampler))? {
            let (step, mut losses) = (attempt.step(), 0.0);
            for samples in attempt.microbatches(&sampler.next_batch().indices) {
                let (batch, count) = (text.batch(samples, mesh.device())?, samples.len());
                model.count_samples(count)?;
                losses += count as f64
                    * network.forward_and_backward(model, &batch, count as f32)?.value()?;
            }
            let Some([losses]) = attempt.commit([losses])? else { continue };
            let grad_norm = update(model, &mut optimizer, step)?;

            if self.reports(step) {
                elastic.once(|| report.step(step, losses / self.batch as f64, grad_norm))?;
            }
            if let Some(checkpoints) = checkpoints.as_ref().filter(|_| self.saves(step)) {
                let saved = elastic.once(|| {
                    checkpoints.save(step, self.state(model, &mut optimizer, &mut sampler))
                })?;
                saved.inspect(|folder| report.note(format_args!("saved {folder:?}")));
            }
        }
        elastic.once(|| show_result(network, model, &text, &report))?;
        Ok(elastic.finish()?)
    }
}

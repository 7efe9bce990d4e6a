//! What shows how a run goes: validation, the metrics, and the picture of its loss.

use std::fs;

use devicemesh::DeviceMesh;
use devicemesh::train::{Dataset, Loader, Metrics, Sample};

use super::Args;
use super::picture::Picture;
use super::run::{Outcome, Report, Step, seven_digits, trained_tokens};

const LOSS: &str = "loss";
const VALIDATION_LOSS: &str = "validation_loss";

pub struct Watch<'a> {
    args: &'a Args,
    /// With the batches in one pass.
    validation: Option<(Loader, u64)>,
    writes: bool,
    metrics: Option<Metrics>,
    picture: Picture,
}

impl<'a> Watch<'a> {
    pub fn new(mesh: &DeviceMesh, args: &'a Args, validation: Option<Dataset>) -> Outcome<Self> {
        let loader = validation
            .map(|data| Loader::for_evaluation(mesh, &data, args.flags.batch))
            .transpose()?;
        let validation = loader.map(|loader| {
            let batches = loader.batches_until(1);
            (loader.microbatches(args.flags.accumulate), batches)
        });
        Ok(Self {
            args,
            validation,
            writes: mesh.rank() == 0,
            metrics: None,
            picture: Picture::default(),
        })
    }

    /// `done` steps came before this start.
    pub fn start(&mut self, done: u64) -> Outcome {
        if let Some(folder) = self.args.metrics.as_ref().filter(|_| self.writes) {
            let metrics = self.metrics.insert(Metrics::open(folder, done)?);
            self.picture = Picture {
                training: metrics.history(LOSS)?,
                validation: metrics.history(VALIDATION_LOSS)?,
            };
        }
        Ok(())
    }

    /// `evaluate` returns the sum of the losses of some samples.
    pub fn step(
        &mut self,
        step: &Step,
        evaluate: impl Fn(&[Sample]) -> devicemesh::Result<f64>,
        report: &mut Report,
    ) -> Outcome {
        let mut figures = vec![
            (LOSS, step.loss),
            ("grad_norm", step.grad_norm.into()),
            ("lr", step.lr),
            ("tokens_per_second", step.tokens_per_second),
            ("waiting_share", step.waiting_share),
            ("peak_memory_mib", step.peak_mib),
        ];
        self.picture.training.push((step.number, step.loss));

        let is_due = step.is_last
            || self.args.validate_every.is_some_and(|every| step.number.is_multiple_of(every));
        if let Some((loader, batches)) =
            self.validation.as_mut().filter(|_| is_due && !step.is_preempted)
        {
            let (mut sum, mut count) = (0.0, 0);
            for _ in 0..*batches {
                for samples in loader.next_share()?.microbatches {
                    (sum, count) = (sum + evaluate(&samples)?, count + trained_tokens(&samples));
                }
            }
            let loss = report.mean(sum, count)?;
            report.note(format_args!("validation {} loss {}", step.number, seven_digits(loss)));
            figures.push((VALIDATION_LOSS, loss));
            self.picture.validation.push((step.number, loss));
        }
        self.metrics.iter_mut().try_for_each(|metrics| Ok(metrics.record(step.number, &figures)?))
    }

    pub fn draw(&self, report: &Report) -> Outcome {
        if let Some(text) = self.picture.to_text() {
            report.note(format_args!("{text}"));
        }
        if let Some((folder, svg)) =
            self.args.metrics.as_ref().filter(|_| self.writes).zip(self.picture.to_svg())
        {
            let path = folder.join("loss.svg");
            fs::write(&path, svg).map_err(|cause| format!("cannot write {path:?}: {cause}"))?;
        }
        Ok(())
    }
}

//! What shows how a run goes: validation, the metrics, and the picture of its loss.

use std::fs;

use devicemesh::train::{Dataset, Loader, Metrics, Sample};
use devicemesh::{DeviceMesh, ErrorKind};

use super::Args;
use super::picture::Picture;
use super::run::{Outcome, Report, Step, pipeline_ranks, seven_digits, trained_tokens};

const LOSS: &str = "loss";
const VALIDATION_LOSS: &str = "validation_loss";

pub struct Watch<'a> {
    args: &'a Args,
    /// The validation data's loader, and the number of batches in one pass over that data.
    validation: Option<(Loader, u64)>,
    writes: bool,
    metrics: Option<Metrics>,
    /// The figures of each step that could not be written yet, because a frozen replica has the files.
    backlog: Vec<(u64, Vec<(&'static str, f64)>)>,
    picture: Picture,
}

impl<'a> Watch<'a> {
    pub fn new(mesh: &DeviceMesh, args: &'a Args, validation: Option<Dataset>) -> Outcome<Self> {
        let loader = validation
            .map(|data| Loader::for_evaluation(mesh, &data, args.flags.batch))
            .transpose()?;
        let validation = loader.map(|loader| {
            let batches = loader.batches_until(1);
            (loader.microbatches(args.flags.microbatches(pipeline_ranks(mesh))), batches)
        });
        Ok(Self {
            args,
            validation,
            writes: mesh.rank() == 0,
            metrics: None,
            backlog: Vec::new(),
            picture: Picture::default(),
        })
    }

    /// `done` steps came before this start.
    pub fn start(&mut self, done: u64) -> Outcome {
        if let Some(folder) = self.args.metrics.as_ref().filter(|_| self.writes) {
            self.go_on_with(Metrics::open(folder, done)?)?;
        }
        Ok(())
    }

    /// As [`start`](Self::start), for a replica that may have just become the leader of an elastic run.
    pub fn take_over(&mut self, done: u64) -> Outcome {
        let folder = self.args.metrics.as_ref().filter(|_| self.writes && self.metrics.is_none());
        let done = self.backlog.first().map_or(done, |(step, _)| step - 1);
        match folder.map(|folder| Metrics::open(folder, done)) {
            None => Ok(()),
            Some(Err(busy)) if busy.kind() == ErrorKind::Invalid => Ok(()),
            Some(metrics) => self.go_on_with(metrics?),
        }
    }

    /// Leaves the files to the leader.
    pub fn hand_over(&mut self) {
        (self.metrics, self.backlog) = (None, Vec::new());
    }

    fn go_on_with(&mut self, mut metrics: Metrics) -> Outcome {
        self.backlog.drain(..).try_for_each(|(step, figures)| metrics.record(step, &figures))?;
        self.picture = Picture {
            training: metrics.history(LOSS)?,
            validation: metrics.history(VALIDATION_LOSS)?,
        };
        self.metrics = Some(metrics);
        Ok(())
    }

    pub fn record(&mut self, step: &Step) -> Outcome {
        self.picture.training.push((step.number, step.loss));
        let figures = [
            (LOSS, step.loss),
            ("grad_norm", step.grad_norm.into()),
            ("lr", step.lr),
            ("tokens_per_second", step.tokens_per_second),
            ("waiting_share", step.waiting_share),
            ("peak_memory_mib", step.peak_mib),
        ];
        self.write(step.number, &figures)
    }

    /// Validates the weights after this `step`, if that is due and the metrics do not have it. `evaluate` returns the sum of
    /// the losses of some microbatches.
    pub fn validate(
        &mut self,
        (step, is_last): (u64, bool),
        evaluate: impl Fn(&[Vec<Sample>]) -> devicemesh::Result<f64>,
        report: &mut Report,
    ) -> Outcome {
        let is_due =
            is_last || self.args.validate_every.is_some_and(|every| step.is_multiple_of(every));
        let Some((loader, batches)) = self.validation.as_mut().filter(|_| is_due) else {
            return Ok(());
        };
        // Only the rank that writes the metrics knows them.
        let is_recorded = self.picture.validation.last().is_some_and(|&(last, _)| last == step);
        if report.mean(f64::from(is_recorded), 1)? > 0.0 {
            return Ok(());
        }
        let (mut sum, mut count) = (0.0, 0);
        for _ in 0..*batches {
            let microbatches = loader.next_share()?.microbatches;
            sum += evaluate(&microbatches)?;
            count += microbatches.iter().map(|samples| trained_tokens(samples)).sum::<usize>();
        }
        let loss = report.mean(sum, count)?;
        report.note(format_args!("validation {step} loss {}", seven_digits(loss)));
        self.picture.validation.push((step, loss));
        // A loss that is not finite would be null in the metrics, which a resume takes for no validation at all.
        if loss.is_finite() { self.write(step, &[(VALIDATION_LOSS, loss)]) } else { Ok(()) }
    }

    fn write(&mut self, step: u64, figures: &[(&'static str, f64)]) -> Outcome {
        match &mut self.metrics {
            Some(metrics) => metrics.record(step, figures)?,
            None if self.writes && self.args.metrics.is_some() => {
                self.backlog.push((step, figures.into()))
            }
            None => {}
        }
        Ok(())
    }

    pub fn draw(&self, report: &Report) -> Outcome {
        if let Some((step, _)) = self.backlog.first() {
            report.warn(format_args!(
                "the metrics end before step {step}, since a frozen replica still has their files"
            ));
        }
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

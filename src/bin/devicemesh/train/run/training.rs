//! The training loop, which is the same under both strategies.

use std::time::Instant;

use devicemesh::checkpoint::{Checkpoints, Preemption, Saving, State};
use devicemesh::data::{SamplerConfig, Tail};
use devicemesh::model::Units;
use devicemesh::train::{Dataset, Loader, ModelFolder};
use devicemesh::{DType, DataParallel, DeviceMesh};

use super::imported::{self, Imported};
use super::optimizers::Optimizers;
use super::report::OwnStep;
use super::resume::Resumed;
use super::{Flags, Network, Outcome, Report, Settings, Tuning, pipeline_ranks, trained_tokens};

/// How many checkpoints stay.
const KEPT: usize = 3;
const RATE: f64 = 1e-4;
const STEPS: u64 = 20;

pub struct Training<'a> {
    /// All ranks of the run.
    pub mesh: &'a DeviceMesh,
    pub flags: &'a Flags,
    pub tuning: &'a Tuning,
    /// What checkpoints record of the flags.
    pub settings: Option<&'a Settings>,
    pub folder: &'a ModelFolder,
    pub data: Dataset,
}

impl Training<'_> {
    /// Makes the checks that need no weights, and returns the number of the last step, if that is known before a resume.
    pub fn rehearse(&self, units: &Units, report: &Report) -> Outcome<Option<u64>> {
        let loader = self.loader()?;
        let latest = self
            .flags
            .checkpoint
            .as_ref()
            .map(|path| Checkpoints::new(path).latest())
            .transpose()?;
        let Some(latest) = latest.flatten() else {
            let steps = self.last_step(0, &loader);
            return self.tuning.schedule(self.lr(None), steps).map(|_| Some(steps));
        };
        let step = self.compare(&latest, &loader, has_frozen(units), report)?.step;
        report.note(format_args!("it would go on after step {step}, from {latest:?}"));
        let steps = self.flags.steps.or(self.tuning.epochs.is_none().then_some(STEPS));
        // With no --lr, the rate may be that of an import.
        steps
            .map(|steps| self.tuning.schedule(self.flags.lr.unwrap_or(f64::MAX), steps))
            .transpose()?;
        Ok(steps)
    }

    pub fn run(
        &self,
        model: &impl DataParallel,
        network: &mut impl Network,
        report: &mut Report,
    ) -> Outcome {
        let (flags, mesh) = (self.flags, self.mesh);
        let (batch, (_, ranks)) = (flags.batch, mesh.data_rank());
        if batch < ranks {
            report.warn(format_args!(
                "--batch {batch} leaves some of the {ranks} ranks with no sample"
            ));
        }
        let (mut loader, mut optimizers) = (self.loader()?, Optimizers::new(model, self.tuning)?);
        let has_frozen = has_frozen(model.units());
        let checkpoints = flags.checkpoint.as_ref().map(|path| {
            let series = Checkpoints::new(path).keep(KEPT);
            if has_frozen { series.trainable_only(flags.model.to_string_lossy()) } else { series }
        });
        let auxiliary_files = self.folder.auxiliary_files(DType::F32)?;
        let preemption = checkpoints.as_ref().map(|_| Preemption::watch(mesh)).transpose()?;

        if checkpoints.is_none() {
            self.tuning.schedule(self.lr(None), self.last_step(0, &loader))?;
        }
        // Checkpoints leave the frozen weights out.
        if has_frozen {
            network.load()?;
        }
        let resumed = checkpoints
            .as_ref()
            .map(|it| self.resume(it, model, (&mut optimizers, &mut loader), report));
        let resumed = resumed.transpose()?.flatten();
        if resumed.is_none() && !has_frozen {
            network.load()?;
        }
        let Resumed { step: done, imported } =
            resumed.unwrap_or(Resumed { step: 0, imported: None });
        optimizers.configure(model, |param| {
            imported.as_ref().map(|it| it.config_of(param)).unwrap_or_default()
        })?;
        let last = self.last_step(done, &loader);
        let schedule = self.tuning.schedule(self.lr(imported.as_ref()), last)?;
        if let Some(checkpoints) = checkpoints.as_ref().filter(|_| done < last) {
            checkpoints.claim(model)?;
        }
        network.before_steps(done)?;

        let mut saving: Option<Saving> = None;
        for step in (done..last).map(|before| before + 1) {
            if step > 1 {
                network.after_step(step - 1, false, report)?;
            }
            let own = self.step(
                model,
                network,
                (&mut optimizers, &mut loader),
                step,
                schedule.lr(step - 1),
            )?;
            network.record(&report.step(own, last)?)?;

            let preempted = preemption.as_ref().map_or(Ok(false), Preemption::is_due)?;
            let is_last = preempted || step == last;
            let due = is_last || flags.save_every.is_some_and(|every| step % every == 0);
            if let Some(earlier) = saving.take_if(|saving| due || saving.is_finished()) {
                report.note(format_args!("saved {:?}", earlier.wait()?));
            }
            if let Some(checkpoints) = checkpoints.as_ref().filter(|_| due) {
                let state = self.record(optimizers.add_to(State::of(model)), &mut loader);
                let state = imported.iter().fold(state, |all, it| all.value(imported::NAME, it));
                let state =
                    auxiliary_files.iter().fold(state, |all, (name, bytes)| all.file(name, bytes));
                if is_last {
                    report.note(format_args!("saved {:?}", checkpoints.save(step, state)?));
                } else {
                    saving = Some(checkpoints.start_save(step, state)?);
                }
            }
            if preempted && (step < last || flags.out.is_some()) {
                return Err(Preemption::unfinished(step).into());
            }
        }
        network.export(report)?;
        network.after_step(last.max(done), true, report)
    }

    /// Forward and backward of this rank's share, in microbatches, and the update.
    fn step(
        &self,
        model: &impl DataParallel,
        network: &impl Network,
        (optimizers, loader): (&mut Optimizers<'_>, &mut Loader),
        number: u64,
        lr: f64,
    ) -> Outcome<OwnStep> {
        let (start, waited_before) = (Instant::now(), model.waited());
        let share = loader.next_share()?;
        let mut own = OwnStep { number, lr, waited: start.elapsed(), ..OwnStep::default() };
        if share.has_trained_tokens {
            own.loss = network.learn(&share.microbatches)?;
            for samples in &share.microbatches {
                let sequences = samples.iter().flat_map(|sample| &sample.sequences);
                own.tokens += sequences.map(|sequence| sequence.tokens.len()).sum::<usize>();
                own.trained_tokens += trained_tokens(samples);
            }
            own.grad_norm = model.clip_grad_norm(self.tuning.max_norm())?;
            if !own.grad_norm.is_finite() {
                Err(format!(
                    "the gradient norm of step {number} is {}; try a lower --lr",
                    own.grad_norm
                ))?;
            }
            optimizers.step(model, lr)?;
        }
        Ok(OwnStep {
            waited: own.waited + (model.waited() - waited_before),
            time: start.elapsed(),
            ..own
        })
    }

    fn loader(&self) -> Outcome<Loader> {
        let order = SamplerConfig::default().seed(self.tuning.seed);
        let order = if self.flags.no_shuffle { order.in_order() } else { order };
        let order = if self.tuning.epochs.is_some() { order.tail(Tail::Short) } else { order };
        Ok(Loader::new(self.mesh, &self.data, self.flags.batch, order)?
            .microbatches(self.flags.microbatches(pipeline_ranks(self.mesh))))
    }

    /// The `loader` is at the batch that follows the steps that are `done`.
    pub(super) fn last_step(&self, done: u64, loader: &Loader) -> u64 {
        let by_epochs =
            self.tuning.epochs.map(|epochs| done.saturating_add(loader.batches_until(epochs)));
        self.flags.steps.or(by_epochs).unwrap_or(STEPS)
    }

    pub(super) fn lr(&self, imported: Option<&Imported>) -> f64 {
        self.flags.lr.or(imported.and_then(Imported::lr)).unwrap_or(RATE)
    }
}

pub fn has_frozen(units: &Units) -> bool {
    units.params().iter().any(|param| !param.is_trainable())
}

//! The training loop, which is the same under both strategies.

use std::ops::Range;
use std::time::Instant;

use devicemesh::checkpoint::{Checkpoints, Preemption, Saving, State};
use devicemesh::data::{SamplerConfig, Tail};
use devicemesh::model::Units;
use devicemesh::optim::LrSchedule;
use devicemesh::train::{Dataset, Loader, ModelFolder};
use devicemesh::{DType, DataParallel, DeviceMesh};

use super::imported::{self, Imported};
use super::optimizers::Optimizers;
use super::report::OwnStep;
use super::resume::Resumed;
use super::{Flags, Network, Outcome, Report, Settings, Tuning, pipeline_ranks};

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

/// What a rank has beside its model.
pub struct Equipment<'a> {
    pub loader: Loader,
    pub optimizers: Optimizers<'a>,
    pub checkpoints: Option<Checkpoints>,
    auxiliary_files: Vec<(String, Vec<u8>)>,
    /// What the run has from PyTorch.
    imported: Option<Imported>,
}

impl Equipment<'_> {
    pub fn inherit(&mut self, model: &impl DataParallel, imported: Option<Imported>) -> Outcome {
        self.optimizers.configure(model, |param| {
            imported.as_ref().map(|it| it.config_of(param)).unwrap_or_default()
        })?;
        self.imported = imported;
        Ok(())
    }
}

impl<'a> Training<'a> {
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

    /// Makes what each rank needs beside its model.
    pub fn equip(&self, model: &impl DataParallel) -> Outcome<Equipment<'a>> {
        let checkpoints = self.flags.checkpoint.as_ref().map(|path| {
            let series = Checkpoints::new(path).keep(KEPT);
            match has_frozen(model.units()) {
                true => series.trainable_only(self.flags.model.to_string_lossy()),
                false => series,
            }
        });
        Ok(Equipment {
            loader: self.loader()?,
            optimizers: Optimizers::new(model, self.tuning)?,
            checkpoints,
            auxiliary_files: self.folder.auxiliary_files(DType::F32)?,
            imported: None,
        })
    }

    /// Loads the first weights or the latest checkpoint. Returns the steps that are done, and those of the whole run.
    pub fn start(
        &self,
        model: &impl DataParallel,
        network: &mut impl Network,
        own: &mut Equipment<'_>,
        report: &Report,
    ) -> Outcome<Range<u64>> {
        let Equipment { loader, optimizers, checkpoints, .. } = own;
        if checkpoints.is_none() {
            self.tuning.schedule(self.lr(None), self.last_step(0, loader))?;
        }
        // Checkpoints leave the frozen weights out.
        let has_frozen = has_frozen(model.units());
        if has_frozen {
            network.load()?;
        }
        let resumed =
            checkpoints.as_ref().map(|it| self.resume(it, model, (optimizers, loader), report));
        let resumed = resumed.transpose()?.flatten();
        if resumed.is_none() && !has_frozen {
            network.load()?;
        }
        let Resumed { step: done, imported } =
            resumed.unwrap_or(Resumed { step: 0, imported: None });
        own.inherit(model, imported)?;
        let last = self.last_step(done, &own.loader);
        self.schedule(own, last)?;
        if let Some(checkpoints) = own.checkpoints.as_ref().filter(|_| done < last) {
            checkpoints.claim(model)?;
        }
        network.before_steps(done)?;
        Ok(done..last)
    }

    pub fn schedule(&self, own: &Equipment<'_>, last: u64) -> Outcome<LrSchedule> {
        self.tuning.schedule(self.lr(own.imported.as_ref()), last)
    }

    /// What a checkpoint has.
    pub fn state<'s>(&self, model: &'s impl DataParallel, own: &'s mut Equipment<'_>) -> State<'s> {
        let state = self.record(own.optimizers.add_to(State::of(model)), &mut own.loader);
        let state = own.imported.iter().fold(state, |all, it| all.value(imported::NAME, it));
        own.auxiliary_files.iter().fold(state, |all, (name, bytes)| all.file(name, bytes))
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
        let mut own = self.equip(model)?;
        let checkpoints = own.checkpoints.clone();
        let preemption = checkpoints.as_ref().map(|_| Preemption::watch(mesh)).transpose()?;
        let Range { start: done, end: last } = self.start(model, network, &mut own, report)?;
        let schedule = self.schedule(&own, last)?;

        let mut saving: Option<Saving> = None;
        for step in (done..last).map(|before| before + 1) {
            if step > 1 {
                network.after_step(step - 1, false, report)?;
            }
            let figures = self.step(model, network, &mut own, step, schedule.lr(step - 1))?;
            network.record(&report.step(figures, last)?)?;

            let preempted = preemption.as_ref().map_or(Ok(false), Preemption::is_due)?;
            let is_last = preempted || step == last;
            let due = is_last || flags.save_every.is_some_and(|every| step % every == 0);
            if let Some(earlier) = saving.take_if(|saving| due || saving.is_finished()) {
                report.note(format_args!("saved {:?}", earlier.wait()?));
            }
            if let Some(checkpoints) = checkpoints.as_ref().filter(|_| due) {
                let state = self.state(model, &mut own);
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
        Equipment { optimizers, loader, .. }: &mut Equipment<'_>,
        number: u64,
        lr: f64,
    ) -> Outcome<OwnStep> {
        let (start, waited_before) = (Instant::now(), model.waited());
        let share = loader.next_share()?;
        let mut own = OwnStep { number, lr, waited: start.elapsed(), ..OwnStep::default() };
        if share.has_trained_tokens {
            own.loss = network.learn(&share.microbatches)?;
            own.count(&share.microbatches);
            own.grad_norm = self.update(model, optimizers, number, lr)?;
        }
        Ok(OwnStep {
            waited: own.waited + (model.waited() - waited_before),
            time: start.elapsed(),
            ..own
        })
    }

    /// Clips the gradients, applies them, and returns their norm.
    pub fn update(
        &self,
        model: &impl DataParallel,
        optimizers: &mut Optimizers<'_>,
        step: u64,
        lr: f64,
    ) -> Outcome<f32> {
        let norm = model.clip_grad_norm(self.tuning.max_norm())?;
        if !norm.is_finite() {
            Err(format!("the gradient norm of step {step} is {norm}; try a lower --lr"))?;
        }
        optimizers.step(model, lr)?;
        Ok(norm)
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

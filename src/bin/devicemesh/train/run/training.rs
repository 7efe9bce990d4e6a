//! The training loop, which is the same under both strategies.

use std::path;
use std::time::Instant;

use devicemesh::checkpoint::{Checkpoints, Export, Preemption, Saving, State};
use devicemesh::data::{Batch, Sampler, SamplerConfig};
use devicemesh::model::GradientSync;
use devicemesh::models::DecoderConfig;
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::train::{ModelFolder, Windows};
use devicemesh::{DType, DataParallel, DeviceMesh, Optimizer};

use super::imported::{self, Imported};
use super::report::{Report, Step};
use super::{Flags, Network, Outcome, Run};

/// How many checkpoints stay.
const KEPT: usize = 3;
const RATE: f64 = 1e-4;

pub struct Training<'a> {
    flags: &'a Flags,
    folder: &'a ModelFolder,
    windows: Windows,
    report: Report,
    export: Option<Export>,
}

impl<'a> Training<'a> {
    /// Does what needs no model, so that a mistake shows at once.
    pub fn prepare(
        mesh: &DeviceMesh,
        Run { flags, text, .. }: Run<'a>,
        folder: &'a ModelFolder,
    ) -> Outcome<Self> {
        let report = Report::new(mesh, flags.steps)?;
        // Only rank 0's files are saved. A run that saves none still fetches them, for a later one offline.
        if mesh.rank() == 0
            && let Err(lack) = folder.fetch_auxiliary_files()
            && (flags.out.is_some() || flags.checkpoint.is_some())
        {
            report.warn(format_args!("{lack}"));
        }
        if flags.batch < mesh.size() {
            let (batch, ranks) = (flags.batch, mesh.size());
            report.warn(format_args!(
                "--batch {batch} leaves some of the {ranks} ranks with no window"
            ));
        }
        let mut export = None;
        if let Some(out) = &flags.out {
            let absolute = |folder| path::absolute(folder).unwrap_or_default();
            if flags
                .checkpoint
                .as_ref()
                .is_some_and(|series| absolute(series).starts_with(absolute(out)))
            {
                Err("--checkpoint lies in --out, which must stay empty until the end")?;
            }
            export = Some(folder.export(out, flags.dtype())?);
        }
        let windows = Windows::new(mesh, text, folder, flags.seq_len)?;
        Ok(Self { flags, folder, windows, report, export })
    }

    pub fn run(
        mut self,
        network: &impl Network,
        model: &(impl DataParallel + Clone + 'static),
    ) -> Outcome {
        let (flags, mesh) = (self.flags, model.mesh());
        self.export.iter().try_for_each(|export| export.check(model))?;
        let learner = network.learner(model)?;
        let order = SamplerConfig::default();
        let order = if flags.no_shuffle { order.in_order() } else { order };
        let mut sampler = Sampler::new(mesh, self.windows.count(), flags.batch, order)?;
        let mut optimizer = AdamW::new(model, flags.lr.unwrap_or(RATE), AdamWConfig::default())?;

        let checkpoints = flags.checkpoint.as_ref().map(|path| Checkpoints::new(path).keep(KEPT));
        let auxiliary_files = self.folder.auxiliary_files(DType::F32)?;
        let preemption = checkpoints.as_ref().map(|_| Preemption::watch(mesh)).transpose()?;
        let resumed = checkpoints
            .as_ref()
            .map(|series| self.resume(series, model, &mut optimizer, &mut sampler));
        let (done, imported) = match resumed.transpose()?.flatten() {
            Some(resumed) => resumed,
            None => self.folder.weights().load(model).map(|_| (0, None))?,
        };
        if let Some(checkpoints) = checkpoints.as_ref().filter(|_| done < flags.steps) {
            checkpoints.claim(model)?;
        }

        let mut saving: Option<Saving> = None;
        for step in (done..flags.steps).map(|before| before + 1) {
            let (start, batch) = (Instant::now(), sampler.next_batch());
            let loss = self.learn(model, &learner, &batch)?;
            let grad_norm = model.clip_grad_norm(1.0)?;
            if !grad_norm.is_finite() {
                Err(format!("the gradient norm of step {step} is {grad_norm}; try a lower --lr"))?;
            }
            optimizer.step(model)?;
            let (tokens, time) = (batch.total * flags.seq_len, start.elapsed());
            self.report.step(Step { number: step, loss, grad_norm, tokens, time })?;

            let preempted = preemption.as_ref().map_or(Ok(false), Preemption::is_due)?;
            let is_last = preempted || step == flags.steps;
            let due = is_last || flags.save_every.is_some_and(|every| step % every == 0);
            if let Some(earlier) = saving.take_if(|saving| due || saving.is_finished()) {
                self.report.note(format_args!("saved {:?}", earlier.wait()?));
            }
            if let Some(checkpoints) = checkpoints.as_ref().filter(|_| due) {
                let state = State::of(model).optimizer(&mut optimizer).sampler(&mut sampler);
                let state = imported.iter().fold(state, |all, it| all.value(imported::NAME, it));
                let state =
                    auxiliary_files.iter().fold(state, |all, (name, bytes)| all.file(name, bytes));
                if is_last {
                    self.report.note(format_args!("saved {:?}", checkpoints.save(step, state)?));
                } else {
                    saving = Some(checkpoints.start_save(step, state)?);
                }
            }
            if preempted && (step < flags.steps || flags.out.is_some()) {
                return Err(Preemption::unfinished(step).into());
            }
        }
        if let Some((export, out)) = self.export.as_ref().zip(flags.out.as_ref()) {
            export.save(model)?;
            self.report.note(format_args!("the tuned model is in {out:?}"));
        }
        Ok(self.report.memory()?)
    }

    /// Loads the latest checkpoint, if there is one. Returns its step, and what the run has from PyTorch.
    fn resume(
        &self,
        checkpoints: &Checkpoints,
        model: &impl DataParallel,
        optimizer: &mut AdamW,
        sampler: &mut Sampler,
    ) -> Outcome<Option<(u64, Option<Imported>)>> {
        let (flags, report) = (self.flags, &self.report);
        // An import has no sampler and no config, and may have no optimizer.
        let fresh = checkpoints.latest()?.and_then(|folder| Imported::if_fresh(&folder));
        let state = match &fresh {
            None => State::of(model).optimizer(optimizer).sampler(sampler),
            Some(import) if import.has_optimizer() => State::of(model).optimizer(optimizer),
            Some(_) => State::of(model),
        };
        let Some(loaded) = checkpoints.resume(state)? else { return Ok(None) };
        let (folder, step) = (loaded.folder(), loaded.step());
        let architecture = self.folder.config().architecture();
        if fresh.is_none() && DecoderConfig::open(folder)?.architecture() != architecture {
            Err(format!("{folder:?} has other settings than {:?}", flags.model))?;
        }
        let imported = loaded.value::<Imported>(imported::NAME)?;
        if let Some(imported) = &imported {
            imported.expect_heads(architecture.heads)?;
            let held_still = imported.configure(model, optimizer)?;
            if !held_still.is_empty() {
                report.note(format_args!(
                    "the imported optimizer lacks {held_still:?}, so those do not train"
                ));
            }
        }
        let lr = flags.lr.or(imported.as_ref().and_then(Imported::lr)).unwrap_or(RATE);
        optimizer.set_lr(lr)?;
        report.note(format_args!("resumed from {folder:?}"));
        if let Some(import) = fresh {
            if let Some(last) = step.checked_sub(1) {
                sampler.nth(last as usize);
            }
            let state = if import.has_optimizer() { "goes on" } else { "starts anew" };
            report.note(format_args!(
                "it is an import: AdamW {state} at the rate {lr}, and the data at batch {} of this run's own order",
                step.saturating_add(1)
            ));
            if step >= flags.steps {
                report.note(format_args!(
                    "there is nothing to train, since --steps counts its {step} steps"
                ));
            }
        }
        Ok(Some((step, imported)))
    }

    /// Forward and backward of this rank's share, in microbatches. Returns this rank's part of the batch's mean loss.
    fn learn(
        &self,
        model: &impl DataParallel,
        learn: impl Fn(&[&[u32]]) -> Outcome<f64>,
        batch: &Batch,
    ) -> Outcome<f64> {
        let mine =
            Vec::from_iter(batch.indices.iter().filter_map(|&index| self.windows.get(index)));
        let parts = self.flags.accumulate.min(batch.total.div_ceil(model.mesh().size()));
        let mut sum = 0.0;
        for part in 1..=parts {
            let sync = if part == parts { GradientSync::Full } else { GradientSync::WithinShard };
            model.set_gradient_sync(sync);
            sum += learn(&mine[(part - 1) * mine.len() / parts..part * mine.len() / parts])?;
        }
        Ok(sum / (batch.total * (self.flags.seq_len - 1)) as f64)
    }
}

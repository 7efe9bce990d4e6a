//! The training loop, which is the same under both strategies.

use std::io::{self, Write};
use std::path;
use std::time::Instant;

use devicemesh::candle::candle_core::Tensor;
use devicemesh::candle::{Activations, Trainer};
use devicemesh::checkpoint::{Checkpoints, Export, Preemption, Saving, State};
use devicemesh::data::{Batch, Sampler, SamplerConfig};
use devicemesh::model::GradientSync;
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DType, DataParallel, DeviceMesh, Optimizer};

use crate::folder::Folder;
use crate::imported::{self, Imported};
use crate::llama::{Llama, Positions};
use crate::report::Report;
use crate::windows::Windows;
use crate::{Args, Outcome};

/// How many checkpoints stay.
const KEPT: usize = 3;
const RATE: f64 = 1e-4;

pub struct Training<'a> {
    args: &'a Args,
    folder: &'a Folder,
    windows: Windows,
    export: Option<Export>,
}

impl<'a> Training<'a> {
    /// Does what needs no model, so that a mistake shows at once.
    pub fn prepare(mesh: &DeviceMesh, args: &'a Args, folder: &'a Folder) -> Outcome<Self> {
        // Only rank 0's files are saved. A run that saves none still fetches them, for a later one offline.
        if mesh.rank() == 0
            && let Err(lack) = folder.fetch_companions()
            && (args.out.is_some() || args.checkpoint.is_some())
        {
            eprintln!("warning: the saved model {lack}");
        }
        let mut export = None;
        if let Some(out) = &args.out {
            let absolute = |folder| path::absolute(folder).unwrap_or_default();
            if args
                .checkpoint
                .as_ref()
                .is_some_and(|series| absolute(series).starts_with(absolute(out)))
            {
                Err("--checkpoint lies in --out, which must stay empty until the end")?;
            }
            let (files, bare) = (folder.companions(args.dtype())?, Export::new(out, args.dtype()));
            export = Some(files.into_iter().fold(bare, |all, (name, bytes)| all.file(name, bytes)));
        }
        let windows = Windows::new(mesh, &args.text, folder, args.seq_len)?;
        Ok(Self { args, folder, windows, export })
    }

    pub fn run(&self, llama: &Llama, model: &(impl DataParallel + Clone + 'static)) -> Outcome {
        let (args, mesh) = (self.args, model.mesh());
        self.export.iter().try_for_each(|export| export.check(model))?;
        let activations = if args.recompute { Activations::Recompute } else { Activations::Auto };
        let trainer = Trainer::new(model)?.with_activations(activations);
        let positions = llama.positions(&trainer, args.seq_len - 1)?;
        let order = SamplerConfig::default();
        let order = if args.no_shuffle { order.in_order() } else { order };
        let mut sampler = Sampler::new(mesh, self.windows.count(), args.batch, order)?;
        let mut optimizer = AdamW::new(model, args.lr.unwrap_or(RATE), AdamWConfig::default())?;
        let mut report = Report::new(mesh)?;

        let checkpoints = args.checkpoint.as_ref().map(|path| Checkpoints::new(path).keep(KEPT));
        let companions = self.folder.companions(DType::F32)?;
        let preemption = checkpoints.as_ref().map(|_| Preemption::watch(mesh)).transpose()?;
        let resumed = checkpoints
            .as_ref()
            .map(|series| self.resume(series, model, &mut optimizer, &mut sampler, &report));
        let (done, imported) = match resumed.transpose()?.flatten() {
            Some(resumed) => resumed,
            None => self.folder.load_weights(model).map(|()| (0, None))?,
        };
        if let Some(checkpoints) = checkpoints.as_ref().filter(|_| done < args.steps) {
            checkpoints.claim(model)?;
        }

        let mut saving: Option<Saving> = None;
        for step in (done..args.steps).map(|before| before + 1) {
            let (start, batch) = (Instant::now(), sampler.next_batch());
            let loss = self.learn(model, &trainer, llama, &positions, &batch)?;
            let grad_norm = model.clip_grad_norm(1.0)?;
            if !grad_norm.is_finite() {
                Err(format!("the gradient norm of step {step} is {grad_norm}; try a lower --lr"))?;
            }
            optimizer.step(model)?;
            report.step(step, loss, grad_norm)?;
            if mesh.rank() == 0 {
                self.show_progress(mesh, step, batch.total, start.elapsed().as_secs_f64())?;
            }

            let preempted = preemption.as_ref().map_or(Ok(false), Preemption::is_due)?;
            let is_last = preempted || step == args.steps;
            let due = is_last || args.save_every.is_some_and(|every| step % every == 0);
            if let Some(earlier) = saving.take_if(|saving| due || saving.is_finished()) {
                report.note(format_args!("saved {:?}", earlier.wait()?));
            }
            if let Some(checkpoints) = checkpoints.as_ref().filter(|_| due) {
                let state = State::of(model).optimizer(&mut optimizer).sampler(&mut sampler);
                let state = imported.iter().fold(state, |all, it| all.value(imported::NAME, it));
                let state =
                    companions.iter().fold(state, |all, (name, bytes)| all.file(name, bytes));
                if is_last {
                    report.note(format_args!("saved {:?}", checkpoints.save(step, state)?));
                } else {
                    saving = Some(checkpoints.start_save(step, state)?);
                }
            }
            if preempted && (step < args.steps || args.out.is_some()) {
                return Err(Preemption::unfinished(step).into());
            }
        }
        if let Some((export, out)) = self.export.as_ref().zip(args.out.as_ref()) {
            export.save(model)?;
            report.note(format_args!("the tuned model is in {out:?}"));
        }
        Ok(report.memory()?)
    }

    /// Loads the latest checkpoint, if there is one. Returns its step, and what the run has from PyTorch.
    fn resume(
        &self,
        checkpoints: &Checkpoints,
        model: &impl DataParallel,
        optimizer: &mut AdamW,
        sampler: &mut Sampler,
        report: &Report,
    ) -> Outcome<Option<(u64, Option<Imported>)>> {
        let (args, config) = (self.args, self.folder.config);
        // An import has no sampler and no config, and may have no optimizer.
        let fresh = checkpoints.latest()?.and_then(|folder| Imported::if_fresh(&folder));
        let state = match &fresh {
            None => State::of(model).optimizer(optimizer).sampler(sampler),
            Some(import) if import.has_optimizer() => State::of(model).optimizer(optimizer),
            Some(_) => State::of(model),
        };
        let Some(loaded) = checkpoints.resume(state)? else { return Ok(None) };
        let (folder, step) = (loaded.folder(), loaded.step());
        if fresh.is_none() && Folder::open(folder)?.config != config {
            Err(format!("{folder:?} has other settings than {:?}", args.model))?;
        }
        let imported = loaded.value::<Imported>(imported::NAME)?;
        if let Some(imported) = &imported {
            imported.expect_heads(config.heads)?;
            let held_still = imported.configure(model, optimizer)?;
            if !held_still.is_empty() {
                report.note(format_args!(
                    "the imported optimizer lacks {held_still:?}, so those do not train"
                ));
            }
        }
        let lr = args.lr.or(imported.as_ref().and_then(Imported::lr)).unwrap_or(RATE);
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
            if step >= args.steps {
                report.note(format_args!(
                    "there is nothing to train, since --steps counts its {step} steps"
                ));
            }
        }
        Ok(Some((step, imported)))
    }

    /// Forward and backward of this rank's share. Returns a loss whose mean over the ranks is the batch's.
    fn learn(
        &self,
        model: &impl DataParallel,
        trainer: &Trainer,
        llama: &Llama,
        positions: &Positions,
        batch: &Batch,
    ) -> Outcome<f64> {
        let (mine, ranks) = (&batch.indices, model.mesh().size());
        let (parts, mut sum) = (self.args.accumulate.min(batch.total.div_ceil(ranks)), 0.0);
        for part in 1..=parts {
            let sync = if part == parts { GradientSync::Full } else { GradientSync::WithinShard };
            model.set_gradient_sync(sync);
            let share = &mine[(part - 1) * mine.len() / parts..part * mine.len() / parts];
            // A rank with no window must still enter every block. It takes one that counts for nothing.
            let chosen = if share.is_empty() { &[0] } else { share };
            let [tokens, next] = self.windows.batch(chosen, trainer.device())?;
            // A tensor, because candle skips the backward of what is multiplied by the number zero.
            let weight = Tensor::new(share.len() as f32, trainer.device())?;
            let loss = (llama.loss(trainer, positions, &tokens, &next)? * weight)?;
            model.count_samples(share.len())?;
            trainer.backward(&loss)?;
            sum += f64::from(loss.to_scalar::<f32>()?);
        }
        Ok(sum * ranks as f64 / batch.total as f64)
    }

    fn show_progress(&self, mesh: &DeviceMesh, step: u64, batch: usize, seconds: f64) -> Outcome {
        let Args { steps, seq_len, .. } = *self.args;
        let (rate, left) = ((batch * seq_len) as f64 / seconds, (steps - step) as f64 * seconds);
        let mib = mesh.device().memory_used()? >> 20;
        let _ = writeln!(
            io::stderr(),
            "  {step}/{steps} in {seconds:.2} s, {rate:.0} tokens/s, {mib} MiB on rank 0, {left:.0} s left"
        );
        Ok(())
    }
}

//! Going on from the latest checkpoint.

use devicemesh::DataParallel;
use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::train::Loader;

use super::imported::{self, Imported};
use super::optimizers::Optimizers;
use super::record::Inheritance;
use super::training::has_frozen;
use super::{Outcome, Report, Training};

pub struct Resumed {
    pub step: u64,
    /// What the run has from PyTorch.
    pub imported: Option<Imported>,
}

impl Training<'_> {
    /// Loads the latest checkpoint, if there is one.
    pub(super) fn resume(
        &self,
        checkpoints: &Checkpoints,
        model: &impl DataParallel,
        (optimizers, loader): (&mut Optimizers<'_>, &mut Loader),
        report: &Report,
    ) -> Outcome<Option<Resumed>> {
        let compare = |latest: std::path::PathBuf| {
            self.compare(&latest, loader, has_frozen(model.units()), report)
        };
        let inheritance = checkpoints.latest()?.map(compare).transpose()?;
        let mut state = State::of(model);
        if inheritance.as_ref().is_none_or(|it| it.has_optimizer) {
            state = optimizers.add_to(state);
        }
        if inheritance.as_ref().is_none_or(|it| it.has_data_place) {
            state = state.sampler(loader.sampler());
        }
        let Some((loaded, inheritance)) = checkpoints.resume(state)?.zip(inheritance) else {
            return Ok(None);
        };
        let Inheritance { has_optimizer, has_data_place, drawn, is_import, .. } = inheritance;
        drawn.iter().try_for_each(|drawn| loader.resume_mix(drawn))?;

        let (folder, step, architecture) =
            (loaded.folder(), loaded.step(), self.folder.config().architecture());
        let imported = loaded.value::<Imported>(imported::NAME)?;
        if let Some(imported) = &imported {
            imported.expect_heads(architecture.heads)?;
            let params =
                model.units().params().iter().filter(|param| optimizers.gives_adamw(param));
            let held_still = Vec::from_iter(
                params.filter(|param| imported.holds_still(param)).map(|it| it.name()),
            );
            if !held_still.is_empty() {
                report.note(format_args!(
                    "the imported optimizer lacks {held_still:?}, so those do not train"
                ));
            }
        }
        report.note(format_args!("resumed from {folder:?}"));
        if is_import {
            if let Some(last) = step.checked_sub(1) {
                loader.sampler().nth(last as usize);
            }
            let state = if has_optimizer { "goes on" } else { "starts anew" };
            let last = self.last_step(step, loader);
            let lr = self.tuning.schedule(self.lr(imported.as_ref()), last)?.lr(step);
            report.note(format_args!(
                "it is an import: {} {state} at the rate {lr}, and the data at batch {} of this run's own order",
                optimizers.name(),
                step.saturating_add(1)
            ));
        } else {
            for (_, part) in [(has_optimizer, "optimizer"), (has_data_place, "data")]
                .iter()
                .filter(|(kept, _)| !kept)
            {
                report.note(format_args!("the {part} starts anew"));
            }
        }
        if step >= self.last_step(step, loader) {
            let flag = if self.flags.steps.is_none() && self.tuning.epochs.is_some() {
                "--epochs"
            } else {
                "--steps"
            };
            report.note(format_args!(
                "there is nothing to train, since {flag} counts its {step} steps"
            ));
        }
        Ok(Some(Resumed { step, imported }))
    }
}

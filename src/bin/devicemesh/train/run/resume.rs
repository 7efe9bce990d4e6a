//! What a checkpoint records of its run beside the state, and going on from one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use devicemesh::DataParallel;
use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::models::DecoderConfig;
use devicemesh::train::{Dataset, Loader};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::imported::{self, Imported};
use super::optimizers::Optimizers;
use super::tuning::OptimizerKind;
use super::{Outcome, Report, Training};

/// The names among a checkpoint's values.
const SETTINGS: &str = "settings";
const DATA: &str = "data";

/// Each flag that has a value, with that value.
pub type Settings = BTreeMap<String, String>;

#[derive(PartialEq, Serialize, Deserialize)]
struct Data {
    fingerprint: String,
    samples: usize,
}

impl From<&Dataset> for Data {
    fn from(data: &Dataset) -> Self {
        Self { fingerprint: format!("{:016x}", data.fingerprint()), samples: data.samples() }
    }
}

/// A checkpoint's manifest, which is read first since it decides what to load. Loading finds any damage.
#[derive(Default)]
struct Saved(Value);

impl Saved {
    fn read(checkpoint: &Path) -> Self {
        let text = fs::read_to_string(checkpoint.join("manifest.json")).unwrap_or_default();
        Self(serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default())
    }

    fn value<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(&self.0["checkpoint"]["values"][name]).ok()
    }

    /// What `devicemesh import` has recorded, if that wrote this very checkpoint. It then has no sampler and no config.
    fn fresh_import(&self) -> Option<Imported> {
        self.value(imported::NAME).filter(|_| self.0["checkpoint"]["sampler"].is_null())
    }
}

pub struct Resumed {
    pub step: u64,
    /// What the run has from PyTorch.
    pub imported: Option<Imported>,
}

impl Training<'_> {
    /// Adds what the next [`resume`](Self::resume) compares.
    pub(super) fn record<'s>(&self, state: State<'s>) -> State<'s> {
        let state = state.value(DATA, &Data::from(&self.data));
        self.settings.iter().fold(state, |state, settings| state.value(SETTINGS, *settings))
    }

    /// Loads the latest checkpoint, if there is one.
    pub(super) fn resume(
        &self,
        checkpoints: &Checkpoints,
        model: &impl DataParallel,
        (optimizers, loader): (&mut Optimizers<'_>, &mut Loader),
        report: &Report,
    ) -> Outcome<Option<Resumed>> {
        let latest = checkpoints.latest()?;
        let saved = latest.as_deref().map(Saved::read).unwrap_or_default();
        let (fresh, settings) = (saved.fresh_import(), saved.value::<Settings>(SETTINGS));
        for change in settings.iter().zip(self.settings).flat_map(|(then, now)| changes(then, now))
        {
            report.note(format_args!("{change}"));
        }
        let setting =
            |settings: Option<&Settings>, name| settings.and_then(|it| it.get(name).cloned());

        let had_muon = setting(settings.as_ref(), "optimizer").is_some_and(|name| name == "muon");
        let is_same_optimizer =
            latest.is_none() || had_muon == (self.tuning.optimizer == OptimizerKind::Muon);
        let has_optimizer = is_same_optimizer && fresh.as_ref().is_none_or(Imported::has_optimizer);

        let [was_mixed, is_mixed] =
            [settings.as_ref(), self.settings].map(|it| setting(it, "weights").is_some());
        let (then, now) = (saved.value::<Data>(DATA), Data::from(&self.data));
        if then.as_ref().is_some_and(|then| then.fingerprint != now.fingerprint)
            && !self.flags.new_data
        {
            return Err(format!(
                "{:?} is of other data: the files have changed since it was saved; bring them back, or pass --new-data to go on with these from their start",
                latest.unwrap_or_default()
            ).into());
        }
        // A checkpoint that has no record of its data still knows the number of samples.
        let saved_samples = saved.0["checkpoint"]["sampler"]["samples"].as_u64();
        let is_same_data = match then {
            Some(then) => then == now && was_mixed == is_mixed,
            None => {
                !self.flags.new_data
                    || saved_samples.is_none_or(|samples| samples == now.samples as u64)
            }
        };

        let mut state = State::of(model);
        if has_optimizer {
            state = optimizers.add_to(state);
        }
        if is_same_data && fresh.is_none() {
            state = state.sampler(loader.sampler());
        }
        let Some(loaded) = checkpoints.resume(state)? else { return Ok(None) };
        let (folder, step, architecture) =
            (loaded.folder(), loaded.step(), self.folder.config().architecture());
        if fresh.is_none() && DecoderConfig::open(folder)?.architecture() != architecture {
            Err(format!("{folder:?} has other settings than {:?}", self.flags.model))?;
        }
        let imported = loaded.value::<Imported>(imported::NAME)?;
        if let Some(imported) = &imported {
            imported.expect_heads(architecture.heads)?;
            let held_still = imported.held_still(model);
            if !held_still.is_empty() {
                report.note(format_args!(
                    "the imported optimizer lacks {held_still:?}, so those do not train"
                ));
            }
        }
        report.note(format_args!("resumed from {folder:?}"));
        if fresh.is_some() {
            if let Some(last) = step.checked_sub(1) {
                loader.sampler().nth(last as usize);
            }
            let (state, lr) =
                (if has_optimizer { "goes on" } else { "starts anew" }, self.lr(imported.as_ref()));
            report.note(format_args!(
                "it is an import: AdamW {state} at the rate {lr}, and the data at batch {} of this run's own order",
                step.saturating_add(1)
            ));
            if step >= self.last_step(step, loader) {
                report.note(format_args!(
                    "there is nothing to train, since --steps counts its {step} steps"
                ));
            }
        } else {
            for (is_same, part) in [(is_same_optimizer, "optimizer"), (is_same_data, "data")] {
                if !is_same {
                    report.note(format_args!("the {part} starts anew"));
                }
            }
        }
        Ok(Some(Resumed { step, imported }))
    }
}

fn changes<'a>(then: &'a Settings, now: &'a Settings) -> impl Iterator<Item = String> + 'a {
    let names = BTreeSet::from_iter(then.keys().chain(now.keys())).into_iter();
    names.filter(move |name| then.get(*name) != now.get(*name)).map(move |name| {
        let [then, now] = [then, now]
            .map(|all| all.get(name).map_or("not set".into(), |it| it.escape_debug().to_string()));
        format!("--{} has changed: it was {then}, and is {now}", name.escape_debug())
    })
}

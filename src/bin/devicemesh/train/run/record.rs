//! What a checkpoint records of its run beside the state, and how a run that goes on from it differs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use devicemesh::checkpoint::State;
use devicemesh::models::DecoderConfig;
use devicemesh::train::Loader;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::imported::{self, Imported};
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
    /// It also changes with the tokenizer and the chat template.
    token_hash: String,
    samples: usize,
    /// How many samples each file has given, if the files are mixed by weight.
    drawn: Option<Vec<u64>>,
}

/// What a run can take over from a checkpoint, beside the weights.
pub struct Inheritance {
    pub step: u64,
    pub has_optimizer: bool,
    pub has_data_place: bool,
    pub drawn: Option<Vec<u64>>,
    /// Whether `devicemesh import` wrote this very checkpoint. It then has no sampler and no config.
    pub is_import: bool,
}

/// A checkpoint's manifest, which is read first since it decides what to load. Loading finds any damage.
struct Manifest(Value);

impl Manifest {
    fn read(checkpoint: &Path) -> Self {
        let text = fs::read_to_string(checkpoint.join("manifest.json")).unwrap_or_default();
        let file: Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
        Self(file["checkpoint"].clone())
    }

    fn value<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(&self.0["values"][name]).ok()
    }
}

impl Training<'_> {
    /// Adds what the next [`compare`](Self::compare) needs, and the place in the data.
    pub(super) fn record<'s>(&self, state: State<'s>, loader: &'s mut Loader) -> State<'s> {
        let state = state.value(DATA, &self.describe_data(loader)).sampler(loader.sampler());
        self.settings.iter().fold(state, |state, settings| state.value(SETTINGS, *settings))
    }

    fn describe_data(&self, loader: &Loader) -> Data {
        let [fingerprint, token_hash] =
            [self.data.fingerprint(), self.data.token_hash()].map(|hash| format!("{hash:016x}"));
        Data { fingerprint, token_hash, samples: self.data.samples(), drawn: loader.drawn() }
    }

    /// Names the settings that differ from those of the `checkpoint`, and refuses what cannot go on.
    pub(super) fn compare(
        &self,
        checkpoint: &Path,
        loader: &Loader,
        has_frozen: bool,
        report: &Report,
    ) -> Outcome<Inheritance> {
        let manifest = Manifest::read(checkpoint);
        let settings = manifest.value::<Settings>(SETTINGS);
        if let Some((then, now)) = settings.as_ref().zip(self.settings) {
            report_changes(then, now, report);
            if then.get("lora").zip(now.get("lora")).is_some_and(|(then, now)| then != now) {
                Err(format!(
                    "{checkpoint:?} has adapters of another rank; take another --checkpoint"
                ))?;
            }
        }
        if manifest.0.is_object() && manifest.0["base"].is_object() != has_frozen {
            let (has, remedy) = match has_frozen {
                true => (
                    "a whole model",
                    "to train adapters over it, pass it as --model, with another --checkpoint",
                ),
                false => ("only adapters", "pass the --lora or --adapter that it was trained with"),
            };
            Err(format!("{checkpoint:?} holds {has}; {remedy}"))?;
        }

        let import =
            manifest.value::<Imported>(imported::NAME).filter(|_| manifest.0["sampler"].is_null());
        // A config that cannot be read is damage, which loading names.
        if DecoderConfig::open(checkpoint)
            .is_ok_and(|it| it.architecture() != self.folder.config().architecture())
        {
            Err(format!("{checkpoint:?} has other settings than {:?}", self.flags.model))?;
        }
        let had_muon =
            settings.is_some_and(|then| then.get("optimizer").is_some_and(|name| name == "muon"));
        let has_optimizer = had_muon == (self.tuning.optimizer == OptimizerKind::Muon)
            && import.as_ref().is_none_or(Imported::has_optimizer);

        let (then, now) = (manifest.value::<Data>(DATA), self.describe_data(loader));
        let (has_same_contents, has_same_samples) = match &then {
            Some(then) => (
                then.fingerprint == now.fingerprint,
                then.samples == now.samples && then.drawn.is_some() == now.drawn.is_some(),
            ),
            // A checkpoint that has no record of its data still knows the number of samples.
            None => (
                true,
                manifest.0["sampler"]["samples"].as_u64().is_none_or(|it| it == now.samples as u64),
            ),
        };
        // Other samples of the same contents come from a change of the flags, which has been named.
        let is_explained =
            has_same_contents && (has_same_samples || then.is_some() && self.settings.is_some());
        if !is_explained && !self.flags.new_data {
            Err(format!(
                "{checkpoint:?} is of other data: its samples have changed since it was saved; bring them back, or pass --new-data to go on with these from their start"
            ))?;
        }
        if has_same_contents && then.as_ref().is_some_and(|then| then.token_hash != now.token_hash)
        {
            report.warn(format_args!(
                "the same records now give other tokens: the tokenizer has changed, or the chat template, or a date that it writes"
            ));
        }
        let has_data_place = has_same_contents && has_same_samples && import.is_none();
        Ok(Inheritance {
            step: manifest.0["step"].as_u64().unwrap_or(0),
            has_optimizer,
            has_data_place,
            drawn: then.and_then(|then| then.drawn).filter(|_| has_data_place),
            is_import: import.is_some(),
        })
    }
}

fn report_changes(then: &Settings, now: &Settings, report: &Report) {
    for name in BTreeSet::from_iter(then.keys().chain(now.keys())) {
        let values = [then, now].map(|all| all.get(name));
        if values[0] != values[1] {
            let [then, now] = values
                .map(|value| value.map_or("not set".into(), |it| it.escape_debug().to_string()));
            let effect = match &**name {
                "seed" | "no-shuffle" => ", but an order of the data that has begun stays",
                "model" | "adapter" | "from-scratch" => {
                    ", but the weights that train are the checkpoint's"
                }
                _ => "",
            };
            report.note(format_args!(
                "--{} has changed: it was {then}, and is {now}{effect}",
                name.escape_debug()
            ));
        }
    }
}

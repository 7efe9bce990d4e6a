//! The file that makes a model folder a checkpoint. `docs/checkpoint-format.md` specifies it.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::files::{self, MAX_JSON, bad, stays_inside};
use super::index;
use crate::data::Place;
use crate::error::{Result, ensure, error};
use crate::model::RunIdentity;

pub(super) const NAME: &str = "manifest.json";
const VERSION: u64 = 2;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub step: u64,
    /// Version 1 has none.
    pub run: Option<Run>,
    pub values: BTreeMap<String, Value>,
    /// For each name, the value of each rank that saved.
    #[serde(default)]
    pub rank_values: BTreeMap<String, Vec<Value>>,
    pub sampler: Option<Place>,
    pub index_crc32: u32,
    /// The user's files, and their checksums.
    pub attached: BTreeMap<String, u32>,
    pub weights: Files,
    pub base: Option<Base>,
    #[serde(default)]
    pub optimizers: Vec<Optimizer>,
    /// What version 1 has in place of that list. Reading moves it there.
    #[serde(rename = "optimizer", skip_serializing)]
    pub only_optimizer: Option<Optimizer>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    /// 32 hexadecimal digits, since many readers of JSON would round so large a number.
    id: String,
    pub seed: u64,
    /// The steps that the model has made, which need not be the user's `step`.
    pub steps: u64,
}

/// Frozen weights that belong to the model, and that the checkpoint does not hold.
#[derive(Serialize, Deserialize)]
pub(super) struct Base {
    /// Where they came from, for messages.
    pub source: String,
    /// The checksum of each one's values as `f32`.
    pub tensors: BTreeMap<String, u32>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Optimizer {
    pub rule: String,
    pub lr: f64,
    pub steps: BTreeMap<String, u64>,
    pub slots: BTreeMap<String, Files>,
}

pub(super) type Files = BTreeMap<String, Checksums>;

/// Of a safetensors file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Checksums {
    pub header: u32,
    pub tensors: BTreeMap<String, u32>,
}

impl Manifest {
    pub fn encode(&self) -> Result<String> {
        let body = serde_json::to_string_pretty(self)
            .map_err(|cause| error!(Invalid, "cannot make the manifest: {cause}"))?;
        let crc = crc32fast::hash(body.as_bytes());
        let text = format!(
            "{{\"format_version\": {VERSION}, \"crc32\": {crc}, \"checkpoint\": {body}}}\n"
        );
        ensure!(
            text.len() as u64 <= MAX_JSON,
            "the manifest would have {} bytes, and the limit is {MAX_JSON}; save smaller values",
            text.len()
        );
        Ok(text)
    }

    /// With its checksum, which tells it from any other.
    pub fn read(folder: &Path) -> Result<(Self, u32)> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u64,
        }
        #[derive(Deserialize)]
        struct Envelope<'a> {
            crc32: u32,
            #[serde(borrow)]
            checkpoint: &'a RawValue,
        }

        let path = folder.join(NAME);
        let text = files::read_text(&path)?;
        let damaged = |cause: serde_json::Error| bad(&path, format_args!("is damaged: {cause}"));
        let Versioned { format_version } = serde_json::from_str(&text).map_err(damaged)?;
        if !(1..=VERSION).contains(&format_version) {
            let fault = format!(
                "has format version {format_version}, but this release reads versions 1 to {VERSION}; use a newer devicemesh"
            );
            return Err(bad(&path, fault));
        }
        let Envelope { crc32, checkpoint } = serde_json::from_str(&text).map_err(damaged)?;
        if text_crc(checkpoint.get()) != crc32 {
            return Err(bad(&path, "is damaged or was edited: its checksum is wrong"));
        }
        let mut manifest: Self = serde_json::from_str(checkpoint.get()).map_err(damaged)?;
        manifest.optimizers.extend(manifest.only_optimizer.take());
        if let Some(name) = manifest
            .own_files()
            .chain(manifest.attached.keys().map(|name| &**name))
            .find(|name| !stays_inside(name))
        {
            return Err(bad(&path, format_args!("lists {name:?}, which is outside its folder")));
        }
        Ok((manifest, crc32))
    }

    /// Version 1 names no run, so all its checkpoints count as those of run 0.
    pub fn run_id(&self) -> Option<u128> {
        self.run.as_ref().map_or(Some(0), |run| u128::from_str_radix(&run.id, 16).ok())
    }

    /// All but the attached files, and the manifest itself.
    pub fn own_files(&self) -> impl Iterator<Item = &str> {
        let slots = self.optimizers.iter().flat_map(|optimizer| optimizer.slots.values());
        slots.chain([&self.weights]).flat_map(Files::keys).map(|name| &**name).chain([index::NAME])
    }
}

impl Run {
    pub fn new(RunIdentity { id, seed }: RunIdentity, steps: u64) -> Self {
        Self { id: format!("{id:032x}"), seed, steps }
    }
}

/// Turns each rank's values, as text, into each name's values. All ranks have the same names.
pub(super) fn by_name(ranks: &[BTreeMap<String, String>]) -> Result<BTreeMap<String, Vec<Value>>> {
    let mut values = BTreeMap::<_, Vec<_>>::new();
    for (name, text) in ranks.iter().flatten() {
        let value = serde_json::from_str(text)
            .map_err(|cause| error!(Invalid, "cannot save {name:?}: {cause}"));
        values.entry(name.clone()).or_default().push(value?);
    }
    Ok(values)
}

/// The same whichever line endings Git or an editor has given the text.
pub(super) fn text_crc(text: &str) -> u32 {
    crc32fast::hash(text.replace("\r\n", "\n").as_bytes())
}

//! Fetching a model into the cache that Hugging Face's own tools use.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};

use crate::Outcome;
use crate::folder::{CONFIG, OPTIONAL, TOKENIZER};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The folder of a model's files. One that is in the cache needs no network.
pub fn fetch(model: &Path) -> Outcome<PathBuf> {
    let id = model.to_str().filter(|id| id.matches('/').count() < 2 && id.split('/').all(is_name));
    let id = id.ok_or(format!("{model:?} is neither a folder nor the id of a model"))?;
    Ok(snapshot(id)
        .map_err(|cause| format!("{id:?} is no folder, and cannot be fetched: {cause}"))?)
}

fn is_name(part: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(is_plain)
}

fn snapshot(id: &str) -> Outcome<PathBuf> {
    let client = HFClient::new()?;
    // Ranks that another launcher has started take turns, and all but the first find the files.
    let cache = client.cache_dir();
    let turn = fs::create_dir_all(cache).and_then(|()| File::open(cache));
    let turn = turn.map_err(|cause| format!("cannot open the cache {cache:?}: {cause}"))?;
    // Some network file systems have no locks.
    let _ = turn.lock();

    let (owner, name) = hf_hub::split_id(id);
    let offline = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    let mut model = Model {
        repository: HFRepositorySync::new(
            hf_hub::HFClientSync::from_inner(client)?,
            RepoTypeModel,
            owner,
            name,
        ),
        revision: "main".into(),
        online: !["1", "on", "yes", "true"].contains(&&*offline),
    };
    let config = model.file(CONFIG)?;
    let folder = config.as_deref().and_then(Path::parent).ok_or("there is no such model")?;
    // The rest comes from the same commit, even if the model is updated meanwhile.
    model.revision = folder.file_name().unwrap_or_default().to_string_lossy().into();

    model.file(TOKENIZER)?.ok_or(format!("it has no tokenizer: {TOKENIZER} is missing"))?;
    if folder.join(INDEX).exists() || model.file(SINGLE)?.is_none() {
        model.indexed_weights()?;
    }
    for name in OPTIONAL.iter().filter(|_| model.online) {
        if let Err(cause) = model.file(name) {
            eprintln!("going on without {name}: {cause}");
        }
    }
    Ok(folder.into())
}

struct Model {
    repository: HFRepositorySync<RepoTypeModel>,
    revision: String,
    online: bool,
}

impl Model {
    /// `None` if the model has no such file.
    fn file(&self, name: &str) -> Outcome<Option<PathBuf>> {
        let request = || self.repository.download_file().filename(name).revision(&self.revision);
        let mut found = request().local_files_only(true).send();
        if self.online && matches!(found, Err(HFError::LocalEntryNotFound { .. })) {
            if name.ends_with(".safetensors") {
                eprintln!("fetching {name}");
            }
            found = request().send();
        }
        match found {
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(HFError::LocalEntryNotFound { .. }) => {
                Err(format!("{name} is not in the cache, and HF_HUB_OFFLINE is set"))?
            }
            Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => {
                Err("there is no such model, or it needs HF_TOKEN")?
            }
            found => Ok(Some(found?)),
        }
    }

    fn indexed_weights(&self) -> Outcome {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        let index = self.file(INDEX)?.ok_or(format!("it has neither {SINGLE} nor {INDEX}"))?;
        let index: Index = serde_json::from_slice(&fs::read(index)?)?;
        for name in BTreeSet::from_iter(index.weight_map.into_values()) {
            if !is_name(&name) || self.file(&name)?.is_none() {
                Err(format!("its index lists {name:?}, which it does not have"))?;
            }
        }
        Ok(())
    }
}

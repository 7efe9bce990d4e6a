//! Where a model's files are: in a folder, or in the hub's cache, to which they are fetched as they are needed.

use std::path::{self, Path, PathBuf};

use super::download;
use super::hub::Snapshot;
use crate::error::Result;
use crate::models::DecoderConfig;

pub(super) struct Location {
    /// The id, or else the absolute path.
    pub name: String,
    pub path: PathBuf,
    /// Where the folder comes from, if from the hub.
    pub snapshot: Option<Snapshot>,
}

impl Location {
    /// A folder, or else a model's id. The path of a `config.json` stands for its folder.
    pub fn open(model: &Path) -> Result<Self> {
        let mut model = model.to_owned();
        if model.is_file() && model.ends_with(DecoderConfig::FILE) {
            model.set_file_name(".");
        }
        let snapshot = if model.is_dir() { None } else { Some(download::model(&model)?) };
        let (name, path) = match &snapshot {
            Some(snapshot) => (model, snapshot.folder()),
            None => (path::absolute(&model).unwrap_or_else(|_| model.clone()), model),
        };
        Ok(Self { name: name.to_string_lossy().into(), path, snapshot })
    }

    /// Runs `download`, unless the files are in a folder of the user's.
    pub fn fetch(&self, download: impl FnOnce(&Snapshot) -> Result<()>) -> Result<()> {
        self.snapshot.as_ref().map_or(Ok(()), download)
    }
}

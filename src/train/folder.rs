//! A model's folder: its settings, its tokenizer and its weights.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use super::hub::Snapshot;
use super::{Tokenizer, download};
use crate::DType;
use crate::checkpoint::{Export, Pretrained};
use crate::data::read_text;
use crate::error::{Result, error};
use crate::models::DecoderConfig;

pub(super) const TOKENIZER: &str = "tokenizer.json";

/// What a tuned model inherits, if it is there.
pub(super) const AUXILIARY_FILES: [&str; 9] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
    SENTENCEPIECE,
];
/// It also inherits the templates in this folder.
pub(super) const TEMPLATES: &str = "additional_chat_templates/";
/// The one auxiliary file that is not text.
const SENTENCEPIECE: &str = "tokenizer.model";

/// The largest file beside the weights.
pub(super) const MAX_MIB: u64 = 256;

/// A folder with a model's `config.json`, its `tokenizer.json` and its weights in safetensors.
pub struct ModelFolder {
    path: PathBuf,
    /// Where the folder comes from, if from the hub.
    snapshot: Option<Snapshot>,
    config: DecoderConfig,
}

impl ModelFolder {
    /// Opens a folder, or else fetches the config and the tokenizer of the model with this id, into the cache that Hugging
    /// Face's own tools use.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        let model = model.as_ref();
        let snapshot = if model.is_dir() { None } else { Some(download::model(model)?) };
        let path = snapshot.as_ref().map_or(model.into(), Snapshot::folder);
        for (name, what) in [(DecoderConfig::FILE, "settings"), (TOKENIZER, "tokenizer")] {
            if !path.join(name).exists() {
                return Err(error!(BadFile, "{path:?} has no {what}: {name} is missing"));
            }
        }
        Ok(Self { config: DecoderConfig::open(&path)?, path, snapshot })
    }

    /// The model's settings.
    pub fn config(&self) -> &DecoderConfig {
        &self.config
    }

    /// Reads the tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::open(&self.path.join(TOKENIZER))
    }

    /// Fetches the files of weights that are not here yet, and calls `announce` with the name of each before its download.
    /// Call it before there are ranks, so that none waits for a download.
    pub fn fetch_weights(&self, announce: impl Fn(&str)) -> Result<()> {
        self.snapshot.as_ref().map_or(Ok(()), |snapshot| download::weights(snapshot, &announce))
    }

    /// The weights, to [load](Pretrained::load) once they are [fetched](Self::fetch_weights).
    pub fn weights(&self) -> Pretrained<'static> {
        self.config.pretrained(&self.path)
    }

    /// Fetches the [auxiliary files](Self::auxiliary_files) that are not here yet. An error says what a saved model will lack.
    pub fn fetch_auxiliary_files(&self) -> Result<()> {
        self.snapshot.as_ref().map_or(Ok(()), download::auxiliary_files)
    }

    /// The names and contents of the files that `transformers` needs beside weights of this type: the config, the
    /// tokenizer's files and the chat templates.
    pub fn auxiliary_files(&self, dtype: DType) -> Result<Vec<(String, Vec<u8>)>> {
        let mut files = vec![(DecoderConfig::FILE.into(), self.config.to_json(dtype).into_bytes())];
        let fixed = AUXILIARY_FILES.into_iter().chain([TOKENIZER]).map(String::from);
        for name in fixed.chain(self.templates()?) {
            let path = self.path.join(&name);
            let unreadable = |cause| error!(BadFile, "cannot read {path:?}: {cause}");
            if fs::exists(&path).map_err(unreadable)? {
                let contents = match &*name {
                    SENTENCEPIECE => read_binary(&path).map_err(unreadable)?,
                    _ => read_text(&path, MAX_MIB)?.into_bytes(),
                };
                files.push((name, contents));
            }
        }
        Ok(files)
    }

    /// A new folder that is like this one, but has a model's own weights in this type, to [save](Export::save).
    pub fn export(&self, folder: impl AsRef<Path>, dtype: DType) -> Result<Export> {
        let files = self.auxiliary_files(dtype)?.into_iter();
        Ok(files.fold(Export::new(folder, dtype), |export, (name, contents)| {
            export.file(name, contents)
        }))
    }

    fn templates(&self) -> Result<Vec<String>> {
        let folder = self.path.join(TEMPLATES);
        let mut names = Vec::new();
        if folder.is_dir() {
            let unlisted = |cause| error!(BadFile, "cannot list {folder:?}: {cause}");
            for entry in fs::read_dir(&folder).map_err(unlisted)? {
                names
                    .push(format!("{TEMPLATES}{}", entry.map_err(unlisted)?.file_name().display()));
            }
        }
        names.retain(|name| is_auxiliary(name));
        Ok(names)
    }
}

impl fmt::Debug for ModelFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ModelFolder({:?})", self.path)
    }
}

/// Whether a tuned model inherits the file that has this path in the model's folder.
pub(super) fn is_auxiliary(name: &str) -> bool {
    let is_template = |file: &str| file.ends_with(".jinja") && !file.contains('/');
    AUXILIARY_FILES.contains(&name) || name.strip_prefix(TEMPLATES).is_some_and(is_template)
}

fn read_binary(path: &Path) -> io::Result<Vec<u8>> {
    let file = fs::metadata(path)?;
    if !file.is_file() || file.len() > MAX_MIB << 20 {
        return Err(io::Error::other(format!("it is not a regular file of at most {MAX_MIB} MiB")));
    }
    fs::read(path)
}

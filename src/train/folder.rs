//! A model's folder: its settings, its tokenizer and its weights.

use std::path::Path;
use std::{fmt, fs, io};

use serde_json::Value;

use super::location::Location;
use super::tokenizer::{TokenizerFiles, read_json};
use super::{Tokenizer, download};
use crate::DType;
use crate::checkpoint::{Export, Pretrained};
use crate::data::read_text;
use crate::error::{Result, error};
use crate::model::Units;
use crate::models::DecoderConfig;

pub(super) const TOKENIZER: &str = "tokenizer.json";

/// What a tuned model inherits, if it is there.
pub(super) const AUXILIARY_FILES: [&str; 9] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    GENERATION_CONFIG,
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
    SENTENCEPIECE,
];
/// It also inherits the templates in this folder.
pub(super) const TEMPLATES: &str = "additional_chat_templates/";
const GENERATION_CONFIG: &str = "generation_config.json";
/// The one auxiliary file that is not text.
const SENTENCEPIECE: &str = "tokenizer.model";

/// The largest file beside the weights.
pub(super) const MAX_MIB: u64 = 256;

/// A folder with a model's `config.json`, and usually with its `tokenizer.json` and its weights in safetensors.
pub struct ModelFolder {
    own: Location,
    /// That of the tokenizer and the other auxiliary files, if it is another.
    tokenizer: Option<Location>,
    config: DecoderConfig,
}

impl ModelFolder {
    /// Opens a folder, or else fetches the config and the tokenizer of the model with this id, into the cache that Hugging
    /// Face's own tools use. The path of a `config.json` stands for its folder.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        let own = Location::open(model.as_ref())?;
        let (path, name) = (&own.path, DecoderConfig::FILE);
        if !path.join(name).exists() {
            return Err(error!(BadFile, "{path:?} has no settings: {name} is missing"));
        }
        Ok(Self { config: DecoderConfig::open(path)?, own, tokenizer: None })
    }

    /// The same model with the tokenizer, the chat template and the other [auxiliary files](Self::auxiliary_files) of another
    /// folder or id, whose architecture does not matter.
    pub fn with_tokenizer(self, other: impl AsRef<Path>) -> Result<Self> {
        let other = Location::open(other.as_ref())?;
        TokenizerFiles::read(&other.path)?;
        Ok(Self { tokenizer: Some(other), ..self })
    }

    fn auxiliary(&self) -> &Location {
        self.tokenizer.as_ref().unwrap_or(&self.own)
    }

    /// How other programs find this model: its id, or else its absolute path.
    pub fn name(&self) -> &str {
        &self.own.name
    }

    /// The model's settings.
    pub fn config(&self) -> &DecoderConfig {
        &self.config
    }

    /// Reads the tokenizer, after fetching the files beside `tokenizer.json` that have special tokens and the chat template.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.tokenizer_files()?.build()
    }

    pub(super) fn tokenizer_files(&self) -> Result<TokenizerFiles<'_>> {
        self.auxiliary().fetch(download::tokenizer_files)?;
        TokenizerFiles::read(&self.auxiliary().path)
    }

    /// For a plain text, which can do with `tokenizer.json` alone if the other files cannot be fetched.
    pub(super) fn tokenizer_files_at_hand(&self) -> Result<TokenizerFiles<'_>> {
        let _ = self.auxiliary().fetch(download::tokenizer_files);
        TokenizerFiles::read(&self.auxiliary().path)
    }

    /// The `eos_token_id` of `generation_config.json` and of `config.json`: the tokens with which the model's answers end.
    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        self.auxiliary().fetch(|snapshot| download::files(snapshot, &[GENERATION_CONFIG]))?;
        let mut tokens = Vec::new();
        for path in
            [self.auxiliary().path.join(GENERATION_CONFIG), self.own.path.join(DecoderConfig::FILE)]
        {
            let ids = read_json::<Value>(&path)?.get("eos_token_id").cloned().unwrap_or_default();
            let list = ids.as_array().map_or(std::slice::from_ref(&ids), Vec::as_slice);
            tokens.extend(list.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        Ok(tokens)
    }

    /// Fetches the files of weights that are not here yet, and calls `announce` with the name of each before its download.
    /// Call it before there are ranks, so that none waits for a download.
    pub fn fetch_weights(&self, announce: impl Fn(&str)) -> Result<()> {
        self.own.fetch(|snapshot| download::weights(snapshot, &announce))
    }

    /// The weights, to [load](Pretrained::load) once they are [fetched](Self::fetch_weights).
    pub fn weights(&self) -> Pretrained<'static> {
        self.config.pretrained(&self.own.path)
    }

    /// Has each frozen parameter that is stored in bf16 kept in that type. Before the weights are fetched, the config's `dtype`
    /// stands in for their files.
    pub fn freeze_as_stored(&self, units: &mut Units) -> Result<()> {
        let stored = self.has_weights().then(|| self.weights().describe()).transpose()?;
        let is_bf16 = |name: &str| match &stored {
            Some(stored) => stored.get(name).is_some_and(|(dtype, _)| *dtype == Some(DType::BF16)),
            None => self.config.says_bf16(),
        };
        let narrow =
            units.params().iter().filter(|param| !param.is_trainable() && is_bf16(param.name()));
        for param in Vec::from_iter(narrow.map(|param| param.id())) {
            units.freeze_as(param, DType::BF16);
        }
        Ok(())
    }

    /// Compares the headers of the weights' files with all parameters but adapters, unless those files are yet to be fetched.
    pub fn check_weights(&self, units: &Units) -> Result<()> {
        let Some(mut stored) = self.has_weights().then(|| self.weights().describe()).transpose()?
        else {
            return Ok(());
        };
        let misfit = |name: &str, fault: &str| {
            error!(
                BadFile,
                "the weights in {:?} do not fit its config: {name:?} {fault}", self.own.path
            )
        };
        for param in units.params().iter().filter(|param| !param.name().contains(".lora_")) {
            match stored.remove(param.name()) {
                Some((Some(_), shape)) if shape == param.global_shape() => {}
                Some((Some(_), shape)) => {
                    return Err(misfit(
                        param.name(),
                        &format!("has the shape {shape:?}, and not {:?}", param.global_shape()),
                    ));
                }
                Some((None, _)) => return Err(misfit(param.name(), "is not in f32, bf16 or f16")),
                None => return Err(misfit(param.name(), "is missing")),
            }
        }
        stored.keys().next().map_or(Ok(()), |name| Err(misfit(name, "is extra")))
    }

    fn has_weights(&self) -> bool {
        self.own.snapshot.as_ref().is_none_or(download::has_weights)
    }

    /// Fetches the [auxiliary files](Self::auxiliary_files) that are not here yet. An error says what a saved model will lack.
    pub fn fetch_auxiliary_files(&self) -> Result<()> {
        self.auxiliary().fetch(download::auxiliary_files)
    }

    /// The names and contents of the files that `transformers` needs beside weights of this type: the config, the
    /// tokenizer's files and the chat templates.
    pub fn auxiliary_files(&self, dtype: DType) -> Result<Vec<(String, Vec<u8>)>> {
        let mut files = vec![(DecoderConfig::FILE.into(), self.config.to_json(dtype).into_bytes())];
        let fixed = AUXILIARY_FILES.into_iter().chain([TOKENIZER]).map(String::from);
        for name in fixed.chain(self.templates()?) {
            let path = self.auxiliary().path.join(&name);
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
        let folder = self.auxiliary().path.join(TEMPLATES);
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
        write!(f, "ModelFolder({:?})", self.own.path)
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

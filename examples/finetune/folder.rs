//! A model's folder: its settings, its tokenizer and its weights.

use std::fs;
use std::path::{Path, PathBuf};

use devicemesh::checkpoint::Pretrained;
use devicemesh::{DType, DataParallel};
use tokenizers::Tokenizer;

use crate::config::{Config, Object};
use crate::{Outcome, hub, text};

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";

/// What a tuned model inherits, if it is there.
pub const OPTIONAL: [&str; 4] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
];

const MAX_MIB: u64 = 256;

pub struct Folder {
    path: PathBuf,
    json: Object,
    pub config: Config,
}

impl Folder {
    /// Fetches the model first, unless `model` is a folder.
    pub fn open(model: &Path) -> Outcome<Self> {
        let path = if model.is_dir() { model.into() } else { hub::fetch(model)? };
        for (name, what) in [(CONFIG, "settings"), (TOKENIZER, "tokenizer")] {
            if !path.join(name).exists() {
                Err(format!("{path:?} has no {what}: {name} is missing"))?;
            }
        }
        let (config, json) = parse(&path.join(CONFIG), |text| {
            let json = serde_json::from_str(text)?;
            Ok((Config::new(&json)?, json))
        })?;
        Ok(Self { path, json, config })
    }

    /// It takes a text whole, whatever its file says about truncating and padding.
    pub fn tokenizer(&self) -> Outcome<Tokenizer> {
        parse(&self.path.join(TOKENIZER), |text| {
            let mut tokenizer = Tokenizer::from_bytes(text).map_err(|cause| cause.to_string())?;
            tokenizer
                .with_padding(None)
                .with_truncation(None)
                .map_err(|cause| cause.to_string())?;
            Ok(tokenizer)
        })
    }

    pub fn load_weights(&self, model: &dyn DataParallel) -> Outcome {
        // Early Llamas have their rotary frequencies among their weights.
        let mut weights = Pretrained::new(&self.path)
            .rename(|name| (!name.ends_with("rotary_emb.inv_freq")).then(|| name.into()));
        if self.config.tied {
            weights = weights.tie("lm_head.weight", "model.embed_tokens.weight");
        }
        Ok(weights.load(model).map(drop)?)
    }

    /// The files that `transformers` needs beside weights of this type.
    pub fn companions(&self, dtype: DType) -> Outcome<Vec<(&'static str, Vec<u8>)>> {
        let mut json = self.json.clone();
        for spelling in ["dtype", "torch_dtype"] {
            let name = if dtype == DType::BF16 { "bfloat16" } else { "float32" };
            json.insert(spelling.into(), name.into());
        }
        let mut files = vec![(CONFIG, serde_json::to_vec_pretty(&json)?)];
        for name in OPTIONAL.into_iter().chain([TOKENIZER]) {
            let path = self.path.join(name);
            if fs::exists(&path)? {
                files.push((name, parse(&path, |text| Ok(text.into()))?));
            }
        }
        Ok(files)
    }
}

fn parse<T>(path: &Path, parse: impl FnOnce(&str) -> Outcome<T>) -> Outcome<T> {
    let parsed = text::read(path, MAX_MIB).and_then(|text| parse(&text));
    Ok(parsed.map_err(|cause| format!("cannot use {path:?}: {cause}"))?)
}

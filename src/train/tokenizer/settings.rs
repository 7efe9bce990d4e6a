//! What the files beside `tokenizer.json` say: special tokens, further tokens, and the chat template.

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::data::read_text;
use crate::error::{Result, error};
use crate::models::DecoderConfig;
use crate::train::folder::MAX_MIB;

pub(super) const CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
const TEMPLATE: &str = "chat_template.jinja";

/// The files that [`Settings`] come from. A model may lack any of them.
pub(in crate::train) const FILES: [&str; 4] = [CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE];

#[derive(Serialize)]
pub(super) struct Settings {
    /// Such as `eos_token`. A chat template has them as variables.
    pub named: BTreeMap<String, AddedToken>,
    /// The special tokens that have no name.
    pub unnamed: Vec<AddedToken>,
    /// Tokens that are not made of merges, by their ids.
    pub added: BTreeMap<u32, AddedToken>,
    /// What `transformers` puts in the place of the file's normalizer and pre-tokenizer.
    pub splitting: Option<Splitting>,
    pub split_special_tokens: bool,
    pub template: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
pub(super) enum Splitting {
    /// Llama 2's, with a space in front of a text.
    SentencePiece(LeadingSpace),
    /// GPT-2's. SmolLM2 names that class, though its file also splits digits off.
    Bytes { leading_space: bool },
}

#[derive(Clone, Copy, Serialize)]
pub(super) enum LeadingSpace {
    Never,
    AtStart,
    /// And after each special token, which `legacy: true` asks for.
    Always,
}

impl Settings {
    /// Reads them with the precedence that `transformers` gives them.
    pub fn read(folder: &Path) -> Result<Self> {
        let mut config: Map<String, Value> = read_json(&folder.join(CONFIG))?;
        let path = folder.join(CONFIG);
        let unusable = |name: &str| error!(BadFile, "cannot use {path:?}: {name} is malformed");

        let mut added = BTreeMap::new();
        if let Some(listed) = config.get("added_tokens_decoder") {
            for (id, entry) in listed.as_object().into_iter().flatten() {
                let entry = id.parse().ok().zip(token(entry, false));
                added.extend([entry.ok_or_else(|| unusable("added_tokens_decoder"))?]);
            }
        } else {
            config.extend(read_json::<Map<_, _>>(&folder.join(SPECIAL_TOKENS))?);
            let ids: BTreeMap<String, u32> = read_json(&folder.join(ADDED_TOKENS))?;
            added.extend(ids.into_iter().map(|(text, id)| (id, AddedToken::from(text, false))));
        }

        let mut named = BTreeMap::new();
        let mut unnamed = Vec::new();
        for (name, value) in &config {
            match (&**name, value) {
                ("additional_special_tokens" | "extra_special_tokens", Value::Array(list)) => {
                    unnamed.extend(list.iter().filter_map(|entry| token(entry, true)));
                }
                ("extra_special_tokens", Value::Object(map)) => named.extend(
                    map.iter().filter_map(|(name, it)| Some((name.clone(), token(it, true)?))),
                ),
                _ if name.ends_with("_token") => {
                    named.extend(token(value, true).map(|token| (name.clone(), token)));
                }
                _ => {}
            }
        }

        let flag = |name| config.get(name).and_then(Value::as_bool);
        let class = config.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
        let leading_space = match (flag("add_prefix_space"), flag("legacy")) {
            (Some(false), _) => LeadingSpace::Never,
            (_, Some(true)) => LeadingSpace::Always,
            _ => LeadingSpace::AtStart,
        };
        // For the other types of model, `transformers` does not heed the class.
        let is_llama =
            read_json::<Value>(&folder.join(DecoderConfig::FILE))?["model_type"] == "llama";
        let splitting = match class.trim_end_matches("Fast") {
            "LlamaTokenizer" if is_llama => Some(Splitting::SentencePiece(leading_space)),
            "GPT2Tokenizer" if is_llama => {
                Some(Splitting::Bytes { leading_space: flag("add_prefix_space") == Some(true) })
            }
            _ => None,
        };
        let template = match (folder.join(TEMPLATE), config.get("chat_template")) {
            (file, _) if file.exists() => Some(read_text(file, MAX_MIB)?),
            (_, Some(Value::Array(templates))) => {
                let default = templates.iter().find(|entry| entry["name"] == "default");
                default.and_then(|entry| entry["template"].as_str()).map(String::from)
            }
            (_, template) => template.and_then(Value::as_str).map(String::from),
        };
        Ok(Self {
            named,
            unnamed,
            added,
            splitting,
            split_special_tokens: flag("split_special_tokens") == Some(true),
            template,
        })
    }

    /// In the order in which `transformers` gives ids to those that `tokenizer.json` lacks.
    pub fn special_tokens(&self) -> impl Iterator<Item = &AddedToken> {
        const USUAL: [&str; 7] = [
            "bos_token",
            "eos_token",
            "unk_token",
            "sep_token",
            "pad_token",
            "cls_token",
            "mask_token",
        ];
        let others = self.named.iter().filter(|(name, _)| !USUAL.contains(&name.as_str()));
        let usual = USUAL.into_iter().filter_map(|name| self.named.get(name));
        usual.chain(others.map(|(_, token)| token)).chain(&self.unnamed)
    }
}

/// A token that is given as its text, or as an object with its options.
fn token(entry: &Value, is_special: bool) -> Option<AddedToken> {
    let text =
        String::deserialize(entry).or_else(|_| String::deserialize(&entry["content"])).ok()?;
    let flag = |name| entry[name].as_bool();
    let is_special = is_special || flag("special") == Some(true);
    let token = AddedToken::from(text, is_special)
        .single_word(flag("single_word") == Some(true))
        .lstrip(flag("lstrip") == Some(true))
        .rstrip(flag("rstrip") == Some(true))
        .normalized(flag("normalized").unwrap_or(!is_special));
    (!token.content.is_empty()).then_some(token)
}

/// A file that is not there counts as empty.
pub(in crate::train) fn read_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if !path.exists() {
        return Ok(T::default());
    }
    serde_json::from_str(&read_text(path, MAX_MIB)?)
        .map_err(|cause| error!(BadFile, "cannot use {path:?}: {cause}"))
}

//! A model's `config.json`, and the files of weights that go with it.

use std::path::Path;

use super::Architecture;
use super::settings::{Object, Settings};
use crate::checkpoint::{Export, Pretrained};
use crate::data::read_text;
use crate::device::DType;
use crate::error::{Result, error};

/// Real files have a few KiB.
const MOST_MIB: u64 = 256;

/// A `config.json`, as `transformers` 4 or 5 spells it. A setting that the [decoder](super::Decoder) does not implement
/// is refused by name.
#[derive(Clone, Debug)]
pub struct DecoderConfig {
    architecture: Architecture,
    json: Object,
}

impl DecoderConfig {
    /// The name of the file in a model's folder.
    pub const FILE: &str = "config.json";

    /// Reads the [file](Self::FILE) in a model's folder.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(Self::FILE);
        Self::from_json(&read_text(&path, MOST_MIB)?)
            .map_err(|cause| error!(BadFile, "cannot use {path:?}: {cause}"))
    }

    /// Reads the text of such a file.
    pub fn from_json(text: &str) -> Result<Self> {
        let json = serde_json::from_str(text).map_err(|cause| error!(Invalid, "{cause}"))?;
        Ok(Self { architecture: Architecture::read(Settings(&json))?, json })
    }

    /// What the settings mean.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// Whether the file says that the weights are stored in bf16.
    #[cfg(feature = "train")]
    pub(crate) fn says_bf16(&self) -> bool {
        ["dtype", "torch_dtype"]
            .iter()
            .any(|name| self.json.get(*name).is_some_and(|it| it == "bfloat16"))
    }

    /// The file that goes beside weights of this type, with all the fields that this config was read from.
    pub fn to_json(&self, dtype: DType) -> String {
        let name = match dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        };
        let mut json = self.json.clone();
        json.extend(["dtype", "torch_dtype"].map(|spelling| (spelling.into(), name.into())));
        format!("{:#}", serde_json::Value::Object(json))
    }

    /// The weights in a model's folder, to [load](Pretrained::load). A model that loads none starts from scratch.
    pub fn pretrained(&self, folder: impl AsRef<Path>) -> Pretrained<'static> {
        // Early Llamas have their rotary frequencies among their weights.
        let weights = Pretrained::new(folder)
            .rename(|name| (!name.ends_with("rotary_emb.inv_freq")).then(|| name.into()));
        if self.architecture.tied {
            weights.tie("lm_head.weight", "model.embed_tokens.weight")
        } else {
            weights
        }
    }

    /// A folder with the weights and this config, which `transformers` loads, to [save](Export::save).
    pub fn export(&self, folder: impl AsRef<Path>, dtype: DType) -> Export {
        Export::new(folder, dtype).file(Self::FILE, self.to_json(dtype))
    }
}

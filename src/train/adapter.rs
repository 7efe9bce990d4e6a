//! LoRA adapters in PEFT's folders.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::ModelFolder;
use crate::checkpoint::{Export, Pretrained};
use crate::data::read_text;
use crate::error::{Result, ensure, error};
use crate::models::{DecoderConfig, Lora, Object, Settings};
use crate::{DType, DataParallel};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT puts before the name of each tensor.
const PREFIX: &str = "base_model.model.";
/// Real configs have a few KiB.
const MAX_MIB: u64 = 16;

/// The settings that narrow the targets down. The weights show their outcome.
const NARROWING: [&str; 3] = ["exclude_modules", "layers_to_transform", "layers_pattern"];
/// The other settings that are read, and those that do not affect an adapter that exists.
const KNOWN: [&str; 17] = [
    "peft_type",
    "task_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "target_modules",
    "bias",
    "init_lora_weights",
    "eva_config",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "auto_mapping",
    "peft_version",
    "megatron_core",
    "qalora_group_size",
];
/// The other ways to initialise an adapter also change its base.
const PLAIN_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// A [`Lora`] as PEFT stores it: a new one, or one from a folder that has its weights.
#[derive(Clone, Debug)]
pub struct Adapter {
    lora: Lora,
    config: Object,
    weights: Option<PathBuf>,
}

impl Adapter {
    /// An adapter that starts from nothing.
    pub fn new(lora: Lora) -> Self {
        // PEFT knows this target only on its own.
        let has_all = lora.targets.iter().any(|target| target == Lora::ALL_LINEAR);
        let targets = if has_all { json!(Lora::ALL_LINEAR) } else { json!(lora.targets) };
        // PEFT's own files have an integer here where they can.
        let alpha =
            if lora.alpha.fract() == 0.0 { json!(lora.alpha as i64) } else { json!(lora.alpha) };
        let settings = [
            ("peft_type", json!("LORA")),
            ("task_type", json!("CAUSAL_LM")),
            ("bias", json!("none")),
            ("r", json!(lora.rank)),
            ("lora_alpha", alpha),
            ("target_modules", targets),
        ];
        Self {
            lora,
            config: settings.map(|(name, value)| (name.into(), value)).into_iter().collect(),
            weights: None,
        }
    }

    /// Reads the config in a folder of PEFT's. A setting that is in use and not implemented is refused by name.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let [path, weights] = [CONFIG, WEIGHTS].map(|name| folder.as_ref().join(name));
        let text = read_text(&path, MAX_MIB)?;
        let shapes = Pretrained::new(&weights).shapes()?;
        let module =
            |name: &String| Some(name.strip_prefix(PREFIX)?.split_once(".lora_")?.0.to_owned());
        let adapted = BTreeSet::from_iter(shapes.keys().filter_map(module));
        let read = || {
            let config = serde_json::from_str(&text).map_err(|cause| error!(Invalid, "{cause}"))?;
            let lora = lora_of(Settings(&config), adapted)?;
            for (name, shape) in shapes.iter().filter(|(name, _)| name.ends_with("lora_A.weight")) {
                ensure!(
                    shape.first() == Some(&lora.rank),
                    "r is {}, and {WEIGHTS} has {name:?} of shape {shape:?}",
                    lora.rank
                );
            }
            Ok(Self { lora, config, weights: Some(weights) })
        };
        read().map_err(|cause: crate::Error| error!(BadFile, "cannot use {path:?}: {cause}"))
    }

    /// The same adapter, with another probability of dropout.
    #[must_use]
    pub fn with_dropout(mut self, dropout: f64) -> Self {
        self.lora.dropout = dropout;
        self
    }

    /// What to pass to [`Decoder::with_lora`](crate::models::Decoder::with_lora).
    pub fn lora(&self) -> &Lora {
        &self.lora
    }

    /// Loads the frozen weights of a model that has this adapter from `base`, and the adapter's own if it has some.
    pub fn load(&self, model: &dyn DataParallel, base: &ModelFolder) -> Result<()> {
        let units = model.units();
        let is_adapter = |name: &String| {
            units.find(name).and_then(|id| units.param(id)).is_ok_and(|it| it.is_trainable())
        };
        let missing = base.weights().allow_missing().load(model)?.missing;
        if let Some(name) = missing.iter().find(|name| !is_adapter(name)) {
            return Err(error!(BadFile, "the weights of {:?} lack {name:?}", base.name()));
        }
        let Some(path) = &self.weights else { return Ok(()) };
        let weights = Pretrained::new(path)
            .rename(|name| Some(name.strip_prefix(PREFIX).unwrap_or(name).into()));
        match weights.allow_missing().load(model)?.missing.into_iter().find(is_adapter) {
            Some(name) => {
                Err(error!(BadFile, "{path:?} lacks {name:?}, which its {CONFIG} calls for"))
            }
            None => Ok(()),
        }
    }

    /// A new folder that PEFT loads, with a model's adapters and the tokenizer of `base`, to [save](Export::save).
    pub fn export(
        &self,
        folder: impl AsRef<Path>,
        base: &ModelFolder,
        dtype: DType,
    ) -> Result<Export> {
        let mut config = self.config.clone();
        config.insert("base_model_name_or_path".into(), base.name().into());
        config.insert("lora_dropout".into(), self.lora.dropout.into());
        config.insert("inference_mode".into(), true.into());
        config.remove("revision");
        let export = Export::new(folder, dtype)
            .rename(|name| name.contains(".lora_").then(|| format!("{PREFIX}{name}")))
            .single_file(WEIGHTS)
            .file(CONFIG, format!("{:#}", Value::Object(config)));
        // With a config.json, `transformers` would take the folder for a whole model.
        let files = base
            .auxiliary_files(dtype)?
            .into_iter()
            .filter(|(name, _)| name != DecoderConfig::FILE);
        Ok(files.fold(export, |export, (name, contents)| export.file(name, contents)))
    }
}

/// `adapted` has the modules for which there are weights.
fn lora_of(file: Settings<'_>, adapted: BTreeSet<String>) -> Result<Lora> {
    file.only("peft_type", "LORA")?;
    file.only("task_type", "CAUSAL_LM")?;
    file.only("bias", "none")?;
    let is_narrowing = |name: &str| NARROWING.contains(&name);
    let in_use = Vec::from_iter(file.0.iter().filter(|(_, value)| is_in_use(value)));
    for &(name, value) in &in_use {
        let changes_base = name == "init_lora_weights"
            && value.as_str().is_some_and(|it| !PLAIN_INITS.contains(&it));
        ensure!(
            (KNOWN.contains(&&**name) || is_narrowing(name)) && !changes_base,
            "{name} {value} is not implemented"
        );
    }

    let mut lora = Lora::new(file.count("r", 8, Lora::MAX_RANK)?);
    lora.alpha = file.get("lora_alpha")?.unwrap_or(lora.alpha);
    lora.dropout = file.get("lora_dropout")?.unwrap_or(lora.dropout);
    if file.flag("use_rslora", false)? {
        lora.alpha *= (lora.rank as f64).sqrt();
    }
    // A text is a regular expression.
    let pattern = file.0.get("target_modules").and_then(Value::as_str);
    if pattern.is_some_and(|it| it != Lora::ALL_LINEAR)
        || in_use.iter().any(|(name, _)| is_narrowing(name))
    {
        lora.targets = adapted.into_iter().collect();
    } else if pattern.is_some() {
        lora.targets = vec![Lora::ALL_LINEAR.into()];
    } else if let Some(mut targets) = file.get::<Vec<String>>("target_modules")? {
        // PEFT lets a list have names that only other architectures use.
        targets.retain(|target| {
            Lora::LINEARS.contains(&&**target) || adapted.iter().any(|it| Lora::names(target, it))
        });
        lora.targets = targets;
    }
    Ok(lora)
}

fn is_in_use(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(list) => !list.is_empty(),
        Value::Object(map) => !map.is_empty(),
        _ => true,
    }
}

//! What a `config.json` means, for each type of model. Defaults are those of the config classes of `transformers`.

use serde_json::Value;

use super::rope;
use super::settings::Settings;
use crate::error::{Result, ensure, error};
use crate::nn::Attention;

const MOST_LAYERS: usize = 1024;
const MOST_SIZE: usize = 1 << 24;

/// The sizes and options of a decoder, whichever type of model it is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Architecture {
    /// The number of different tokens.
    pub vocabulary: usize,
    /// The values of a token between two layers.
    pub width: usize,
    /// The values of a token inside an MLP.
    pub mlp_width: usize,
    /// The heads of the queries.
    pub heads: usize,
    /// The heads of the keys and of the values.
    pub key_heads: usize,
    /// The values in a head.
    pub head_width: usize,
    /// The longest sequence that the model is meant for.
    pub positions: usize,
    /// How each layer attends.
    pub layers: Vec<LayerKind>,
    /// The frequencies of the [rotary embedding](crate::nn::Rotary).
    pub frequencies: Vec<f32>,
    /// What the norms add to a mean square.
    pub eps: f32,
    /// Whether the head's weight is the embedding's.
    pub tied: bool,
    /// Whether the queries, keys and values have biases.
    pub qkv_bias: bool,
    /// Whether the projection of attention's output has a bias.
    pub output_bias: bool,
    /// Whether the MLP's layers have biases.
    pub mlp_bias: bool,
    /// Whether each head of the queries and of the keys is normalised.
    pub qk_norm: bool,
    /// The token whose row of the embedding gets no gradient from being looked up.
    pub padding: Option<u32>,
    /// The standard deviation of the matrices of a model that starts from scratch.
    pub init_std: f32,
}

/// What may differ between the layers of one model.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerKind {
    /// The attention, with its window if it has one.
    pub attention: Attention,
    /// Whether queries and keys get the rotary embedding.
    pub rotates: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    SmolLm3,
}

/// Each family's `model_type`, and its class in `transformers`.
const FAMILIES: [(Family, &str, &str); 5] = [
    (Family::Llama, "llama", "LlamaForCausalLM"),
    (Family::Mistral, "mistral", "MistralForCausalLM"),
    (Family::Qwen2, "qwen2", "Qwen2ForCausalLM"),
    (Family::Qwen3, "qwen3", "Qwen3ForCausalLM"),
    (Family::SmolLm3, "smollm3", "SmolLM3ForCausalLM"),
];

/// What a file means by leaving a field out.
struct Defaults {
    vocabulary: usize,
    width: usize,
    mlp_width: usize,
    layers: usize,
    heads: usize,
    /// With none, as many as the heads.
    key_heads: Option<usize>,
    /// With none, the width over the heads.
    head_width: Option<usize>,
    positions: usize,
    rope_base: f32,
    tied: bool,
    padding: Option<i64>,
}

impl Family {
    fn of(file: Settings<'_>) -> Result<Self> {
        let name = file
            .get::<String>("model_type")?
            .ok_or_else(|| error!(Invalid, "it has no model_type"))?;
        let Some(&(family, _, class)) = FAMILIES.iter().find(|(_, known, _)| *known == name) else {
            let known = FAMILIES.map(|(_, known, _)| known).join(", ");
            return Err(error!(
                Invalid,
                "model_type {name:?} is not implemented; these are: {known}"
            ));
        };
        // The first Llamas say "LLaMAForCausalLM".
        let classes = file.get::<Vec<String>>("architectures")?.unwrap_or_default();
        let is_ours = classes.iter().all(|found| found.eq_ignore_ascii_case(class));
        ensure!(is_ours, "architectures {classes:?} is not implemented; [{class:?}] is");
        Ok(family)
    }

    fn defaults(self) -> Defaults {
        let llama = Defaults {
            vocabulary: 32_000,
            width: 4096,
            mlp_width: 11_008,
            layers: 32,
            heads: 32,
            key_heads: None,
            head_width: None,
            positions: 2048,
            rope_base: 1e4,
            tied: false,
            padding: None,
        };
        let qwen = Defaults {
            vocabulary: 151_936,
            mlp_width: 22_016,
            key_heads: Some(32),
            positions: 32_768,
            ..llama
        };
        match self {
            Self::Llama => llama,
            Self::Mistral => {
                Defaults { mlp_width: 14_336, key_heads: Some(8), positions: 131_072, ..llama }
            }
            Self::Qwen2 => qwen,
            Self::Qwen3 => Defaults { head_width: Some(128), ..qwen },
            Self::SmolLm3 => Defaults {
                vocabulary: 128_256,
                width: 2048,
                layers: 36,
                heads: 16,
                key_heads: Some(4),
                positions: 32_768,
                rope_base: 2e6,
                tied: true,
                padding: Some(128_004),
                ..llama
            },
        }
    }

    /// Each layer's sliding window.
    fn windows(self, file: Settings<'_>, layers: usize) -> Result<Vec<Option<usize>>> {
        let window = || {
            let window = file.nullable("sliding_window", Some(4096))?;
            ensure!(window != Some(0), "sliding_window must be at least 1, or null");
            Ok(window)
        };
        let (window, first_sliding) = match self {
            Self::Llama => file.only("sliding_window", Value::Null).map(|()| (None, 0))?,
            Self::SmolLm3 => file.only("use_sliding_window", false).map(|()| (None, 0))?,
            Self::Mistral => (window()?, 0),
            Self::Qwen2 | Self::Qwen3 => {
                let window = if file.flag("use_sliding_window", false)? { window()? } else { None };
                (window, file.get("max_window_layers")?.unwrap_or(28))
            }
        };
        let Some(types) = file.for_each_layer::<String>("layer_types", layers)? else {
            return Ok((0..layers)
                .map(|layer| window.filter(|_| layer >= first_sliding))
                .collect());
        };
        let window_of = |layer_type: &String| match (&**layer_type, window) {
            ("full_attention", _) => Ok(None),
            ("sliding_attention", Some(_)) => Ok(window),
            ("sliding_attention", None) => Err(error!(
                Invalid,
                "layer_types has sliding_attention, but no sliding_window is in use"
            )),
            (other, _) => Err(error!(Invalid, "{other:?} in layer_types is not implemented")),
        };
        types[..layers].iter().map(window_of).collect()
    }

    /// Whether each layer has the rotary embedding.
    fn rotations(self, file: Settings<'_>, layers: usize) -> Result<Vec<bool>> {
        if self != Self::SmolLm3 {
            return Ok(vec![true; layers]);
        }
        let interval = file.count("no_rope_layer_interval", 4, MOST_SIZE)?;
        // Despite its name, this list has 1 for a layer that has the embedding.
        Ok(match file.for_each_layer::<u8>("no_rope_layers", layers)? {
            Some(list) => list[..layers].iter().map(|&entry| entry != 0).collect(),
            None => (1..=layers).map(|number| !number.is_multiple_of(interval)).collect(),
        })
    }
}

impl Architecture {
    pub(super) fn read(file: Settings<'_>) -> Result<Self> {
        let family = Family::of(file)?;
        file.only("hidden_act", "silu")?;
        file.only("attention_dropout", 0)?;
        file.only("is_causal", true)?;
        file.only("use_mrope", false)?;
        for name in ["quantization_config", "auto_map"] {
            file.only(name, Value::Null)?;
        }

        let (default, size) =
            (family.defaults(), |name, default| file.count(name, default, MOST_SIZE));
        let (width, heads) =
            (size("hidden_size", default.width)?, size("num_attention_heads", default.heads)?);
        let key_heads = file.nullable("num_key_value_heads", default.key_heads)?.unwrap_or(heads);
        ensure!(
            heads.is_multiple_of(key_heads),
            "num_key_value_heads {key_heads} does not divide the {heads} heads"
        );
        let head_width = size("head_dim", default.head_width.unwrap_or(width / heads))?;
        ensure!(
            head_width.is_multiple_of(2),
            "head_dim {head_width} is odd, and the rotary embedding takes pairs"
        );
        let (vocabulary, positions) = (
            size("vocab_size", default.vocabulary)?,
            size("max_position_embeddings", default.positions)?,
        );

        let count = file.count("num_hidden_layers", default.layers, MOST_LAYERS)?;
        let causal = Attention::causal(heads, key_heads, head_width);
        let kind = |(window, rotates): (Option<usize>, bool)| LayerKind {
            attention: window.map_or(causal, |window| causal.with_window(window)),
            rotates,
        };
        let layers =
            family.windows(file, count)?.into_iter().zip(family.rotations(file, count)?).map(kind);

        // `transformers` ignores the switches that a family does not have.
        let has_switches = matches!(family, Family::Llama | Family::SmolLm3);
        let attention_bias =
            (has_switches || family == Family::Qwen3) && file.flag("attention_bias", false)?;
        let init_std = file.get("initializer_range")?.unwrap_or(0.02_f32);
        ensure!(
            init_std >= 0.0 && init_std.is_finite(),
            "initializer_range must be at least 0, not {init_std}"
        );
        Ok(Self {
            vocabulary,
            width,
            mlp_width: size("intermediate_size", default.mlp_width)?,
            heads,
            key_heads,
            head_width,
            positions,
            layers: layers.collect(),
            frequencies: rope::frequencies(file, head_width, positions, default.rope_base)?,
            eps: file.positive("rms_norm_eps", Some(1e-6))?,
            tied: file.flag("tie_word_embeddings", default.tied)?,
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: has_switches && file.flag("mlp_bias", false)?,
            qk_norm: family == Family::Qwen3,
            padding: padding(file.nullable("pad_token_id", default.padding)?, vocabulary)?,
            init_std,
        })
    }
}

fn padding(id: Option<i64>, vocabulary: usize) -> Result<Option<u32>> {
    // A negative one counts from the end, as in Python.
    let id = id.map(|id| if id < 0 { id + vocabulary as i64 } else { id });
    ensure!(
        id.is_none_or(|id| id < vocabulary as i64),
        "pad_token_id is beyond the {vocabulary} tokens"
    );
    Ok(id.and_then(|id| id.try_into().ok()))
}

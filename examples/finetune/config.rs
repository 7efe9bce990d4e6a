//! A model's `config.json`, as `transformers` 4 or 5 spells it. Defaults are those of its `LlamaConfig`.

use std::f32::consts::TAU;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

pub type Object = Map<String, Value>;

#[derive(Clone, Copy, PartialEq)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub positions: usize,
    pub eps: f64,
    pub tied: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    /// The token whose row of the embedding gets no gradient from being looked up.
    pub padding: Option<u32>,
    theta: f32,
    stretch: Option<Stretch>,
}

/// Llama 3 slows the rotations that are too slow to repeat within its first context.
#[derive(Clone, Copy, PartialEq)]
struct Stretch {
    factor: f32,
    /// In turns per `context`: below `low` they are slowed fully, and above `high` not at all.
    low: f32,
    high: f32,
    context: f32,
}

impl Config {
    pub fn new(json: &Object) -> Result<Self, String> {
        let file = Settings(json);
        file.get::<String>("model_type")?.ok_or("it has no model_type")?;
        file.only("model_type", json!("llama"))?;
        file.only("architectures", json!(["LlamaForCausalLM"]))?;
        file.only("hidden_act", json!("silu"))?;
        file.only("attention_dropout", json!(0))?;
        file.only("is_causal", json!(true))?;
        file.only("rope_interleaved", json!(false))?;
        file.only("partial_rotary_factor", json!(1))?;
        for name in ["sliding_window", "quantization_config", "auto_map"] {
            file.only(name, Value::Null)?;
        }

        let rope = file.get::<Object>("rope_scaling")?.filter(|rope| !rope.is_empty());
        let mut rope = rope.or(file.get("rope_parameters")?).unwrap_or_default();
        let context = "original_max_position_embeddings";
        rope.extend(file.get(context)?.map(|outer| (context.into(), outer)));
        let rope = Settings(&rope);
        rope.only("partial_rotary_factor", json!(1))?;
        let stretch = match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() {
            None | Some("default") => None,
            Some("llama3") => Some(Stretch {
                factor: rope.positive("factor", None)?,
                low: rope.positive("low_freq_factor", None)?,
                high: rope.positive("high_freq_factor", None)?,
                context: rope.positive(context, None)?,
            }),
            Some(other) => Err(format!(
                "rope_type {other:?} is not implemented; \"default\" and \"llama3\" are"
            ))?,
        };

        let size = |name, default| file.count(name, default, 1 << 24);
        let (width, heads) = (size("hidden_size", 4096)?, size("num_attention_heads", 32)?);
        let (key_heads, head_width) =
            (size("num_key_value_heads", heads)?, size("head_dim", width / heads)?);
        if heads % key_heads != 0 {
            Err(format!("num_key_value_heads {key_heads} does not divide the {heads} heads"))?;
        }
        if head_width % 2 != 0 {
            Err(format!("head_dim {head_width} is odd, and the rotary embedding takes pairs"))?;
        }
        let vocabulary = size("vocab_size", 32_000)?;
        // A negative one counts from the end, as in Python.
        let padding =
            file.get::<i64>("pad_token_id")?.map(|id| id + i64::from(id < 0) * vocabulary as i64);
        if padding.is_some_and(|id| id >= vocabulary as i64) {
            Err(format!("pad_token_id is beyond the {vocabulary} tokens"))?;
        }
        Ok(Self {
            vocabulary,
            width,
            mlp_width: size("intermediate_size", 11_008)?,
            layers: file.count("num_hidden_layers", 32, 1024)?,
            heads,
            key_heads,
            head_width,
            positions: size("max_position_embeddings", 2048)?,
            eps: file.positive("rms_norm_eps", Some(1e-6))?.into(),
            tied: file.get("tie_word_embeddings")?.unwrap_or(false),
            attention_bias: file.get("attention_bias")?.unwrap_or(false),
            mlp_bias: file.get("mlp_bias")?.unwrap_or(false),
            padding: padding.and_then(|id| id.try_into().ok()),
            theta: rope.positive("rope_theta", Some(file.positive("rope_theta", Some(1e4))?))?,
            stretch,
        })
    }

    /// The angle by which each pair of a head's elements turns from one position to the next.
    pub fn frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.head_width).step_by(2).map(|index| {
            let frequency = self.theta.powf(index as f32 / self.head_width as f32).recip();
            self.stretch.map_or(frequency, |Stretch { factor, low, high, context }| {
                let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            })
        })
    }
}

/// One that is null counts as absent.
struct Settings<'a>(&'a Object);

impl Settings<'_> {
    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, String> {
        serde_json::from_value(self.0.get(name).cloned().unwrap_or_default())
            .map_err(|cause| format!("{name} has an {cause}"))
    }

    fn only(&self, name: &str, implemented: Value) -> Result<(), String> {
        let is_same = |found: &Value| {
            *found == implemented || found.is_number() && found.as_f64() == implemented.as_f64()
        };
        match self.get(name)?.filter(|found| !is_same(found)) {
            Some(found) => Err(format!("{name} {found} is not implemented; {implemented} is")),
            None => Ok(()),
        }
    }

    fn count(&self, name: &str, default: usize, most: usize) -> Result<usize, String> {
        let count = self.get(name)?.unwrap_or(default);
        let fits = (1..=most).contains(&count);
        fits.then_some(count).ok_or(format!("{name} must be from 1 to {most}, not {count}"))
    }

    fn positive(&self, name: &str, default: Option<f32>) -> Result<f32, String> {
        let value = self.get(name)?.or(default).filter(|&value| value > 0.0);
        value.ok_or(format!("{name} must be a positive number"))
    }
}

//! The decoder, on the device under test.

mod batches;
mod config;
mod costs;
mod recorded;

use devicemesh::models::{Decoder, DecoderConfig};
use devicemesh::{DeviceMesh, Result};

use crate::common::llama::{expected, recorded};
use crate::training::support::Strategy;

/// A recorded model with its weights.
fn load<S: Strategy>(mesh: &DeviceMesh, strategy: S, name: &str) -> Result<(Decoder, S::Model)> {
    let config = DecoderConfig::open(recorded(name))?;
    let (decoder, units) = Decoder::new(mesh, &config)?;
    let model = strategy.with_count().build(mesh, units)?;
    config.pretrained(recorded(name)).load(&model)?;
    Ok((decoder, model))
}

/// The start of the recorded text.
fn tokens() -> Vec<u32> {
    expected("/tokens")
}

/// A Llama of two layers with no weights, whose tokens are bytes.
fn small(width: usize) -> Result<DecoderConfig> {
    DecoderConfig::from_json(&format!(
        r#"{{"model_type": "llama", "vocab_size": 256, "hidden_size": {width}, "intermediate_size": {},
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": true}}"#,
        3 * width
    ))
}

/// The examples' story, as the tokens of [`small`].
fn story() -> Vec<u32> {
    include_bytes!("../../examples/language/story.txt").iter().map(|&byte| byte.into()).collect()
}

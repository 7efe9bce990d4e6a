//! The frequencies of the rotary embedding, as `transformers` 4 or 5 spells their settings.

use std::f32::consts::TAU;

use serde_json::Value;

use super::settings::{Object, Settings};
use crate::error::{Result, ensure, error};
use crate::nn::Rotary;

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// `positions` is the model's longest sequence.
pub(super) fn frequencies(
    file: Settings<'_>,
    head_width: usize,
    positions: usize,
    default_base: f32,
) -> Result<Vec<f32>> {
    let rope = file.get::<Object>("rope_scaling")?.filter(|rope| !rope.is_empty());
    let rope = rope.or(file.get("rope_parameters")?).unwrap_or_default();
    let rope = Settings(&rope);
    file.only("rope_interleaved", false)?;
    file.only("partial_rotary_factor", 1)?;
    rope.only("partial_rotary_factor", 1)?;
    if let Some((name, _)) = rope.0.iter().find(|(_, value)| matches!(value, Value::Object(_))) {
        return Err(error!(
            Invalid,
            "rope_parameters for each type of layer, as for {name:?}, are not implemented"
        ));
    }

    let base =
        rope.positive("rope_theta", Some(file.positive("rope_theta", Some(default_base))?))?;
    let plain = Rotary::frequencies(head_width, base).into_iter();
    match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() {
        None | Some("default") => Ok(plain.collect()),
        Some("linear") => {
            let factor = rope.positive("factor", None)?;
            Ok(plain.map(|frequency| frequency / factor).collect())
        }
        // Llama 3 slows the rotations that are too slow to repeat within its original context length: fully below `low` turns in
        // that length, and not at all above `high`.
        Some("llama3") => {
            let factor = rope.positive("factor", None)?;
            let (low, high) =
                (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
            ensure!(low <= high, "low_freq_factor {low} is above high_freq_factor {high}");
            let context = rope.positive(ORIGINAL_LENGTH, Some(positions as f32))?;
            let context = file.positive(ORIGINAL_LENGTH, Some(context))?;
            let slowed = |frequency: f32| {
                let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            };
            Ok(plain.map(slowed).collect())
        }
        Some(other) => Err(error!(
            Invalid,
            "rope_type {other:?} is not implemented; \"default\", \"linear\" and \"llama3\" are"
        )),
    }
}

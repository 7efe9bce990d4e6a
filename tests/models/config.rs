//! Reading `config.json`.

use devicemesh::ErrorKind::Invalid;
use devicemesh::Result;
use devicemesh::models::{Architecture, DecoderConfig};
use devicemesh::nn::Attention;
use serde_json::{Value, json};

use crate::common::assert_error;

fn read(model_type: &str, mut settings: Value) -> Result<Architecture> {
    settings["model_type"] = model_type.into();
    Ok(DecoderConfig::from_json(&settings.to_string())?.architecture().clone())
}

#[test]
fn a_field_that_is_left_out_has_the_default_of_its_family() -> Result<()> {
    // Vocabulary, MLP width, key heads, positions and layers, as the config classes of `transformers` have them.
    let families = [
        ("llama", [32_000, 11_008, 32, 2048, 32]),
        ("mistral", [32_000, 14_336, 8, 131_072, 32]),
        ("qwen2", [151_936, 22_016, 32, 32_768, 32]),
        ("qwen3", [151_936, 22_016, 32, 32_768, 32]),
        ("smollm3", [128_256, 11_008, 4, 32_768, 36]),
    ];
    for (name, expected) in families {
        let Architecture { vocabulary, mlp_width, key_heads, positions, layers, .. } =
            read(name, json!({}))?;
        assert_eq!([vocabulary, mlp_width, key_heads, positions, layers.len()], expected, "{name}");
    }
    assert_eq!(read("qwen3", json!({"hidden_size": 1024}))?.head_width, 128);
    assert_eq!(read("mistral", json!({"num_key_value_heads": null}))?.key_heads, 32);
    read("llama", json!({"architectures": ["LLaMAForCausalLM"], "pad_token_id": -1})).map(drop)
}

#[test]
fn a_window_is_in_use_only_where_transformers_uses_it() -> Result<()> {
    let (full, sliding) =
        (Attention::causal(32, 8, 128), |window| Attention::causal(32, 8, 128).with_window(window));
    let cases = [
        ("mistral", json!({}), [sliding(4096); 2]),
        ("mistral", json!({"sliding_window": null}), [full; 2]),
        ("qwen2", json!({"sliding_window": 9, "max_window_layers": 0}), [full; 2]),
        (
            "qwen2",
            json!({"use_sliding_window": true, "max_window_layers": 1}),
            [full, sliding(4096)],
        ),
        (
            "qwen3",
            json!({"use_sliding_window": true, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}),
            [sliding(9), full],
        ),
    ];
    for (name, mut settings, expected) in cases {
        (settings["num_hidden_layers"], settings["num_key_value_heads"]) = (2.into(), 8.into());
        assert!(
            read(name, settings.clone())?.layers.iter().map(|layer| layer.attention).eq(expected),
            "{settings}"
        );
    }
    Ok(())
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let cases = [
        ("gpt2", json!({}), r#"model_type "gpt2" is not implemented; these are: llama, mistral"#),
        ("llama", json!({"architectures": ["LlamaForSequenceClassification"]}), "architectures"),
        ("llama", json!({"hidden_act": "gelu"}), r#"hidden_act "gelu" is not implemented"#),
        ("llama", json!({"attention_dropout": 0.1}), "attention_dropout 0.1 is not implemented"),
        ("llama", json!({"sliding_window": 8}), "sliding_window 8 is not implemented"),
        ("llama", json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor 0.5"),
        ("llama", json!({"rope_scaling": {"type": "linear"}}), "factor must be a positive number"),
        ("llama", json!({"head_dim": 7}), "head_dim 7 is odd"),
        ("llama", json!({"num_key_value_heads": 0}), "num_key_value_heads 0 does not divide"),
        ("llama", json!({"num_hidden_layers": 5000}), "num_hidden_layers must be from 1 to 1024"),
        ("llama", json!({"pad_token_id": 32_000}), "pad_token_id is beyond"),
        ("llama", json!({"rms_norm_eps": 1e99}), "rms_norm_eps must be a positive number"),
        ("mistral", json!({"sliding_window": 0}), "sliding_window must be at least 1"),
        (
            "qwen2",
            json!({"rope_scaling": {"type": "yarn"}}),
            r#"rope_type "yarn" is not implemented"#,
        ),
        (
            "qwen2",
            json!({"layer_types": ["full_attention"]}),
            "layer_types has 1 entries for 32 layers",
        ),
        (
            "qwen3",
            json!({"layer_types": vec!["linear_attention"; 32]}),
            r#""linear_attention" in layer_types"#,
        ),
        (
            "qwen3",
            json!({"layer_types": vec!["sliding_attention"; 32]}),
            "no sliding_window is in use",
        ),
        ("qwen3", json!({"rope_parameters": {"full_attention": {}}}), "for each type of layer"),
        (
            "smollm3",
            json!({"use_sliding_window": true}),
            "use_sliding_window true is not implemented",
        ),
    ];
    for (name, settings, words) in cases {
        assert_error(read(name, settings), Invalid, words);
    }
}

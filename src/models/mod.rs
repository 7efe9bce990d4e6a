//! A decoder for Llama 1 to 3, SmolLM, Mistral, Qwen2 and Qwen3, written once against [`nn`](crate::nn).
//!
//! A [`DecoderConfig`] is a model's `config.json`. The [`Decoder`] declares the parameters under the names that
//! `transformers` gives them, and runs a [`PackedBatch`] through them under either strategy, on any mesh.
//!
//! ```
//! use devicemesh::models::{Decoder, DecoderConfig, PackedBatch};
//! use devicemesh::optim::{AdamW, AdamWConfig};
//! use devicemesh::{DeviceMesh, Hsdp, HsdpConfig, Optimizer};
//!
//! let config = DecoderConfig::from_json(
//!     r#"{"model_type": "llama", "vocab_size": 10, "hidden_size": 16, "intermediate_size": 32,
//!         "num_hidden_layers": 1, "num_attention_heads": 2}"#,
//! )?;
//! let mesh = DeviceMesh::new("cpu", [1], ["shard"])?;
//! let (decoder, units) = Decoder::new(&mesh, &config)?;
//! let model = Hsdp::new(&mesh, units, HsdpConfig::default().divide_by_count())?;
//! let mut optimizer = AdamW::new(&model, 0.02, AdamWConfig::default())?;
//!
//! let batch = PackedBatch::from_iter([[3, 1, 4, 5, 9].as_slice(), &[2, 7, 8]]);
//! for _ in 0..30 {
//!     decoder.learn(&model, &batch)?;
//!     optimizer.step(&model)?;
//! }
//! assert_eq!(decoder.generate(&model, &[3, 1], 3, &[])?, [4, 5, 9]);
//! # Ok::<(), devicemesh::Error>(())
//! ```

mod architecture;
mod batch;
mod config;
mod decoder;
mod generate;
mod layer;
mod lora;
mod partition;
mod passes;
mod positions;
mod rope;
mod settings;

pub use self::architecture::{Architecture, LayerKind};
pub use self::batch::PackedBatch;
pub use self::config::DecoderConfig;
pub use self::decoder::Decoder;
pub use self::lora::Lora;
pub use self::partition::{Partition, Staging};
#[cfg(feature = "train")]
pub(crate) use self::settings::{Object, Settings};

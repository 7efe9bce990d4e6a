//! The parts of `devicemesh train` that any training loop can take alone: a model's folder, data, adapters and metrics.
//!
//! A [`Dataset`] is some files as [samples](Sample) of tokens. A [`Loader`] deals those out to the ranks, and reads ahead.
//!
//! ```no_run
//! use devicemesh::data::SamplerConfig;
//! use devicemesh::train::{DataConfig, Dataset, Loader, Metrics, ModelFolder, Sample};
//!
//! let folder = ModelFolder::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let mesh = devicemesh::DeviceMesh::new("cpu", [1], ["shard"])?;
//! let chats = Dataset::open(&mesh, ["chats.jsonl"], &folder, &DataConfig::default())?;
//! let mut loader = Loader::new(&mesh, &chats, 16, SamplerConfig::default())?;
//! let mut metrics = Metrics::open("metrics", 0)?;
//! for step in 1..=100 {
//!     let batch = Sample::pack(&loader.next_share()?.microbatches[0]);
//!     metrics.record(step, &[("trained_tokens", batch.trained_tokens() as f64)])?;
//! }
//! # Ok::<(), devicemesh::Error>(())
//! ```

mod adapter;
mod data;
mod download;
mod folder;
mod hub;
mod location;
mod metrics;
mod records;
mod sample;
mod tokenizer;

pub use self::adapter::Adapter;
pub use self::data::{DataConfig, DataSummary, Dataset, Loader, Progress, Share, write_token_file};
pub use self::folder::ModelFolder;
pub use self::metrics::Metrics;
pub use self::sample::{Sample, Sequence};
pub use self::tokenizer::Tokenizer;

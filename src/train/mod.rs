//! What `devicemesh train` reads: a model's folder, from the Hugging Face Hub or from disk, and a text.
//!
//! ```no_run
//! use devicemesh::train::{ModelFolder, Windows};
//!
//! let folder = ModelFolder::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! folder.fetch_weights(|name| eprintln!("fetching {name}"))?;
//! let mesh = devicemesh::DeviceMesh::new("cpu", [1], ["shard"])?;
//! let windows = Windows::new(&mesh, "book.txt", &folder, 1024)?;
//! # Ok::<(), devicemesh::Error>(())
//! ```

mod download;
mod folder;
mod hub;
mod tokenizer;
mod windows;

pub use self::folder::ModelFolder;
pub use self::tokenizer::Tokenizer;
pub use self::windows::Windows;

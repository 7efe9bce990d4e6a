//! Distributed training on an n-dimensional mesh of ranks.

mod error;

pub mod launch;

pub mod mesh;

mod world;

pub use error::{Error, ErrorKind, Result};

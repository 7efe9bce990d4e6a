//! Users' files as samples, and the way of those to the ranks.
//!
//! Records are tokenised once, by a *scan* whose result is a file in the cache. Texts and token files are cut into
//! *windows*. Either way a sample is read from its place when a batch needs it.

mod balance;
mod dataset;
mod format;
mod loader;
mod mix;
mod parallel;
mod pieces;
mod scan;
mod scanned;
mod text;
mod token_file;
mod tokenize;

use std::fmt;
use std::path::Path;

pub use self::dataset::{DataConfig, DataSummary, Dataset};
pub use self::loader::{Loader, Share};
pub use self::tokenize::write_token_file;
use crate::error::{Error, error};

/// How far the tokenising of a file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file.
    pub path: &'a Path,
    /// The share of it that is done, from 0 to 1. With none, another process is tokenising it, and this one waits.
    pub done: Option<f64>,
}

fn unusable(path: &Path, cause: impl fmt::Display) -> Error {
    error!(BadFile, "cannot train on {path:?}: {cause}")
}

/// What is wrong with these tokens, if the model lacks one of them.
fn unknown_token(tokens: &[u32], vocabulary: usize) -> Option<String> {
    let token = tokens.iter().find(|&&token| token as usize >= vocabulary)?;
    Some(format!("the tokenizer gives token {token}, but the model has {vocabulary}"))
}

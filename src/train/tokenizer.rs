//! A model's `tokenizer.json`.

use std::fmt;
use std::path::Path;

use super::folder::MAX_MIB;
use crate::data::read_text;
use crate::error::{Result, error};

/// Turns text into a model's tokens and back. It takes a text whole, whatever its file says about truncating and padding.
pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let unusable = |cause| error!(BadFile, "cannot use {path:?}: {cause}");
        let mut tokenizer =
            tokenizers::Tokenizer::from_bytes(read_text(path, MAX_MIB)?).map_err(unusable)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(unusable)?;
        Ok(Self(tokenizer))
    }

    /// The tokens of a text. No special token is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoded = self.0.encode_fast(text, false);
        Ok(encoded
            .map_err(|cause| error!(Invalid, "cannot tokenise the text: {cause}"))?
            .get_ids()
            .into())
    }

    /// The text of some tokens, with the special ones spelled out.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0
            .decode(tokens, false)
            .map_err(|cause| error!(Invalid, "cannot decode the tokens: {cause}"))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.0.get_vocab_size(true))
    }
}

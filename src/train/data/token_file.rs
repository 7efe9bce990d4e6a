//! Files of tokens, of any size: llm.c's, which have a header, and nanoGPT's, which are bare 16-bit ids.
//!
//! llm.c's header is 256 little-endian 32-bit words: a magic number, a version, the number of tokens, and zeros. That
//! number wraps around in a file of 2^32 tokens or more.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::format::{self, Stamp};
use super::unusable;
use crate::error::Result;
use crate::hash::{random, stable_hash};

pub(super) const HEADER_BYTES: usize = 1024;

/// A file with up to this many tokens is checked and hashed whole. Of a larger one, stretches are.
const WHOLE_TOKENS: u64 = 1 << 23;
const STRETCH_TOKENS: u64 = 1 << 13;
const STRETCHES: u64 = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Width {
    U16 = 2,
    U32 = 4,
}

impl Width {
    /// The magic number and the version.
    fn signature(self) -> [u32; 2] {
        match self {
            Self::U16 => [20_240_520, 1],
            Self::U32 => [20_240_801, 7],
        }
    }

    pub fn header(self, tokens: u64) -> Vec<u8> {
        let words = self.signature().into_iter().chain([tokens as u32]);
        let mut header = Vec::from_iter(words.flat_map(u32::to_le_bytes));
        header.resize(HEADER_BYTES, 0);
        header
    }

    pub fn encode(self, tokens: &[u32]) -> Vec<u8> {
        tokens
            .iter()
            .flat_map(|token| token.to_le_bytes().into_iter().take(self as usize))
            .collect()
    }

    fn decode(self, bytes: &[u8]) -> Vec<u32> {
        let token =
            |bytes: &[u8]| bytes.iter().rfold(0, |token, &byte| token << 8 | u32::from(byte));
        bytes.chunks_exact(self as usize).map(token).collect()
    }
}

/// It is opened anew for each read, since a data set may have thousands of such files.
pub(super) struct TokenFile {
    path: PathBuf,
    stamp: Stamp,
    /// Where the first token lies.
    offset: u64,
    width: Width,
    vocabulary: usize,
    pub tokens: u64,
    pub hash: u64,
}

impl TokenFile {
    pub fn open(path: &Path, vocabulary: usize) -> Result<Self> {
        let (file, stamp) = format::open(path)?;
        let mut start = [0; 12];
        let present = &mut start[..stamp.bytes.min(12) as usize];
        file.read_exact_at(present, 0).map_err(|cause| unusable(path, cause))?;
        let [magic, version, count] = [0, 4, 8].map(|at| Width::U32.decode(&start[at..at + 4])[0]);

        let announced = [Width::U16, Width::U32].into_iter().find(|it| it.signature()[0] == magic);
        let (offset, width) =
            announced.map_or((0, Width::U16), |width| (HEADER_BYTES as u64, width));
        let (bytes, each) = (stamp.bytes.saturating_sub(offset), width as u64);
        let tokens = bytes / each;
        if announced.is_some() && version != width.signature()[1] {
            return Err(unusable(
                path,
                format_args!("version {version} of llm.c's format is unknown"),
            ));
        }
        if announced.is_some() && count != tokens as u32 || bytes % each != 0 {
            let header =
                announced.map_or(String::new(), |_| format!(", and its header announces {count}"));
            let fault = format!(
                "it is cut short or damaged: it has {bytes} bytes for tokens of {each}{header}"
            );
            return Err(unusable(path, fault));
        }
        let mut file =
            Self { path: path.into(), stamp, offset, width, vocabulary, tokens, hash: 0 };
        file.hash = file.check()?;
        Ok(file)
    }

    /// Looks at the file's stretches, and returns their hash. Checkpoints keep that, so it must never change.
    fn check(&self) -> Result<u64> {
        // Stretches start at even places, so that the halves of a 32-bit id keep their order.
        let starts = match self.tokens {
            ..=WHOLE_TOKENS => Vec::from_iter((0..self.tokens).step_by(STRETCH_TOKENS as usize)),
            _ => (0..STRETCHES)
                .map(|at| (self.tokens - STRETCH_TOKENS) / 2 * at / (STRETCHES - 1) * 2)
                .collect(),
        };
        let (mut hash, mut highest) = (self.tokens, [0; 2]);
        for start in starts {
            let tokens = self.read(start..self.tokens.min(start + STRETCH_TOKENS))?;
            hash = random(hash, stable_hash(&Width::U32.encode(&tokens)));
            for (place, &token) in tokens.iter().enumerate() {
                highest[place % 2] = token.max(highest[place % 2]);
            }
        }
        // Read as 16-bit ids, every second one would be an upper half, and so tiny, where the others are not.
        let most_upper = (self.vocabulary.saturating_sub(1) >> 16) as u32;
        if self.offset == 0 && self.tokens >= 64 && highest[1] <= most_upper && highest[0] > 16 {
            let fault = "its ids seem to have 32 bits, and a file with no header must have 16; give it llm.c's header";
            return Err(unusable(&self.path, fault));
        }
        Ok(hash)
    }

    pub fn read(&self, tokens: Range<u64>) -> Result<Vec<u32>> {
        let (path, each, vocabulary) = (&*self.path, self.width as u64, self.vocabulary);
        let (file, stamp) = format::open(path)?;
        if stamp != self.stamp {
            return Err(unusable(path, "it has changed during the run"));
        }
        let mut bytes = vec![0; ((tokens.end - tokens.start) * each) as usize];
        file.read_exact_at(&mut bytes, self.offset + tokens.start * each)
            .map_err(|cause| unusable(path, cause))?;
        let ids = self.width.decode(&bytes);
        match tokens.zip(&ids).find(|&(_, &id)| id as usize >= vocabulary) {
            None => Ok(ids),
            Some((place, id)) => Err(unusable(
                path,
                format_args!(
                    "its token {place} is {id}, but the model has {vocabulary}; is it from another tokenizer?"
                ),
            )),
        }
    }
}

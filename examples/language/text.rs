//! The text, and the samples that each rank takes from it.

use std::error::Error;
use std::fs;
use std::path::Path;

use devicemesh::DeviceMesh;
use devicemesh::nn::Tokens;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::CONTEXT;

const MANUAL: &str = concat!(
    include_str!("../../README.md"),
    include_str!("../../docs/mesh.md"),
    include_str!("../../docs/hsdp.md"),
    include_str!("../../docs/launching.md"),
    include_str!("../../docs/architecture.md"),
);

/// Every rank holds the whole text.
const MAX_TEXT: u64 = 1 << 30;
const MAX_BATCH: usize = 1 << 16;

pub struct Text(Vec<u8>);

impl Text {
    /// Reads a file, or else takes the project's manual. A byte-order mark is dropped and CRLF
    /// becomes LF, so the editor that saved the file makes no difference.
    pub fn load(path: Option<&Path>) -> Result<Self, String> {
        let Some(path) = path else { return Ok(Self(MANUAL.into())) };
        Self::read(path).map_err(|cause| format!("cannot train on {path:?}: {cause}"))
    }

    fn read(path: &Path) -> Result<Self, Box<dyn Error>> {
        let file = fs::metadata(path)?;
        if !file.is_file() {
            Err("it is not a regular file, which every rank could read")?;
        }
        if file.len() > MAX_TEXT {
            Err(format!("it has {} bytes, and the limit is 1 GiB", file.len()))?;
        }
        let text = fs::read_to_string(path)?.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        if text.len() <= CONTEXT {
            let (found, needed) = (text.len(), CONTEXT + 1);
            Err(format!(
                "the text is too short: it has {found} bytes, and a sample takes {needed}"
            ))?;
        }
        Ok(Self(text.into()))
    }

    /// The first context.
    pub fn opening(&self) -> &[u8] {
        &self.0[..CONTEXT]
    }
}

/// One rank's samples for one step.
pub struct Batch {
    /// `CONTEXT` bytes for each sample.
    pub contexts: Tokens,
    /// The byte that follows each.
    pub targets: Tokens,
}

/// Global batches that depend on the step alone, cut into an equal share for each rank.
pub struct Batches<'a> {
    text: &'a Text,
    mesh: &'a DeviceMesh,
    share: usize,
}

impl<'a> Batches<'a> {
    pub fn new(text: &'a Text, size: usize, mesh: &'a DeviceMesh) -> Result<Self, String> {
        let ranks = mesh.size();
        if !(1..=MAX_BATCH).contains(&size) {
            return Err(format!("--batch must be from 1 to {MAX_BATCH}, not {size}"));
        }
        if !size.is_multiple_of(ranks) {
            let next = size.next_multiple_of(ranks);
            return Err(format!(
                "{ranks} ranks cannot share a batch of {size} equally; try --batch {next}"
            ));
        }
        Ok(Self { text, mesh, share: size / ranks })
    }

    pub fn at(&self, step: u64) -> devicemesh::Result<Batch> {
        let (Text(bytes), device) = (self.text, self.mesh.device());
        let mut random = Xoshiro256PlusPlus::seed_from_u64(step);
        let global = std::iter::repeat_with(|| random.random_range(0..bytes.len() - CONTEXT));
        let starts = Vec::from_iter(global.skip(self.mesh.rank() * self.share).take(self.share));
        let contexts = starts.iter().flat_map(|&start| &bytes[start..start + CONTEXT]);
        Ok(Batch {
            contexts: Tokens::new(device, contexts.copied())?,
            targets: Tokens::new(device, starts.iter().map(|&start| bytes[start + CONTEXT]))?,
        })
    }
}

//! The text, and the samples that each rank takes from it.

use std::error::Error;
use std::path::Path;

use devicemesh::data::{Sampler, SamplerConfig, read_text};
use devicemesh::nn::Tokens;
use devicemesh::{Device, DeviceMesh};

use super::CONTEXT;

/// The default text. Checkpoints keep a place in it, so it never changes.
const STORY: &str = include_str!("story.txt");

/// The bytes of each earlier default text, which is all that their checkpoints know of them.
const EARLIER_DEFAULTS: &[usize] =
    &[28202, 29100, 29348, 29469, 29530, 30326, 30620, 30814, 30823, 33253, 33258, 33277, 33449];

/// Every rank holds the whole text.
const MAX_MIB: u64 = 1024;
const MAX_BATCH: usize = 1 << 16;

pub struct Text(Vec<u8>);

impl Text {
    /// Reads a file, or else takes the story.
    pub fn load(path: Option<&Path>) -> Result<Self, Box<dyn Error>> {
        let Some(path) = path else { return Ok(Self(STORY.into())) };
        let text = read_text(path, MAX_MIB)?;
        if text.len() <= CONTEXT {
            let (found, needed) = (text.len(), CONTEXT + 1);
            Err(format!(
                "cannot train on {path:?}: the text is too short: it has {found} bytes, and a sample takes {needed}"
            ))?;
        }
        Ok(Self(text.into()))
    }

    /// A sampler of the places at which a context can start, with an equal share for each rank.
    pub fn sampler(&self, batch: usize, mesh: &DeviceMesh) -> Result<Sampler, Box<dyn Error>> {
        let ranks = mesh.size();
        if !(1..=MAX_BATCH).contains(&batch) {
            Err(format!("--batch must be from 1 to {MAX_BATCH}, not {batch}"))?;
        }
        if !batch.is_multiple_of(ranks) {
            let next = batch.next_multiple_of(ranks);
            Err(format!(
                "{ranks} ranks cannot share a batch of {batch} equally; try --batch {next}"
            ))?;
        }
        Ok(Sampler::new(mesh, self.0.len() - CONTEXT, batch, SamplerConfig::default())?)
    }

    /// Whether a sampler of so many samples fits an earlier default text.
    pub fn fits_earlier_default(samples: usize) -> bool {
        EARLIER_DEFAULTS.iter().any(|bytes| bytes - CONTEXT == samples)
    }

    pub fn batch(&self, starts: &[usize], device: &Device) -> devicemesh::Result<Batch> {
        let contexts = starts.iter().flat_map(|&start| &self.0[start..start + CONTEXT]);
        Ok(Batch {
            contexts: Tokens::new(device, contexts.copied())?,
            targets: Tokens::new(device, starts.iter().map(|&start| self.0[start + CONTEXT]))?,
        })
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

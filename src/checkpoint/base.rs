//! The *base*: frozen weights that a checkpoint names and checks, and does not hold.

use std::collections::BTreeSet;
use std::path::Path;

use super::checksum::{self, Share, Shares};
use super::files::bad;
use super::manifest::Base;
use super::memory::{Memory, Section, Tensor, sections};
use super::peers::Peers;
use super::slices::{Live, Slices};
use crate::error::Result;
use crate::model::{Store, within};

const PURPOSE: &str = "check the frozen weights";

/// This rank's shares for the frozen weights, with their version. So only the first save reads those weights.
#[derive(Default)]
pub(super) struct BaseChecksums(Option<(u64, Shares)>);

impl BaseChecksums {
    /// The base that the model's frozen weights make. All ranks call this.
    pub fn describe(&mut self, source: &str, memory: &Memory<'_>, peers: &Peers) -> Result<Base> {
        let frozen = sections(memory.weights_where(|tensor| !tensor.is_trained));
        let version =
            memory.model.engine().read_weights(|store: &Store| Ok(store.frozen_version()));
        let known = version.and_then(|version| match self.0.take() {
            Some(known) if known.0 == version => Ok(known),
            _ => Ok((version, shares(memory, &frozen)?)),
        });
        let (_, shares) = self.0.insert(peers.all_succeed(PURPOSE, known)?);
        let checksums = checksum::join(peers, &Vec::from_iter(&frozen), shares)?;
        Ok(Base {
            source: source.into(),
            tensors: names(&frozen).cloned().zip(checksums).collect(),
        })
    }
}

/// Fails unless the model has the weights of the `base` of this `checkpoint`. All ranks call this.
pub(super) fn expect_loaded(
    base: &Base,
    checkpoint: &Path,
    memory: &Memory<'_>,
    peers: &Peers,
) -> Result<()> {
    let held = sections(memory.weights_where(|tensor| base.tensors.contains_key(&tensor.name)));
    let needs =
        format!("holds only what trains, and needs the frozen weights of {:?}", base.source);
    let ours = BTreeSet::from_iter(names(&held));
    if let Some(name) = base.tensors.keys().find(|name| !ours.contains(name)) {
        return Err(bad(checkpoint, format_args!("{needs}, but this model has no {name:?}")));
    }
    let shares = peers.all_succeed(PURPOSE, shares(memory, &held))?;
    let checksums = checksum::join(peers, &Vec::from_iter(&held), &shares)?;
    let differing = names(&held).zip(checksums).filter(|(name, crc)| base.tensors[*name] != *crc);
    let differing = Vec::from_iter(differing.map(|(name, _)| name));
    let Some(first) = differing.first() else { return Ok(()) };
    let (count, all) = (differing.len(), base.tensors.len());
    let fault = format!(
        "{needs}, but {count} of those {all} tensors have other values in this model, such as {first:?}; load that \
         base first, in the type that it was trained with"
    );
    Err(bad(checkpoint, fault))
}

fn names(sections: &[Section]) -> impl Iterator<Item = &String> {
    sections.iter().flat_map(|section| &section.tensors).map(|tensor| &tensor.name)
}

/// Of the values as `f32`, so that they do not depend on the type in which equal values are held.
fn shares(memory: &Memory<'_>, sections: &[Section]) -> Result<Shares> {
    const SIZE: usize = size_of::<f32>();

    let mut live = Live::new(memory, &[])?;
    let of_section = |section: &Section| {
        live.read(section, |slice| {
            let of_tensor = |tensor: &Tensor| {
                let (held, mut share) = (&section.slice.range, Share::default());
                let mut done = within(held, &tensor.range).start;
                slice.slice(within(&tensor.range, held))?.read_in_pieces(|piece| {
                    for run in tensor.part.runs(done..done + piece.len()) {
                        let values = &piece[run.local.start - done..run.local.end - done];
                        share.add(
                            run.global.start * SIZE..run.global.end * SIZE,
                            bytemuck::cast_slice(values),
                        );
                    }
                    done += piece.len();
                    Ok(())
                })?;
                Ok(share.finish(tensor.part.global_len() * SIZE))
            };
            section.tensors.iter().map(of_tensor).collect()
        })
    };
    sections.iter().map(of_section).collect()
}

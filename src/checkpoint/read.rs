//! Reading this rank's bytes of stored tensors: to check them, or to keep them.

use std::os::unix::fs::FileExt;

use super::catalog::{Catalog, Stored};
use super::checksum::{self, Share, Shares};
use super::files::{self, attempt, bad};
use super::memory::{Home, Memory, Section, Tensor};
use super::peers::Peers;
use crate::device::{DType, PIECE, ViewMut, kernels};
use crate::error::Result;
use crate::model::within;

/// A section, and where its tensors are stored.
pub(super) struct Source<'a> {
    pub section: Section,
    pub catalog: &'a Catalog,
}

impl Source<'_> {
    fn tensors(&self) -> impl Iterator<Item = (&Tensor, Option<&Stored>)> {
        self.section.tensors.iter().map(|tensor| (tensor, self.catalog.0.get(&tensor.name)))
    }
}

pub(super) struct Reader {
    /// A piece as it is stored.
    bytes: Vec<u32>,
}

impl Reader {
    pub fn new() -> Self {
        Self { bytes: vec![0; PIECE] }
    }

    /// This rank's share of a tensor's checksum. Its elements go to `memory`, if that is given.
    pub fn read(
        &mut self,
        section: &Section,
        tensor: &Tensor,
        stored: &Stored,
        memory: Option<ViewMut<'_>>,
    ) -> Result<u32> {
        let (mine, path) = (within(&section.slice.range, &tensor.range), &*stored.path);
        if mine.is_empty() {
            return Ok(0);
        }
        let (file, dtype) = (files::open(path)?.0, stored.dtype.expect("the catalog fits"));
        let whole = stored.rearranged.as_ref().map(|_| stored.values()).transpose()?;
        let whole =
            whole.as_ref().and_then(|values| values.as_slice()).map(bytemuck::cast_slice::<_, u8>);
        let (mut next, mut share) = (mine.start, Share::default());
        let mut read_next = |mut bytes: &mut [u8]| {
            let elements = next..next + bytes.len() / dtype.size();
            next = elements.end;
            for run in tensor.part.runs(elements) {
                let place = run.global.start * dtype.size()..run.global.end * dtype.size();
                let bytes = bytes.split_off_mut(..place.len()).expect("the runs fill it");
                match whole {
                    Some(whole) => bytes.copy_from_slice(&whole[place.clone()]),
                    None => attempt(
                        "read",
                        path,
                        file.read_exact_at(bytes, stored.offset + place.start as u64),
                    )?,
                }
                share.add(place, bytes);
            }
            Ok(())
        };
        let stage: &mut [u8] = bytemuck::cast_slice_mut(&mut self.bytes);
        match memory {
            None => mine.clone().step_by(PIECE).try_for_each(|start| {
                read_next(&mut stage[..PIECE.min(mine.end - start) * dtype.size()])
            }),
            Some(memory) if dtype == DType::F32 => {
                memory.fill_in_pieces(|piece| read_next(bytemuck::cast_slice_mut(piece)))
            }
            Some(memory) => memory.fill_in_pieces(|piece| {
                let narrow = &mut stage[..piece.len() * dtype.size()];
                read_next(narrow)?;
                kernels::cast(piece.into(), ViewMut::of_bytes(narrow, dtype).view(), 1.0)
            }),
        }?;
        Ok(share.finish(tensor.part.global_len() * dtype.size()))
    }

    pub fn checksums(&mut self, sources: &[Source<'_>]) -> Result<Shares> {
        let mut of = |source: &Source<'_>, (tensor, stored): (&Tensor, Option<&Stored>)| {
            stored.map_or(Ok(0), |stored| self.read(&source.section, tensor, stored, None))
        };
        sources.iter().map(|source| source.tensors().map(|it| of(source, it)).collect()).collect()
    }

    /// Changes the model. A slot that is not stored becomes zeros, and a weight stays.
    ///
    /// Any error fails the job, since the model is then half old and half new.
    pub fn fill(
        &mut self,
        memory: &mut Memory<'_>,
        sources: &[Source<'_>],
        checked: Option<&Shares>,
    ) -> Result<()> {
        let sections = Vec::from_iter(sources.iter().map(|source| &source.section));
        let filled = memory.change(&sections, |[at, index], values| {
            let Source { section, catalog } = &sources[at];
            let tensor = &section.tensors[index];
            match (catalog.0.get(&tensor.name), section.home) {
                (Some(stored), _) => {
                    let share = self.read(section, tensor, stored, Some(values))?;
                    match checked.is_none_or(|checked| checked[at][index] == share) {
                        true => Ok(()),
                        false => Err(bad(&stored.path, "changed while it was being read")),
                    }
                }
                (None, Home::Slot(_)) => kernels::zero(values),
                (None, _) => Ok(()),
            }
        });
        let world = memory.model.mesh().world();
        filled.map_err(|cause| world.abort(format_args!("its model is half loaded: {cause}")))?;
        // No rank goes on, and perhaps removes the files, while another is reading them.
        Peers::of(memory.sharding()).all_succeed("finish loading", Ok(()))
    }
}

/// Compares the checksums of whole tensors with the stored ones. So every byte is checked, though no rank has read
/// more than its own.
pub(super) fn verify(peers: &Peers, sources: &[Source<'_>], shares: &Shares) -> Result<()> {
    let checksums =
        checksum::join(peers, &Vec::from_iter(sources.iter().map(|it| &it.section)), shares)?;
    for ((tensor, stored), found) in sources.iter().flat_map(Source::tensors).zip(checksums) {
        if let Some(stored) = stored.filter(|stored| stored.crc.is_some_and(|crc| crc != found)) {
            let fault = format!("is damaged: the checksum of tensor {:?} is wrong", tensor.name);
            return Err(bad(&stored.path, fault));
        }
    }
    Ok(())
}

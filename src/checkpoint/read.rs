//! Reading this rank's bytes of stored tensors: to check them, or to keep them.

use std::os::unix::fs::FileExt;

use crc32fast::Hasher;

use super::blocks::{Block, Home, Memory, Tensor};
use super::catalog::{Catalog, Stored};
use super::files::{self, attempt, bad};
use crate::device::{DType, PIECE, ViewMut, kernels};
use crate::error::Result;
use crate::model::within;

/// A block, and where its tensors are stored.
pub(super) struct Source<'a> {
    pub block: Block,
    pub catalog: &'a Catalog,
}

impl Source<'_> {
    fn tensors(&self) -> impl Iterator<Item = (&Tensor, Option<&Stored>)> {
        self.block.tensors.iter().map(|tensor| (tensor, self.catalog.0.get(&tensor.name)))
    }
}

/// For each source and each of its tensors, the checksum of this rank's bytes.
pub(super) type Partial = Vec<Vec<u32>>;

pub(super) struct Reader {
    /// A piece as it is stored.
    bytes: Vec<u32>,
}

impl Reader {
    pub fn new() -> Self {
        Self { bytes: vec![0; PIECE] }
    }

    /// The checksum of this rank's bytes of a tensor. They go to its place in `part`, if that is given.
    pub fn read(
        &mut self,
        block: &Block,
        tensor: &Tensor,
        stored: &Stored,
        part: Option<ViewMut<'_>>,
    ) -> Result<u32> {
        let ((mine, first), path) = (block.mine(tensor), &*stored.path);
        if mine.is_empty() {
            return Ok(0);
        }
        let (file, dtype) = (files::open(path)?.0, stored.dtype.expect("the catalog fits"));
        let (mut offset, mut crc) = (stored.offset + (first * dtype.size()) as u64, Hasher::new());
        let mut next = |bytes: &mut [u8]| {
            attempt("read", path, file.read_exact_at(bytes, offset))?;
            offset += bytes.len() as u64;
            crc.update(bytes);
            Ok(())
        };
        let stage: &mut [u8] = bytemuck::cast_slice_mut(&mut self.bytes);
        match part {
            None => mine.clone().step_by(PIECE).try_for_each(|start| {
                next(&mut stage[..PIECE.min(mine.end - start) * dtype.size()])
            }),
            Some(part) if dtype == DType::F32 => {
                part.slice(mine)?.fill_in_pieces(|piece| next(bytemuck::cast_slice_mut(piece)))
            }
            Some(part) => part.slice(mine)?.fill_in_pieces(|piece| {
                let narrow = &mut stage[..piece.len() * dtype.size()];
                next(narrow)?;
                kernels::cast(piece.into(), ViewMut::of_bytes(narrow, dtype).view(), 1.0)
            }),
        }?;
        Ok(crc.finalize())
    }

    pub fn checksums(&mut self, sources: &[Source<'_>]) -> Result<Partial> {
        let of = |source: &Source<'_>| {
            source
                .tensors()
                .map(|(tensor, stored)| {
                    stored.map_or(Ok(0), |stored| self.read(&source.block, tensor, stored, None))
                })
                .collect()
        };
        sources.iter().map(of).collect()
    }

    /// Changes the model. A slot that is not stored becomes zeros, and a weight stays.
    ///
    /// Any error fails the job, since the model is then half old and half new.
    pub fn fill(
        &mut self,
        memory: &mut Memory<'_>,
        sources: &[Source<'_>],
        checked: Option<&Partial>,
    ) -> Result<()> {
        let filled = sources.iter().enumerate().try_for_each(|(at, source)| {
            let block = &source.block;
            memory.change(block.home, |mut part| {
                for (index, (tensor, stored)) in source.tensors().enumerate() {
                    if let Some(stored) = stored {
                        let crc = self.read(block, tensor, stored, Some(part.view_mut()))?;
                        if checked.is_some_and(|checked| checked[at][index] != crc) {
                            return Err(bad(&stored.path, "changed while it was being read"));
                        }
                    } else if matches!(block.home, Home::Slot { .. }) {
                        kernels::zero(part.view_mut().slice(block.mine(tensor).0)?)?;
                    }
                }
                Ok(())
            })
        });
        let mesh = memory.model.mesh();
        filled.map_err(|cause| {
            mesh.world().abort(format_args!("its model is half loaded: {cause}"))
        })?;
        // No rank goes on, and perhaps removes the files, while another is reading them.
        super::all_succeed(mesh, "finish loading", Ok(()))
    }
}

/// Joins the ranks' checksums into those of whole tensors, and compares them with the stored ones.
/// So every byte is checked, though no rank has read more than its own.
pub(super) fn verify(sources: &[Source<'_>], partial: &Partial) -> Result<()> {
    let (mut partial, mut damage) = (partial.iter(), None);
    for run in sources.chunk_by(|a, b| a.block.part.group == b.block.part.group) {
        let mine =
            Vec::from_iter(partial.by_ref().take(run.len()).flatten().map(|crc| crc.cast_signed()));
        let mut all = mine.clone();
        if let Some(group) = &run[0].block.part.group {
            all.resize(mine.len() * group.size(), 0);
            group.all_gather(&mine, &mut all)?;
        }
        let tensors = run.iter().flat_map(|source| {
            source.tensors().map(|tensor| (source.block.part.range.len(), tensor))
        });
        for (at, (len, (tensor, stored))) in tensors.enumerate() {
            let Some(Stored { path, crc: Some(expected), dtype: Ok(dtype), .. }) = stored else {
                continue;
            };
            let mut whole = Hasher::new();
            for (rank, crcs) in all.chunks(mine.len()).enumerate() {
                let bytes =
                    within(&tensor.range, &(rank * len..(rank + 1) * len)).len() * dtype.size();
                whole
                    .combine(&Hasher::new_with_initial_len(crcs[at].cast_unsigned(), bytes as u64));
            }
            if whole.finalize() != *expected {
                // Not yet returned, because others count on this rank in the next gather.
                damage.get_or_insert_with(|| {
                    bad(
                        path,
                        format_args!(
                            "is damaged: the checksum of tensor {:?} is wrong",
                            tensor.name
                        ),
                    )
                });
            }
        }
    }
    damage.map_or(Ok(()), Err)
}

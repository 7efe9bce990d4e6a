//! Reading this rank's bytes of stored tensors: to check them, or to keep them.
//!
//! A CRC is linear. So each rank can work out its *share* of a tensor's checksum from its own bytes, wherever those
//! lie, and the XOR of all shares is the checksum.

use std::os::unix::fs::FileExt;

use crc32fast::Hasher;

use super::catalog::{Catalog, Stored};
use super::files::{self, attempt, bad};
use super::memory::{Home, Memory, Section, Tensor};
use crate::comm::Group;
use crate::device::{DType, PIECE, ViewMut, kernels};
use crate::error::Result;
use crate::model::{Sharding, within};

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

/// For each source and each of its tensors, this rank's share of the checksum.
pub(super) type Shares = Vec<Vec<u32>>;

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
        let (mut next, mut position, mut crc) = (mine.start, 0, Hasher::new());
        let mut share = 0;
        let mut read_next = |mut bytes: &mut [u8]| {
            let elements = next..next + bytes.len() / dtype.size();
            next = elements.end;
            for run in tensor.part.runs(elements) {
                let [start, end] =
                    [run.global.start, run.global.end].map(|at| (at * dtype.size()) as u64);
                let bytes =
                    bytes.split_off_mut(..(end - start) as usize).expect("the runs fill it");
                attempt("read", path, file.read_exact_at(bytes, stored.offset + start))?;
                crc.update(bytes);
                share = shifted(share, end - position) ^ std::mem::take(&mut crc).finalize();
                position = end;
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
        Ok(shifted(share, (tensor.part.global_len() * dtype.size()) as u64 - position))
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
        super::all_succeed(memory.sharding(), "finish loading", Ok(()))
    }
}

/// What a checksum contributes to that of a text in which so many more `bytes` follow.
fn shifted(crc: u32, bytes: u64) -> u32 {
    let mut joined = Hasher::new_with_initial(crc);
    joined.combine(&Hasher::new_with_initial_len(0, bytes));
    joined.finalize()
}

/// Joins the ranks' shares into the checksums of whole tensors, and compares them with the stored ones.
/// So every byte is checked, though no rank has read more than its own.
pub(super) fn verify(sharding: &Sharding, sources: &[Source<'_>], shares: &Shares) -> Result<()> {
    let (mut shares, mut checksums) = (shares.iter(), Vec::new());
    for alike in sources.chunk_by(|a, b| a.section.slice.group == b.section.slice.group) {
        let mine = Vec::from_iter(shares.by_ref().take(alike.len()).flatten().copied());
        checksums.extend(xor_over(alike[0].section.slice.group.as_ref(), &mine)?);
    }
    let over_parts = xor_over(sharding.tensor_group.as_ref(), &checksums)?;
    for (at, (tensor, stored)) in sources.iter().flat_map(Source::tensors).enumerate() {
        let found = if tensor.is_split() { over_parts[at] } else { checksums[at] };
        if let Some(stored) = stored.filter(|stored| stored.crc.is_some_and(|crc| crc != found)) {
            let fault = format!("is damaged: the checksum of tensor {:?} is wrong", tensor.name);
            return Err(bad(&stored.path, fault));
        }
    }
    Ok(())
}

fn xor_over(group: Option<&Group>, mine: &[u32]) -> Result<Vec<u32>> {
    let Some(group) = group else { return Ok(mine.to_vec()) };
    let mut all = vec![0_i32; mine.len() * group.size()];
    group.all_gather(bytemuck::cast_slice::<_, i32>(mine), &mut all)?;
    let column = |at| all.iter().skip(at).step_by(mine.len()).fold(0, |xor, share| xor ^ share);
    Ok((0..mine.len()).map(|at| column(at).cast_unsigned()).collect())
}

//! Writing blocks as safetensors files, spread over the ranks.
//!
//! In each *round*, every rank gathers one block, and then all write at once. One file has one writer,
//! since network file systems do not merge the writes of several hosts reliably.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::mem;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use crc32fast::Hasher;
use rustix::fs::{Advice, fadvise};
use safetensors::tensor::{Metadata, TensorInfo};

use super::blocks::{Block, Home, Memory};
use super::catalog::TYPES;
use super::files::attempt;
use super::manifest::{Checksums, Files};
use crate::comm::{Call, Kind};
use crate::device::{Buffer, DType, PIECE, View, ViewMut, kernels};
use crate::error::{Result, ensure, error};

const WRITE_BEHIND: u64 = 4 << 20;

pub(super) struct Writer<'a> {
    memory: &'a Memory<'a>,
    dtype: DType,
    /// Each has a block for each of the mesh's first few ranks.
    rounds: Vec<Vec<&'a Block>>,
    /// Room for the largest block that this rank gathers.
    whole: Buffer,
}

impl<'a> Writer<'a> {
    /// Does all that can fail on one rank alone, except for the writing.
    pub fn new(memory: &'a Memory<'a>, blocks: &'a [Block], dtype: DType) -> Result<Self> {
        let mesh = memory.model.mesh();
        // On a GPU, this is where a collective that did not match shows.
        mesh.device().synchronize()?;
        memory.buffers()?;

        // Buffers are the first rank's. The rest are sorted, so that those of a round take equally long.
        let (buffers, mut rest): (Vec<_>, Vec<_>) =
            blocks.iter().partition(|block| block.home == Home::Buffers);
        rest.sort_by_key(|block| Reverse(block.len()));
        let rounds = Vec::from_iter(rest.chunks(mesh.size()).map(<[_]>::to_vec).chain([buffers]));
        let gathered = rounds
            .iter()
            .filter_map(|round| round.get(mesh.place()))
            .filter(|block| block.part.group.is_some());
        let len = gathered.map(|block| block.part.whole_len()).max().unwrap_or(0);
        Ok(Self { memory, dtype, rounds, whole: Buffer::zeros(mesh.device(), DType::F32, len)? })
    }

    /// Returns the files that this rank wrote. One that cannot write still gives the others its parts.
    pub fn write(mut self, folder: &Path) -> Result<Files> {
        let mesh = self.memory.model.mesh();
        let (members, mut files) = (mesh.members(), Ok(Files::new()));
        // A file is synced a round late, so that the disk has work during the gathers.
        let mut unsynced = None;
        let sync = |last: Option<(PathBuf, File)>| {
            last.map_or(Ok(()), |(path, file)| attempt("write", &path, file.sync_all()))
        };
        for round in &self.rounds {
            for (block, writer) in round.iter().zip(&members) {
                let Some(group) = &block.part.group else { continue };
                let Some(root) = group.ranks().iter().position(|rank| rank == writer) else {
                    continue;
                };
                let len = if root == group.rank() { block.part.whole_len() } else { 0 };
                let whole = self.whole.view_mut().slice(0..len)?;
                self.memory.read(block.home, |part| {
                    group.run(Call::new(Kind::Gather { root }, part, whole).of_unit(&block.file))
                })?;
            }
            let Some(block) = round.get(mesh.place()) else { continue };
            files = files.and_then(|mut files| {
                let path = folder.join(&block.file);
                let write = |whole: View<'_>| write_file(&path, block, whole, self.dtype);
                let (file, checksums) = if block.part.group.is_some() {
                    write(self.whole.view())
                } else {
                    self.memory.read(block.home, write)
                }?;
                files.insert(block.file.clone(), checksums);
                sync(unsynced.replace((path, file))).map(|()| files)
            });
        }
        files.and_then(|files| sync(unsynced).map(|()| files))
    }
}

pub(super) fn header(block: &Block, dtype: DType) -> Result<Vec<u8>> {
    let stored = TYPES.iter().find(|known| known.0 == dtype);
    let stored = stored
        .ok_or_else(|| error!(Invalid, "weights are stored as f32, bf16 or f16, not as {dtype}"))?
        .1;
    let (mut tensors, mut end) = (Vec::new(), 0);
    for tensor in &block.tensors {
        ensure!(
            tensor.name != "__metadata__",
            "safetensors keeps the name {:?} for itself",
            tensor.name
        );
        let data_offsets = (end, end + tensor.range.len() * dtype.size());
        end = data_offsets.1;
        tensors.push((
            tensor.name.clone(),
            TensorInfo { dtype: stored, shape: tensor.shape.clone(), data_offsets },
        ));
    }
    let refused = |cause: &dyn std::error::Error| {
        error!(Invalid, "cannot make the header of {}: {cause}", block.file)
    };
    let header = Metadata::new(Some(HashMap::from([("format".into(), "pt".into())])), tensors)
        .map_err(|cause| refused(&cause))?;
    let mut header = serde_json::to_vec(&header).map_err(|cause| refused(&cause))?;
    // Loaders that map the file need the data to be aligned.
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(header)
}

fn write_file(
    path: &Path,
    block: &Block,
    whole: View<'_>,
    dtype: DType,
) -> Result<(File, Checksums)> {
    let (header, file) = (header(block, dtype)?, attempt("write", path, File::create_new(path))?);
    let (mut out, mut sent, mut waiting) = (BufWriter::new(&file), 0, 0);
    let mut put = |bytes: &[u8]| {
        attempt("write", path, out.write_all(bytes))?;
        waiting += bytes.len() as u64;
        if waiting >= WRITE_BEHIND {
            // Linux takes this advice by starting the disk, which then works while we copy the rest.
            let _ = fadvise(&file, sent, NonZero::new(waiting), Advice::DontNeed);
            sent += mem::take(&mut waiting);
        }
        Ok(())
    };
    put(&(header.len() as u64).to_le_bytes())?;
    put(&header)?;

    let (mut tensors, mut narrow) = (BTreeMap::new(), vec![0_u16; PIECE]);
    for tensor in &block.tensors {
        let mut crc = Hasher::new();
        whole.slice(tensor.range.clone())?.read_in_pieces(|piece| {
            let mut bytes = bytemuck::cast_slice(piece);
            if dtype != DType::F32 {
                let narrow = bytemuck::cast_slice_mut(&mut narrow[..piece.len()]);
                kernels::cast(ViewMut::of_bytes(narrow, dtype), piece.into(), 1.0)?;
                bytes = narrow;
            }
            crc.update(bytes);
            put(bytes)
        })?;
        tensors.insert(tensor.name.clone(), crc.finalize());
    }
    attempt("write", path, out.flush())?;
    drop(out);
    Ok((file, Checksums { header: crc32fast::hash(&header), tensors }))
}

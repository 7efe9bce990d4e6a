//! Writing one safetensors file, a section at a time.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::mem;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use crc32fast::Hasher;
use rustix::fs::{Advice, fadvise};
use safetensors::tensor::{Metadata, TensorInfo};

use super::catalog::{MAX_DIMS, TYPES};
use super::files::{self, attempt};
use super::manifest::Checksums;
use super::memory::{Section, Tensor, TensorFile};
use crate::device::{DType, PIECE, View, ViewMut, kernels};
use crate::error::{Result, ensure, error};
use crate::os::limits::expect_file_size;

const WRITE_BEHIND: u64 = 4 << 20;

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    /// Each tensor keeps its type. A NaN in what training changes is refused.
    Checkpoint,
    /// All tensors get this type.
    Export(DType),
}

impl Encoding {
    /// The type of all tensors, if they have one.
    pub fn dtype(self) -> Option<DType> {
        match self {
            Self::Checkpoint => None,
            Self::Export(dtype) => Some(dtype),
        }
    }
}

pub(super) struct FileWriter {
    path: PathBuf,
    out: BufWriter<File>,
    encoding: Encoding,
    checksums: Checksums,
    /// The bytes that the disk has been told to write, and those that it has not.
    sent: u64,
    waiting: u64,
}

/// A complete file that is not durable yet.
pub(super) struct Unsynced(PathBuf, File);

impl Unsynced {
    pub fn sync(self) -> Result<()> {
        attempt("write", &self.0, self.1.sync_all())
    }
}

impl FileWriter {
    pub fn create(folder: &Path, file: &TensorFile, encoding: Encoding) -> Result<Self> {
        let (path, header) = (folder.join(&file.name), header(file, encoding)?);
        let mut writer = Self {
            out: BufWriter::new(attempt("write", &path, File::create_new(&path))?),
            path,
            encoding,
            checksums: Checksums { header: crc32fast::hash(&header), tensors: BTreeMap::new() },
            sent: 0,
            waiting: 0,
        };
        writer.put(&(header.len() as u64).to_le_bytes())?;
        writer.put(&header).map(|()| writer)
    }

    /// Writes the file's next section. `values` has all of it, once for each tensor-parallel part if it has a
    /// split tensor.
    pub fn append(&mut self, section: &Section, values: View<'_>) -> Result<()> {
        let dtype = self.encoding.dtype().unwrap_or(section.dtype);
        let mut narrow = vec![0_u16; PIECE];
        for tensor in &section.tensors {
            let mut crc = Hasher::new();
            let is_checked = tensor.is_trained && matches!(self.encoding, Encoding::Checkpoint);
            let write = |piece: &[f32]| {
                ensure!(
                    !is_checked || !piece.iter().fold(false, |any, value| any | value.is_nan()),
                    "{:?} holds a NaN, and a checkpoint of it would push sound ones out. Resume the last checkpoint, and \
                     clip the gradients, which refuses a step that is not finite; `Export` saves weights as they are",
                    tensor.name
                );
                let mut bytes = bytemuck::cast_slice(piece);
                if dtype != DType::F32 {
                    expect_no_overflow(&tensor.name, piece, dtype)?;
                    let narrow = bytemuck::cast_slice_mut(&mut narrow[..piece.len()]);
                    kernels::cast(ViewMut::of_bytes(narrow, dtype), piece.into(), 1.0)?;
                    bytes = narrow;
                }
                crc.update(bytes);
                self.put(bytes)
            };
            if tensor.is_split() && tensor.part.global_len() > 0 {
                let whole = join_parts(tensor, values, section.len)?;
                View::from(whole.as_slice()).read_in_pieces(write)?;
            } else {
                values.slice(tensor.range.clone())?.read_in_pieces(write)?;
            }
            self.checksums.tensors.insert(tensor.name.clone(), crc.finalize());
        }
        Ok(())
    }

    pub fn finish(self) -> Result<(Checksums, Unsynced)> {
        let file = attempt("write", &self.path, self.out.into_inner().map_err(Into::into))?;
        Ok((self.checksums, Unsynced(self.path, file)))
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.waiting += bytes.len() as u64;
        attempt("write", &self.path, expect_file_size(self.sent + self.waiting))?;
        attempt("write", &self.path, self.out.write_all(bytes))?;
        if self.waiting >= WRITE_BEHIND {
            // Linux takes this advice by starting the disk, which then works while we copy the rest.
            let _ = fadvise(
                self.out.get_ref(),
                self.sent,
                NonZero::new(self.waiting),
                Advice::DontNeed,
            );
            self.sent += mem::take(&mut self.waiting);
        }
        Ok(())
    }
}

/// Fails if a finite value would be rounded to infinity in a 16-bit type.
fn expect_no_overflow(name: &str, values: &[f32], dtype: DType) -> Result<()> {
    // Halfway between the type's largest value and the next power of two.
    let limit = if dtype == DType::F16 { 65520.0 } else { f32::from_bits(0x7f7f_8000) };
    let overflows = |value: &f32| (value.abs() >= limit) & value.is_finite();
    // The first pass has no early exit, so that it is vectorised.
    if !values.iter().fold(false, |any, value| any | overflows(value)) {
        return Ok(());
    }
    let value = values.iter().copied().find(overflows).unwrap_or_default();
    Err(error!(
        Invalid,
        "{name:?} holds {value}, which would become infinite as {dtype}; export it as a wider type"
    ))
}

/// A split tensor as a whole, from `sections`, which has each member's section of `section_len` elements.
fn join_parts(tensor: &Tensor, sections: View<'_>, section_len: usize) -> Result<Vec<f32>> {
    let (count, mut whole) = (sections.len() / section_len, vec![0.0; tensor.part.global_len()]);
    for index in 0..count {
        let part = tensor.placement.part(tensor.part.global_shape(), index, count)?;
        let (start, mut done) = (index * section_len + tensor.range.start, 0);
        sections.slice(start..start + part.len())?.read_in_pieces(|piece| {
            for run in part.runs(done..done + piece.len()) {
                whole[run.global]
                    .copy_from_slice(&piece[run.local.start - done..run.local.end - done]);
            }
            done += piece.len();
            Ok(())
        })?;
    }
    Ok(whole)
}

pub(super) fn header(file: &TensorFile, encoding: Encoding) -> Result<Vec<u8>> {
    let (mut tensors, mut end) = (Vec::new(), 0);
    for section in &file.sections {
        let dtype = encoding.dtype().unwrap_or(section.dtype);
        let Some(&(_, stored)) = TYPES.iter().find(|known| known.0 == dtype) else {
            return Err(error!(Invalid, "weights are stored as f32, bf16 or f16, not as {dtype}"));
        };
        for Tensor { name, part, .. } in &section.tensors {
            ensure!(name != "__metadata__", "safetensors keeps the name {name:?} for itself");
            let data_offsets = (end, end + part.global_len() * dtype.size());
            end = data_offsets.1;
            let shape = part.global_shape().to_vec();
            let dims = shape.len();
            ensure!(
                dims <= MAX_DIMS,
                "cannot save {name:?}: it has {dims} dimensions, and the limit is {MAX_DIMS}"
            );
            tensors.push((name.clone(), TensorInfo { dtype: stored, shape, data_offsets }));
        }
    }
    let refused = |cause: &dyn std::error::Error| {
        error!(Invalid, "cannot make the header of {}: {cause}", file.name)
    };
    let header = Metadata::new(Some(HashMap::from([("format".into(), "pt".into())])), tensors)
        .map_err(|cause| refused(&cause))?;
    let mut header = serde_json::to_vec(&header).map_err(|cause| refused(&cause))?;
    // Loaders that map the file need the data to be aligned.
    header.resize(header.len().next_multiple_of(8), b' ');
    files::expect_readable_size(&format!("the header of {}", file.name), header.len())?;
    Ok(header)
}

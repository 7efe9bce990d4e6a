//! A tensor whose chunks have been checked, and putting it together from them.

use std::io::{self, BufReader, Read, Seek, SeekFrom, Take};
use std::path::Path;

use crc32fast::Hasher;

use super::archive::{Archive, Storage};
use super::element::Element;
use super::pickle::Parsed;
use super::source::{Chunk, Layout, ListedTensor, Window};
use super::tiling::{self, Fault, MAX_SPLIT_DIMS};
use crate::checkpoint::files::bad;
use crate::error::{Error, Result, error};

const MAX_BYTES: usize = 64 << 30;

pub(super) struct Tensor {
    pub key: String,
    pub element: Element,
    pub shape: Vec<usize>,
    chunks: Vec<Chunk>,
    layout: Layout,
}

impl Tensor {
    pub fn new(key: &str, listed: ListedTensor, layout: Layout, listing: &Path) -> Result<Self> {
        let ListedTensor { element, shape, chunks } = listed;
        let element = element.map_err(|name| {
            let fault = format!("has {key:?} as {name}, which cannot be imported; see --leave-out");
            bad(listing, fault)
        })?;
        // An empty tensor is held to the limit too, so that no product of its sizes can overflow.
        let bytes =
            shape.iter().try_fold(element.size(), |all, &size| all.checked_mul(size.max(1)));
        if bytes.is_none_or(|bytes| bytes > MAX_BYTES) {
            let fault =
                format!("gives {key:?} the shape {shape:?}, and a tensor has at most 64 GiB");
            return Err(bad(listing, fault));
        }
        tiling::check(&shape, &chunks).map_err(|fault| {
            let fault = match fault {
                Fault::Outside(index) => {
                    let Chunk { offsets, sizes, .. } = &chunks[index];
                    format!("is damaged: {key:?} is {shape:?}, and has a chunk of {sizes:?} at {offsets:?}")
                }
                Fault::TooManySplits => {
                    format!("splits {key:?} along more than {MAX_SPLIT_DIMS} dimensions")
                }
                Fault::Gap(at) => format!("is incomplete: no chunk of {key:?} has the element {at:?}"),
                Fault::Overlap(at) => {
                    format!("has the element {at:?} of {key:?} twice; does it mix two saves?")
                }
            };
            bad(listing, fault)
        })?;
        let tensor = Self { key: key.into(), element, shape, chunks, layout };
        for chunk in &tensor.chunks {
            chunk.extent.open(key)?;
            let (len, needed) =
                (chunk.extent.len, element.size() * chunk.sizes.iter().product::<usize>());
            if len < needed as u64 {
                return Err(
                    tensor.damaged(chunk, format!("it has {len} bytes, and needs {needed}"))
                );
            }
        }
        Ok(tensor)
    }

    pub fn bytes(&self) -> usize {
        self.element.size() * self.shape.iter().product::<usize>()
    }

    /// All its elements, in row-major order.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut whole = self.zeros(self.bytes())?;
        for chunk in &self.chunks {
            let mut window = chunk.extent.open(&self.key)?;
            let storage = match self.layout {
                Layout::Distcp => Archive::open(&mut window)
                    .and_then(|mut archive| archive.storage(self.element, &chunk.sizes))
                    .map_err(|fault| self.damaged(chunk, fault))?,
                Layout::Safetensors { .. } => {
                    let strides = row_major(&chunk.sizes);
                    Storage { bytes: 0..chunk.extent.len, crc: None, offset: 0, strides }
                }
            };
            if storage.bytes.end > chunk.extent.len {
                return Err(self.damaged(chunk, "its storage reaches past its archive".into()));
            }
            let is_in_order =
                (row_major(&chunk.sizes).iter().zip(&storage.strides).zip(&chunk.sizes))
                    .all(|((usual, stride), &size)| usual == stride || size == 1);
            let mut span = None;
            if !is_in_order {
                let end = storage.end(&chunk.sizes).expect("the archive has checked it");
                span = Some(self.zeros((end - storage.offset) * self.element.size())?);
            }
            self.copy(chunk, window, &storage, span, &mut whole)
                .map_err(|fault| self.damaged(chunk, fault))?;
        }
        Ok(whole)
    }

    /// Elements that are stored in order go straight to their places. Others pass through `span`, which has room
    /// for the storage from the chunk's first element to its last.
    fn copy(
        &self,
        chunk: &Chunk,
        window: Window,
        storage: &Storage,
        span: Option<Vec<u8>>,
        whole: &mut [u8],
    ) -> Parsed<()> {
        let (size, strides) = (self.element.size(), row_major(&self.shape));
        let origin: usize =
            chunk.offsets.iter().zip(&strides).map(|(at, stride)| at * stride).sum();
        let whole = &mut whole[origin * size..];
        let copy = || {
            let mut reader = BufReader::with_capacity(1 << 16, Summed::new(window, storage)?);
            io::copy(&mut (&mut reader).take((storage.offset * size) as u64), &mut io::sink())?;
            if let Some(mut span) = span {
                reader.read_exact(&mut span)?;
                let from = positions(&chunk.sizes, &storage.strides);
                for (from, to) in from.zip(positions(&chunk.sizes, &strides)) {
                    whole[to * size..][..size].copy_from_slice(&span[from * size..][..size]);
                }
            } else {
                // From the last dimension that is split, the chunk's elements are adjacent in the whole too.
                let split = chunk.sizes.iter().zip(&self.shape).rposition(|(part, all)| part < all);
                let (outer, inner) = chunk.sizes.split_at(split.unwrap_or(0));
                let run = size * inner.iter().product::<usize>();
                for to in positions(outer, &strides) {
                    reader.read_exact(&mut whole[to * size..][..run])?;
                }
            }
            io::copy(&mut reader, &mut io::sink())?;
            io::Result::Ok(reader.into_inner().crc.finalize())
        };
        let found = copy().map_err(|cause| cause.to_string())?;
        match storage.crc {
            Some(crc) if crc != found => Err("the checksum of its values is wrong".into()),
            _ => Ok(()),
        }
    }

    fn zeros(&self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if bytes.try_reserve_exact(len).is_err() {
            return Err(error!(
                OutOfMemory,
                "there is no memory for the {len} bytes of {:?}", self.key
            ));
        }
        bytes.resize(len, 0);
        Ok(bytes)
    }

    fn damaged(&self, chunk: &Chunk, fault: String) -> Error {
        let (key, offsets) = (&self.key, &chunk.offsets);
        bad(&chunk.extent.path, format_args!("has a bad chunk of {key:?} at {offsets:?}: {fault}"))
    }
}

fn row_major(sizes: &[usize]) -> Vec<usize> {
    (0..sizes.len()).map(|dim| sizes[dim + 1..].iter().product()).collect()
}

/// Where the elements of a box lie, in row-major order.
fn positions(sizes: &[usize], strides: &[usize]) -> impl Iterator<Item = usize> {
    (0..sizes.iter().product()).map(move |mut index: usize| {
        let mut position = 0;
        for (size, stride) in sizes.iter().zip(strides).rev() {
            position += index % size * stride;
            index /= size;
        }
        position
    })
}

/// Reads a storage, and keeps the checksum of what it has read.
struct Summed {
    bytes: Take<Window>,
    crc: Hasher,
}

impl Summed {
    fn new(mut window: Window, storage: &Storage) -> io::Result<Self> {
        window.seek(SeekFrom::Start(storage.bytes.start))?;
        Ok(Self { bytes: window.take(storage.bytes.end - storage.bytes.start), crc: Hasher::new() })
    }
}

impl Read for Summed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.bytes.read(buffer)?;
        self.crc.update(&buffer[..read]);
        Ok(read)
    }
}

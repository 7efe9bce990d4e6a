//! What a checkpoint of PyTorch has, in either layout: *entries* under dotted keys.
//!
//! An entry is a Python object or a tensor. A tensor is stored in *chunks*, the boxes of it that the ranks had.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use super::element::StoredType;
use super::tensor::Tensor;
use super::{distcp, prefixes, shards};
use crate::checkpoint::files::{self, attempt, bad};
use crate::checkpoint::manifest;
use crate::error::Result;

pub(super) struct Source {
    /// The file that lists the entries, or else the folder. Errors about the list name it.
    pub listing: Arc<Path>,
    pub layout: Layout,
    /// Those that have not been taken, under keys without the names of PyTorch's wrappers.
    pub entries: Entries,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    /// Each chunk and object is an archive of `torch.save`.
    Distcp,
    /// Each chunk is bare values, in one of so many files.
    Safetensors { files: usize },
}

pub(super) type Entries = BTreeMap<String, Entry>;

pub(super) enum Entry {
    Object(Extent),
    Tensor(ListedTensor),
}

/// A tensor as the checkpoint describes it, with nothing checked.
pub(super) struct ListedTensor {
    pub element: StoredType,
    pub shape: Vec<usize>,
    /// None of them is empty.
    pub chunks: Vec<Chunk>,
}

pub(super) struct Chunk {
    pub offsets: Vec<usize>,
    pub sizes: Vec<usize>,
    pub extent: Extent,
}

/// Some bytes of a file.
#[derive(Clone)]
pub(super) struct Extent {
    pub path: Arc<Path>,
    pub start: u64,
    pub len: u64,
}

impl Source {
    pub fn open(folder: &Path) -> Result<Self> {
        if folder.is_file() {
            let fault =
                "is a file; give the folder that `torch.distributed.checkpoint` has written";
            return Err(bad(folder, fault));
        }
        let names = names_in(folder)?;
        let ending = |suffix: &str| {
            let found = names.iter().filter(|name| name.ends_with(suffix));
            Vec::from_iter(found.map(|name| folder.join(name)))
        };
        let (lists, shards) = (ending(distcp::METADATA), ending(".safetensors"));
        let (listing, layout, entries) = match (&lists[..], &shards[..]) {
            ([first, ..], _) if first.ends_with(distcp::METADATA) => {
                (&**first, Layout::Distcp, distcp::read(&lists[..1])?)
            }
            ([_, ..], _) => {
                expect_each_rank_s_list(folder, &names)?;
                (folder, Layout::Distcp, distcp::read(&lists)?)
            }
            ([], [_, ..]) if manifest::Manifest::read(folder).is_ok() => {
                return Err(bad(folder, "is a checkpoint of devicemesh already"));
            }
            ([], [_, ..]) => {
                (folder, Layout::Safetensors { files: shards.len() }, shards::read(&shards)?)
            }
            ([], []) if !ending(".distcp").is_empty() => {
                let fault =
                    "is missing: either the save did not end, or a copy left out hidden files";
                return Err(bad(&folder.join(distcp::METADATA), fault));
            }
            ([], []) => {
                let inner = names.iter().map(|name| folder.join(name));
                let inner = inner.rev().find(|inner| inner.join(distcp::METADATA).exists());
                let advice = inner.map(|inner| format!("; give one checkpoint, such as {inner:?}"));
                let fault = "has neither a .metadata nor .safetensors files";
                return Err(bad(folder, format_args!("{fault}{}", advice.unwrap_or_default())));
            }
        };
        let mut source = Self { listing: listing.into(), layout, entries: Entries::new() };
        for (key, entry) in entries {
            if source.entries.insert(prefixes::unwrapped(&key), entry).is_some() {
                return Err(bad(
                    listing,
                    format_args!("has {key:?} both with and without a wrapper"),
                ));
            }
        }
        Ok(source)
    }

    /// The keys that begin with `prefix`, without it.
    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a Entry)> {
        let from = self.entries.range(prefix.to_owned()..);
        from.map_while(move |(key, entry)| Some((key.strip_prefix(prefix)?, entry)))
    }

    /// Removes a tensor from the entries, and checks all that can be checked without reading it.
    pub fn take_tensor(&mut self, key: &str) -> Result<Tensor> {
        match self.entries.remove(key) {
            Some(Entry::Tensor(listed)) => Tensor::new(key, listed, self.layout, &self.listing),
            _ => Err(bad(&self.listing, format_args!("has no tensor {key:?}"))),
        }
    }
}

/// With `use_collectives=False` each rank lists its own tensors, and no other list shows that those are missing.
fn expect_each_rank_s_list(folder: &Path, names: &[String]) -> Result<()> {
    let rank_of =
        |name: &String| name.strip_prefix("__")?.split(['_', '.']).next()?.parse::<u64>().ok();
    let last = names.iter().filter_map(rank_of).max();
    let mut lists = last
        .into_iter()
        .flat_map(|last| 0..=last)
        .map(|rank| format!("__{rank}{}", distcp::METADATA));
    let missing = lists.find(|list| names.binary_search(list).is_err());
    missing.map_or(Ok(()), |list| Err(bad(&folder.join(list), "is missing")))
}

/// In order, and without the `._NAME` that a copy from macOS leaves beside each file.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = attempt("list", folder, entries)?;
    let names = entries.iter().filter_map(|entry| entry.file_name().into_string().ok());
    let mut names = Vec::from_iter(names.filter(|name| !name.starts_with("._")));
    names.sort_unstable();
    Ok(names)
}

impl Extent {
    /// Fails if the file is missing or too short. `key` is the entry that these bytes belong to.
    pub fn open(&self, key: &str) -> Result<Window> {
        let (file, size) = files::open(&self.path)?;
        if self.start.checked_add(self.len).is_none_or(|end| end > size) {
            let fault =
                format!("is truncated: it ends after {size} bytes, before the end of {key:?}");
            return Err(bad(&self.path, fault));
        }
        Ok(Window { file, start: self.start, len: self.len, position: 0 })
    }
}

/// An extent, read as if it were a file of its own.
pub(super) struct Window {
    file: File,
    start: u64,
    len: u64,
    position: u64,
}

impl Read for Window {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let position = self.position.min(self.len);
        let len = (self.len - position).min(buffer.len() as u64) as usize;
        let read = self.file.read_at(&mut buffer[..len], self.start + position)?;
        self.position += read as u64;
        Ok(read)
    }
}

impl Seek for Window {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(by) => self.len.checked_add_signed(by),
            SeekFrom::Current(by) => self.position.checked_add_signed(by),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

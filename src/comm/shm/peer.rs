//! Reaching another process's memory.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use memmap2::MmapRaw;
use once_cell::sync::Lazy;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::comm::region::Target;
use crate::error::{Error, Result};

/// An open file of some process.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct FileHandle {
    pid: u32,
    descriptor: i32,
    /// The file's device and inode. They are checked, since the process may have ended and its id
    /// been given to another.
    identity: (u64, u64),
}

fn identity(metadata: fs::Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

impl FileHandle {
    pub fn of(file: &File) -> Result<Self> {
        let metadata =
            file.metadata().map_err(|cause| Error::system("inspect shared memory", cause))?;
        Ok(Self {
            pid: std::process::id(),
            descriptor: file.as_raw_fd(),
            identity: identity(metadata),
        })
    }

    pub fn open(self) -> io::Result<File> {
        let path = format!("/proc/{}/fd/{}", self.pid, self.descriptor);
        let file = File::options().read(true).write(true).open(path)?;
        if identity(file.metadata()?) != self.identity {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(file)
    }
}

/// One group's view of a member's arena.
pub(super) struct PeerArena {
    opened: Arc<Opened>,
    mapping: Option<Arc<MmapRaw>>,
}

/// A peer's arena. All groups share it, so that a peer costs one descriptor and one set of page
/// tables.
struct Opened {
    file: File,
    latest: Mutex<Option<Arc<MmapRaw>>>,
}

impl PeerArena {
    pub fn open(handle: FileHandle) -> io::Result<Self> {
        static OPENED: Lazy<Mutex<HashMap<FileHandle, Weak<Opened>>>> = Lazy::new(Mutex::default);
        let mut all = OPENED.lock();
        let opened = match all.get(&handle).and_then(Weak::upgrade) {
            Some(opened) => opened,
            None => Arc::new(Opened { file: handle.open()?, latest: Mutex::default() }),
        };
        all.insert(handle, Arc::downgrade(&opened));
        Ok(Self { opened, mapping: None })
    }

    /// The `len` bytes at `offset`, mapping the arena anew if it has grown past what was mapped.
    pub fn region(&mut self, offset: u64, len: usize) -> Result<Target<'_>> {
        let range = offset as usize..(offset as usize).saturating_add(len);
        let covers = |mapping: &Arc<MmapRaw>| mapping.len() >= range.end;
        let mapping = match self.mapping.take().filter(covers) {
            Some(mapping) => mapping,
            None => {
                let mut latest = self.opened.latest.lock();
                let map = || match MmapRaw::map_raw(&self.opened.file).map(Arc::new) {
                    Ok(mapping) if !covers(&mapping) => Err(io::ErrorKind::UnexpectedEof.into()),
                    result => result,
                };
                let mapping = latest.take().filter(covers).map_or_else(map, Ok);
                Arc::clone(
                    latest.insert(
                        mapping.map_err(|cause| Error::system("map a peer's buffers", cause))?,
                    ),
                )
            }
        };
        Ok(Target::mapped(self.mapping.insert(mapping)).part(range))
    }
}

//! The memory behind CPU buffers: one anonymous file per process, which peers map as well.
//!
//! A `memfd` has no name, so nothing is left after `kill -9`, and the size of `/dev/shm` does not
//! limit it. The file is sparse and only ever grows, so a peer's mapping of it never dangles.
//!
//! Linux limits how many mappings a process has (`vm.max_map_count`, often 65,530). So the file is cut into
//! *windows*, and all allocations within one window share one mapping.
//!
//! # Who may write
//!
//! Peers write to a range only during a collective to which its owner has lent it mutably. If that
//! collective fails, a stalled peer may still wake and write, so the owner calls
//! [`Allocation::retire`] before it lets go of the borrow.
//!
//! A forked child shares the file too. It never frees or writes a range of it, and has an arena of its own.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Weak};
use std::{io, ptr, slice};

use memmap2::{Advice, MmapOptions, MmapRaw};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use crate::error::{Error, Result, error};
use crate::os::cgroup::MemoryLimits;
use crate::os::limits;
use crate::os::process::Process;

/// Peers map the file anew whenever it grows, so it starts large and doubles.
const FIRST_SIZE: u64 = 64 << 20;

/// The bytes in a window. The last may reach past the end of the file, where nothing touches it.
const WINDOW: u64 = FIRST_SIZE;

/// The ranks of a host share a cgroup's limit and allocate at the same time. So a rank looks at the
/// limit again whenever it has taken this many bytes.
const PIECE: usize = 8 << 20;

pub(crate) struct Arena {
    file: File,
    /// The host's memory and swap, in bytes.
    capacity: u64,
    cgroup: MemoryLimits,
    process: Process,
    /// The arena that takes this one's place in a forked child.
    after_fork: OnceCell<Box<Arena>>,
    space: Mutex<Space>,
    /// The mapping of each window that is in use, by the window's offset.
    windows: Mutex<BTreeMap<u64, Weak<MmapRaw>>>,
}

#[derive(Default)]
struct Space {
    /// Freed ranges below `end`, as start and length. No two touch.
    holes: BTreeMap<u64, u64>,
    end: u64,
    file_size: u64,
    in_use: u64,
}

/// A file with no name, which other processes can open through `/proc`.
pub(crate) fn anonymous_file() -> Result<File> {
    let file = memfd_create("devicemesh", MemfdFlags::CLOEXEC);
    Ok(file.map_err(|cause| Error::system("create shared memory", cause))?.into())
}

impl Arena {
    pub fn get() -> Result<&'static Self> {
        static ARENA: OnceCell<Arena> = OnceCell::new();
        let mut arena = ARENA.get_or_try_init(Self::new)?;
        while !arena.process.is_current() {
            arena = arena.after_fork.get_or_try_init(|| Self::new().map(Box::new))?;
        }
        Ok(arena)
    }

    fn new() -> Result<Self> {
        let host = rustix::system::sysinfo();
        let unit = u64::from(host.mem_unit);
        let (memory, swap) = (host.totalram as u64 * unit, host.totalswap as u64 * unit);
        Ok(Self {
            file: anonymous_file()?,
            capacity: memory + swap,
            cgroup: MemoryLimits::find(memory, swap),
            process: Process::current(),
            after_fork: OnceCell::new(),
            space: Mutex::default(),
            windows: Mutex::default(),
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// At least `bytes` of zeros, on pages of their own.
    pub fn allocate(&'static self, bytes: usize) -> Result<Allocation> {
        let refuse =
            |why: String| error!(OutOfMemory, "cannot allocate {bytes} bytes on cpu: {why}");
        let mut space = self.space.lock();
        // The kernel would agree to any size, and kill a process when the pages are touched.
        if space.in_use.saturating_add(bytes as u64) > self.capacity {
            let (host, used) = (self.capacity >> 20, space.in_use >> 20);
            return Err(refuse(format!(
                "this host has {host} MiB, and this rank's buffers hold {used} MiB"
            )));
        }
        let len = bytes.max(1).next_multiple_of(rustix::param::page_size());
        // A look at the cgroup reads files, so small buffers share one look for each MiB.
        let looks = (space.in_use + len as u64) >> 20 != space.in_use >> 20;
        let offset = space.take(len as u64);
        let grown = space.grow(&self.file);
        drop(space);
        let (mapping, start) = grown.and_then(|()| self.map(offset, len)).map_err(|cause| {
            self.space.lock().give_back(offset, len as u64);
            refuse(limits::explain(&cause))
        })?;
        let allocation = Allocation { arena: self, mapping, start, len, offset: Some(offset) };
        for taken in (0..len).step_by(PIECE) {
            let rest = len - taken;
            if looks && let Some(why) = self.cgroup.refusal(rest as u64) {
                return Err(refuse(why));
            }
            // One call is faster than a fault for each page, which is what happens before Linux 5.14.
            let piece = rest.min(PIECE);
            let _ = allocation.mapping.advise_range(Advice::PopulateWrite, start + taken, piece);
        }
        Ok(allocation)
    }

    /// A mapping that holds this range of the file, and where in it the range starts.
    fn map(&self, offset: u64, len: usize) -> io::Result<(Arc<MmapRaw>, usize)> {
        let map = |offset, len| MmapOptions::new().offset(offset).len(len).map_raw(&self.file);
        let start = offset % WINDOW;
        if start + len as u64 > WINDOW {
            // At most one allocation crosses each boundary, so there are few of these.
            return Ok((Arc::new(map(offset, len)?), 0));
        }
        let mut windows = self.windows.lock();
        let window = windows.entry(offset - start).or_default();
        let mapping = match window.upgrade() {
            Some(mapping) => mapping,
            None => Arc::new(map(offset - start, WINDOW as usize)?),
        };
        *window = Arc::downgrade(&mapping);
        Ok((mapping, start as usize))
    }

    /// Returns a range's pages to the system, after which it reads as zeros.
    fn discard(&self, offset: u64, len: usize) -> bool {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&self.file, punch, offset, len as u64).is_ok()
    }
}

impl Space {
    fn take(&mut self, len: u64) -> u64 {
        self.in_use += len;
        let Some((&start, &size)) = self.holes.iter().find(|&(_, &size)| size >= len) else {
            self.end += len;
            return self.end - len;
        };
        self.holes.remove(&start);
        if size > len {
            self.holes.insert(start + len, size - len);
        }
        start
    }

    fn give_back(&mut self, mut start: u64, len: u64) {
        self.in_use -= len;
        let end = start + len + self.holes.remove(&(start + len)).unwrap_or(0);
        if let Some((&before, &size)) = self.holes.range(..start).next_back()
            && before + size == start
        {
            self.holes.remove(&before);
            start = before;
        }
        if end == self.end {
            self.end = start;
        } else {
            self.holes.insert(start, end - start);
        }
    }

    fn grow(&mut self, file: &File) -> io::Result<()> {
        if self.end > self.file_size {
            let ample = self.end.next_power_of_two().max(FIRST_SIZE);
            let size = ample.min(limits::largest_file()).max(self.end);
            limits::set_len(file, size)?;
            self.file_size = size;
        }
        Ok(())
    }
}

/// Whole pages that belong to one buffer.
pub(crate) struct Allocation {
    arena: &'static Arena,
    /// Other allocations may have other parts of it.
    mapping: Arc<MmapRaw>,
    /// Where the pages start in `mapping`, and their length, in bytes.
    start: usize,
    len: usize,
    /// Where peers find the pages in the arena's file; `None` once they are private.
    offset: Option<u64>,
}

impl Allocation {
    pub fn offset(&self) -> Option<u64> {
        self.offset
    }

    fn address(&self) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(self.start)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the pages are mapped and initialised for as long as `self` lives, and no peer
        // writes to them while they are borrowed shared (see the module's note).
        unsafe { slice::from_raw_parts(self.address(), self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        if !self.arena.process.is_current() {
            self.retire();
        }
        // SAFETY: as in `bytes`; and no other allocation has these pages.
        unsafe { slice::from_raw_parts_mut(self.address(), self.len) }
    }

    /// Moves the contents to private pages, and leaves the shared range unused for good.
    pub fn retire(&mut self) {
        let Some(offset) = self.offset.take() else { return };
        let len = self.len;
        // Going on with the shared pages would be unsound. So a failure here aborts, as when a `Vec` cannot grow.
        let private = MmapOptions::new().len(len).no_reserve_swap().map_anon();
        let private = MmapRaw::from(
            private.unwrap_or_else(|_| handle_alloc_error(Layout::new::<[u8; 4096]>())),
        );
        // SAFETY: both ranges are `len` bytes long. The source is read through a raw pointer
        // because a peer may be writing to it, and any bytes make a valid element.
        unsafe { ptr::copy_nonoverlapping(self.address(), private.as_mut_ptr(), len) };
        (self.mapping, self.start) = (Arc::new(private), 0);
        if self.arena.process.is_current() {
            self.arena.discard(offset, len);
            self.arena.space.lock().in_use -= len as u64;
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A range that was not cleared cannot be handed out as zeros.
        if let Some(offset) = self.offset
            && self.arena.process.is_current()
            && self.arena.discard(offset, self.len)
        {
            self.arena.space.lock().give_back(offset, self.len as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn freed_ranges_merge_and_are_used_again() {
        let mut space = Space::default();
        let starts = [10, 20, 30, 40].map(|len| space.take(len));
        assert_eq!(starts, [0, 10, 30, 60]);
        space.give_back(0, 10);
        space.give_back(30, 30);
        space.give_back(10, 20);
        assert_eq!(space.take(55), 0);
        space.give_back(60, 40);
        assert_eq!((space.end, space.in_use, space.holes.len()), (55, 55, 0));
    }

    #[test]
    fn a_late_write_reaches_neither_a_retired_buffer_nor_a_new_one() {
        let arena = Arena::get().unwrap();
        let [before, mut allocation, after] = [100; 3].map(|bytes| arena.allocate(bytes).unwrap());
        let offset = allocation.offset().unwrap();
        arena.file.write_at(&[7], offset).unwrap();
        allocation.retire();
        arena.file.write_at(&[9], offset).unwrap();
        assert_eq!(allocation.bytes()[0], 7);
        assert!(before.bytes().iter().chain(after.bytes()).all(|&byte| byte == 0));
        drop(allocation);
        assert_ne!(arena.allocate(100).unwrap().offset(), Some(offset));
    }

    #[test]
    fn each_range_is_mapped_where_peers_find_it_and_a_window_is_mapped_once() {
        let (arena, page) = (Arena::new().unwrap(), rustix::param::page_size());
        arena.file.set_len(2 * WINDOW).unwrap();
        let step = page as u64;
        // Two in the first window, one across its end, and one in the second.
        let mappings = [0, WINDOW - 2 * step, WINDOW - step, WINDOW + step].map(|offset| {
            let (mapping, start) = arena.map(offset, 2 * page).unwrap();
            assert!(start + 2 * page <= mapping.len());
            arena.file.write_at(&offset.to_ne_bytes(), offset).unwrap();
            // SAFETY: The range is mapped, as asserted, and starts at a page.
            assert_eq!(unsafe { mapping.as_ptr().add(start).cast::<u64>().read() }, offset);
            mapping
        });
        assert_eq!(mappings.each_ref().map(Arc::strong_count), [2, 2, 1, 1]);
    }
}

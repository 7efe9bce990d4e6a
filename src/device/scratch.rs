//! Short-lived buffers, such as activations, and the cache that each device keeps of them.
//!
//! A user may keep such a buffer for long. So, unlike a [`Pool`](super::Pool), the cache never gives a request
//! a far larger buffer than it needs.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use super::{Buffer, DType, Device};
use crate::error::Result;

/// A buffer with arbitrary contents, which goes back to its device's cache when it is dropped.
pub(crate) struct Scratch(Option<Entry>);

impl Scratch {
    pub fn new(device: &Device, dtype: DType, len: usize) -> Result<Self> {
        // The cache must be unlocked while a buffer is made, since that empties the cache if memory is short.
        let found = device.scratch().lock().find(len.saturating_mul(dtype.size()));
        found.into_entry(device, dtype, len).map(|entry| Self(Some(entry)))
    }
}

impl Deref for Scratch {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.0.as_ref().expect("only `drop` takes the buffer").buffer
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut Buffer {
        &mut self.0.as_mut().expect("only `drop` takes the buffer").buffer
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(entry) = self.0.take() {
            entry.buffer.device().scratch().lock().give_back(entry);
        }
    }
}

/// The idle scratch buffers of one device.
#[derive(Default)]
pub(super) struct ScratchCache {
    /// By capacity, and then latest first, since that may still be in the processor's cache.
    idle: BTreeMap<(usize, u64), Entry>,
    given_back: u64,
}

struct Entry {
    buffer: Buffer,
    /// The bytes of the smallest request that the buffer has served, or one that it has replaced.
    smallest_request: usize,
}

/// The cache's answer to a request. With no idle buffer, one must be made.
struct Found {
    idle: Option<Buffer>,
    smallest_request: usize,
}

/// The largest buffer that a request for `bytes` may get.
fn largest_for(bytes: usize) -> usize {
    bytes.saturating_mul(2).max(rustix::param::page_size())
}

impl ScratchCache {
    /// Takes out the smallest idle buffer that is large enough, unless that is too large.
    fn find(&mut self, bytes: usize) -> Found {
        let fitting = (bytes, 0)..=(largest_for(bytes), u64::MAX);
        if let Some((_, entry)) = self.idle.extract_if(fitting, |_, _| true).next() {
            let smallest_request = entry.smallest_request.min(bytes);
            return Found { idle: Some(entry.buffer), smallest_request };
        }
        // The new buffer replaces one that is too small, or growing requests would leave a buffer of each
        // size. It must be fit for all requests that the old one has served, or the next step would allocate.
        let mut smaller = self.idle.range(..(bytes, 0)).rev();
        let replaceable = smaller.find(|(_, entry)| bytes <= largest_for(entry.smallest_request));
        let replaced = replaceable.map(|(&key, _)| key).and_then(|key| self.idle.remove(&key));
        Found { idle: None, smallest_request: replaced.map_or(bytes, |old| old.smallest_request) }
    }

    fn give_back(&mut self, entry: Entry) {
        self.given_back += 1;
        self.idle.insert((entry.buffer.capacity(), u64::MAX - self.given_back), entry);
    }

    /// Frees all idle buffers, and tells whether there were any.
    pub fn clear(&mut self) -> bool {
        !std::mem::take(&mut self.idle).is_empty()
    }
}

impl Found {
    fn into_entry(self, device: &Device, dtype: DType, len: usize) -> Result<Entry> {
        let buffer = match self.idle {
            Some(buffer) => buffer.reshaped(dtype, len),
            None => Buffer::zeros(device, dtype, len)?,
        };
        Ok(Entry { buffer, smallest_request: self.smallest_request })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::hash::random;

    /// Asks for each size in turn, keeps the last `kept` buffers meanwhile, and counts those that were made.
    fn step(cache: &mut ScratchCache, kept: usize, sizes: impl Iterator<Item = usize>) -> usize {
        let (mut live, mut made) = (VecDeque::new(), 0);
        for bytes in sizes {
            let found = cache.find(bytes);
            made += usize::from(found.idle.is_none());
            let entry = found.into_entry(&Device::CPU, DType::U8, bytes).unwrap();
            assert!(entry.buffer.capacity() <= largest_for(bytes));
            live.push_front(entry);
            live.drain(kept.min(live.len())..).for_each(|entry| cache.give_back(entry));
        }
        live.into_iter().for_each(|entry| cache.give_back(entry));
        made
    }

    #[test]
    fn a_repeated_step_of_mixed_sizes_stops_allocating() {
        for (seed, kept) in (0..40).zip([0, 1, 4, 30].into_iter().cycle()) {
            let size = |index| 1 + (random(seed, index) >> (46 + index % 8)) as usize;
            let mut cache = ScratchCache::default();
            let made = [(); 5].map(|()| step(&mut cache, kept, (0..30).map(size)));
            assert!(made[0] > 0 && made[3..] == [0, 0], "{made:?} with {kept} kept");
        }
    }

    #[test]
    fn growing_requests_leave_few_buffers() {
        let mut cache = ScratchCache::default();
        step(&mut cache, 0, (1..=14).map(|count| count << 16));
        let held = cache.idle.values().map(|entry| entry.buffer.capacity() >> 16);
        assert_eq!(Vec::from_iter(held), [2, 6, 14]);
    }
}

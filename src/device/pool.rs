//! Reuse of buffers, so that a steady step allocates none.

use std::collections::BTreeMap;

use super::{Buffer, DType, Device};
use crate::error::Result;

/// Idle buffers of one device. It never owns more of them than were in use at one time.
pub(crate) struct Pool {
    device: Device,
    /// By capacity, and then latest first, since that may still be in cache.
    idle: BTreeMap<(usize, u64), Buffer>,
    countdown: u64,
}

impl Pool {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), idle: BTreeMap::new(), countdown: u64::MAX }
    }

    /// A buffer with arbitrary contents: the smallest idle one that is large enough, or a new one.
    pub fn take(&mut self, dtype: DType, len: usize) -> Result<Buffer> {
        let bytes = len.saturating_mul(dtype.size());
        if let Some((_, fit)) = self.idle.extract_if((bytes, 0).., |_, _| true).next() {
            return Ok(fit.reshaped(dtype, len));
        }
        // The new buffer replaces one that is too small, or a model whose units all differ in size
        // would come to keep every one of them whole.
        self.idle.pop_last();
        Buffer::zeros(&self.device, dtype, len)
    }

    pub fn give_back(&mut self, buffer: Buffer) {
        self.countdown -= 1;
        self.idle.insert((buffer.capacity(), self.countdown), buffer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_requests_leave_one_buffer() {
        let mut pool = Pool::new(&Device::CPU);
        for len in [1 << 12, 1 << 14, 1 << 16, 1 << 13] {
            let buffer = pool.take(DType::F32, len).unwrap();
            assert_eq!(buffer.len(), len);
            pool.give_back(buffer);
        }
        assert_eq!(Vec::from_iter(pool.idle.values().map(Buffer::capacity)), [4 << 16]);
    }
}

//! Reuse of buffers, so that a steady step allocates none.

use super::{Buffer, DType, Device};
use crate::error::Result;

/// Idle buffers of one device. It never owns more of them than were in use at one time.
pub(crate) struct Pool {
    device: Device,
    /// Sorted by capacity.
    idle: Vec<Buffer>,
}

impl Pool {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), idle: Vec::new() }
    }

    /// A buffer with arbitrary contents: the smallest idle one that is large enough, or a new one.
    pub fn take(&mut self, dtype: DType, len: usize) -> Result<Buffer> {
        let bytes = len.saturating_mul(dtype.size());
        let fit = self.idle.partition_point(|buffer| buffer.capacity() < bytes);
        if fit < self.idle.len() {
            return Ok(self.idle.remove(fit).reshaped(dtype, len));
        }
        // The new buffer replaces one that is too small, or a model whose units all differ in size
        // would come to keep every one of them whole.
        self.idle.pop();
        Buffer::zeros(&self.device, dtype, len)
    }

    pub fn give_back(&mut self, buffer: Buffer) {
        let place = self.idle.partition_point(|idle| idle.capacity() < buffer.capacity());
        self.idle.insert(place, buffer);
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
        assert_eq!(Vec::from_iter(pool.idle.iter().map(Buffer::capacity)), [4 << 16]);
    }
}

//! Pinned host memory that is too large to keep for the life of the process.

#![allow(unsafe_code)]

use cudarc::driver::result;

use super::Gpu;
use super::transfer::pin;
use crate::error::Result;

pub(in crate::device) struct PinnedMemory {
    gpu: &'static Gpu,
    bytes: &'static mut [u8],
}

impl PinnedMemory {
    pub fn zeros(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        gpu.bind()?;
        // The driver has no empty allocation.
        Ok(Self { gpu, bytes: pin(bytes.max(1))? })
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.bytes
    }
}

impl Drop for PinnedMemory {
    /// Freeing waits for the whole GPU, which a failed job must not do. The memory then stays.
    fn drop(&mut self) {
        if self.gpu.main_stream().synchronize().and_then(|()| self.gpu.bind()).is_ok() {
            let start = std::mem::take(&mut self.bytes).as_mut_ptr();
            // SAFETY: `pin` made it, nothing borrows it any longer, and every copy to it has ended.
            let _ = unsafe { result::free_host(start.cast()) };
        }
    }
}

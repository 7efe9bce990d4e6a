//! Owned and borrowed ranges of a GPU's memory.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, result};

use super::{Gpu, OrCannot, Stream};
use crate::error::{ErrorKind, Result, error};

/// An allocation, which is zeroed and freed on the stream that it was made on. Another stream that uses it
/// must first wait for that stream, and that stream must wait for the other before the memory is dropped.
pub(crate) struct Memory {
    gpu: &'static Gpu,
    address: u64,
    pub(super) slice: CudaSlice<u8>,
}

/// A borrowed range of bytes on a GPU.
#[derive(Clone, Copy)]
pub(crate) struct GpuSlice<'a> {
    pub gpu: &'static Gpu,
    pub address: u64,
    pub len: usize,
    pub(super) owner: Owner<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Owner<'a> {
    Library(&'a Memory),
    /// A `cudarc` slice, which is used and freed in the order of this stream.
    User(&'a Arc<CudaStream>),
}

/// Has the driver's pool keep the memory that is freed. By default it releases that at each
/// synchronization, so candle, which allocates every tensor, would map its activations anew in each step.
/// The driver still takes from the pool what another allocation of this process needs, such as NCCL's.
pub(super) fn keep_freed(gpu: &Gpu) -> Result<()> {
    if !gpu.context().has_async_alloc() {
        return Ok(());
    }
    let mut threshold = u64::MAX;
    // SAFETY: The device is the context's, its default pool always exists, and this attribute is a `u64`.
    unsafe {
        result::device::get_default_mem_pool(gpu.context().cu_device()).and_then(|pool| {
            let value = (&raw mut threshold).cast();
            result::mem_pool::set_attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, value)
        })
    }
    .or_cannot(format_args!("configure the memory pool of {gpu}"))
}

impl Gpu {
    /// Has the driver's pool release the freed memory that it keeps.
    pub(in crate::device) fn trim_memory_pool(&'static self) -> Result<()> {
        if !self.context().has_async_alloc() {
            return Ok(());
        }
        let trim = || {
            // The driver counts memory as free only once a synchronization has seen the free.
            self.main_stream().raw.synchronize()?;
            // SAFETY: The device is the context's, and its default pool always exists.
            unsafe {
                let pool = result::device::get_default_mem_pool(self.context().cu_device())?;
                result::mem_pool::trim_to(pool, 0)
            }
        };
        trim().or_cannot(format_args!("release the idle memory of {self}"))
    }
}

impl Memory {
    pub fn zeros(stream: Stream<'_>, bytes: usize) -> Result<Self> {
        let gpu = stream.gpu;
        // The driver has no empty allocation.
        let slice = stream.raw.alloc_zeros::<u8>(bytes.max(1));
        let slice = slice.or_cannot(format_args!("allocate {bytes} bytes on {gpu}")).map_err(|cause| {
            let [held, total] = [gpu.allocated.load(Relaxed), gpu.properties.bytes].map(|bytes| bytes >> 20);
            match cause.kind() {
                ErrorKind::OutOfMemory => error!(
                    OutOfMemory,
                    "{cause}; this rank's buffers hold {held} of its {total} MiB. Shard over more ranks, \
                     use a smaller batch, or use \"cpu\""
                ),
                _ => cause,
            }
        })?;
        let earlier = gpu.allocated.fetch_add(slice.len(), Relaxed);
        gpu.most_allocated.fetch_max(earlier + slice.len(), Relaxed);
        let address = slice.device_ptr(stream.raw).0;
        Ok(Self { gpu, address, slice })
    }

    pub fn gpu_slice(&self) -> GpuSlice<'_> {
        GpuSlice {
            gpu: self.gpu,
            address: self.address,
            len: self.slice.len(),
            owner: Owner::Library(self),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.gpu.allocated.fetch_sub(self.slice.len(), Relaxed);
    }
}

impl<'a> GpuSlice<'a> {
    /// Some of the bytes. It panics if the range is out of bounds.
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { address: self.address + range.start as u64, len: range.len(), ..self }
    }

    /// The slice's own stream, if it is a user's slice on another stream than the main one. Work on the
    /// slice must wait for that stream, which must then wait for the work.
    pub fn user_stream(self) -> Option<Stream<'a>> {
        match self.owner {
            Owner::User(stream) if stream != self.gpu.main_stream().raw => {
                Some(Stream { gpu: self.gpu, raw: stream })
            }
            _ => None,
        }
    }
}

//! The GPU's side of a [`Readback`](crate::device::Readback).

#![allow(unsafe_code)]

use cudarc::driver::{CudaEvent, result};

use super::transfer::pin;
use super::{Gpu, OrCannot};
use crate::device::View;
use crate::error::{Result, error};

/// Pinned memory for some `f64` values, which the GPU's main stream copies to.
pub(in crate::device) struct PinnedCopy {
    gpu: &'static Gpu,
    memory: &'static mut [u8],
    /// The part of `memory` that is used.
    bytes: usize,
    /// Completes with the last copy.
    arrived: Option<CudaEvent>,
}

impl PinnedCopy {
    pub fn new(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<f64>());
        let idle = gpu.idle_readbacks.lock().extract_if(.., |idle| idle.len() >= bytes).next();
        gpu.bind()?;
        let memory = idle.map_or_else(|| pin(bytes.max(1)), Ok)?;
        Ok(Self { gpu, memory, bytes, arrived: None })
    }

    pub fn start(&mut self, values: View<'_>) -> Result<()> {
        let (gpu, target) = (self.gpu, &mut self.memory[..self.bytes]);
        let address = gpu.main_stream().address::<f64>(values)?;
        assert_eq!(values.len() * size_of::<f64>(), target.len());
        self.arrived = None;
        if !target.is_empty() {
            gpu.bind()?;
            // SAFETY: The lengths are equal. The target is never freed, and is not read before `arrived`.
            unsafe {
                result::memcpy_dtoh_async(target, address, gpu.main_stream().raw.cu_stream())
            }
            .or_cannot(format_args!("copy from {gpu}"))?;
        }
        self.arrived = Some(gpu.main_stream().record_event()?);
        Ok(())
    }

    pub fn wait(&self) -> Result<&[f64]> {
        let arrived = self.arrived.as_ref();
        let arrived =
            arrived.ok_or_else(|| error!(Invalid, "no copy from {} has started", self.gpu))?;
        self.gpu.main_stream().synchronize_event(arrived)?;
        Ok(bytemuck::cast_slice(&self.memory[..self.bytes]))
    }
}

impl Drop for PinnedCopy {
    /// Freeing pinned memory would wait for the whole GPU, so the next readback gets it. A copy that is
    /// still queued does no harm there: the next one follows it on the same stream.
    fn drop(&mut self) {
        self.gpu.idle_readbacks.lock().push(std::mem::take(&mut self.memory));
    }
}

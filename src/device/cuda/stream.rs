//! A stream of a GPU: ordering it against others, and launching kernels on it.

#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream, result};
use smallvec::SmallVec;

use super::{Gpu, GpuSlice, OrCannot, poll};
use crate::device::{Element, View};
use crate::error::{Result, ensure, error};

/// The threads in a block. It must equal `BLOCK` in `prelude.cu`.
pub(super) const BLOCK: usize = 256;

/// The threads in a warp.
const WARP: usize = 32;

/// The `f32` elements in a kernel's `Pack`.
pub(crate) const PACK: usize = 4;

/// The packs that `map` gives a thread at a time. It must equal `PACKS` in `prelude.cu`.
const PACKS: usize = 2;

/// A borrowed CUDA stream with its GPU. The library's kernels and copies are its methods.
#[derive(Clone, Copy)]
pub(crate) struct Stream<'a> {
    pub gpu: &'static Gpu,
    pub raw: &'a Arc<CudaStream>,
}

/// How much parallel work a kernel has. Kernels loop if they are given fewer threads than that.
#[derive(Clone, Copy)]
pub(crate) enum Grid {
    Threads(usize),
    /// The `f32` elements of a kernel that calls `map`.
    Elements(usize),
    Warps(usize),
    Blocks(usize),
}

impl Stream<'_> {
    /// An event that completes when the work queued on this stream so far has ended.
    pub fn record_event(self) -> Result<CudaEvent> {
        self.raw.record_event(None).or_cannot(format_args!("record an event on {}", self.gpu))
    }

    /// Makes later work on this stream wait for `event`. The host does not wait.
    pub fn wait_event(self, event: &CudaEvent) -> Result<()> {
        self.raw.wait(event).or_cannot(format_args!("order the streams of {}", self.gpu))
    }

    /// Makes later work on this stream wait for the work queued on `other` so far. The host does not wait.
    pub fn wait_stream(self, other: Stream<'_>) -> Result<()> {
        self.wait_event(&other.record_event()?)
    }

    /// Blocks this thread until `event`, or until the job fails.
    pub fn synchronize_event(self, event: &CudaEvent) -> Result<()> {
        let checks = self.gpu.checks();
        poll(|_| {
            let complete = event.try_is_complete().or_cannot(format_args!("wait for {}", self.gpu));
            // The job is checked after the event, because an abort completes events too.
            checks.iter().try_for_each(|check| check.job_status()).and(complete)
        })
    }

    /// Blocks this thread until the stream is idle, and the ranks' collectives are known to have matched.
    pub fn synchronize(self) -> Result<()> {
        let (end, checks) = (self.record_event()?, self.gpu.checks());
        // The check runs while the GPU works, and has usually ended first.
        checks.iter().for_each(|check| check.report());
        self.synchronize_event(&end)?;
        checks.iter().try_for_each(|check| check.confirm())
    }

    /// The memory of an operand, which must be on this GPU.
    pub fn operand(self, view: View<'_>) -> Result<GpuSlice<'_>> {
        view.gpu_slice().filter(|slice| slice.gpu == self.gpu).ok_or_else(|| {
            error!(Invalid, "{view} are on {}, but they are needed on {}", view.device(), self.gpu)
        })
    }

    /// The address of an operand, which must be on this GPU and of type `T`.
    pub fn address<T: Element>(self, view: View<'_>) -> Result<u64> {
        view.expect::<T>()?;
        let slice = self.operand(view)?;
        // The user's stream could free the slice while the kernel runs.
        ensure!(
            slice.user_stream().is_none(),
            "{view} belong to another stream, so no kernel of the library takes them"
        );
        Ok(slice.address)
    }

    /// # Safety
    ///
    /// `arguments` must match the kernel's parameters. Until this stream has run the kernel, all memory
    /// that it reaches through them must stay allocated, and what it writes must be borrowed exclusively.
    pub unsafe fn launch(self, kernel: &str, grid: Grid, arguments: &[&dyn Any]) -> Result<()> {
        let blocks = match grid {
            Grid::Threads(threads) => threads.div_ceil(BLOCK),
            Grid::Elements(elements) => elements.div_ceil(BLOCK * PACKS * PACK),
            Grid::Warps(warps) => warps.div_ceil(BLOCK / WARP),
            Grid::Blocks(blocks) => blocks,
        };
        if blocks == 0 {
            return Ok(());
        }
        self.gpu.bind()?;
        let function = self.gpu.module()?.function(kernel)?;
        let address = |&argument: &&dyn Any| ptr::from_ref(argument).cast::<c_void>().cast_mut();
        let mut arguments: SmallVec<[_; 12]> = arguments.iter().map(address).collect();
        let (grid, block) = ((blocks.min(1 << 20) as u32, 1, 1), (BLOCK as u32, 1, 1));
        // SAFETY: The caller vouches for the arguments, which the driver copies before it returns.
        unsafe {
            result::launch_kernel(function, grid, block, 0, self.raw.cu_stream(), &mut arguments)
        }
        .or_cannot(format_args!("launch {kernel} on {}", self.gpu))
    }
}

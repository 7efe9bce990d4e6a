//! NVIDIA GPUs. The driver and the libraries are loaded when they are first needed.
//!
//! Each [`Gpu`] has one *main* stream, which orders all computing, copying and freeing. Kernels and copies
//! are methods of [`Stream`], and a [`GpuSlice`] is a borrowed range of a GPU's memory.

pub(crate) mod cublas;
pub(crate) mod driver;
mod gpu;
mod interop;
mod kernels;
pub(crate) mod library;
mod memory;
mod module;
pub(crate) mod nvrtc;
mod pinned;
pub(crate) mod program;
mod readback;
mod stream;
#[cfg(test)]
mod tests;
mod timing;
mod transfer;

use std::thread;
use std::time::Duration;

pub(crate) use self::driver::OrCannot;
pub(crate) use self::gpu::{CollectiveCheck, Gpu};
pub(crate) use self::memory::{GpuSlice, Memory};
pub(crate) use self::nvrtc::Program;
pub(super) use self::pinned::PinnedMemory;
pub(super) use self::readback::PinnedCopy;
pub(crate) use self::stream::{Grid, PACK, Stream};
pub(crate) use self::timing::TimingEvent;
pub(super) use self::transfer::copy;
use crate::clock::Stopwatch;
use crate::error::Result;

/// Calls `done` with the time waited, until it returns true or an error. Unlike the driver's own waits,
/// this one can end when the job fails.
pub(crate) fn poll(mut done: impl FnMut(Duration) -> Result<bool>) -> Result<()> {
    let start = Stopwatch::start();
    while !done(start.elapsed())? {
        match start.elapsed() {
            waited if waited < Duration::from_micros(200) => thread::yield_now(),
            // Each pause is a small share of the time waited, so a short wait is not made much longer.
            waited => thread::sleep((waited / 64).min(Duration::from_millis(5))),
        }
    }
    Ok(())
}

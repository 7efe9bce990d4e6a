//! NVIDIA GPUs. The driver and the libraries are loaded when they are first needed.
//!
//! A *GPU* has one *main* stream, which orders all computing, copying and freeing. A *stream* is a
//! stream together with what can be launched on it, and a *slice* is a range of a GPU's memory.

pub(crate) mod cublas;
pub(crate) mod driver;
mod gpu;
mod interop;
pub(crate) mod kernels;
pub(crate) mod library;
mod memory;
mod module;
pub(crate) mod nvrtc;
#[allow(dead_code)]
mod readback;
mod stream;
#[cfg(test)]
mod tests;
mod timing;
mod transfer;

use std::thread;
use std::time::{Duration, Instant};

pub(crate) use self::driver::OrCannot;
pub(crate) use self::gpu::{CollectiveCheck, Gpu};
pub(crate) use self::memory::{GpuSlice, Memory};
pub(crate) use self::nvrtc::Program;
pub(super) use self::readback::PinnedCopy;
pub(crate) use self::stream::{Grid, PACK, Stream};
pub(crate) use self::timing::TimingEvent;
pub(super) use self::transfer::copy;
use crate::error::Result;

/// Asks until the answer is yes. The driver's own waits cannot be given up, and this one can.
pub(crate) fn poll(mut done: impl FnMut(Duration) -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !done(start.elapsed())? {
        match start.elapsed() {
            waited if waited < Duration::from_micros(200) => thread::yield_now(),
            // Pauses grow with the wait, so they add a fixed small share to it.
            waited => thread::sleep((waited / 64).min(Duration::from_millis(5))),
        }
    }
    Ok(())
}

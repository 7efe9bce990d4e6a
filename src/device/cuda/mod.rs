//! NVIDIA GPUs. The driver and the libraries are loaded when they are first needed.
//!
//! A *GPU* has one *main* stream, which orders all computing, copying and freeing. A *lane* is a
//! stream together with what can be launched on it, and a *span* is a range of a GPU's memory.

pub(crate) mod cublas;
pub(crate) mod driver;
mod gpu;
mod interop;
pub(crate) mod kernels;
mod lane;
pub(crate) mod library;
mod memory;
mod module;
mod moment;
pub(crate) mod nvrtc;
#[allow(dead_code)]
mod readback;
#[cfg(test)]
mod tests;
mod transfer;

use std::thread;
use std::time::{Duration, Instant};

pub(crate) use self::driver::Attempt;
pub(crate) use self::gpu::{Audit, Gpu};
pub(crate) use self::lane::{Grid, Lane, PACK};
pub(crate) use self::memory::{Memory, Span};
pub(crate) use self::moment::Moment;
pub(crate) use self::nvrtc::Program;
pub(super) use self::readback::PinnedCopy;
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

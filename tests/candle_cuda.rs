//! The adapter's tests alone, which `scripts/gpu-check --candle` packs. A program with all tests is too large for that.

#![allow(
    dead_code,
    unused_imports,
    unused_macros,
    reason = "the other tests use the rest of the shared modules"
)]

mod candle;
mod common;
mod training {
    pub mod recorder;
    pub mod support;
}

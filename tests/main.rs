//! The integration tests. They are one program, so that the library's generic code is compiled once.
//!
//! They also share one process. A test that changes the state of its process, such as the `tracing`
//! subscriber or a limit, does so only in the ranks that it starts.

#[cfg(feature = "cli")]
mod bench;
#[cfg(feature = "candle")]
mod candle;
#[cfg(feature = "cli")]
mod cluster;
mod collectives;
mod common;
#[cfg(all(feature = "cuda", feature = "cli"))]
mod cuda;
#[cfg(feature = "cli")]
mod elastic;
mod examples;
mod failures;
#[cfg(feature = "cli")]
mod import;
#[cfg(feature = "cli")]
mod launcher;
mod layout;
mod limits;
mod mesh;
mod misuse;
mod models;
mod nn;
mod parallel;
mod placement;
#[cfg(feature = "cli")]
mod plan;
mod processes;
#[cfg(feature = "cli")]
mod trace;
#[cfg(all(feature = "cli", feature = "train"))]
mod train;
mod training;

//! Distributed training on an n-dimensional mesh of ranks.
//!
//! | Noun | What it is |
//! |---|---|
//! | [`World`] | This process's rank, and its peers. [`launch`] starts them. |
//! | [`Buffer`] | Flat typed memory on a [`Device`] |
//! | [`Group`] | Ordered ranks, and their collectives |
//! | [`DeviceMesh`] | A named n-dimensional arrangement of ranks, with a group for each dimension |
//! | [`Units`](model::Units) | A model's parameters, in blocks that are gathered and reduced together |
//! | [`DataParallel`] | What a training loop and an [`Optimizer`] see of a strategy: [`Ddp`] or [`Hsdp`] |
//!
//! [`data`] deals out samples, and [`checkpoint`] saves and resumes a run. [`nn`] has the layers of a transformer, and
//! [`models`] a decoder of the Llama family. Dimensions called `"tp"`, `"cp"` and `"pp"` work through [`nn::TensorParallel`],
//! [`nn::ContextParallel`] and [`pipeline`]. With [`elastic`], a run outlives the loss of a replica.
//!
//! ```standalone_crate
//! use devicemesh::{DeviceMesh, ReduceOp, launch};
//!
//! fn main() -> launch::Exit {
//!     launch::run(8, |_| {
//!         let mesh = DeviceMesh::new("cpu", [2, 4], ["replicate", "shard"])?;
//!         let mut count = [1];
//!         mesh.group("shard")?.all_reduce(&mut count, ReduceOp::Sum)?;
//!         assert_eq!(count, [4]);
//!         Ok(())
//!     })
//! }
//! ```

#[cfg(feature = "candle")]
pub mod candle;
pub mod checkpoint;
mod clock;
pub mod comm;
pub mod data;
pub mod ddp;
pub mod device;
#[doc(hidden)]
pub mod doctor;
pub mod elastic;
mod error;
mod hash;
pub mod hsdp;
pub mod launch;
pub mod mesh;
pub mod model;
pub mod models;
mod net;
pub mod nn;
pub mod optim;
mod os;
pub mod pipeline;
mod quorum;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod simulation;
mod start;
mod trace;
#[cfg(feature = "train")]
pub mod train;
mod world;

pub use comm::{Group, Pending, ReduceOp};
#[cfg(feature = "cuda")]
pub use cudarc;
pub use ddp::{Ddp, DdpConfig};
pub use device::{Buffer, DType, Device, DeviceKind};
pub use error::{Error, ErrorKind, Result};
pub use hsdp::{Hsdp, HsdpConfig};
pub use mesh::DeviceMesh;
pub use model::{DataParallel, Optimizer};
pub use world::World;
pub use {half, ndarray};

/// Makes the manual's code a part of the tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/mesh.md")]
#[doc = include_str!("../docs/hsdp.md")]
#[doc = include_str!("../docs/ddp.md")]
#[doc = include_str!("../docs/long-runs.md")]
#[doc = include_str!("../docs/optimizers.md")]
#[doc = include_str!("../docs/transformers.md")]
#[doc = include_str!("../docs/launching.md")]
#[doc = include_str!("../docs/cluster.md")]
#[doc = include_str!("../docs/hsdp-tp.md")]
#[doc = include_str!("../docs/context.md")]
#[doc = include_str!("../docs/pipelines.md")]
#[doc = include_str!("../docs/elastic.md")]
struct Manual;

#[cfg(all(doctest, feature = "cuda"))]
#[doc = include_str!("../docs/gpu.md")]
struct GpuManual;

#[cfg(all(doctest, feature = "candle"))]
#[doc = include_str!("../docs/candle.md")]
struct CandleManual;

//! Distributed training on an n-dimensional mesh of ranks.

pub mod comm;
pub mod device;
mod error;
mod hash;
pub mod hsdp;
pub mod launch;
pub mod mesh;
pub mod model;
pub mod nn;
pub mod optim;
mod world;

pub use comm::{Group, Pending, ReduceOp};
pub use device::{Buffer, DType, Device, DeviceKind};
pub use error::{Error, ErrorKind, Result};
pub use hsdp::{Hsdp, HsdpConfig};
pub use mesh::DeviceMesh;
pub use model::{DataParallel, Optimizer};
pub use world::World;
pub use {half, ndarray};

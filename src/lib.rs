//! Distributed training on an n-dimensional mesh of ranks.

pub mod comm;
pub mod device;
mod error;
mod hash;
pub mod launch;
pub mod mesh;
mod world;

pub use comm::{Group, Pending, ReduceOp};
pub use device::{Buffer, DType, Device, DeviceKind};
pub use error::{Error, ErrorKind, Result};
pub use mesh::DeviceMesh;
pub use world::World;
pub use {half, ndarray};

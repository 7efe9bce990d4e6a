//! Meshes of ranks.
//!
//! A [`Layout`] says which rank sits where, and needs no process. A [`Dim`] picks one of its
//! dimensions, by name or by index. A [`Shape`] is its sizes as a command line gives them, and a
//! [`Parallelism`] is the sizes of the five dimensions that the library knows by name.
//! A [`DeviceMesh`] is a layout with a group for each dimension. A [`Placement`] says how the ranks of one
//! dimension hold a tensor.

mod device_mesh;
mod dim;
mod layout;
mod parallelism;
mod placement;
mod shape;

pub use device_mesh::DeviceMesh;
pub use dim::Dim;
pub use layout::Layout;
pub use parallelism::Parallelism;
pub(crate) use parallelism::{CP, PP, REPLICATE, TP};
pub use placement::{Placement, Run, TensorPart};
pub use shape::Shape;

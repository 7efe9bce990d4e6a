//! The few layers that the recipes and benchmarks need, differentiated by hand.
//!
//! A layer declares its parameters in a [`Units`](crate::model::Units), and holds only their ids.
//! It computes on a [`Matrix`] with one row for each sample, on whichever device that is. There is
//! no tape: `backward` takes the input that `forward` had, and the gradient of its output.
//! Weights that are lent in bf16 are widened, and the layers compute in `f32`. Long sums keep their small
//! terms: a loss sums a row in `f64` where `f32` would lose them, and the gradients of biases and
//! embeddings are summed as trees.
//!
//! ```
//! use devicemesh::model::Units;
//! use devicemesh::nn::{Linear, Loss, Matrix};
//! use devicemesh::optim::{Sgd, SgdConfig};
//! use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Optimizer};
//!
//! let mut units = Units::new();
//! let unit = units.add_unit("line");
//! let line = Linear::new(&mut units, unit, "line", 1, 1);
//! let mesh = DeviceMesh::new("cpu", [1], ["shard"])?;
//! let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
//! let mut optimizer = Sgd::new(&model, 0.5, SgdConfig::default())?;
//!
//! let x = Matrix::from_slice(mesh.device(), [2, 1], &[-1.0, 1.0])?;
//! let target = Matrix::from_slice(mesh.device(), [2, 1], &[-1.0, 5.0])?;
//! let y = model.forward(unit, |params| line.forward(params, &x))?;
//! let loss = Loss::mean_squared_error(&y, &target)?;
//! model.backward(unit, |params, grads| line.backward(params, grads, &x, loss.gradient()))?;
//! optimizer.step(&model)?;
//! assert!((model.read(line.weight())?.sum() - 3.0).abs() < 1e-6);
//! # Ok::<(), devicemesh::Error>(())
//! ```

mod activation;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod embedding;
mod factor;
mod kernels;
mod linear;
mod loss;
mod matrix;
mod product;
mod sum_tree;
mod tokens;
mod weight;

pub use self::activation::Activation;
pub use self::embedding::Embedding;
pub use self::factor::Factor;
pub use self::linear::Linear;
pub use self::loss::Loss;
pub use self::matrix::Matrix;
pub use self::tokens::Tokens;
#[cfg(feature = "candle")]
pub(crate) use self::{
    kernels::{add_to_table, look_up, multiply_on},
    weight::Weight,
};

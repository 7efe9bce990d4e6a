//! The layers of a transformer, differentiated by hand, with tuned kernels for the CPU and for CUDA.
//!
//! A layer declares its parameters in a [`Units`](crate::model::Units), and holds only their ids.
//! It computes on a [`Matrix`] with one row for each sample or token, on whichever device that is. There is
//! no tape: `backward` takes the input that `forward` had, and the gradient of its output.
//!
//! A layer computes in the type of its input, `f32` or bf16, whichever type its weights are lent in. Sums and the
//! parameters' gradients are in `f32`. Long sums keep their small terms: a loss sums a row in `f64` where `f32` would
//! lose them, and the gradients of biases, norms and embeddings are summed as trees.
//!
//! On the CPU a rank uses as many threads as `DEVICEMESH_THREADS`, `RAYON_NUM_THREADS` or `OMP_NUM_THREADS` says, and
//! otherwise its share of the host's cores. Their number changes no result.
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
mod attention;
mod context_parallel;
mod convert;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod dropout;
mod embedding;
mod factor;
mod gemm;
mod head;
mod kernels;
mod linear;
mod lora;
mod loss;
mod math;
mod matrix;
mod norm;
mod product;
mod rotary;
mod sequences;
mod split_heads;
mod sum_tree;
mod targets;
mod tensor_parallel;
mod token_loss;
mod token_split;
mod tokens;

pub use self::activation::{Activation, SwiGlu};
pub use self::attention::{Attended, Attention};
pub use self::context_parallel::ContextParallel;
pub use self::dropout::{Dropout, Randomness};
pub use self::embedding::Embedding;
pub use self::factor::Factor;
pub use self::head::HeadLoss;
pub(crate) use self::head::most_rows as most_scored_rows;
pub use self::linear::Linear;
pub use self::lora::LoraLinear;
pub use self::loss::Loss;
pub use self::matrix::Matrix;
pub use self::norm::{LayerNorm, RmsNorm};
use self::product::multiply;
pub use self::rotary::Rotary;
pub use self::sequences::Sequences;
pub use self::split_heads::SplitHeads;
pub use self::targets::{Targets, TokenLosses};
pub use self::tensor_parallel::TensorParallel;
pub use self::token_split::{Gathered, TokenSplit};
pub use self::tokens::Tokens;

/// The kernels on borrowed memory, which the candle adapter offers as operations.
#[cfg(feature = "candle")]
pub(crate) mod raw {
    pub(crate) use super::activation::{swiglu, swiglu_backward};
    pub(crate) use super::attention::AttentionResults;
    pub(crate) use super::convert::{all, convert};
    pub(crate) use super::head::{Head, HeadBackward};
    pub(crate) use super::kernels::{add_rows, add_to_table, rows_of};
    pub(crate) use super::norm::Normalization;
    pub(crate) use super::product::multiply;
}

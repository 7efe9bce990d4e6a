//! DDP and HSDP for models that are written with [candle](candle_core).
//!
//! A [`Blueprint`] runs your constructors once to learn the parameters, and gives a [`Block`] for each.
//! A [`Trainer`] runs a block: it gets the weights from the strategy, builds the module from them, and
//! makes the whole computation one custom operation in candle's graph. So blocks combine like any other
//! operation, and the library learns when each block's backward begins and ends.
//!
//! ```
//! use devicemesh::candle::candle_core::Tensor;
//! use devicemesh::candle::{Blueprint, Trainer, candle_nn};
//! use devicemesh::optim::{Sgd, SgdConfig};
//! use devicemesh::{Ddp, DdpConfig, DeviceMesh, Optimizer};
//!
//! let mut blueprint = Blueprint::new();
//! let line = blueprint.whole(|vb| candle_nn::linear(1, 1, vb))?;
//! let model = Ddp::new(&DeviceMesh::new("cpu", [1], ["dp"])?, blueprint.units(), DdpConfig::default())?;
//! let (trainer, mut optimizer) = (Trainer::new(&model)?, Sgd::new(&model, 0.5, SgdConfig::default())?);
//!
//! let x = Tensor::new(&[[-1.0_f32], [1.0]], trainer.device())?;
//! let error = |trainer: &Trainer| candle_nn::loss::mse(&trainer.forward(&line, &x)?, &(&x * 3.0)?);
//! trainer.backward(&error(&trainer)?)?;
//! optimizer.step(&model)?;
//! assert!(error(&trainer.evaluating())?.to_scalar::<f32>()? < 1e-10);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backward;
mod blueprint;
mod bridge;
mod check;
mod dropout;
mod embedding;
mod invocation;
mod linear;
mod node;
mod norm;
pub mod ops;
mod pipeline;
mod scope;
mod trainer;
mod weight;

pub use {candle_core, candle_nn};

pub use self::blueprint::{Block, Blueprint};
pub use self::dropout::Dropout;
pub use self::embedding::Embedding;
pub use self::linear::Linear;
pub use self::norm::{LayerNorm, RmsNorm};
pub use self::trainer::{Activations, Trainer};

/// The possible causes, for an error about a gradient that is missing altogether.
const LOST_GRADIENT: &str = "either the loss does not depend on them, or an operation on the way to the loss \
     passes no gradient on. Among those are detach, rounding, a product with the number 0 and in-place writes; \
     also, candle has no backward for RmsNorm, LayerNorm, rms_norm, layer_norm, softmax_last_dim, rope, rope_i, \
     rope_thd, fused attention and quantized products. devicemesh::candle has replacements for most";

impl From<crate::Error> for candle_core::Error {
    fn from(error: crate::Error) -> Self {
        // `Io` is the only variant that prints the inner error unchanged, and lets it be downcast again.
        Self::Io(std::io::Error::other(error))
    }
}

/// An error that began in the library gets its kind and rank back. Any other error is
/// [`Invalid`](crate::ErrorKind::Invalid).
impl From<candle_core::Error> for crate::Error {
    fn from(error: candle_core::Error) -> Self {
        let ours = match &error {
            candle_core::Error::Io(cause) => cause.get_ref().and_then(|cause| cause.downcast_ref()),
            _ => None,
        };
        ours.cloned().unwrap_or_else(|| Self::new(crate::ErrorKind::Invalid, error))
    }
}

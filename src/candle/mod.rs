//! DDP and HSDP for models that are written with [candle](candle_core).
//!
//! A [`Blueprint`] runs your constructors once to learn the parameters, and gives a [`Block`] for each.
//! A [`Trainer`] runs a block: it has the strategy lend the weights, builds the module from them in a
//! *scope*, and makes the whole *run* one *node* of candle's graph. So blocks combine like any other
//! operation, and the library learns when each one's backward begins and ends.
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

mod blueprint;
mod bridge;
mod check;
mod embedding;
mod invocation;
mod linear;
mod node;
mod norm;
pub mod ops;
mod scope;
mod trainer;

pub use {candle_core, candle_nn};

pub use self::blueprint::{Block, Blueprint};
pub use self::embedding::Embedding;
pub use self::linear::Linear;
pub use self::norm::{LayerNorm, RmsNorm};
pub use self::trainer::{Activations, Trainer};

/// Completes an error about a gradient that is missing.
const LOST_GRADIENT: &str = "candle has no backward for RmsNorm, LayerNorm, rms_norm, layer_norm, softmax_last_dim, sdpa, \
     rope, rope_i and rope_thd, and does not say so; use those of devicemesh::candle";

impl From<crate::Error> for candle_core::Error {
    fn from(error: crate::Error) -> Self {
        // The one variant that shows its contents unchanged, and gives them back.
        Self::Io(std::io::Error::other(error))
    }
}

/// One that began as the library's has its kind and rank again. Any other is [`Invalid`](crate::ErrorKind::Invalid).
impl From<candle_core::Error> for crate::Error {
    fn from(error: candle_core::Error) -> Self {
        let ours = match &error {
            candle_core::Error::Io(cause) => cause.get_ref().and_then(|cause| cause.downcast_ref()),
            _ => None,
        };
        ours.cloned().unwrap_or_else(|| Self::new(crate::ErrorKind::Invalid, error))
    }
}

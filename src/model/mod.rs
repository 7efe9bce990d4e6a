//! What a strategy, an optimizer and a training loop know of a model.
//!
//! [`Units`] describes the parameters, grouped into *units* that are gathered and reduced together.
//! A [`DataParallel`] strategy owns their memory. It lends weights as [`Params`] and gradients as
//! [`Grads`] to the code that computes, and each [`Shard`] to an [`Optimizer`].

mod agree;
mod buffers;
mod data_parallel;
mod engine;
mod flags;
mod grad_norm;
mod grads;
mod ids;
mod init;
mod link;
mod optimizer;
mod optimizer_state;
mod param;
mod params;
mod partial_gradients;
mod phase;
mod reducer;
mod replicas;
mod schedule;
mod selection;
mod settings;
mod sharding;
pub(crate) mod spans;
mod stats;
mod store;
mod units;
mod waits;

pub(crate) use self::agree::{agree, data_dims};
pub use self::buffers::LentBuffer;
pub(crate) use self::data_parallel::Sealed;
pub use self::data_parallel::{DataParallel, GradientSync, Pass};
pub(crate) use self::engine::{Engine, Policy, RunIdentity, ScaleOn, StepRequest, Tally, Update};
pub use self::grad_norm::GradNorm;
pub use self::grads::{Gradient, Grads, Write};
pub use self::ids::{BufferId, ParamId, UnitId};
pub use self::init::Init;
pub(crate) use self::link::Link;
pub(crate) use self::optimizer::Reported;
pub use self::optimizer::{Optimizer, Piece, Shard};
pub use self::optimizer_state::OptimizerState;
pub use self::param::Param;
pub(crate) use self::param::within;
pub use self::params::Params;
pub(crate) use self::phase::Phase;
pub(crate) use self::reducer::{GradientMemory, Progress, Reducer};
pub(crate) use self::schedule::PipelineTask;
pub(crate) use self::settings::{Divisor, Settings, shared_setters};
pub(crate) use self::sharding::{Groups, Sharding, Slice};
pub(crate) use self::store::{Keep, Store};
pub use self::units::Units;
pub(crate) use self::units::{MAX_UNIT_LEN, NamedBuffer, aligned};

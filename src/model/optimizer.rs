//! What an optimizer sees of a model: this rank's share of each unit.

use std::ops::Range;

use super::{DataParallel, OptimizerState, ParamId, UnitId};
use crate::device::{View, ViewMut};
use crate::error::Result;

/// This rank's slice of one unit's trainable parameters, with its reduced gradient.
///
/// An optimizer that has only [some parameters](OptimizerState::for_params) gets a shard for each stretch of them
/// that lies side by side, so it may get several of one unit.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shard<'a> {
    /// The unit that it is a slice of.
    pub unit: UnitId,
    /// Its index among the optimizer's shards of that unit.
    pub(crate) stretch: usize,
    /// The weights, to be updated in place.
    pub weights: ViewMut<'a>,
    /// The sum of all ranks' gradients, as long as the weights.
    pub gradient: View<'a>,
    /// What the gradient must be multiplied by. Averaging and clipping are both in it, so neither
    /// takes a pass over memory.
    pub gradient_scale: f32,
    /// The scale as one `f64` on the device, if the host does not know it; `gradient_scale` is then NaN.
    /// Only the `step` of the library's own optimizers gets such a shard.
    pub(crate) stored_scale: Option<View<'a>>,
    /// The parameters to update, in order: those that are trainable and that some rank used. Padding,
    /// whose gradient is zero, may lie between them and after them.
    pub pieces: &'a mut [Piece],
    pub(crate) reported: &'a mut Reported,
}

/// What the library's optimizers say of themselves as they update a shard. Ranks can then compare it even if
/// the step is made by a closure or by a wrapper, which knows nothing of it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reported {
    pub lr: Option<f64>,
    /// The OR of a hash of each optimizer's rate and settings.
    pub settings: u64,
}

/// The part of one parameter that lies in a [`Shard`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// The parameter.
    pub param: ParamId,
    /// Where in the shard it lies. Empty if other ranks have all of it, so that all count its steps.
    pub range: Range<usize>,
    /// The row-major index in the parameter of its first element. If the parameter is split, that is an index
    /// in this rank's [part](super::Param::part), whose `runs` lead on to the whole tensor.
    pub offset: usize,
}

/// A rule that updates weights from their gradients.
///
/// ```
/// use devicemesh::model::Shard;
/// use devicemesh::{Optimizer, Result};
///
/// /// Moves each weight by one, against its gradient.
/// struct Sign;
///
/// impl Optimizer for Sign {
///     fn update(&mut self, shard: Shard<'_>) -> Result<()> {
///         let (weights, gradient) = (shard.weights.into_slice::<f32>()?, shard.gradient.as_slice::<f32>()?);
///         for at in shard.pieces.iter().flat_map(|piece| piece.range.clone()) {
///             weights[at] -= gradient[at].signum();
///         }
///         Ok(())
///     }
/// }
///
/// # use devicemesh::model::{Init, Units};
/// # use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig};
/// # let (mesh, mut units) = (DeviceMesh::new("cpu", [1], ["shard"])?, Units::new());
/// # let unit = units.add_unit("point");
/// let point = units.add_param(unit, "point", [2], Init::Constant(3.0));
/// let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
/// model.backward(unit, |_, grads| grads.add_to(point)?.copy_from(&[0.1_f32, -7.0]))?;
/// Sign.step(&model)?;
/// assert_eq!(model.read(point)?, ndarray::array![2.0, 4.0].into_dyn());
/// # Ok::<(), devicemesh::Error>(())
/// ```
pub trait Optimizer {
    /// Updates one shard.
    fn update(&mut self, shard: Shard<'_>) -> Result<()>;

    /// What a checkpoint saves and restores, and what ranks compare at each step. With none, this optimizer has
    /// all parameters, and saving it is an error.
    fn state(&mut self) -> Option<&mut OptimizerState> {
        None
    }

    /// Completes the gradients' reduction, and updates this optimizer's parameters. The gradients are cleared
    /// once all trainable parameters have been stepped, so several optimizers step one after the other.
    ///
    /// It is refused, and changes nothing, if a clip has found a norm that is not finite.
    fn step(&mut self, model: &dyn DataParallel) -> Result<()> {
        let request =
            self.state().map(|state| state.request(model)).transpose()?.unwrap_or_default();
        model.engine().step(&request, |update| update.each_shard(&mut |shard| self.update(shard)))
    }
}

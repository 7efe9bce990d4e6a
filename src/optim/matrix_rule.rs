//! Update rules that need whole matrices.

use crate::device::{View, ViewMut};
use crate::error::Result;
use crate::model::Param;
use crate::nn::Matrix;

/// A rule that cannot treat each element alone, as [`Muon`](super::Muon) cannot. [`WholeMatrix`](super::WholeMatrix) runs it.
///
/// In each step, every rank [prepares](Self::prepare) its piece of a matrix. One rank, the matrix's *owner*, gets all
/// pieces and [transforms](Self::transform) them. Every rank then [applies](Self::apply) its piece of the result.
///
/// ```
/// use devicemesh::device::{View, ViewMut};
/// use devicemesh::model::Param;
/// use devicemesh::nn::Matrix;
/// use devicemesh::optim::{MatrixPiece, MatrixRule, WholeMatrix};
/// use devicemesh::{Optimizer, Result};
///
/// /// Moves each matrix by the learning rate, against its gradient.
/// struct Normalised;
///
/// impl MatrixRule for Normalised {
///     const NAME: &str = "normalised";
///
///     fn prepare(&mut self, piece: MatrixPiece<'_>, mut input: ViewMut<'_>) -> Result<()> {
///         input.copy_from(&piece.gradient)
///     }
///
///     fn transform(&mut self, _: &Param, mut matrix: Matrix) -> Result<Matrix> {
///         matrix.scale(matrix.norm()?.recip() as f32).map(|()| matrix)
///     }
///
///     fn apply(&mut self, piece: MatrixPiece<'_>, result: View<'_>) -> Result<()> {
///         let pairs = piece.weights.into_slice::<f32>()?.iter_mut().zip(result.as_slice::<f32>()?);
///         pairs.for_each(|(weight, direction)| *weight -= piece.lr as f32 * direction);
///         Ok(())
///     }
/// }
///
/// # use devicemesh::model::{Init, Units};
/// # use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig};
/// # let (mesh, mut units) = (DeviceMesh::new("cpu", [1], ["shard"])?, Units::new());
/// # let unit = units.add_unit("layer");
/// let weight = units.add_param(unit, "weight", [1, 2], Init::Constant(0.0));
/// let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
/// model.backward(unit, |_, grads| grads.add_to(weight)?.copy_from(&[0.0_f32, 4.0]))?;
/// WholeMatrix::new(&model, [weight], 0.5, Normalised)?.step(&model)?;
/// assert_eq!(model.read(weight)?.sum(), -0.5);
/// # Ok::<(), devicemesh::Error>(())
/// ```
pub trait MatrixRule: Sized {
    /// The rule's name in checkpoints.
    const NAME: &str;

    /// The names of the `f32` values that it keeps for each weight. They are sharded, and start as zeros.
    const SLOTS: &[&str] = &[];

    /// Refuses bad settings, and returns the settings as text. It is called once, and ranks compare
    /// the text at each step.
    fn check(&self) -> Result<String> {
        Ok(String::new())
    }

    /// Sets every element of `input`, which is this rank's piece of the matrix that the owner will get.
    fn prepare(&mut self, piece: MatrixPiece<'_>, input: ViewMut<'_>) -> Result<()>;

    /// Turns a whole matrix into one of the same shape. The owner depends on the mesh, so keep nothing between steps
    /// but the slots.
    fn transform(&mut self, param: &Param, matrix: Matrix) -> Result<Matrix>;

    /// Updates the weights, given this rank's piece of the owner's result.
    fn apply(&mut self, piece: MatrixPiece<'_>, result: View<'_>) -> Result<()>;
}

/// The elements of one matrix that this rank updates. There may be none.
#[derive(Debug)]
#[non_exhaustive]
pub struct MatrixPiece<'a> {
    /// The matrix.
    pub param: &'a Param,
    /// As [`Piece::offset`](crate::model::Piece::offset).
    pub offset: usize,
    /// The weights, to be updated in place.
    pub weights: ViewMut<'a>,
    /// The sum of all ranks' gradients.
    pub gradient: View<'a>,
    /// What the gradient must be multiplied by, for averaging and clipping.
    pub gradient_scale: f32,
    /// One for each of the rule's [slots](MatrixRule::SLOTS).
    pub slots: Vec<ViewMut<'a>>,
    /// The learning rate.
    pub lr: f64,
    /// The step that this is for the matrix, from 1.
    pub step: u64,
}

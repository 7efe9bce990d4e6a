//! Layers whose matrices are split over ranks.

use super::{Attention, Embedding, Linear, SplitHeads, TokenSplit};
use crate::comm::Group;
use crate::error::Result;
use crate::mesh::{DeviceMesh, Placement, TP};
use crate::model::{ParamId, Units};

/// Tensor parallelism with sequence parallelism, over a mesh's dimension `"tp"`. With no such dimension it changes
/// nothing, so a model is written once.
///
/// Split layers take all tokens. Everything between them, such as norms and residuals, takes a rank's
/// [own](Self::tokens) tokens. A [column](Self::column) layer follows a [`gather`](TokenSplit::gather), and a
/// [`reduce_scatter`](TokenSplit::reduce_scatter) follows a [row](Self::row) layer. In backward the two swap places.
///
/// The model's loss is the sum of the ranks' losses. So the library sums the gradient of every parameter that is not
/// split over these ranks, once in a step. All of them [count](crate::DataParallel::count_samples) all samples.
///
/// The manual's page on tensor parallelism has a whole program.
#[derive(Clone, Debug)]
pub struct TensorParallel {
    pub(super) group: Option<Group>,
}

impl TensorParallel {
    /// It does not communicate.
    pub fn new(mesh: &DeviceMesh) -> Self {
        Self { group: mesh.working_group(TP).cloned() }
    }

    /// Splits a layer's outputs, in blocks of `block`: each rank computes some columns of the result. The gradient of
    /// the input that its backward gives is a term of a sum.
    ///
    /// As a model's head, its [loss](super::HeadLoss) needs no rank to have all scores, and is the same on all.
    pub fn column(&self, units: &mut Units, layer: Linear, block: usize) {
        for param in [layer.weight()].into_iter().chain(layer.bias()) {
            self.place(units, param, Placement::split_in_blocks(0, block));
        }
    }

    /// Splits a layer's inputs, in blocks of `block`: each rank takes the columns that a column layer gave it, and
    /// computes a term of the result. The bias goes into the first rank's term.
    pub fn row(&self, units: &mut Units, layer: Linear, block: usize) {
        self.place(units, layer.weight(), Placement::split_in_blocks(1, block));
        if let Some((bias, group)) = layer.bias().zip(self.group.as_ref()) {
            units.leave_to_first_member(bias, group);
        }
    }

    /// Splits a table by its tokens. Its result is a term of a sum, as a row layer's is, and its
    /// [head](Embedding::head) is a column layer.
    #[must_use]
    pub fn embedding(&self, units: &mut Units, embedding: Embedding) -> Embedding {
        self.place(units, embedding.weight(), Placement::split(0));
        Embedding { is_split_by_tokens: self.group.is_some(), ..embedding }
    }

    /// Splits attention by its heads, of which each rank needs one.
    pub fn heads(&self, attention: Attention) -> Result<SplitHeads> {
        SplitHeads::new(self, attention)
    }

    /// Which of a batch's `count` tokens each rank has between the split layers.
    pub fn tokens(&self, count: usize) -> Result<TokenSplit> {
        TokenSplit::in_order(self.group.as_ref(), count)
    }

    pub(crate) fn group(&self) -> Option<&Group> {
        self.group.as_ref()
    }

    fn place(&self, units: &mut Units, param: ParamId, placement: Placement) {
        if let Some(group) = &self.group {
            units.place(param, placement, group);
            units.sum_whole_gradients_over(group);
        }
    }
}

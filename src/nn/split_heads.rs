//! Attention whose heads are split over ranks.

use super::{Attention, Linear, Matrix, Sequences, TensorParallel, Tokens, kernels};
use crate::error::{Result, ensure};
use crate::mesh::Placement;
use crate::model::Units;

/// This rank's heads of an [`Attention`], from [`TensorParallel::heads`].
///
/// A key head stays with the heads that share it. With fewer key heads than ranks that cannot be, so every rank has the
/// whole layers for keys and values, and [selects](Self::select) the key heads that its own heads use.
#[derive(Clone, Debug)]
pub struct SplitHeads {
    tensor: TensorParallel,
    whole: Attention,
    own: Attention,
    /// If the layers for keys and values stay whole: which of their heads are this rank's. One may be there twice.
    selected: Option<Vec<usize>>,
}

impl SplitHeads {
    pub(super) fn new(tensor: &TensorParallel, whole: Attention) -> Result<Self> {
        whole.shapes(&Sequences::new([])?)?;
        let (index, ranks) = tensor.group().map_or((0, 1), |group| (group.rank(), group.size()));
        let Attention { heads, key_heads, .. } = whole;
        ensure!(
            ranks <= heads,
            "attention with {heads} heads cannot be split over {ranks} ranks; tp can be from 1 to {heads}"
        );
        let (splits_keys, sharing) = (key_heads >= ranks, heads / key_heads);
        let part = Placement::split_in_blocks(0, if splits_keys { sharing } else { 1 }).part(
            [heads],
            index,
            ranks,
        )?;
        let key_head_of =
            Vec::from_iter(part.axis_range(0).into_iter().flatten().map(|head| head / sharing));
        // The kernels need equally many heads for each key head.
        let sharing =
            key_head_of.chunk_by(usize::eq).map(<[_]>::len).fold(0, greatest_common_divisor);
        let mut own = whole;
        (own.heads, own.key_heads) = (key_head_of.len(), key_head_of.len() / sharing);
        let selected = (!splits_keys).then(|| key_head_of.into_iter().step_by(sharing).collect());
        Ok(Self { tensor: tensor.clone(), whole, own, selected })
    }

    /// Splits the layers for the queries, the keys, the values and the output.
    pub fn split(&self, units: &mut Units, [query, key, value, output]: [Linear; 4]) {
        let Attention { heads, key_heads, head_width, .. } = self.whole;
        let block =
            if self.selected.is_some() { head_width } else { heads / key_heads * head_width };
        self.tensor.column(units, query, block);
        self.tensor.row(units, output, block);
        if self.selected.is_none() {
            self.tensor.column(units, key, head_width);
            self.tensor.column(units, value, head_width);
        }
    }

    /// Attention with this rank's heads.
    pub fn attention(&self) -> Attention {
        self.own
    }

    /// From the result of the layer for keys, or for values, to the input of [`attention`](Self::attention).
    pub fn select(&self, keys: Matrix) -> Result<Matrix> {
        let (Attention { key_heads, head_width, .. }, [tokens, _]) = (self.whole, keys.shape());
        let Some(rows) = self.rows(&keys)? else { return Ok(keys) };
        keys.expect([tokens, key_heads * head_width], "the result of a layer for keys or values")?;
        kernels::rows_of(keys.view(), head_width, &rows)?
            .reshape([tokens, self.own.key_heads * head_width])
    }

    /// The backward of [`select`](Self::select).
    pub fn select_backward(&self, dy: Matrix) -> Result<Matrix> {
        let (Attention { key_heads, head_width, .. }, [tokens, _]) = (self.whole, dy.shape());
        let Some(rows) = self.rows(&dy)? else { return Ok(dy) };
        dy.expect([tokens, self.own.key_heads * head_width], "the gradient of keys or values")?;
        let mut dx = Matrix::zeros(dy.device(), [tokens, key_heads * head_width])?;
        let dy = dy.reshape([rows.len(), head_width])?;
        kernels::add_to_table(dx.view_mut(), (&dy).into(), &rows, None)?;
        dx.into_dtype(dy.dtype())
    }

    /// The selected heads, in a matrix with a row for each key head of each token of `x`.
    fn rows(&self, x: &Matrix) -> Result<Option<Tokens>> {
        let rows_of = |selected: &Vec<usize>| {
            let starts = (0..x.shape()[0]).map(|token| token * self.whole.key_heads);
            Tokens::new(
                x.device(),
                starts.flat_map(|start| selected.iter().map(move |head| start + head)),
            )
        };
        self.selected.as_ref().map(rows_of).transpose()
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

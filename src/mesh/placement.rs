//! Which part of a tensor a rank holds. It is pure arithmetic.

use std::fmt;
use std::ops::Range;

use crate::error::{Result, ensure};

/// How the ranks along one dimension of a mesh hold a tensor, as PyTorch's `Replicate` and `Shard` say it.
///
/// ```
/// use devicemesh::mesh::Placement;
///
/// // The second of two ranks has the last two of five columns.
/// let part = Placement::split(1).part([2, 5], 1, 2)?;
/// assert_eq!((part.shape(), part.axis_range(1)), (&[2, 2][..], Some(3..5)));
/// let runs = Vec::from_iter(part.runs(0..4).map(|run| (run.local, run.global)));
/// assert_eq!(runs, [(0..2, 3..5), (2..4, 8..10)]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Every rank holds all of the tensor.
    Whole,
    /// Each rank holds a range of one axis. If the axis does not divide, the first ranks get one block more.
    #[non_exhaustive]
    Split {
        /// The axis of the tensor.
        axis: usize,
        /// How many neighbouring indices of that axis stay together.
        block: usize,
    },
}

/// The part of a tensor that one rank holds. Its elements lie row-major, as a tensor of their own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorPart {
    global_shape: Vec<usize>,
    shape: Vec<usize>,
    /// The axis that is cut, and the part's first index on it.
    axis: usize,
    start: usize,
}

/// Elements that lie side by side both in a [`TensorPart`] and in its whole tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Run {
    /// Their row-major indices in the part.
    pub local: Range<usize>,
    /// Their row-major indices in the whole tensor.
    pub global: Range<usize>,
}

impl Placement {
    /// Splits an axis as evenly as its size allows.
    pub fn split(axis: usize) -> Self {
        Self::split_in_blocks(axis, 1)
    }

    /// Splits an axis only at multiples of `block`, such as the width of an attention head.
    pub fn split_in_blocks(axis: usize, block: usize) -> Self {
        Self::Split { axis, block }
    }

    /// The part of a tensor of this `shape` that the rank at `index` of `count` holds. It may be empty.
    pub fn part(
        self,
        shape: impl AsRef<[usize]>,
        index: usize,
        count: usize,
    ) -> Result<TensorPart> {
        let shape = shape.as_ref();
        ensure!(index < count, "there is no part {index} among {count}");
        let len = shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size.max(1)));
        ensure!(len.is_some(), "the size of a tensor of shape {shape:?} overflows");
        let mut part = TensorPart::whole(shape);
        let Self::Split { axis, block } = self else { return Ok(part) };
        ensure!(axis < shape.len(), "a tensor of shape {shape:?} has no axis {axis} to split");
        ensure!(block > 0, "axis {axis} cannot be split in blocks of 0");

        let blocks = shape[axis].div_ceil(block);
        let boundary = |index: usize| {
            let blocks_before = index * (blocks / count) + index.min(blocks % count);
            blocks_before.saturating_mul(block).min(shape[axis])
        };
        (part.axis, part.start) = (axis, boundary(index));
        part.shape[axis] = boundary(index + 1) - part.start;
        Ok(part)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole => f.write_str("whole"),
            Self::Split { axis, block: 1 } => write!(f, "split along axis {axis}"),
            Self::Split { axis, block } => {
                write!(f, "split along axis {axis} in blocks of {block}")
            }
        }
    }
}

impl TensorPart {
    pub(crate) fn whole(shape: &[usize]) -> Self {
        Self { global_shape: shape.into(), shape: shape.into(), axis: 0, start: 0 }
    }

    /// The shape of the part.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The shape of the whole tensor.
    pub fn global_shape(&self) -> &[usize] {
        &self.global_shape
    }

    /// The part's indices along one axis of the whole tensor, if the tensor has that axis.
    pub fn axis_range(&self, axis: usize) -> Option<Range<usize>> {
        let start = if axis == self.axis { self.start } else { 0 };
        self.shape.get(axis).map(|size| start..start + size)
    }

    /// The number of elements in the part.
    pub fn len(&self) -> usize {
        elements(&self.shape)
    }

    /// Whether the part has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of elements in the whole tensor.
    pub fn global_len(&self) -> usize {
        elements(&self.global_shape)
    }

    /// Where a range of the part's elements lies in the whole tensor, in ascending order. What is past
    /// the part's end is left out.
    pub fn runs(&self, elements: Range<usize>) -> impl Iterator<Item = Run> + use<> {
        // From the cut axis inwards, the part is contiguous. One such stretch is a row here.
        let is_cut = self.shape != self.global_shape;
        let from = if is_cut { self.axis } else { 0 };
        let row = self::elements(&self.shape[from..]);
        let global_row = self::elements(&self.global_shape[from..]);
        let skipped = if is_cut { self.start * self::elements(&self.shape[from + 1..]) } else { 0 };

        let (mut next, end) = (elements.start, elements.end.min(self.len()));
        std::iter::from_fn(move || {
            (next < end).then(|| {
                let (start, len) = (next, (row - next % row).min(end - next));
                let global = start / row * global_row + skipped + start % row;
                next += len;
                Run { local: start..next, global: global..global + len }
            })
        })
    }
}

fn elements(shape: &[usize]) -> usize {
    shape.iter().fold(1, |len, &size| len.saturating_mul(size))
}

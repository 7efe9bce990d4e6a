//! Strided arithmetic on positions in a row-major array, the *root*.
//!
//! Read a position as a number in mixed radix. A [`Factor`] is one of its digits, and a dimension
//! is a list of digits, its [`Factors`]. One size and stride per dimension would not do: flattening
//! the first and last dimension of a 2x2x2 mesh gives positions 0, 1, 4, 5.

/// One digit of a position: it takes `size` values, `stride` positions apart.
#[derive(Clone, Copy)]
struct Factor {
    size: usize,
    stride: usize,
}

impl Factor {
    fn digit(self, position: usize) -> usize {
        position / self.stride % self.size
    }

    /// The distance at which this digit wraps around.
    fn period(self) -> usize {
        self.size * self.stride
    }
}

/// The digits that make up an index along a dimension, most significant first.
///
/// None has size 1, and neighbours that count as one digit are merged, so [`Factors::split`] is
/// never stopped by a boundary that is not real.
#[derive(Clone)]
pub(super) struct Factors(Vec<Factor>);

impl Factors {
    /// The dimensions of a root of this shape.
    pub fn row_major(shape: &[usize]) -> impl Iterator<Item = Self> {
        let mut stride: usize = shape.iter().product();
        shape.iter().map(move |&size| {
            stride /= size;
            Self::merged([Factor { size, stride }])
        })
    }

    /// One dimension that runs through all of `parts`, the last one fastest.
    pub fn join<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        Self::merged(parts.into_iter().flat_map(|part| &part.0).copied())
    }

    fn merged(factors: impl IntoIterator<Item = Factor>) -> Self {
        let mut merged: Vec<Factor> = Vec::new();
        for inner in factors.into_iter().filter(|factor| factor.size > 1) {
            match merged.last_mut() {
                Some(outer) if outer.stride == inner.period() => {
                    *outer = Factor { size: outer.size * inner.size, stride: inner.stride };
                }
                _ => merged.push(inner),
            }
        }
        Self(merged)
    }

    /// The inverse of [`Factors::join`], for `sizes` whose product is this dimension's size.
    ///
    /// `None` if no strides describe the parts, as when 0, 3, 1, 4, 2, 5 is cut into rows of three.
    pub fn split(&self, sizes: &[usize]) -> Option<Vec<Self>> {
        let mut rest = self.0.clone();
        let mut parts = Vec::new();
        for mut missing in sizes.iter().rev().copied() {
            let mut part = Vec::new();
            while missing > 1 {
                let Factor { size, stride } = rest.pop()?;
                let taken = size.min(missing);
                if !size.max(missing).is_multiple_of(taken) {
                    return None;
                }
                if taken < size {
                    rest.push(Factor { size: size / taken, stride: stride * taken });
                }
                part.push(Factor { size: taken, stride });
                missing /= taken;
            }
            parts.push(Self::merged(part.into_iter().rev()));
        }
        parts.reverse();
        Some(parts)
    }

    pub fn size(&self) -> usize {
        self.0.iter().map(|factor| factor.size).product()
    }

    /// How far along this dimension `position` lies.
    pub fn index(&self, position: usize) -> usize {
        self.0.iter().fold(0, |index, factor| index * factor.size + factor.digit(position))
    }

    /// The distance in the root from index 0 to `index`.
    pub fn offset(&self, mut index: usize) -> usize {
        let mut offset = 0;
        for factor in self.0.iter().rev() {
            offset += index % factor.size * factor.stride;
            index /= factor.size;
        }
        offset
    }

    /// The offset of every index, in order.
    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).map(|index| self.offset(index))
    }

    /// The position of index 0 on the line through `position`.
    pub fn origin(&self, position: usize) -> usize {
        position - self.offset(self.index(position))
    }

    /// Whether moving along either dimension leaves the index along the other unchanged.
    pub fn is_independent_of(&self, other: &Self) -> bool {
        let above = |high: &Factor, low: &Factor| high.stride.is_multiple_of(low.period());
        self.0.iter().all(|a| other.0.iter().all(|b| above(a, b) || above(b, a)))
    }
}

//! How the rows of an embedding's gradient are summed: as a tree, in an order that the tokens fix.
//!
//! The host has the tokens, so it sorts the rows by token and cuts each token's rows into *chunks*. A token's
//! only chunk is added to the table. Several chunks each leave a partial sum, and those make the chunks of the
//! next *level*. So rounding errors stay small however frequent a token is. On a GPU no two threads write one
//! place, and a frequent token is shared among many.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::error::{Result, ensure};

/// The most rows in a chunk, as the kernels' `CHUNK` has it.
pub(super) const CHUNK: usize = 32;

/// Rows that are added up in turn.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Chunk {
    /// Where its rows are listed in [`SumTree::order`].
    pub first: u32,
    pub count: u32,
    /// The row of the table that it is added to, or the partial sum that it sets.
    pub target: u32,
    pub is_partial: u32,
}

#[derive(Default)]
pub(super) struct SumTree {
    /// Rows of the gradient for the first level, and partial sums for the others.
    pub order: Vec<u32>,
    /// There are no more of them than tokens.
    pub chunks: Vec<Chunk>,
    /// The chunks of each launch.
    pub levels: Vec<Range<usize>>,
}

impl SumTree {
    pub fn new(tokens: &[u32]) -> Result<Self> {
        let count = tokens.len();
        ensure!(i32::try_from(count).is_ok(), "{count} tokens are too many for one backward");
        let mut rows = Vec::from_iter(tokens.iter().copied().zip(0..));
        rows.sort_unstable();
        let (mut tree, mut partial_sums) = (Self::default(), 0);
        while !rows.is_empty() {
            let (first_chunk, mut next_rows) = (tree.chunks.len(), Vec::new());
            for of_token in rows.chunk_by(|a, b| a.0 == b.0) {
                let (token, is_partial) = (of_token[0].0, of_token.len() > CHUNK);
                for chunk in of_token.chunks(CHUNK) {
                    tree.chunks.push(Chunk {
                        first: tree.order.len() as u32,
                        count: chunk.len() as u32,
                        target: if is_partial { partial_sums } else { token },
                        is_partial: is_partial.into(),
                    });
                    tree.order.extend(chunk.iter().map(|&(_, row)| row));
                    if is_partial {
                        next_rows.push((token, partial_sums));
                        partial_sums += 1;
                    }
                }
            }
            tree.levels.push(first_chunk..tree.chunks.len());
            rows = next_rows;
        }
        Ok(tree)
    }

    /// A bound on the partial sums of all levels. The worst case is `CHUNK + 1` of each token, which leave two.
    pub fn most_partial_sums(tokens: usize) -> usize {
        2 * tokens / CHUNK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_keeps_to_its_bounds_however_often_a_token_comes() {
        for count in (0..1100).chain([CHUNK.pow(3), CHUNK.pow(3) + 1]) {
            let SumTree { order, chunks, .. } = SumTree::new(&vec![7; count]).unwrap();
            let partial = chunks.iter().filter(|chunk| chunk.is_partial == 1).count();
            assert!(
                partial <= SumTree::most_partial_sums(count) && chunks.len() <= count,
                "{count}"
            );
            assert_eq!((order.len(), chunks.len() - partial), (count + partial, count.min(1)));
        }
    }
}

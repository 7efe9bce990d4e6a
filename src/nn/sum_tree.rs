//! How the rows of an embedding's gradient are summed: as a tree, in an order that the tokens fix.
//!
//! The host sorts the rows by token, and cuts each token's rows into *chunks*. If a token has one chunk,
//! that is added to the table. If it has several, each leaves a partial sum, and those are the rows of the
//! next *level*. So rounding errors stay small however frequent a token is. On a GPU no two threads write
//! to one address, and many threads share a frequent token.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::error::{Result, ensure};

/// The most rows in a chunk. It must equal `CHUNK` in `layers.cu`.
pub(super) const CHUNK: usize = 32;

/// Rows that are added up in turn.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Chunk {
    /// The index of the chunk's first row in [`SumTree::order`].
    pub first: u32,
    pub count: u32,
    /// The partial sum that the chunk sets if `is_partial` is 1, or else the table's row that it is added to.
    pub target: u32,
    pub is_partial: u32,
}

/// The order of one backward's sums.
#[derive(Default)]
pub(super) struct SumTree {
    /// The indices of all chunks' rows: into the gradient for the first level, and into the partial sums
    /// for the others.
    pub order: Vec<u32>,
    /// The chunks of all levels. There are never more chunks than tokens.
    pub chunks: Vec<Chunk>,
    /// Each level's range in `chunks`. A GPU launches one kernel for each level.
    pub levels: Vec<Range<usize>>,
}

impl SumTree {
    /// The rows of the token that is `skipped` are left out.
    pub fn new(tokens: &[u32], skipped: Option<u32>) -> Result<Self> {
        let count = tokens.len();
        ensure!(i32::try_from(count).is_ok(), "{count} tokens are too many for one backward");
        let mut rows = Vec::from_iter(tokens.iter().copied().zip(0..));
        rows.retain(|&(token, _)| Some(token) != skipped);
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

    /// A bound on the partial sums of all levels. In the worst case each token comes `CHUNK + 1` times, and
    /// leaves two.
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
            let SumTree { order, chunks, .. } = SumTree::new(&vec![7; count], None).unwrap();
            let partial = chunks.iter().filter(|chunk| chunk.is_partial == 1).count();
            assert!(
                partial <= SumTree::most_partial_sums(count) && chunks.len() <= count,
                "{count}"
            );
            assert_eq!((order.len(), chunks.len() - partial), (count + partial, count.min(1)));
        }
    }
}

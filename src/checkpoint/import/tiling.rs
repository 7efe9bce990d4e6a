//! Whether a tensor's chunks have each of its elements exactly once.

use std::collections::BTreeMap;

use super::source::Chunk;

/// The check takes time in 2 to the power of this.
pub(super) const MAX_SPLIT_DIMS: usize = 6;

#[derive(Debug, PartialEq)]
pub(super) enum Fault {
    /// This chunk does not lie inside the tensor.
    Outside(usize),
    TooManySplits,
    /// No chunk has this element.
    Gap(Vec<usize>),
    /// Several chunks have this element.
    Overlap(Vec<usize>),
}

/// Differencing a box along each dimension leaves only its corners, with alternating signs. So the chunks add up
/// to the tensor just if their corners cancel against the tensor's. And at the first corner that is left, the
/// sign says whether that element is there too often or not at all.
pub(super) fn check(shape: &[usize], chunks: &[Chunk]) -> Result<(), Fault> {
    let is_inside = |Chunk { offsets, sizes, .. }: &Chunk| {
        let fits =
            |dim: usize| offsets[dim].checked_add(sizes[dim]).is_some_and(|end| end <= shape[dim]);
        [offsets.len(), sizes.len()] == [shape.len(); 2] && (0..shape.len()).all(fits)
    };
    if let Some(outside) = chunks.iter().position(|chunk| !is_inside(chunk)) {
        return Err(Fault::Outside(outside));
    }
    if shape.contains(&0) {
        return Ok(());
    }
    let is_split = |&dim: &usize| chunks.iter().any(|chunk| chunk.sizes[dim] < shape[dim]);
    let split = Vec::from_iter((0..shape.len()).filter(is_split));
    if split.len() > MAX_SPLIT_DIMS {
        return Err(Fault::TooManySplits);
    }
    let mut corners = BTreeMap::from([([0; MAX_SPLIT_DIMS], -1_i64)]);
    for Chunk { offsets, sizes, .. } in chunks {
        for far_sides in 0..1_usize << split.len() {
            let mut corner = [0; MAX_SPLIT_DIMS];
            for (at, &dim) in split.iter().enumerate() {
                corner[at] = offsets[dim] + (far_sides >> at & 1) * sizes[dim];
            }
            if split.iter().zip(corner).all(|(&dim, index)| index < shape[dim]) {
                *corners.entry(corner).or_default() += (-1_i64).pow(far_sides.count_ones());
            }
        }
    }
    let Some((corner, surplus)) = corners.into_iter().find(|&(_, surplus)| surplus != 0) else {
        return Ok(());
    };
    let mut element = vec![0; shape.len()];
    split.iter().zip(corner).for_each(|(&dim, index)| element[dim] = index);
    Err(if surplus < 0 { Fault::Gap(element) } else { Fault::Overlap(element) })
}

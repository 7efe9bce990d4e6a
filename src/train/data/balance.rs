//! Dealing a batch's samples out so that all ranks have about equal work.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The bin of each sample. Samples go largest first into the emptiest bin, so two bins differ by at most one sample's work.
pub(super) fn bins_of(work: &[usize], bins: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..work.len());
    order.sort_by_key(|&sample| Reverse(work[sample]));
    let mut emptiest = BinaryHeap::from_iter((0..bins).map(|bin| Reverse((0, bin))));
    let mut chosen = vec![0; work.len()];
    for sample in order {
        if let Some(mut top) = emptiest.peek_mut() {
            let Reverse((load, bin)) = &mut *top;
            (*load, chosen[sample]) = (*load + work[sample], *bin);
        }
    }
    chosen
}

#[test]
fn a_long_sample_gets_a_bin_to_itself() {
    assert_eq!(bins_of(&[10, 10, 50, 10, 10, 10], 2), [1, 1, 0, 1, 1, 1]);
}

//! Cuts a chain of layers into stages of like cost.

use std::ops::Range;

use crate::error::{Result, ensure};

/// The most layers that [`balance`] takes.
const MAX_LAYERS: usize = 2048;

/// Cuts layers with these `costs`, at most 2,048, into `stages` runs, of which none is empty. The
/// costliest stage is as cheap as it can be, and the others are as even as that allows.
///
/// ```
/// // Five layers and a head that costs as much as three.
/// let stages = devicemesh::pipeline::balance(&[1, 1, 1, 1, 1, 3], 2)?;
/// assert_eq!(stages, [0..4, 4..6]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
pub fn balance(costs: &[u64], stages: usize) -> Result<Vec<Range<usize>>> {
    let layers = costs.len();
    ensure!(layers <= MAX_LAYERS, "a pipeline has at most {MAX_LAYERS} layers, but got {layers}");
    ensure!(
        (1..=layers).contains(&stages),
        "{layers} layers cannot make {stages} stages: there can be from 1 stage to one for each layer"
    );
    let limit = least_limit(costs, stages);
    // For the first `end` layers in `count` stages, `best[count][end]` has the least sum of the
    // squares of the stages' costs, and the layer at which the last of these stages starts.
    let mut best = vec![vec![(f64::INFINITY, 0); layers + 1]; stages + 1];
    best[0][0].0 = 0.0;
    for count in 1..=stages {
        for end in count..=layers - (stages - count) {
            let mut cost = 0;
            for start in (count - 1..end).rev() {
                cost += u128::from(costs[start]);
                if cost > limit {
                    break;
                }
                let squares = best[count - 1][start].0 + (cost as f64).powi(2);
                // Of equal cuts the earliest wins, since early stages hold the most activations.
                if squares <= best[count][end].0 {
                    best[count][end] = (squares, start);
                }
            }
        }
    }
    let (mut runs, mut end) = (vec![0..0; stages], layers);
    for stage in (0..stages).rev() {
        runs[stage] = best[stage + 1][end].1..end;
        end = runs[stage].start;
    }
    Ok(runs)
}

/// The least cost that no stage need exceed.
fn least_limit(costs: &[u64], stages: usize) -> u128 {
    let costs = costs.iter().map(|&cost| u128::from(cost));
    let stages_within = |limit| {
        let add = |(count, sum), cost| {
            if sum + cost > limit { (count + 1, cost) } else { (count, sum + cost) }
        };
        costs.clone().fold((1, 0), add).0
    };
    let (mut low, mut high) = (costs.clone().max().unwrap_or(0), costs.clone().sum());
    while low < high {
        let middle = u128::midpoint(low, high);
        (low, high) =
            if stages_within(middle) <= stages { (low, middle) } else { (middle + 1, high) };
    }
    low
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cost of the costliest stage, by trying every cut.
    fn search(costs: &[u64], stages: usize) -> u64 {
        if stages == 1 {
            return costs.iter().sum();
        }
        let cuts = (1..=costs.len() + 1 - stages).map(|cut| costs.split_at(cut));
        cuts.map(|(first, rest)| search(first, 1).max(search(rest, stages - 1))).min().unwrap()
    }

    #[test]
    fn no_other_cut_has_a_cheaper_costliest_stage() {
        for digits in 0..4_u64.pow(6) {
            let costs = Vec::from_iter((0..6).map(|at| (digits >> (2 * at) & 3).pow(2)));
            for stages in 1..=6 {
                let runs = balance(&costs, stages).unwrap();
                assert!(runs.len() == stages && runs.iter().all(|run| !run.is_empty()));
                assert!(runs.iter().cloned().flatten().eq(0..6));
                let costliest = runs.into_iter().map(|run| costs[run].iter().sum()).max();
                assert_eq!(costliest, Some(search(&costs, stages)), "{costs:?} in {stages}");
            }
        }
    }

    #[test]
    fn a_costly_layer_leaves_the_others_even() {
        assert_eq!(balance(&[1, 1, 1, 1, 1, 9], 3), Ok(vec![0..2, 2..5, 5..6]));
    }
}

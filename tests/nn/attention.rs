//! Attention, with every kind of mask, and with more queries and keys than one block has.

use std::ops::Range;

use devicemesh::nn::{Attention, Sequences};

use super::tape::{Number, dot, log_sum};
use super::{Operands, Trial, trials, values};
use crate::common::Outcome;

struct Case {
    heads: [usize; 2],
    width: usize,
    causal: bool,
    window: Option<usize>,
    lengths: Vec<usize>,
    queries: Vec<Range<usize>>,
}

impl Case {
    fn check(&self, trial: Trial<'_>) -> Outcome {
        let Self { heads: [heads, key_heads], width, causal, window, .. } = *self;
        let attention = if causal { Attention::causal } else { Attention::bidirectional }(
            heads, key_heads, width,
        );
        let attention = window.map_or(attention, |window| attention.with_window(window));
        let sequences = Sequences::new(self.lengths.clone())?.with_queries(self.queries.clone())?;
        let (queries, keys) =
            ([sequences.queries(), heads * width], [sequences.tokens(), key_heads * width]);
        let ours = |Operands { inputs, dy, .. }: Operands<'_, '_, 3>| {
            let attended = attention.forward(inputs, &sequences)?;
            Ok((values(attended.output())?, attention.backward(inputs, &sequences, &attended, dy)?))
        };
        trial.compare([queries, keys, keys], queries, ours, |inputs, _| self.formula(inputs))
    }

    fn formula(&self, [q, k, v]: [&[Number]; 3]) -> Vec<Number> {
        let Self { heads: [heads, key_heads], width, causal, window, .. } = *self;
        let sequence_of = Vec::from_iter(
            self.lengths.iter().enumerate().flat_map(|(index, &len)| vec![index; len]),
        );
        let mut output = Vec::new();
        for (token, row) in self.queries.iter().cloned().flatten().zip(q.chunks(heads * width)) {
            let sees = |&key: &usize| {
                sequence_of[key] == sequence_of[token]
                    && (!causal || key <= token)
                    && window.is_none_or(|window| key.abs_diff(token) < window)
            };
            for (head, query) in row.chunks(width).enumerate() {
                let start = |key: usize| (key * key_heads + head / (heads / key_heads)) * width;
                let starts = Vec::from_iter((0..sequence_of.len()).filter(sees).map(start));
                let scores = Vec::from_iter(
                    starts.iter().map(|&at| dot(query, &k[at..at + width]) / (width as f64).sqrt()),
                );
                let total = log_sum(&scores);
                let weights = Vec::from_iter(scores.iter().map(|&score| (score - total).exp()));
                output.extend((0..width).map(|at| {
                    starts
                        .iter()
                        .zip(&weights)
                        .map(|(start, &weight)| weight * v[start + at])
                        .sum::<Number>()
                }));
            }
        }
        output
    }
}

#[test]
fn attention_matches_its_formula_under_every_mask() {
    trials(8, |mut trial, seed| {
        let key_heads = trial.size(3);
        let lengths = Vec::from_iter((0..trial.size(4)).map(|_| trial.size(24) - 1));
        let tokens = lengths.iter().sum();
        let mut cuts = [(); 4].map(|()| trial.size(tokens + 1) - 1);
        cuts.sort_unstable();
        let case = Case {
            heads: [key_heads * trial.size(3), key_heads],
            width: trial.size(21),
            causal: seed & 1 == 0,
            window: (seed & 2 > 0).then(|| trial.size(9)),
            lengths,
            queries: if seed & 4 > 0 {
                vec![cuts[0]..cuts[1], cuts[2]..cuts[3]]
            } else {
                Vec::from_iter(Some(0..tokens))
            },
        };
        case.check(trial)
    });
}

#[test]
fn attention_matches_its_formula_over_several_blocks() {
    trials(3, |trial, seed| {
        let (causal, window, lengths, queries) = match seed % 3 {
            0 => (true, None, vec![271], vec![0..100, 100..271]),
            1 => (true, Some(70), vec![5, 300, 40], vec![2..90, 250..345]),
            _ => (false, None, vec![401, 3], vec![10..20, 395..404]),
        };
        Case { heads: [2, 1], width: 3, causal, window, lengths, queries }.check(trial)
    });
}

#[test]
fn with_no_queries_the_keys_get_zero_gradients() {
    trials(1, |trial, _| {
        Case {
            heads: [2, 1],
            width: 3,
            causal: true,
            window: None,
            lengths: vec![4],
            queries: Vec::new(),
        }
        .check(trial)
    });
}

//! Where the sequences of a packed batch begin and end.

use std::ops::Range;

use crate::error::{Result, ensure, error};

/// The most tokens in a batch, so that a kernel can number them in 32 bits.
const MOST_TOKENS: usize = i32::MAX as usize;

/// Sequences that lie one after the other in the rows of a matrix, with no padding.
///
/// All tokens have keys. By default all have queries too, but a rank may have [only some](Self::with_queries).
///
/// ```
/// use devicemesh::nn::Sequences;
///
/// let sequences = Sequences::new([3, 2])?;
/// assert_eq!(Vec::from_iter(sequences.positions()), [0, 1, 2, 0, 1]);
/// assert_eq!(Vec::from_iter(sequences.with_queries([0..1, 3..5])?.positions()), [0, 0, 1]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sequences {
    /// The first token of each sequence, and then the number of tokens.
    starts: Vec<usize>,
    queries: Vec<Range<usize>>,
}

/// A token that has a query.
pub(super) struct Query {
    /// Its index among all tokens.
    pub token: usize,
    /// The index of its sequence, and that sequence's tokens.
    pub sequence: (usize, Range<usize>),
}

impl Query {
    pub fn position(&self) -> usize {
        self.token - self.sequence.1.start
    }
}

impl Sequences {
    /// Sequences of these lengths, with fewer than 2^31 tokens in all.
    pub fn new(lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        let (mut starts, mut tokens) = (vec![0], 0_usize);
        for length in lengths {
            let end = tokens.checked_add(length).filter(|&end| end <= MOST_TOKENS);
            tokens =
                end.ok_or_else(|| error!(Invalid, "a batch has at most {MOST_TOKENS} tokens"))?;
            starts.push(tokens);
        }
        Ok(Self { starts, queries: Vec::from_iter(Some(0..tokens)) })
    }

    /// The same sequences, of which only these ascending ranges of tokens have queries: a rank's share under context
    /// parallelism, or the newest token when text is generated.
    pub fn with_queries(self, ranges: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let (queries, tokens) = (Vec::from_iter(ranges), self.tokens());
        let bounds = queries.iter().flat_map(|range| [range.start, range.end]).chain([tokens]);
        ensure!(
            bounds.is_sorted(),
            "the queries {queries:?} are not in order among {tokens} tokens"
        );
        Ok(Self { queries, ..self })
    }

    /// The number of tokens, which is the rows of the keys and the values.
    pub fn tokens(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    /// The number of tokens that have a query.
    pub fn queries(&self) -> usize {
        self.queries.iter().map(Range::len).sum()
    }

    /// For each token that has a query, its position in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.each_query().map(|query| query.position())
    }

    /// The number of sequences.
    pub(super) fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// The tokens of each sequence.
    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.starts.windows(2).map(|bounds| bounds[0]..bounds[1])
    }

    pub(super) fn each_query(&self) -> impl Iterator<Item = Query> {
        let mut index = 0;
        self.queries.iter().cloned().flatten().map(move |token| {
            while self.starts[index + 1] <= token {
                index += 1;
            }
            Query { token, sequence: (index, self.starts[index]..self.starts[index + 1]) }
        })
    }
}

//! The sequences that a rank trains on at once.

use crate::error::{Result, ensure};

/// Sequences of tokens of any lengths, side by side with no padding. None sees another.
///
/// Each token but a sequence's last is a row, and predicts the next. A batch may be empty, as a rank's share can be.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PackedBatch {
    pub(super) inputs: Vec<u32>,
    pub(super) targets: Vec<Option<u32>>,
    /// The rows of each sequence.
    pub(super) lengths: Vec<usize>,
    /// The number of each sequence, from which its masks of dropout are drawn.
    pub(super) numbers: Vec<usize>,
}

impl PackedBatch {
    /// A batch with no sequences yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a sequence, all of whose tokens after the first are to be learnt.
    pub fn push(&mut self, tokens: &[u32]) {
        self.push_numbered(self.lengths.len(), tokens, |_| true);
    }

    /// Adds a sequence, of which only the tokens marked as `trained` are to be learnt, such as the answers in a chat.
    pub fn push_masked(&mut self, tokens: &[u32], trained: &[bool]) -> Result<()> {
        let (len, marks) = (tokens.len(), trained.len());
        ensure!(len == marks, "a sequence of {len} tokens needs as many marks, not {marks}");
        self.push_numbered(self.lengths.len(), tokens, |index| trained[index]);
        Ok(())
    }

    /// The number of tokens that are to be learnt.
    pub fn trained_tokens(&self) -> usize {
        self.targets.iter().flatten().count()
    }

    /// Adds a sequence with its `number` in the data set, so that dropout treats it alike in any batch and on any mesh. The
    /// other ways to add one number it by its place in the batch. `is_trained` takes the index of a token.
    pub fn push_numbered(
        &mut self,
        number: usize,
        tokens: &[u32],
        is_trained: impl Fn(usize) -> bool,
    ) {
        let rows = tokens.len().saturating_sub(1);
        self.inputs.extend(&tokens[..rows]);
        self.targets.extend((1..=rows).map(|index| is_trained(index).then_some(tokens[index])));
        self.lengths.push(rows);
        self.numbers.push(number);
    }
}

impl<Sequence: AsRef<[u32]>> FromIterator<Sequence> for PackedBatch {
    fn from_iter<I: IntoIterator<Item = Sequence>>(sequences: I) -> Self {
        let mut batch = Self::new();
        sequences.into_iter().for_each(|tokens| batch.push(tokens.as_ref()));
        batch
    }
}

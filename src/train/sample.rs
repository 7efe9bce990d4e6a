//! A record or a window, as tokens.

use crate::hash::random;
use crate::models::PackedBatch;

/// What a batch counts: one record, or one window of a text or a token file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// Its index in the data set.
    pub index: usize,
    /// Usually one. A chat whose template rewrites earlier turns has one for each assistant turn.
    pub sequences: Vec<Sequence>,
}

/// Tokens that see each other, and no others.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sequence {
    /// The tokens.
    pub tokens: Vec<u32>,
    /// Whether each token is to be learnt. The first never is, since nothing predicts it.
    pub trained: Vec<bool>,
}

impl Sample {
    /// The sequences of these samples, side by side for the [decoder](crate::models::Decoder).
    pub fn pack(samples: &[Self]) -> PackedBatch {
        let mut batch = PackedBatch::new();
        for sample in samples {
            for (place, Sequence { tokens, trained }) in (0..).zip(&sample.sequences) {
                let number = random(sample.index as u64, place) as usize;
                batch.push_numbered(number, tokens, |index| trained.get(index) == Some(&true));
            }
        }
        batch
    }
}

impl Sequence {
    /// From each token, and whether it is to be learnt.
    pub(super) fn new(tokens: impl IntoIterator<Item = (u32, bool)>) -> Self {
        let (tokens, mut trained): (Vec<_>, Vec<_>) = tokens.into_iter().unzip();
        if let Some(first) = trained.first_mut() {
            *first = false;
        }
        Self { tokens, trained }
    }

    /// Keeps at most `len` tokens, up to the last of them that is trained: later ones would change no loss.
    pub(super) fn cut(&mut self, len: usize) {
        self.trained.truncate(len);
        let len = self.trained.iter().rposition(|&trained| trained).map_or(0, |last| last + 1);
        self.trained.truncate(len);
        self.tokens.truncate(len);
    }
}

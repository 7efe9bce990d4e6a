//! Attention over packed sequences, in memory that is linear in their length.
//!
//! Causality, a window and the bounds of a sequence all leave each query one range of keys. The kernels know only
//! those ranges. They take the queries in blocks, and skip the keys that no query of a block sees. Forward keeps the
//! log of each softmax's sum, from which backward rebuilds the probabilities.

mod cpu;
#[cfg(feature = "cuda")]
mod gpu;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::convert::{all, expect_float, in_f32};
use super::{Matrix, Sequences, kernels};
use crate::device::{DType, View, ViewMut, on_gpu};
use crate::error::{Result, ensure};
use crate::model::Write;

/// `softmax(q kᵀ / sqrt(head_width)) v` for each head, as PyTorch's `scaled_dot_product_attention`.
///
/// A row of the queries holds all heads of a token, side by side, and so does a row of the keys or the values. With
/// fewer key heads than heads, consecutive heads share one. A token sees only its own sequence. A value that is not
/// finite can still reach a neighbouring sequence, since its probability of 0 times that value is NaN.
///
/// ```
/// use devicemesh::Device;
/// use devicemesh::nn::{Attention, Matrix, Sequences};
///
/// // All scores are equal, so each token gets the mean of the values that it sees.
/// let zeros = Matrix::zeros(&Device::CPU, [4, 1])?;
/// let values = Matrix::from_slice(&Device::CPU, [4, 1], &[1.0, 3.0, 10.0, 30.0])?;
/// let attended = Attention::causal(1, 1, 1).forward([&zeros, &zeros, &values], &Sequences::new([2, 2])?)?;
/// assert_eq!(attended.output().to_array()?, ndarray::array![[1.0], [2.0], [10.0], [20.0]]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    pub(crate) heads: usize,
    pub(crate) key_heads: usize,
    pub(crate) head_width: usize,
    causal: bool,
    window: Option<usize>,
}

/// The result of [`Attention::forward`], with what its backward needs.
#[derive(Debug)]
pub struct Attended {
    output: Matrix,
    log_sums: Matrix,
}

impl Attended {
    /// A row for each query, with its heads side by side.
    pub fn output(&self) -> &Matrix {
        &self.output
    }
}

/// The keys that a query sees, of which there is at least one.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Visible {
    start: i32,
    end: i32,
}

/// The keys from the first to the last that any of these queries sees.
fn span(queries: &[Visible]) -> Range<usize> {
    let start = queries.iter().map(|keys| keys.start).min().unwrap_or(0);
    start as usize..queries.iter().map(|keys| keys.end).max().unwrap_or(0) as usize
}

impl Attention {
    /// Each token sees itself and those before it.
    pub fn causal(heads: usize, key_heads: usize, head_width: usize) -> Self {
        Self { heads, key_heads, head_width, causal: true, window: None }
    }

    /// Each token sees all of its sequence.
    pub fn bidirectional(heads: usize, key_heads: usize, head_width: usize) -> Self {
        Self { causal: false, ..Self::causal(heads, key_heads, head_width) }
    }

    /// A token then sees only those that are fewer than `tokens` positions away, as with Mistral's `sliding_window`.
    #[must_use]
    pub fn with_window(self, tokens: usize) -> Self {
        Self { window: Some(tokens), ..self }
    }

    /// Takes the queries, the keys and the values.
    pub fn forward(&self, inputs: [&Matrix; 3], sequences: &Sequences) -> Result<Attended> {
        let mut output =
            self.expect_shapes(inputs, sequences).and_then(|()| inputs[0].blank_like())?;
        let log_sums = self.attend(output.view_mut(), inputs.map(Matrix::view), sequences)?;
        Ok(Attended { output, log_sums })
    }

    /// Returns the gradients of the queries, the keys and the values. If the queries are a part of the tokens, the
    /// last two are what those queries add.
    pub fn backward(
        &self,
        inputs: [&Matrix; 3],
        sequences: &Sequences,
        attended: &Attended,
        dy: &Matrix,
    ) -> Result<[Matrix; 3]> {
        self.expect_shapes(inputs, sequences)?;
        attended.output.expect_like(inputs[0], "the output of attention")?;
        dy.expect_like(inputs[0], "the gradient of attention's output")?;
        let mut gradients = all(inputs.map(Matrix::blank_like))?;
        let results = AttentionResults {
            output: attended.output.view(),
            log_sums: attended.log_sums.view(),
            dy: dy.view(),
        };
        let outputs = gradients.each_mut().map(Matrix::view_mut);
        self.attend_backward(outputs, inputs.map(Matrix::view), results, sequences)?;
        Ok(gradients)
    }

    /// Writes the output, and returns the log-sums, in an order of the device's own.
    pub(crate) fn attend(
        &self,
        output: ViewMut<'_>,
        inputs: [View<'_>; 3],
        sequences: &Sequences,
    ) -> Result<Matrix> {
        self.expect_lengths(&[inputs, [output.view(), inputs[1], inputs[2]]], sequences)?;
        let visible = self.visible(sequences);
        let mut log_sums =
            Matrix::blank(&inputs[0].device(), DType::F32, [self.heads, visible.len()])?;
        if visible.is_empty() {
            return Ok(log_sums);
        }
        let outputs = [output, log_sums.view_mut()];
        on_gpu!(inputs[0], stream => gpu::forward(stream, *self, &visible, outputs, inputs).map(|()| log_sums));
        in_f32((outputs, Write::Fill), inputs, |to, from| cpu::forward(*self, &visible, to, from))?;
        Ok(log_sums)
    }

    pub(crate) fn attend_backward(
        &self,
        gradients: [ViewMut<'_>; 3],
        inputs @ [q, k, v]: [View<'_>; 3],
        results @ AttentionResults { output, log_sums, dy }: AttentionResults<'_>,
        sequences: &Sequences,
    ) -> Result<()> {
        let written = gradients.each_ref().map(ViewMut::view);
        self.expect_lengths(&[inputs, written, [output, k, v], [dy, k, v]], sequences)?;
        kernels::holds(log_sums, [self.heads, sequences.queries()])?;
        let visible = self.visible(sequences);
        if visible.is_empty() {
            return gradients.into_iter().try_for_each(crate::device::kernels::zero);
        }
        on_gpu!(q, stream => gpu::backward(stream, *self, &visible, gradients, inputs, results));
        let AttentionResults { output, log_sums, dy } = results;
        in_f32((gradients, Write::Fill), [q, k, v, output, log_sums, dy], |to, from| {
            cpu::backward(*self, &visible, to, from)
        })
    }

    /// The shapes of the queries, the keys and the values.
    pub(super) fn shapes(&self, sequences: &Sequences) -> Result<[[usize; 2]; 3]> {
        let Self { heads, key_heads, head_width, window, .. } = *self;
        ensure!(
            heads.checked_mul(head_width).is_some_and(|columns| columns > 0)
                && heads.is_multiple_of(key_heads),
            "attention cannot have {heads} heads of width {head_width} with {key_heads} key heads, which must divide them"
        );
        ensure!(window != Some(0), "attention's window must hold at least one token");
        let keys = [sequences.tokens(), key_heads * head_width];
        Ok([[sequences.queries(), heads * head_width], keys, keys])
    }

    fn expect_shapes(&self, inputs: [&Matrix; 3], sequences: &Sequences) -> Result<()> {
        let roles = ["attention's queries", "attention's keys", "attention's values"];
        let mut expected = inputs.into_iter().zip(self.shapes(sequences)?).zip(roles);
        expected.try_for_each(|((input, shape), role)| input.expect(shape, role))
    }

    /// Fails unless each triple can be the queries, the keys and the values, and all are of one type.
    fn expect_lengths(&self, triples: &[[View<'_>; 3]], sequences: &Sequences) -> Result<()> {
        let (shapes, dtype) = (self.shapes(sequences)?, triples[0][0].dtype());
        expect_float(dtype)?;
        for (&operand, shape) in triples.iter().flat_map(|triple| triple.iter().zip(shapes)) {
            ensure!(
                operand.dtype() == dtype,
                "attention cannot mix {dtype} and {}",
                operand.dtype()
            );
            kernels::holds(operand, shape)?;
        }
        Ok(())
    }

    fn visible(&self, sequences: &Sequences) -> Vec<Visible> {
        let window = self.window.unwrap_or(usize::MAX);
        let ahead = if self.causal { 1 } else { window };
        let keys_of = |super::sequences::Query { token, sequence: (_, tokens) }| Visible {
            start: (token + 1).saturating_sub(window).max(tokens.start) as i32,
            end: token.saturating_add(ahead).min(tokens.end) as i32,
        };
        sequences.each_query().map(keys_of).collect()
    }

    /// The heads that share a key head.
    fn group(&self) -> usize {
        self.heads / self.key_heads
    }

    fn scale(&self) -> f32 {
        (self.head_width as f32).sqrt().recip()
    }
}

/// What backward takes beside the inputs of forward.
#[derive(Clone, Copy)]
pub(crate) struct AttentionResults<'a> {
    pub output: View<'a>,
    pub log_sums: View<'a>,
    pub dy: View<'a>,
}

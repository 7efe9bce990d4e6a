//! The rotary embedding of positions. Its CUDA twins are in `rotary.cu`.

use super::convert::in_f32;
#[cfg(feature = "cuda")]
use super::cuda;
use super::{Matrix, Tokens};
use crate::device::{DType, Device, on_gpu, threads, vectorised};
use crate::error::{Result, ensure};
use crate::model::Write;

/// Turns each head of queries or keys by angles that grow with the token's position.
///
/// As in `transformers`, element `i` of a head is paired with the element half a head later. Make one for each
/// batch, and use it in all layers.
#[derive(Debug)]
pub struct Rotary {
    /// A row for each token: the cosine of each pair's angle, and then the sines.
    table: Matrix,
}

impl Rotary {
    /// The rotations of tokens at these positions. A head has two elements for each of the `frequencies`, which are in
    /// radians for each position.
    pub fn new(
        device: &Device,
        frequencies: &[f32],
        positions: impl IntoIterator<Item = usize>,
    ) -> Result<Self> {
        ensure!(!frequencies.is_empty(), "a rotary embedding needs at least one frequency");
        let positions = Tokens::new(device, positions)?;
        let mut table =
            Matrix::blank(device, DType::F32, [positions.len(), 2 * frequencies.len()])?;
        fill_table(&mut table, frequencies, &positions).map(|()| Self { table })
    }

    /// The usual frequencies for heads of an even `width`: from 1 down towards `1 / base`, in equal ratios.
    pub fn frequencies(width: usize, base: f32) -> Vec<f32> {
        let exponents = (0..width / 2).map(|pair| (2 * pair) as f32 / width as f32);
        exponents.map(|exponent| libm::powf(base, exponent).recip()).collect()
    }

    /// Turns all heads of each row, in place.
    pub fn forward(&self, x: Matrix) -> Result<Matrix> {
        self.turn(x, 1.0)
    }

    /// Returns the gradient of the input, which is that of the output turned back.
    pub fn backward(&self, dy: Matrix) -> Result<Matrix> {
        self.turn(dy, -1.0)
    }

    fn turn(&self, mut x: Matrix, sign: f32) -> Result<Matrix> {
        let ([tokens, width], [rows, columns]) = (self.table.shape(), x.shape());
        ensure!(
            rows == tokens && columns > 0 && columns.is_multiple_of(width),
            "a rotary embedding of {tokens} positions and heads of width {width} cannot take {x:?}"
        );
        on_gpu!(x.view(), stream => cuda::rotate(stream, &mut x, &self.table, sign).map(|()| x));
        in_f32(([x.view_mut()], Write::Add), [self.table.view()], |x, table| {
            threads::by_rows(rows, x, table, |_, [x], [table]| {
                rotate(x, table, [columns, width], sign)
            });
            Ok(())
        })?;
        Ok(x)
    }
}

fn fill_table(table: &mut Matrix, frequencies: &[f32], positions: &Tokens) -> Result<()> {
    on_gpu!(table.view(), stream => cuda::rotary_table(stream, table, frequencies, positions));
    let (pairs, positions) = (frequencies.len(), positions.on_host());
    threads::by_rows(positions.len(), [table.view_mut().into_slice()?], [], |first, [rows], []| {
        for (row, &position) in rows.chunks_exact_mut(2 * pairs).zip(&positions[first..]) {
            for (pair, frequency) in frequencies.iter().enumerate() {
                // The angle is rounded to `f32`, as it was when the pretrained models learnt.
                (row[pairs + pair], row[pair]) = libm::sincosf(position as f32 * frequency);
            }
        }
    });
    Ok(())
}

vectorised! {
    fn rotate(x: &mut [f32], table: &[f32], widths: [usize; 2], sign: f32) {
        let [columns, width] = widths;
        for (row, angles) in x.chunks_exact_mut(columns).zip(table.chunks_exact(width)) {
            let (cosines, sines) = angles.split_at(width / 2);
            for head in row.chunks_exact_mut(width) {
                let (first, second) = head.split_at_mut(width / 2);
                for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cosines).zip(sines) {
                    (*a, *b) = (*a * cos - *b * (sign * sin), *b * cos + *a * (sign * sin));
                }
            }
        }
    }
}

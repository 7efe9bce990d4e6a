//! Copying a block of a factor into the order in which the tiles read it, and widening it on the way.

use ndarray::{ArrayView2, Axis, s};

use super::Float;
use crate::device::vectorised;

/// The columns that are packed side by side from a row-major source: a few cache lines of each row.
const SPAN: usize = 192;

/// Cuts `source` into panels of `width` columns, and lays each out row by row. The last is padded with zeros.
/// The elements of either the rows or the columns of `source` must be adjacent.
pub(in crate::nn) fn pack<T: Float>(packed: &mut [f32], source: ArrayView2<'_, T>, width: usize) {
    match width {
        2 => pack_in::<T, 2>(packed, source),
        6 => pack_in::<T, 6>(packed, source),
        16 => pack_in::<T, 16>(packed, source),
        64 => pack_in::<T, 64>(packed, source),
        _ => unreachable!("no tile has a side of {width}"),
    }
}

fn pack_in<T: Float, const WIDTH: usize>(packed: &mut [f32], source: ArrayView2<'_, T>) {
    let (rows, columns) = source.dim();
    let packed = &mut packed.as_chunks_mut::<WIDTH>().0[..columns.div_ceil(WIDTH) * rows];
    if !columns.is_multiple_of(WIDTH) {
        packed[columns / WIDTH * rows..].fill([0.0; WIDTH]);
    }
    if source.stride_of(Axis(1)) == 1 || columns == 1 {
        let spans = source.axis_chunks_iter(Axis(1), SPAN);
        packed.chunks_mut(SPAN / WIDTH * rows).zip(spans).for_each(|(to, from)| copy(to, from));
    } else {
        let panels = source.axis_chunks_iter(Axis(1), WIDTH);
        packed.chunks_mut(rows).zip(panels).for_each(|(to, from)| transpose(to, from));
    }
}

vectorised! {
    /// Packs a few panels of a row-major source.
    fn copy<T: Float, const WIDTH: usize>(packed: &mut [[f32; WIDTH]], source: ArrayView2<'_, T>) {
        let rows = source.nrows();
        for (row, values) in source.rows().into_iter().enumerate() {
            let (whole, rest) = values.to_slice().expect("it is row-major").as_chunks::<WIDTH>();
            for (panel, values) in whole.iter().enumerate() {
                let values = *values;
                packed[panel * rows + row].iter_mut().zip(values).for_each(|(to, from)| *to = from.widen());
            }
            for (column, value) in rest.iter().enumerate() {
                packed[whole.len() * rows + row][column] = value.widen();
            }
        }
    }

    /// Packs one panel of a column-major source.
    fn transpose<T: Float, const WIDTH: usize>(panel: &mut [[f32; WIDTH]], source: ArrayView2<'_, T>) {
        let column = |index: usize| {
            &source.slice_move(s![.., index]).to_slice().expect("it is column-major")[..source.nrows()]
        };
        let panel = &mut panel[..source.nrows()];
        let grouped = source.ncols() / 4 * 4;
        for first in (0..grouped).step_by(4) {
            let [a, b, c, d] = [0, 1, 2, 3].map(|index| column(first + index));
            for ((((row, a), b), c), d) in panel.iter_mut().zip(a).zip(b).zip(c).zip(d) {
                row[first..first + 4].copy_from_slice(&[a.widen(), b.widen(), c.widen(), d.widen()]);
            }
        }
        for index in grouped..source.ncols() {
            panel.iter_mut().zip(column(index)).for_each(|(row, value)| row[index] = value.widen());
        }
    }
}

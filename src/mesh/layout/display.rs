//! A layout as text: a grid to look at, and one line to quote and compare.

use std::fmt;

use super::{Layout, joined};
use crate::hash::stable_hash;

/// The most rows or columns in a grid, and the most ranks in a summary.
const MOST_SHOWN: usize = 16;
const GAP: &str = "…";

impl Layout {
    /// One line that differs between unequal layouts: `[2, 4] named ["replicate", "shard"]`, then
    /// the ranks unless they are `0..n`.
    pub(crate) fn summary(&self) -> String {
        let mut summary = format!("{:?}", self.shape);
        if self.axes.iter().any(|axis| axis.name.is_some()) {
            let names: Vec<_> = (self.axes.iter())
                .map(|axis| axis.name.as_ref().map_or("_".into(), |name| format!("{name:?}")))
                .collect();
            summary += &format!(" named [{}]", names.join(", "));
        }
        let ranks = self.rank_list();
        match ranks[..] {
            _ if ranks.iter().copied().eq(0..ranks.len()) => summary,
            [first, second, .., last] if ranks.len() > MOST_SHOWN => {
                let hash = stable_hash(bytemuck::cast_slice(&ranks));
                format!(
                    "{summary} over ranks [{first}, {second}, {GAP}, {last}] (hash {hash:016x})"
                )
            }
            _ => format!("{summary} over ranks {ranks:?}"),
        }
    }

    fn heading(&self, index: usize) -> String {
        self.axes[index].name.clone().unwrap_or_else(|| format!("dim {index}"))
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layout({})", self.summary())
    }
}

/// Draws the ranks with the last dimension across, and a row for each coordinate in the others.
/// A large grid loses its middle.
///
/// ```text
///           │ shard
/// replicate │ 0 1 2 3
/// ──────────┼────────
///         0 │ 0 1 2 3
///         1 │ 4 5 6 7
/// ```
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let last = self.ndim() - 1;
        let (outer, across) = (&self.axes[..last], &self.axes[last].factors);
        let down = joined(outer);
        let columns = shown(across.size());

        let mut margin = vec![(0..last).map(|index| self.heading(index)).collect()];
        let mut body = vec![columns.iter().copied().map(cell).collect()];
        for row in shown(down.size()) {
            let origin = row.map(|row| self.base + down.offset(row));
            let rank = |&column: &Option<_>| Some(self.root[origin? + across.offset(column?)]);
            margin.push(outer.iter().map(|a| cell(origin.map(|at| a.factors.index(at)))).collect());
            body.push(columns.iter().map(rank).map(cell).collect());
        }

        let (margin, body) = (aligned(&margin), aligned(&body));
        let title = self.heading(last);
        let (left, right) = (width(&margin[0]), width(&body[0]).max(width(&title)));
        let (bar, cross) = if outer.is_empty() { ("", "") } else { (" │ ", "─┼─") };
        writeln!(f, "{}{bar}{title}", " ".repeat(left))?;
        writeln!(f, "{}{bar}{}", margin[0], body[0])?;
        write!(f, "{}{cross}{}", "─".repeat(left), "─".repeat(right))?;
        (1..body.len()).try_for_each(|row| write!(f, "\n{}{bar}{}", margin[row], body[row]))
    }
}

/// The indices below `count` that are drawn, with `None` for the gap.
fn shown(count: usize) -> Vec<Option<usize>> {
    const EDGE: usize = MOST_SHOWN / 4;
    if count <= MOST_SHOWN {
        return (0..count).map(Some).collect();
    }
    (0..EDGE).map(Some).chain([None]).chain((count - EDGE..count).map(Some)).collect()
}

fn cell(number: Option<usize>) -> String {
    number.map_or(GAP.to_owned(), |number| number.to_string())
}

/// A line for each row, with every column aligned to the right.
fn aligned(rows: &[Vec<String>]) -> Vec<String> {
    let widest = |column: usize| rows.iter().map(|row| width(&row[column])).fold(0, usize::max);
    let widths: Vec<_> = (0..rows[0].len()).map(widest).collect();
    let pad = |(cell, full): (&String, &usize)| " ".repeat(full - width(cell)) + cell;
    rows.iter().map(|row| row.iter().zip(&widths).map(pad).collect::<Vec<_>>().join(" ")).collect()
}

fn width(text: &str) -> usize {
    text.chars().count()
}

//! A batch's tokens spread over the ranks of a group, and the two collectives that move their rows.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::{Matrix, Sequences, Tokens, kernels};
use crate::comm::{Call, Group, Kind, ReduceOp};
use crate::device::kernels::{copy, zero};
use crate::error::Result;

/// Which tokens of a batch each rank has. No two ranks' counts differ by more than one.
///
/// Each of [`gather`](Self::gather) and [`reduce_scatter`](Self::reduce_scatter) is the backward of the
/// other. Both are collectives, and on one rank neither copies anything.
#[derive(Clone)]
pub struct TokenSplit {
    group: Option<Group>,
    tokens: usize,
    own: Arc<[Range<usize>]>,
    /// `None` if the ranks' tokens, one rank after the other, are the batch and are equally many.
    order: Option<Arc<Order>>,
}

/// In a collective, each rank's rows fill a part that has room for the most that any rank has.
struct Order {
    /// For each token, its row among all parts.
    row_of_token: Tokens,
    /// For each such row, its token. A spare row has any.
    token_of_row: Tokens,
}

/// The rows of all tokens, which are borrowed if one rank has them all.
#[derive(Debug)]
pub struct Gathered<'a> {
    own: &'a Matrix,
    all: Option<Matrix>,
}

impl Deref for Gathered<'_> {
    type Target = Matrix;

    fn deref(&self) -> &Matrix {
        self.all.as_ref().unwrap_or(self.own)
    }
}

impl TokenSplit {
    /// Gives each member one range of the tokens.
    pub(crate) fn in_order(group: Option<&Group>, tokens: usize) -> Result<Self> {
        let Some(group) = group else {
            return Ok(Self {
                group: None,
                tokens,
                own: Arc::from_iter(Some(0..tokens)),
                order: None,
            });
        };
        let start =
            |member: usize| member * (tokens / group.size()) + member.min(tokens % group.size());
        Self::of_pieces(
            group,
            tokens,
            (0..group.size()).map(|member| (member, start(member)..start(member + 1))),
        )
    }

    /// `pieces` are all tokens in order, each piece with its member.
    pub(super) fn of_pieces(
        group: &Group,
        tokens: usize,
        pieces: impl IntoIterator<Item = (usize, Range<usize>)>,
    ) -> Result<Self> {
        let room = Sequences::new([tokens])?.tokens().div_ceil(group.size());
        let mut next_row = Vec::from_iter((0..group.size()).map(|member| member * room));
        let (mut own, mut rows) = (Vec::<Range<usize>>::new(), Vec::with_capacity(tokens));
        for (member, piece) in pieces.into_iter().filter(|(_, piece)| !piece.is_empty()) {
            rows.extend(next_row[member]..next_row[member] + piece.len());
            next_row[member] += piece.len();
            match own.last_mut() {
                _ if member != group.rank() => {}
                Some(last) if last.end == piece.start => last.end = piece.end,
                _ => own.push(piece),
            }
        }
        let (mut order, all_rows) = (None, room * group.size());
        if !rows.iter().copied().eq(0..all_rows) {
            let mut token_of_row = vec![0; all_rows];
            rows.iter().enumerate().for_each(|(token, &row)| token_of_row[row] = token);
            order = Some(Arc::new(Order {
                row_of_token: Tokens::new(group.device(), rows)?,
                token_of_row: Tokens::new(group.device(), token_of_row)?,
            }));
        }
        Ok(Self { group: Some(group.clone()), tokens, own: own.into(), order })
    }

    /// The number of tokens on all ranks together.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// This rank's tokens, in ascending ranges.
    pub fn own(&self) -> &[Range<usize>] {
        &self.own
    }

    /// The number of this rank's tokens.
    pub fn rows(&self) -> usize {
        self.own.iter().map(Range::len).sum()
    }

    /// The number of ranks.
    pub(crate) fn ranks(&self) -> usize {
        self.group.as_ref().map_or(1, Group::size)
    }

    /// From a row for each of this rank's tokens, to a row for each token of the batch.
    pub fn gather<'a>(&self, own: &'a Matrix) -> Result<Gathered<'a>> {
        let [_, width] = own.shape();
        own.expect([self.rows(), width], "a rank's rows in a gather")?;
        let Some(group) = &self.group else { return Ok(Gathered { own, all: None }) };
        let room = self.tokens.div_ceil(group.size());
        let mut all = Matrix::blank(own.device(), own.dtype(), [room * group.size(), width])?;
        let (start, end) = (group.rank() * room, group.rank() * room + self.rows());
        copy(all.rows_mut(start..end)?, own.view())?;
        zero(all.rows_mut(end..start + room)?)?;
        group.run(Call::in_place(Kind::AllGather, all.view_mut()).of_unit("(tokens)"))?;
        if let Some(order) = &self.order {
            all = kernels::rows_of(all.view(), width, &order.row_of_token)?;
        }
        Ok(Gathered { own, all: Some(all) })
    }

    /// As [`gather`](Self::gather), for rows that are not needed afterwards.
    pub(crate) fn gather_owned(&self, own: Matrix) -> Result<Matrix> {
        let all = self.gather(&own)?.all;
        Ok(all.unwrap_or(own))
    }

    /// Sums the ranks' `terms`, which have a row for each token of the batch, and returns this rank's rows.
    pub fn reduce_scatter(&self, mut terms: Matrix) -> Result<Matrix> {
        let [_, width] = terms.shape();
        terms.expect([self.tokens, width], "a rank's term in a reduce-scatter")?;
        let Some(group) = &self.group else { return Ok(terms) };
        if let Some(order) = &self.order {
            terms = kernels::rows_of(terms.view(), width, &order.token_of_row)?;
        }
        let room = self.tokens.div_ceil(group.size());
        let mut sum = Matrix::blank(terms.device(), terms.dtype(), [room, width])?;
        let call = Call::new(Kind::ReduceScatter(ReduceOp::Sum), terms.view(), sum.view_mut());
        group.run(call.of_unit("(tokens)"))?;
        if self.rows() == room { Ok(sum) } else { sum.rows(0..self.rows()) }
    }
}

impl fmt::Debug for TokenSplit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TokenSplit({} of {} tokens)", self.rows(), self.tokens)
    }
}

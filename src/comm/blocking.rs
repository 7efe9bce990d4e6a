//! The collectives that return when they are done.

use super::{Call, Group, Kind, ReduceOp};
use crate::device::{AsView, AsViewMut};
use crate::error::Result;

impl Group {
    /// Replaces `data` on every member with the reduction of all members' `data`.
    pub fn all_reduce(&self, data: &mut (impl AsViewMut + ?Sized), op: ReduceOp) -> Result<()> {
        self.run(Call::in_place(Kind::AllReduce(op), data.as_view_mut()?))
    }

    /// Reduces the members' inputs, and gives member `i` the `i`-th of equal slices of the result.
    pub fn reduce_scatter(
        &self,
        input: &(impl AsView + ?Sized),
        output: &mut (impl AsViewMut + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.run(Call::new(Kind::ReduceScatter(op), input.as_view()?, output.as_view_mut()?))
    }

    /// Fills every member's `output` with all members' inputs, in the group's order.
    pub fn all_gather(
        &self,
        input: &(impl AsView + ?Sized),
        output: &mut (impl AsViewMut + ?Sized),
    ) -> Result<()> {
        self.run(Call::new(Kind::AllGather, input.as_view()?, output.as_view_mut()?))
    }

    /// As [`all_gather`](Self::all_gather), where member `i`'s input is the `i`-th of equal slices of `data`.
    /// That saves copying it.
    pub fn all_gather_in_place(&self, data: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
        self.run(Call::in_place(Kind::AllGather, data.as_view_mut()?))
    }

    /// Replaces `data` on every member with the root's.
    pub fn broadcast(&self, data: &mut (impl AsViewMut + ?Sized), root: usize) -> Result<()> {
        self.run(Call::in_place(Kind::Broadcast { root }, data.as_view_mut()?))
    }

    /// Replaces the root's `data` with the reduction of all members'. The others keep theirs.
    pub fn reduce(
        &self,
        data: &mut (impl AsViewMut + ?Sized),
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        self.run(Call::in_place(Kind::Reduce { op, root }, data.as_view_mut()?))
    }

    /// Fills the root's `output` with all members' inputs, in the group's order. On the others
    /// `output` is left alone, and may be empty.
    pub fn gather(
        &self,
        input: &(impl AsView + ?Sized),
        output: &mut (impl AsViewMut + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(Call::new(Kind::Gather { root }, input.as_view()?, output.as_view_mut()?))
    }

    /// Gives member `i` the `i`-th of equal slices of the root's `input`. On the others `input` is
    /// ignored, and may be empty.
    pub fn scatter(
        &self,
        input: &(impl AsView + ?Sized),
        output: &mut (impl AsViewMut + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(Call::new(Kind::Scatter { root }, input.as_view()?, output.as_view_mut()?))
    }

    /// Sends slice `j` of member `i`'s input to slice `i` of member `j`'s output.
    pub fn all_to_all(
        &self,
        input: &(impl AsView + ?Sized),
        output: &mut (impl AsViewMut + ?Sized),
    ) -> Result<()> {
        self.run(Call::new(Kind::AllToAll, input.as_view()?, output.as_view_mut()?))
    }

    /// Sends `data` to member `to`, and returns once that member has received it.
    pub fn send(&self, data: &(impl AsView + ?Sized), to: usize) -> Result<()> {
        self.run(Call::send(data.as_view()?, to))
    }

    /// Fills `data` with what member `from` sends, which must have the same length and type.
    pub fn recv(&self, data: &mut (impl AsViewMut + ?Sized), from: usize) -> Result<()> {
        self.run(Call::in_place(Kind::Transfer { to: None, from: Some(from) }, data.as_view_mut()?))
    }

    /// Sends `input` to one member while it receives `output` from another, or the same one. Rings
    /// and swaps need this, because a group runs its operations one at a time.
    pub fn send_recv(
        &self,
        input: &(impl AsView + ?Sized),
        output: &mut (impl AsViewMut + ?Sized),
        to: usize,
        from: usize,
    ) -> Result<()> {
        self.run(Call::new(
            Kind::Transfer { to: Some(to), from: Some(from) },
            input.as_view()?,
            output.as_view_mut()?,
        ))
    }

    /// Returns once every member has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::bare(Kind::Barrier))
    }
}

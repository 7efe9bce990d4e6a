//! The collectives that return at once. They run in order with the group's other calls.

use super::{Call, Group, Kind, Pending, ReduceOp};
use crate::device::{AsView, AsViewMut};

impl Group {
    /// Starts [`all_reduce`](Self::all_reduce).
    ///
    /// ```
    /// use devicemesh::{Group, ReduceOp, World};
    ///
    /// let results = World::on_threads(2, |world| {
    ///     let group = Group::new(&world, "cpu", [0, 1])?;
    ///     let pending = group.start_all_reduce(vec![world.rank() as i32, 5], ReduceOp::Max);
    ///     // Compute here, while the ranks communicate.
    ///     pending.wait()
    /// })?;
    /// assert_eq!(results, [Ok(vec![1, 5]), Ok(vec![1, 5])]);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn start_all_reduce<T: AsViewMut + Send + 'static>(
        &self,
        data: T,
        op: ReduceOp,
    ) -> Pending<T> {
        self.start_in_place(Kind::AllReduce(op), data)
    }

    /// Starts [`reduce_scatter`](Self::reduce_scatter).
    pub fn start_reduce_scatter<I: AsView + Send + 'static, O: AsViewMut + Send + 'static>(
        &self,
        input: I,
        output: O,
        op: ReduceOp,
    ) -> Pending<(I, O)> {
        self.start_with_output(Kind::ReduceScatter(op), input, output)
    }

    /// Starts [`all_gather`](Self::all_gather).
    pub fn start_all_gather<I: AsView + Send + 'static, O: AsViewMut + Send + 'static>(
        &self,
        input: I,
        output: O,
    ) -> Pending<(I, O)> {
        self.start_with_output(Kind::AllGather, input, output)
    }

    /// Starts [`all_gather_in_place`](Self::all_gather_in_place).
    pub fn start_all_gather_in_place<T: AsViewMut + Send + 'static>(&self, data: T) -> Pending<T> {
        self.start_in_place(Kind::AllGather, data)
    }

    /// Starts [`broadcast`](Self::broadcast).
    pub fn start_broadcast<T: AsViewMut + Send + 'static>(
        &self,
        data: T,
        root: usize,
    ) -> Pending<T> {
        self.start_in_place(Kind::Broadcast { root }, data)
    }

    /// Starts [`reduce`](Self::reduce).
    pub fn start_reduce<T: AsViewMut + Send + 'static>(
        &self,
        data: T,
        op: ReduceOp,
        root: usize,
    ) -> Pending<T> {
        self.start_in_place(Kind::Reduce { op, root }, data)
    }

    /// Starts [`gather`](Self::gather).
    pub fn start_gather<I: AsView + Send + 'static, O: AsViewMut + Send + 'static>(
        &self,
        input: I,
        output: O,
        root: usize,
    ) -> Pending<(I, O)> {
        self.start_with_output(Kind::Gather { root }, input, output)
    }

    /// Starts [`scatter`](Self::scatter).
    pub fn start_scatter<I: AsView + Send + 'static, O: AsViewMut + Send + 'static>(
        &self,
        input: I,
        output: O,
        root: usize,
    ) -> Pending<(I, O)> {
        self.start_with_output(Kind::Scatter { root }, input, output)
    }

    /// Starts [`all_to_all`](Self::all_to_all).
    pub fn start_all_to_all<I: AsView + Send + 'static, O: AsViewMut + Send + 'static>(
        &self,
        input: I,
        output: O,
    ) -> Pending<(I, O)> {
        self.start_with_output(Kind::AllToAll, input, output)
    }

    /// Starts [`send`](Self::send).
    pub fn start_send<T: AsView + Send + 'static>(&self, data: T, to: usize) -> Pending<T> {
        self.start(Pending::ready(data), move |channel, data| {
            channel.run(Call::send(data.as_view()?, to))
        })
    }

    /// Starts [`recv`](Self::recv).
    pub fn start_recv<T: AsViewMut + Send + 'static>(&self, data: T, from: usize) -> Pending<T> {
        self.start_in_place(Kind::Transfer { to: None, from: Some(from) }, data)
    }

    /// Starts [`send_recv`](Self::send_recv).
    pub fn start_send_recv<I: AsView + Send + 'static, O: AsViewMut + Send + 'static>(
        &self,
        input: I,
        output: O,
        to: usize,
        from: usize,
    ) -> Pending<(I, O)> {
        self.start_with_output(Kind::Transfer { to: Some(to), from: Some(from) }, input, output)
    }

    /// Starts [`barrier`](Self::barrier).
    pub fn start_barrier(&self) -> Pending<()> {
        self.start(Pending::ready(()), |channel, ()| channel.run(Call::bare(Kind::Barrier)))
    }

    fn start_in_place<T: AsViewMut + Send + 'static>(&self, kind: Kind, data: T) -> Pending<T> {
        self.start(Pending::ready(data), move |channel, data| {
            channel.run(Call::in_place(kind, data.as_view_mut()?))
        })
    }

    fn start_with_output<I: AsView + Send + 'static, O: AsViewMut + Send + 'static>(
        &self,
        kind: Kind,
        input: I,
        output: O,
    ) -> Pending<(I, O)> {
        self.start(Pending::ready((input, output)), move |channel, (input, output)| {
            channel.run(Call::new(kind, input.as_view()?, output.as_view_mut()?))
        })
    }
}

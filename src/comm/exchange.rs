//! Calls that are made of several transfers: a batch of sends and receives, and an uneven all-to-all.
//!
//! Transfers run in *shifts*. In shift k, each member sends to the member k places after it and
//! receives from the member k places before it. All members take the shifts in one order, so a
//! send always finds its receive, and no member is the target of several at once.

use std::ops::Range;

use super::{Call, Group, Kind, Pending};
use crate::device::{AsView, AsViewMut, View, ViewMut};
use crate::error::{Result, ensure};

impl Group {
    /// Sends each operand of `sends` to the member beside it, and fills each operand of `receives`
    /// from the member beside it. It is PyTorch's `batch_isend_irecv`.
    ///
    /// The n-th send to a member fills that member's n-th receive from this one. No other order
    /// matters, and a member with nothing to send or receive need not call.
    ///
    /// ```
    /// use devicemesh::{Group, World};
    ///
    /// let results = World::on_threads(3, |world| {
    ///     let group = Group::new(&world, "cpu", [0, 1, 2])?;
    ///     let (me, left, right) = (group.rank(), (group.rank() + 2) % 3, (group.rank() + 1) % 3);
    ///     let mut halo = [([0], left), ([0], right)];
    ///     group.exchange(&[([me as i32], right), ([me as i32], left)], &mut halo)?;
    ///     Ok::<_, devicemesh::Error>(halo.map(|([value], _)| value))
    /// })?;
    /// assert_eq!(results, [Ok([2, 1]), Ok([0, 2]), Ok([1, 0])]);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn exchange<I: AsView, O: AsViewMut>(
        &self,
        sends: &[(I, usize)],
        receives: &mut [(O, usize)],
    ) -> Result<()> {
        self.member().exchange(sends, receives, |call| self.run(call))
    }

    /// Starts [`exchange`](Self::exchange).
    #[expect(clippy::type_complexity, reason = "the operands come back as they were given")]
    pub fn start_exchange<I: AsView + Send + 'static, O: AsViewMut + Send + 'static>(
        &self,
        sends: Vec<(I, usize)>,
        receives: Vec<(O, usize)>,
    ) -> Pending<(Vec<(I, usize)>, Vec<(O, usize)>)> {
        let member = self.member();
        self.start(Pending::ready((sends, receives)), move |channel, (sends, receives)| {
            member.exchange(sends, receives, |call| channel.run(call))
        })
    }

    /// An [`all_to_all`](Self::all_to_all) whose parts have any lengths, zero too. Member i gets
    /// the i-th part of `input`, of `input_lens[i]` elements, and fills the i-th part of `output`,
    /// of `output_lens[i]` elements.
    ///
    /// ```
    /// use devicemesh::{Group, World};
    ///
    /// let results = World::on_threads(2, |world| {
    ///     let group = Group::new(&world, "cpu", [0, 1])?;
    ///     let (input, sent, received) = match group.rank() {
    ///         0 => (vec![1, 2, 3], [1, 2], [1, 0]),
    ///         _ => (vec![4], [0, 1], [2, 1]),
    ///     };
    ///     let mut output = vec![0; received.iter().sum()];
    ///     group.all_to_all_uneven(&input, &sent, &mut output, &received).map(|()| output)
    /// })?;
    /// assert_eq!(results, [Ok(vec![1]), Ok(vec![2, 3, 4])]);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn all_to_all_uneven(
        &self,
        input: &(impl AsView + ?Sized),
        input_lens: &[usize],
        output: &mut (impl AsViewMut + ?Sized),
        output_lens: &[usize],
    ) -> Result<()> {
        let (input, output) =
            ((input.as_view()?, input_lens), (output.as_view_mut()?, output_lens));
        self.member().all_to_all(input, output, |call| self.run(call))
    }

    /// Starts [`all_to_all_uneven`](Self::all_to_all_uneven).
    pub fn start_all_to_all_uneven<I: AsView + Send + 'static, O: AsViewMut + Send + 'static>(
        &self,
        input: I,
        input_lens: &[usize],
        output: O,
        output_lens: &[usize],
    ) -> Pending<(I, O)> {
        let (member, sent, received) = (self.member(), input_lens.to_vec(), output_lens.to_vec());
        self.start(Pending::ready((input, output)), move |channel, (input, output)| {
            let (input, output) = (input.as_view()?, output.as_view_mut()?);
            member.all_to_all((input, &sent), (output, &received), |call| channel.run(call))
        })
    }

    fn member(&self) -> Member {
        Member { me: self.rank(), size: self.size() }
    }
}

/// This rank's place in a group.
#[derive(Clone, Copy)]
struct Member {
    me: usize,
    size: usize,
}

impl Member {
    /// Whom this member sends to in a shift, and whom it receives from.
    fn peers(self, shift: usize) -> (usize, usize) {
        ((self.me + shift) % self.size, (self.me + self.size - shift) % self.size)
    }

    fn exchange<I: AsView, O: AsViewMut>(
        self,
        sends: &[(I, usize)],
        receives: &mut [(O, usize)],
        mut run: impl FnMut(Call<'_>) -> Result<()>,
    ) -> Result<()> {
        let sends = sends.iter().map(|(data, to)| Ok((data.as_view()?, *to)));
        let receives = receives.iter_mut().map(|(data, from)| Ok((data.as_view_mut()?, *from)));
        let (mut sends, mut receives) = (self.by_peer(sends)?, self.by_peer(receives)?);
        let (sent, received) = (sends[self.me].len(), receives[self.me].len());
        ensure!(
            sent == received,
            "exchange has {sent} sends to this rank itself (member {}), but {received} receives \
             from it, so it would wait for ever",
            self.me
        );
        for (to, from) in (0..self.size).map(|shift| self.peers(shift)) {
            let count = sends[to].len().max(receives[from].len());
            let (mut inputs, mut outputs) = (sends[to].drain(..), receives[from].drain(..));
            for _ in 0..count {
                let (input, output) = (inputs.next(), outputs.next());
                let (to, from) = (input.map(|_| to), output.as_ref().map(|_| from));
                run(Call { input, output, ..Call::bare(Kind::Transfer { to, from }) })?;
            }
        }
        Ok(())
    }

    /// Sorts operands into a list for each member.
    fn by_peer<T>(self, operands: impl Iterator<Item = Result<(T, usize)>>) -> Result<Vec<Vec<T>>> {
        let mut lists = Vec::from_iter((0..self.size).map(|_| Vec::new()));
        for operand in operands {
            let (data, peer) = operand?;
            ensure!(
                peer < self.size,
                "exchange names member {peer}, but the group's members are 0 to {}",
                self.size - 1
            );
            lists[peer].push(data);
        }
        Ok(lists)
    }

    fn all_to_all(
        self,
        (input, input_lens): (View<'_>, &[usize]),
        (mut output, output_lens): (ViewMut<'_>, &[usize]),
        mut run: impl FnMut(Call<'_>) -> Result<()>,
    ) -> Result<()> {
        let sent = self.parts("input", input, input_lens)?;
        let received = self.parts("output", output.view(), output_lens)?;
        // Empty parts travel too, so that a member which expects more gets an error and does not wait.
        (0..self.size).map(|shift| self.peers(shift)).try_for_each(|(to, from)| {
            let input = input.slice(sent[to].clone())?;
            let output = output.view_mut().slice(received[from].clone())?;
            run(Call::new(Kind::Transfer { to: Some(to), from: Some(from) }, input, output))
        })
    }

    fn parts(self, operand: &str, data: View<'_>, lens: &[usize]) -> Result<Vec<Range<usize>>> {
        let total = lens.iter().try_fold(0_usize, |total, &len| total.checked_add(len));
        ensure!(
            lens.len() == self.size && total == Some(data.len()),
            "all_to_all_uneven over {0} members needs {0} lengths that add up to its {operand}, \
             but the {operand} is {data} and the lengths are {lens:?}",
            self.size
        );
        let mut end = 0;
        Ok(Vec::from_iter(lens.iter().map(|len| {
            end += len;
            end - len..end
        })))
    }
}

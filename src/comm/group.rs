//! Making a group, and asking who is in it.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::active_call::Caller;
use super::call::Call;
use super::channel::Channel;
use super::connect::connect;
use super::deadlock::WatchedGroup;
use super::members::{Members, Origin};
use super::pending::Pending;
use super::queue::Queue;
use super::transport::Transport;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::world::World;

/// A message about making a group lists its ranks only up to this many.
const MOST_NAMED: usize = 64;

/// An ordered list of ranks and their communicator. Clones share it.
///
/// Every member must make the same calls in the same order. They check: a difference in kind,
/// length, type or operation is an error on all of them, as is a member that dies, leaves, or is
/// late by the [timeout](Self::timeout). Such an error fails the job, and every later call repeats
/// it. A call whose own arguments do not fit together is refused here and does nothing.
///
/// On a GPU, a call returns once it is ordered against the device's stream, and an error may show only
/// in a later one. Members must then also agree on the order of their calls across groups. Operands in
/// host memory are copied to the GPU and back, and a call with such an output waits for it.
///
/// Roots and peers are given by their place in the group, from 0, not by their world rank.
///
/// ```
/// use devicemesh::{Group, ReduceOp, World};
///
/// let sums = World::on_threads(3, |world| {
///     let group = Group::new(&world, "cpu", [0, 1, 2])?;
///     let mut values = [1.0, world.rank() as f32];
///     group.all_reduce(&mut values, ReduceOp::Sum).map(|()| values)
/// })?;
/// assert_eq!(sums, vec![Ok([3.0, 3.0]); 3]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone)]
pub struct Group(Arc<Inner>);

struct Inner {
    members: Arc<Members>,
    device: Device,
    queue: Queue,
    world: World,
}

impl Group {
    /// Makes a group of these world ranks, in this order. Its members call this, and nobody else.
    pub fn new(
        world: &World,
        device: impl AsRef<str>,
        ranks: impl IntoIterator<Item = usize>,
    ) -> Result<Self> {
        // A list with more ranks than the world has must be wrong, so an endless one is cut there.
        let ranks = Vec::from_iter(ranks.into_iter().take(world.size() + 1));
        let device = Device::open(device.as_ref().parse()?, world.local_rank())?;
        let name = format!("{ranks:?}");
        // Each member sends the purpose to the coordinator, so a long list is shortened. The
        // coordinator still compares the whole lists.
        let purpose = match ranks[..] {
            [first, second, .., last] if ranks.len() > MOST_NAMED => {
                format!("make the {} group [{first}, {second}, ..., {last}]", device.kind())
            }
            _ => format!("make the {} group {name}", device.kind()),
        };
        Self::open(world, &device, name, ranks, &purpose, Origin::Members)
    }

    /// Makes a group with the other `ranks`, who must come for the same `purpose`.
    pub(crate) fn open(
        world: &World,
        device: &Device,
        name: String,
        ranks: Vec<usize>,
        purpose: &str,
        origin: Origin,
    ) -> Result<Self> {
        Self::open_with(world, device, name, ranks, purpose, |members| {
            connect(world, device, members, purpose, origin)
        })
    }

    /// As [`open`](Self::open), with the transport that `connect` makes.
    pub(super) fn open_with(
        world: &World,
        device: &Device,
        name: String,
        ranks: Vec<usize>,
        purpose: &str,
        connect: impl FnOnce(&Arc<Members>) -> Result<Option<Box<dyn Transport>>>,
    ) -> Result<Self> {
        let (rank, size) = (world.rank(), world.size());
        let mut seen = HashSet::new();
        for &member in &ranks {
            ensure!(
                member < size,
                "cannot {purpose}: there is no rank {member} in a job of {size}"
            );
            ensure!(seen.insert(member), "cannot {purpose}: rank {member} is listed twice");
        }
        let me = ranks.iter().position(|&member| member == rank).ok_or_else(|| {
            error!(Invalid, "rank {rank} cannot {purpose}: a group is made by its members alone")
        })?;
        let (client, recorder) = (Arc::clone(world.client()), Arc::clone(world.recorder()));
        let (timeout, watched) = (world.timeout(), WatchedGroup::new(world, &name, &ranks));
        let members = Arc::new(Members { name, ranks, me, timeout, client, recorder, watched });
        let channel = Channel::new(world, &members, connect(&members)?);
        let queue = Queue::new(channel, &members.watched, world);
        Ok(Self(Arc::new(Inner { members, device: device.clone(), queue, world: world.clone() })))
    }

    /// The name in messages and traces: a mesh dimension's, or the list of ranks.
    pub fn name(&self) -> &str {
        &self.0.members.name
    }

    /// The members' world ranks, in the group's order.
    pub fn ranks(&self) -> &[usize] {
        &self.0.members.ranks
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.ranks().len()
    }

    /// This rank's place in the group.
    pub fn rank(&self) -> usize {
        self.0.members.me
    }

    /// The device that this rank's calls run on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The longest that a call waits for another member.
    pub fn timeout(&self) -> Duration {
        self.0.members.timeout
    }

    /// The job that the group is part of.
    pub fn world(&self) -> &World {
        &self.0.world
    }

    pub(crate) fn run(&self, call: Call<'_>) -> Result<()> {
        self.0.queue.run(call, Caller::Blocked)
    }

    /// As [`run`](Self::run), on a thread that works beside the training and so must not spin while it waits.
    pub(crate) fn run_in_background(&self, call: Call<'_>) -> Result<()> {
        self.0.queue.run(call, Caller::Background)
    }

    /// Starts `work` on two sets of operands, which can then be waited for or passed on separately.
    /// It begins once the operations that now have them, on any group, have ended.
    pub(crate) fn start_on_both<A: Send + 'static, B: Send + 'static>(
        &self,
        mut first: Pending<A>,
        mut second: Pending<B>,
        work: impl FnOnce(&mut Channel, &mut A, &mut B) -> Result<()> + Send + 'static,
    ) -> (Pending<A>, Pending<B>) {
        let outcome = Arc::default();
        let ((a, before_a), (b, before_b)) = (first.lend(&outcome), second.lend(&outcome));
        self.0.queue.start([before_a, before_b], outcome, |channel| {
            a.with(|a| b.with(|b| work(channel, a, b)))
        });
        (first, second)
    }

    /// Starts `work`, once the operation that now has the operands has ended.
    pub(crate) fn start<T: Send + 'static>(
        &self,
        mut operands: Pending<T>,
        work: impl FnOnce(&mut Channel, &mut T) -> Result<()> + Send + 'static,
    ) -> Pending<T> {
        let outcome = Arc::default();
        let (loan, before) = operands.lend(&outcome);
        self.0
            .queue
            .start([before], outcome, |channel| loan.with(|operands| work(channel, operands)));
        operands
    }
}

/// Groups are equal if they share a communicator.
impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Group {}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group({:?}: ranks {:?} on {})", self.name(), self.ranks(), self.device())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operands_come_back_only_after_their_earlier_operations_even_if_others_failed() -> Result<()>
    {
        let world = World::global()?;
        let (slow, quick) = (Group::new(&world, "cpu", [0])?, Group::new(&world, "cpu", [0])?);
        let _busy = slow.start(Pending::ready(()), |_, ()| {
            std::thread::sleep(Duration::from_millis(100));
            Ok(())
        });
        let queued = slow.start(Pending::ready(0), |_, runs| {
            *runs += 1;
            Ok(())
        });
        let failed = quick.start(Pending::ready(()), |_, ()| Err(error!(Invalid, "refused")));
        let (_, queued) = quick.start_on_both(failed, queued, |_, (), _| Ok(()));
        assert_eq!(queued.recover(), (1, Err(error!(Invalid, "refused"))));
        Ok(())
    }
}

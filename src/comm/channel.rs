//! The way from a checked call to a transport.

use std::sync::Arc;
use std::time::Duration;

use super::call::Call;
use super::shm::Shm;
use crate::device::{View, ViewMut, kernels};
use crate::error::Result;
use crate::world::{Link, World};

/// Who is in a group, as its transport and its messages need to know.
pub(super) struct Members {
    pub name: String,
    /// World ranks, in the group's order.
    pub ranks: Vec<usize>,
    /// This rank's place in `ranks`.
    pub me: usize,
    pub timeout: Duration,
    pub link: Arc<Link>,
}

/// Whether the thread that runs a call has its core to itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    /// The user's thread, which has nothing else to do until the call ends.
    Blocked,
    /// The queue's thread, which takes its time from the computation that it overlaps.
    Background,
}

/// Runs a group's calls, one at a time.
pub(crate) struct Channel {
    members: Arc<Members>,
    transport: Transport,
    calls: u64,
    pub(super) caller: Caller,
}

enum Transport {
    /// A group of one has nobody to talk to.
    Alone,
    Shm(Shm),
}

impl Channel {
    /// Meets the other members, who must all come for the same `purpose`.
    pub(super) fn open(world: &World, members: &Arc<Members>, purpose: &str) -> Result<Self> {
        let transport = match members.ranks.len() {
            1 => Transport::Alone,
            _ => Transport::Shm(Shm::connect(world, Arc::clone(members), purpose)?),
        };
        Ok(Self { members: Arc::clone(members), transport, calls: 0, caller: Caller::Blocked })
    }

    pub fn run(&mut self, mut call: Call<'_>) -> Result<()> {
        let Members { name, ranks, me, link, .. } = &*self.members;
        link.check()?;
        let signature = call.check(*me, ranks.len())?;
        self.calls += 1;
        let _span = tracing::debug_span!(
            "collective",
            rank = ranks[*me],
            group = name.as_str(),
            kind = call.kind.name(),
            number = self.calls,
            unit = call.unit,
            bytes = call.bytes(),
        )
        .entered();
        match (&mut self.transport, call) {
            (Transport::Shm(shm), call) => shm.run(call, signature, self.caller),
            (Transport::Alone, Call { input: Some(input), output: Some(output), .. }) => {
                kernels::copy(output, input)
            }
            (Transport::Alone, _) => Ok(()),
        }
    }

    /// Adds `term` to `sum`, in order with the channel's calls.
    pub fn add(&mut self, sum: ViewMut<'_>, term: View<'_>) -> Result<()> {
        kernels::add(sum, term)
    }
}

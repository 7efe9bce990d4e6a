//! The transport between processes of one host.
//!
//! A group shares one file of [memory], in which each member has a *board* that only it
//! writes. Members move in *steps*: each posts the step's number on its board, then waits until all
//! have. The first step of a call also posts what the call is, which all compare, and where its
//! data is. A library buffer is used where it lies, in its owner's arena. Other memory is copied
//! through a *stage*, a small buffer on the board.

mod collective;
mod memory;
mod peer;
mod step;
mod transfer;
mod wait;

use std::collections::HashSet;
use std::panic::{self, AssertUnwindSafe};

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use self::memory::GroupMemory;
use self::peer::{FileHandle, PeerArena};
use self::wait::Waiter;
use super::active_call::{ActiveCall, Caller};
use super::call::{Call, Kind, Signature};
use super::members::Members;
use super::transport::Transport;
use crate::device::arena::{Arena, anonymous_file};
use crate::error::{Error, Result};
use crate::os::limits;
use crate::world::World;

pub(super) struct Shm {
    memory: GroupMemory,
    /// Each member's arena, in the group's order.
    arenas: Vec<PeerArena>,
    /// Whether each rank on this host can have a core, so that spinning starves nobody.
    may_spin: bool,
    /// The last step that this member posted.
    step: u64,
}

/// What the members tell each other when they make a group.
#[derive(Serialize, Deserialize)]
struct Introduction {
    arena: FileHandle,
    /// The group's memory, which the first member makes.
    memory: Option<FileHandle>,
    /// The first CPU that the member may run on. These all differ if the members are bound to cores.
    first_cpu: Option<usize>,
}

impl Shm {
    pub fn connect(world: &World, members: &Members, purpose: &str) -> Result<Self> {
        let size = members.ranks.len();
        let memory = (members.me == 0).then(anonymous_file).transpose()?;
        if let Some(file) = &memory {
            limits::set_len(file, GroupMemory::size(size) as u64)
                .map_err(|cause| Error::system("size shared memory", cause))?;
        }
        let mine = Introduction {
            arena: FileHandle::of(Arena::get()?.file())?,
            memory: memory.as_ref().map(FileHandle::of).transpose()?,
            first_cpu: (sched_getaffinity(None).ok())
                .and_then(|cpus| (0..CpuSet::MAX_CPU).find(|&cpu| cpus.is_set(cpu))),
        };
        let all = world.meet(&members.ranks, purpose, &mine)?;

        let unreachable = |member: usize, cause| {
            let rank = members.ranks[member];
            members.client.fail_unless_explained(Error::system(
                format!("open the shared memory of rank {rank}"),
                cause,
            ))
        };
        let open = |(member, other): (usize, &Introduction)| {
            PeerArena::open(other.arena).map_err(|e| unreachable(member, e))
        };
        let arenas = all.iter().enumerate().map(open).collect::<Result<_>>()?;
        let handle = all[0].memory.ok_or(std::io::ErrorKind::NotFound.into());
        let mapped =
            handle.and_then(FileHandle::open).and_then(|file| GroupMemory::map(&file, size));
        let memory = mapped.map_err(|cause| unreachable(0, cause))?;
        let bound_apart = HashSet::<_>::from_iter(all.iter().map(|it| it.first_cpu)).len() == size;
        let may_spin = bound_apart
            || std::thread::available_parallelism()
                .is_ok_and(|cores| cores.get() >= world.local_size());

        let mut shm = Self { memory, arenas, may_spin, step: 0 };
        // A member's files can be opened only while it keeps them open, so no member leaves until
        // all have opened them.
        let (barrier, signature) = (Call::bare(Kind::Barrier), Signature::of(Kind::Barrier, None));
        ActiveCall::new(members, signature, &barrier, 0, Caller::Blocked)
            .recorded(|active| shm.run(active, barrier))?;
        Ok(shm)
    }
}

impl Transport for Shm {
    fn run(&mut self, active: &ActiveCall<'_>, mut call: Call<'_>) -> Result<()> {
        let waiter = Waiter { active, memory: &self.memory, may_spin: self.may_spin };
        // A `tracing` subscriber is the user's code, and may panic.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| match call.kind {
            Kind::Transfer { to, from } => {
                transfer::run(&waiter, &mut self.arenas, self.step, &mut call, to, from)
            }
            _ => collective::run(&waiter, &mut self.arenas, &mut self.step, &mut call),
        }));
        if matches!(outcome, Ok(Ok(()))) {
            return Ok(());
        }
        // The group is marked as failed before the operands are given back, so that peers which are
        // still reading them notice.
        self.memory.mark_failed(self.step);
        let _retiring = Retiring(call);
        // The job is failed before the operands are retired. Retiring can take long, and peers that
        // see the mark wait only briefly for its cause.
        outcome
            .unwrap_or_else(|panic| panic::resume_unwind(panic))
            .map_err(|cause| active.members.client.fail(cause))
    }
}

/// Retires the buffer of a failed all-reduce when it is dropped: moves it out of shared memory. A
/// stalled peer may yet wake and write there. No other call lets peers write.
struct Retiring<'a>(Call<'a>);

impl Drop for Retiring<'_> {
    fn drop(&mut self) {
        if let (Kind::AllReduce(_), Some(data)) = (self.0.kind, &mut self.0.output) {
            data.retire();
        }
    }
}

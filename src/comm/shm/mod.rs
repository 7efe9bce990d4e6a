//! The transport between processes of one host.
//!
//! A group shares one *block* of memory, in which each member has a board that only it posts to.
//! Members move in *steps*: post the step's number, then wait until all have. The first step of a
//! call also posts what the call is, which all compare, and where its data is. A library buffer is
//! used where it lies, in its owner's arena; other memory passes through the board's *stage*.

mod block;
mod collective;
mod peer;
mod step;
mod transfer;
mod wait;

use std::panic::{self, AssertUnwindSafe};

use serde::{Deserialize, Serialize};

use self::block::Block;
use self::peer::{Handle, PeerArena};
use self::wait::Waiter;
use super::call::{Call, Kind, Signature};
use super::members::Members;
use super::transport::Transport;
use super::turn::{Caller, Turn};
use crate::device::arena::{Arena, anonymous_file};
use crate::error::{Error, Result};
use crate::world::World;

pub(super) struct Shm {
    block: Block,
    /// Each member's arena, in the group's order.
    arenas: Vec<PeerArena>,
    /// Whether each rank on this host can have a core, so that spinning starves nobody.
    roomy: bool,
    /// The last step that this member posted.
    step: u64,
}

/// What the members tell each other when they make a group.
#[derive(Serialize, Deserialize)]
struct Introduction {
    arena: Handle,
    /// The first member makes the block.
    block: Option<Handle>,
}

impl Shm {
    pub fn connect(world: &World, members: &Members, purpose: &str) -> Result<Self> {
        let size = members.ranks.len();
        let block = (members.me == 0).then(anonymous_file).transpose()?;
        if let Some(file) = &block {
            file.set_len(Block::size(size) as u64)
                .map_err(|cause| Error::system("size shared memory", cause))?;
        }
        let mine = Introduction {
            arena: Handle::of(Arena::get()?.file())?,
            block: block.as_ref().map(Handle::of).transpose()?,
        };
        let all = world.meet(&members.ranks, purpose, &mine)?;

        let unreachable = |member: usize, cause| {
            let rank = members.ranks[member];
            members.link.fail_unless_explained(Error::system(
                format!("open the shared memory of rank {rank}"),
                cause,
            ))
        };
        let open = |(member, other): (usize, &Introduction)| {
            PeerArena::open(other.arena).map_err(|e| unreachable(member, e))
        };
        let arenas = all.iter().enumerate().map(open).collect::<Result<_>>()?;
        let handle = all[0].block.ok_or(std::io::ErrorKind::NotFound.into());
        let mapped = handle.and_then(Handle::open).and_then(|file| Block::map(&file, size));
        let block = mapped.map_err(|cause| unreachable(0, cause))?;
        let roomy = std::thread::available_parallelism()
            .is_ok_and(|cores| cores.get() >= world.local_size());

        let mut shm = Self { block, arenas, roomy, step: 0 };
        // A member's files can be opened only while it keeps them, so none leaves until all have.
        let (barrier, signature) = (Call::bare(Kind::Barrier), Signature::of(Kind::Barrier, None));
        Turn::new(members, signature, &barrier, 0, Caller::Blocked)
            .recorded(|turn| shm.run(turn, barrier))?;
        Ok(shm)
    }
}

impl Transport for Shm {
    fn run(&mut self, turn: &Turn<'_>, mut call: Call<'_>) -> Result<()> {
        let waiter = Waiter { turn, block: &self.block, roomy: self.roomy };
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
        // The mark comes before the operands are given back, for peers that are still reading.
        self.block.mark_failed(self.step);
        let _retiring = Retiring(call);
        // Peers that see the mark wait only briefly for its reason, and retiring can take long.
        outcome
            .unwrap_or_else(|panic| panic::resume_unwind(panic))
            .map_err(|cause| turn.members.link.fail(cause))
    }
}

/// A failed call. Only an all-reduce lets peers write, and a stalled one may yet wake and do so.
struct Retiring<'a>(Call<'a>);

impl Drop for Retiring<'_> {
    fn drop(&mut self) {
        if let (Kind::AllReduce(_), Some(data)) = (self.0.kind, &mut self.0.output) {
            data.retire();
        }
    }
}

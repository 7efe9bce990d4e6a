//! The transport between processes of one host.
//!
//! A group shares one *block* of memory, in which each member has a board that only it posts to.
//! Members move in *steps*: post the step's number, then wait until all have. The first step of a
//! call also posts what the call is, which all compare, and where its data is. A library buffer is
//! used where it lies, in its owner's arena; other memory passes through the board's *stage*.

mod block;
mod collective;
mod peer;
mod reduce;
mod region;
mod step;
mod transfer;
mod wait;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::block::{Block, MAX_MEMBERS};
use self::peer::{Handle, Host, PeerArena};
use self::wait::Waiter;
use super::call::{Call, Kind, Signature};
use super::channel::{Caller, Members};
use crate::device::arena::{Arena, anonymous_file};
use crate::error::{Error, Result, ensure, error};
use crate::world::World;

pub(super) struct Shm {
    members: Arc<Members>,
    block: Block,
    /// Each member's arena, in the group's order.
    arenas: Vec<PeerArena>,
    /// Whether each rank on this host can have a core, so that spinning starves nobody.
    roomy: bool,
    /// The last step that this member posted.
    step: u64,
    /// The collectives so far, which is the same on all members.
    collectives: u64,
}

/// What the members tell each other when they make a group.
#[derive(Serialize, Deserialize)]
struct Introduction {
    host: Host,
    arena: Handle,
    /// The first member makes the block.
    block: Option<Handle>,
}

impl Shm {
    pub fn connect(world: &World, members: Arc<Members>, purpose: &str) -> Result<Self> {
        let size = members.ranks.len();
        ensure!(
            size <= MAX_MEMBERS,
            "cannot {purpose}: a cpu group has at most {MAX_MEMBERS} ranks"
        );
        let block = (members.me == 0).then(anonymous_file).transpose()?;
        if let Some(file) = &block {
            file.set_len(Block::size(size) as u64)
                .map_err(|cause| Error::system("size shared memory", cause))?;
        }
        let mine = Introduction {
            host: Host::this()?,
            arena: Handle::of(Arena::get()?.file())?,
            block: block.as_ref().map(Handle::of).transpose()?,
        };
        let all = world.meet(&members.ranks, purpose, &mine)?;
        if let Some(stranger) = all.iter().position(|other| other.host != all[0].host) {
            let (first, other) = (members.ranks[0], members.ranks[stranger]);
            return Err(members.link.fail(error!(
                Unavailable,
                "cannot {purpose}: rank {first} and rank {other} are on different hosts or in different \
                 containers, and cpu groups work only through shared memory"
            )));
        }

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

        let mut shm = Self { members, block, arenas, roomy, step: 0, collectives: 0 };
        // A member's files can be opened only while it keeps them, so none leaves until all have.
        shm.run(Call::bare(Kind::Barrier), Signature::of(Kind::Barrier, None), Caller::Blocked)?;
        shm.collectives = 0;
        Ok(shm)
    }

    pub fn run(&mut self, mut call: Call<'_>, signature: Signature, caller: Caller) -> Result<()> {
        if !matches!(call.kind, Kind::Transfer { .. }) {
            self.collectives += 1;
        }
        let waiter = Waiter {
            members: &self.members,
            block: &self.block,
            signature,
            unit: call.unit,
            number: self.collectives,
            caller,
            roomy: self.roomy,
        };
        let result = match call.kind {
            Kind::Transfer { to, from } => {
                transfer::run(&waiter, &mut self.arenas, self.step, &mut call, to, from)
            }
            _ => collective::run(&waiter, &mut self.arenas, &mut self.step, &mut call),
        };
        result.map_err(|cause| {
            // The mark comes before the operands are given back, for peers that are still reading.
            self.block.mark_failed(self.step);
            // Peers that see the mark wait only briefly for its reason, and retiring can take long.
            let cause = self.members.link.fail(cause);
            // Only an all-reduce lets peers write, and a stalled one may yet wake and do so.
            if let (Kind::AllReduce(_), Some(data)) = (call.kind, &mut call.output) {
                data.retire();
            }
            cause
        })
    }
}

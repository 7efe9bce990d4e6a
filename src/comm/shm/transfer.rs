//! Sends and receives, which involve two members and leave the others alone.
//!
//! The sender offers pieces, at most two ahead, and the receiver takes them. A library buffer is
//! one piece. Both directions of a `send_recv` advance whenever they can, so that neither depends
//! on the order in which the peers do their halves.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::memory::STAGE;
use super::peer::PeerArena;
use super::step::DataLocation;
use super::wait::Waiter;
use crate::comm::call::{Call, Kind, Signature, distinct_peers};
use crate::comm::faults::Direction;
use crate::comm::region::{Source, Target};
use crate::device::{View, ViewMut, kernels};
use crate::error::Result;

/// One direction of a transfer. Pieces are numbered across all transfers between the two members.
struct HalfTransfer<D> {
    peer: usize,
    data: D,
    signature: Signature,
    location: DataLocation,
    first: u64,
    next: u64,
}

pub(super) fn run(
    waiter: &Waiter<'_>,
    arenas: &mut [PeerArena],
    step: u64,
    call: &mut Call<'_>,
    to: Option<usize>,
    from: Option<usize>,
) -> Result<()> {
    let output = call.output.as_mut().map(ViewMut::view_mut);
    let (input, output) = match (call.input, output) {
        (Some(input), Some(output)) if to == Some(waiter.members.me) => {
            return kernels::copy(output, input);
        }
        operands => operands,
    };
    let mut sending =
        to.zip(input).map(|(peer, data)| HalfTransfer::sending(waiter, peer, data)).transpose()?;
    let mut receiving = from
        .zip(output)
        .map(|(peer, data)| HalfTransfer::receiving(waiter, peer, data))
        .transpose()?;
    // A send and a receive with the same peer are counted in one store. Otherwise that peer could
    // see half of a swap, and take it for a deadlock.
    for peer in distinct_peers(to, from) {
        let begun = &waiter.memory.pair(waiter.members.me, peer).begun;
        let (sends, receives) = halves(begun.load(SeqCst));
        let (sends, receives) = (
            sends.wrapping_add((to == Some(peer)).into()),
            receives.wrapping_add((from == Some(peer)).into()),
        );
        begun.store(u64::from(sends) << 32 | u64::from(receives), SeqCst);
    }

    while sending.is_some() || receiving.is_some() {
        let can_send = |half: &Option<HalfTransfer<Source<'_>>>| {
            half.as_ref().is_some_and(|half| half.can_send(waiter))
        };
        let can_receive = |half: &Option<HalfTransfer<Target<'_>>>| {
            half.as_ref().is_some_and(|half| half.can_receive(waiter))
        };
        let awaited = || {
            let peers =
                [sending.as_ref().map(|half| half.peer), receiving.as_ref().map(|half| half.peer)];
            let mut peers = Vec::from_iter(peers.into_iter().flatten());
            peers.dedup();
            peers.iter().try_for_each(|&peer| refuse_deadlock(waiter, peer, step)).map(|()| peers)
        };
        waiter.until(|| can_send(&sending) || can_receive(&receiving), awaited)?;
        if can_send(&sending) {
            sending = sending.and_then(|half| half.send(waiter));
        }
        if can_receive(&receiving) {
            receiving = receiving.map_or(Ok(None), |half| half.receive(waiter, arenas))?;
        }
        waiter.memory.ring();
    }
    Ok(())
}

fn halves(begun: u64) -> (u32, u32) {
    ((begun >> 32) as u32, begun as u32)
}

/// An error if this member and `peer` each wait for a call that the other has not made.
fn refuse_deadlock(waiter: &Waiter<'_>, peer: usize, step: u64) -> Result<()> {
    let (memory, me) = (waiter.memory, waiter.members.me);
    let in_collective = memory.slot(peer, step + 1).post.step.load(SeqCst) > step;
    let (my_sends, my_receives) = halves(memory.pair(me, peer).begun.load(SeqCst));
    let (its_sends, its_receives) = halves(memory.pair(peer, me).begun.load(SeqCst));
    let ahead = |one: u32, other: u32| one.wrapping_sub(other) == 1;
    if !ahead(my_sends, its_receives) && !ahead(my_receives, its_sends) {
        return Ok(());
    }
    let theirs = if in_collective {
        None
    } else if ahead(its_sends, my_receives) {
        Some(Direction::Send)
    } else if ahead(its_receives, my_sends) {
        Some(Direction::Receive)
    } else {
        return Ok(());
    };
    Err(waiter.deadlock(peer, theirs))
}

impl<D> HalfTransfer<D> {
    fn new(peer: usize, view: (Signature, DataLocation), data: D, first: u64) -> Self {
        Self { peer, data, signature: view.0, location: view.1, first, next: first }
    }

    /// The bytes of the next piece.
    fn piece(&self) -> std::ops::Range<usize> {
        let (start, bytes) = ((self.next - self.first) as usize * STAGE, self.signature.bytes());
        if self.location == DataLocation::Stage {
            start..bytes.min(start + STAGE)
        } else {
            0..bytes
        }
    }

    fn has_pieces(&self) -> bool {
        // Even an empty message is one piece, which carries its signature.
        self.next == self.first || self.location == DataLocation::Stage && !self.piece().is_empty()
    }
}

fn message(data: View<'_>) -> (Signature, DataLocation) {
    (Signature::of(Kind::Transfer { to: None, from: None }, Some(data)), DataLocation::of(data))
}

impl<'a> HalfTransfer<Source<'a>> {
    fn sending(waiter: &Waiter<'_>, peer: usize, data: View<'a>) -> Result<Self> {
        let first = waiter.memory.pair(waiter.members.me, peer).offered.load(SeqCst);
        Ok(Self::new(peer, message(data), Source::new(data.host_bytes()?), first))
    }

    /// Whether the sender can go on: a slot is free for its next piece, or its last piece has been
    /// taken.
    fn can_send(&self, waiter: &Waiter<'_>) -> bool {
        let untaken =
            self.next - waiter.memory.pair(self.peer, waiter.members.me).taken.load(SeqCst);
        untaken < if self.has_pieces() { 2 } else { 1 }
    }

    /// Offers the next piece, and returns what is left to do.
    fn send(mut self, waiter: &Waiter<'_>) -> Option<Self> {
        if !self.has_pieces() {
            return None;
        }
        let slot = waiter.memory.send_slot(waiter.members.me, self.next);
        slot.announce(self.signature, "", None, self.location);
        if self.location == DataLocation::Stage {
            slot.stage.part(0..self.piece().len()).copy_from(self.data.part(self.piece()));
        }
        self.next += 1;
        waiter.memory.pair(waiter.members.me, self.peer).offered.store(self.next, SeqCst);
        Some(self)
    }
}

impl<'a> HalfTransfer<Target<'a>> {
    fn receiving(waiter: &Waiter<'_>, peer: usize, data: ViewMut<'a>) -> Result<Self> {
        let first = waiter.memory.pair(waiter.members.me, peer).taken.load(SeqCst);
        Ok(Self::new(peer, message(data.view()), Target::new(data.into_host_bytes()?), first))
    }

    fn can_receive(&self, waiter: &Waiter<'_>) -> bool {
        waiter.memory.pair(self.peer, waiter.members.me).offered.load(SeqCst) > self.next
    }

    /// Takes the next piece, and returns what is left to do.
    fn receive(mut self, waiter: &Waiter<'_>, arenas: &mut [PeerArena]) -> Result<Option<Self>> {
        let (members, slot) = (waiter.members, waiter.memory.send_slot(self.peer, self.next));
        let sent = slot.signature().ok_or_else(|| waiter.abandoned(&[self.peer]))?;
        waiter.compare_transfer([self.peer, members.me], [sent, self.signature])?;
        self.location = slot.location();
        let piece = match self.location {
            DataLocation::Stage => slot.stage.part(0..self.piece().len()),
            DataLocation::Arena(offset) => {
                arenas[self.peer].region(offset, self.signature.bytes())?
            }
        };
        self.data.part(self.piece()).copy_from(piece.source());
        // A sender that gave up may have changed its buffer while it was being read.
        fence(SeqCst);
        if waiter.memory.has_failed() {
            return Err(waiter.abandoned(&[]));
        }
        self.next += 1;
        waiter.memory.pair(members.me, self.peer).taken.store(self.next, SeqCst);
        Ok(self.has_pieces().then_some(self))
    }
}

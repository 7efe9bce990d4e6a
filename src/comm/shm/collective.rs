//! The collectives' algorithms.
//!
//! In a large all-reduce each member reduces its own slice and *pushes* the result into every
//! member's buffer, which saves a second, gathering pass. In every other call members *pull*: each
//! makes its own output from what the others offer. A member offers its data by *lending* its
//! buffer, or by copying the data to its stage. If any member uses its stage, the call goes one
//! window at a time.

use std::ops::Range;

use smallvec::SmallVec;

use super::memory::STAGE;
use super::peer::PeerArena;
use super::step::{DataLocation, Steps};
use super::wait::Waiter;
use crate::comm::ReduceOp;
use crate::comm::call::{Call, Kind};
use crate::comm::reduce::reduce;
use crate::comm::region::{LINE, Source, Target};
use crate::device::View;
use crate::error::Result;

/// Up to this many bytes, a copy to the stage is cheaper than the second step that lending takes.
const SMALL: usize = 8 << 10;

type PerMember<T> = SmallVec<[T; 8]>;

pub(super) fn run(
    waiter: &Waiter<'_>,
    arenas: &mut [PeerArena],
    step: &mut u64,
    call: &mut Call<'_>,
) -> Result<()> {
    let (me, count, bytes) = (waiter.members.me, waiter.signature.count, waiter.signature.bytes());
    // In an all-gather that works in place, a member's input is its own slice of the output.
    let before = if call.kind == Kind::AllGather { me } else { 0 };
    let in_place =
        || call.output.as_ref().map(|it| it.view().slice(before * count..(before + 1) * count));
    let data = call.input.map(Ok).or_else(in_place).transpose()?;
    let location = data.map_or(DataLocation::Stage, DataLocation::of);
    let input = call.input.map(View::host_bytes).transpose()?.map(Source::new);
    let output =
        call.output.as_mut().map(|output| output.view_mut().into_host_bytes()).transpose()?;
    let output = Target::new(output.unwrap_or_default());
    let mut steps = Steps { waiter, step };
    match call.kind {
        Kind::AllReduce(op) if waiter.signature.bytes() > SMALL => {
            push(&mut steps, arenas, op, output, location)
        }
        _ => pull(
            &mut steps,
            arenas,
            input.unwrap_or_else(|| output.source().part(shifted(&(0..bytes), before * bytes))),
            output,
            location,
        ),
    }
}

impl DataLocation {
    pub fn of(data: View<'_>) -> Self {
        let large = data.len() * data.dtype().size() > SMALL;
        match data.arena_offset() {
            Some(offset) if large => Self::Arena(offset),
            _ => Self::Stage,
        }
    }
}

/// The buffers that members lend, as the first step announced them.
struct Lent<'a> {
    /// `None` for this member itself, and for the members that use their stages.
    buffers: PerMember<Option<Target<'a>>>,
    any: bool,
    all: bool,
}

impl<'a> Lent<'a> {
    fn find(
        steps: &Steps<'_>,
        arenas: &'a mut [PeerArena],
        bytes: usize,
        offers: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let mut lent = Self { buffers: PerMember::new(), any: false, all: true };
        for (member, arena) in arenas.iter_mut().enumerate() {
            let location = steps.slot(member).location();
            lent.any |= location != DataLocation::Stage;
            lent.all &= location != DataLocation::Stage || !offers(member);
            lent.buffers.push(match location {
                DataLocation::Arena(offset) if member != steps.waiter.members.me => {
                    Some(arena.region(offset, bytes)?)
                }
                _ => None,
            });
        }
        Ok(lent)
    }

    /// Cuts `bytes` into windows. There is only one if all members lend their buffers.
    fn windows(&self, bytes: usize, staged: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let width = if self.all { bytes.max(1) } else { staged };
        (0..bytes).step_by(width).map(move |start| start..bytes.min(start + width))
    }
}

fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

fn push(
    steps: &mut Steps<'_>,
    arenas: &mut [PeerArena],
    op: ReduceOp,
    data: Target<'_>,
    location: DataLocation,
) -> Result<()> {
    let (me, size, signature) = (steps.waiter.members.me, arenas.len(), steps.waiter.signature);
    let bytes = signature.bytes();
    // The slice that this member reduces, of a window that is `len` bytes long.
    let mine = |len: usize| {
        let share = len.div_ceil(size).next_multiple_of(LINE);
        len.min(me * share)..len.min((me + 1) * share)
    };
    let copy_rest = |to: Target<'_>, from: Target<'_>, len: usize| {
        if location == DataLocation::Stage {
            for rest in [0..mine(len).start, mine(len).end..len] {
                to.part(rest.clone()).copy_from(from.source().part(rest));
            }
        }
    };

    copy_rest(steps.next_slot().stage, data, bytes.min(STAGE));
    steps.begin(location)?;
    let lent = Lent::find(steps, arenas, bytes, |_| true)?;
    for window in lent.windows(bytes, STAGE) {
        let (own, len) = (data.part(window.clone()), window.len());
        if window.start > 0 {
            copy_rest(steps.next_slot().stage, own, len);
            steps.advance()?;
        }
        let slice_of = |member: usize| match lent.buffers[member] {
            _ if member == me => own.part(mine(len)),
            Some(buffer) => buffer.part(shifted(&mine(len), window.start)),
            None => steps.slot(member).stage.part(mine(len)),
        };
        let targets = PerMember::from_iter((0..size).map(slice_of));
        let sources = PerMember::from_iter(targets.iter().map(|target| target.source()));
        reduce(signature.dtype, op, size, &sources, &targets);
        let stage = steps.slot(me).stage;
        steps.release()?;
        copy_rest(own, stage, len);
    }
    Ok(())
}

fn pull(
    steps: &mut Steps<'_>,
    arenas: &mut [PeerArena],
    input: Source<'_>,
    output: Target<'_>,
    location: DataLocation,
) -> Result<()> {
    let (me, size, signature) = (steps.waiter.members.me, arenas.len(), steps.waiter.signature);
    let (kind, bytes) = (signature.kind, signature.bytes());
    let offers = |member: usize| match kind {
        Kind::Broadcast { root } | Kind::Scatter { root } => member == root,
        Kind::Reduce { root, .. } | Kind::Gather { root } => member != root,
        _ => true,
    };
    // A member's input is either one block that all members read, or one block for each member.
    let (blocks, my_block) = match kind {
        Kind::ReduceScatter(_) | Kind::Scatter { .. } | Kind::AllToAll => (size, me),
        _ => (1, 0),
    };
    // Blocks lie `pitch` apart on the stage.
    let pitch = (STAGE / blocks / LINE * LINE).min(bytes.next_multiple_of(LINE));
    let location = if offers(me) { location } else { DataLocation::Stage };
    let stage = |stage: Target<'_>, window: &Range<usize>| {
        if offers(me) && location == DataLocation::Stage {
            for block in (0..blocks).filter(|&block| blocks == 1 || block != me) {
                let piece = input.part(shifted(window, block * bytes));
                stage.part(shifted(&(0..window.len()), block * pitch)).copy_from(piece);
            }
        }
    };

    stage(steps.next_slot().stage, &(0..bytes.min(pitch)));
    steps.begin(location)?;
    let lent = Lent::find(steps, arenas, blocks * bytes, offers)?;
    for window in lent.windows(bytes, pitch.max(LINE)) {
        if window.start > 0 {
            stage(steps.next_slot().stage, &window);
            steps.advance()?;
        }
        let piece_of = |member: usize| match lent.buffers[member] {
            _ if member == me => input.part(shifted(&window, my_block * bytes)),
            Some(buffer) => buffer.source().part(shifted(&window, my_block * bytes)),
            None => steps
                .slot(member)
                .stage
                .source()
                .part(shifted(&(0..window.len()), my_block * pitch)),
        };
        match kind {
            Kind::Reduce { root, .. } | Kind::Gather { root } if root != me => {}
            Kind::Broadcast { root } if root == me => {}
            Kind::Broadcast { root } | Kind::Scatter { root } => {
                output.part(window.clone()).copy_from(piece_of(root))
            }
            Kind::AllReduce(op) | Kind::ReduceScatter(op) | Kind::Reduce { op, .. } => {
                let sources = PerMember::from_iter((0..size).map(piece_of));
                reduce(signature.dtype, op, size, &sources, &[output.part(window.clone())]);
            }
            Kind::AllGather | Kind::Gather { .. } | Kind::AllToAll => {
                for member in 0..size {
                    output.part(shifted(&window, member * bytes)).copy_from(piece_of(member));
                }
            }
            Kind::Barrier | Kind::Transfer { .. } => {}
        }
    }
    // A stage stays intact after the call, but a lent buffer must not be reused while others read
    // it.
    if lent.any { steps.release() } else { Ok(()) }
}

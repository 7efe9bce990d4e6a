//! The layout of a group's shared memory.
//!
//! It begins with a *bell*, the futex on which members sleep. Then each member has a *board*, which
//! only that member writes. A board has *slots*, and a slot has a *post* that says which call its
//! member is in, a stage for data, and room for the call's unit and tag.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use memmap2::MmapRaw;
use rustix::thread::futex::{self, Flags, Timespec};

use crate::comm::region::Target;

/// The bytes in one stage: few enough to stay in a core's own cache between writing and reading.
pub(super) const STAGE: usize = 128 << 10;

/// The bytes of a unit's name that are kept for messages.
pub(super) const UNIT_NAME: usize = 192;

/// The bytes that hold a model's tag, for messages.
pub(super) const TAG: usize = 64;

/// Processors fetch cache lines in pairs, so data with different writers lies this far apart.
const APART: usize = 128;

const SLOT: usize = (size_of::<Post>() + STAGE + UNIT_NAME + TAG).next_multiple_of(APART);

/// A board has two slots for collectives and two for sends, each pair used in turn; then a
/// [`Pair`] for each member.
const SLOTS: usize = 4;

#[repr(C, align(128))]
struct Bell {
    rings: AtomicU32,
    sleepers: AtomicU32,
    /// The bitwise complement of the earliest step at which a member gave up, so that zero means
    /// that none has.
    failed: AtomicU64,
}

/// A member's step and call. This is one cache line, with the stage right behind it, so that a
/// small message takes few cache misses.
#[repr(C, align(64))]
pub(super) struct Post {
    /// It is written last, and so publishes the rest of the slot.
    pub step: AtomicU64,
    pub call: [AtomicU64; 4],
    pub location: AtomicU64,
}

/// The counts of one member's sends to, and receives from, one other member.
#[repr(C, align(128))]
pub(super) struct Pair {
    /// The sends that have begun, in the high half, and the receives, in the low half. One load
    /// thus sees both at the same moment.
    pub begun: AtomicU64,
    /// Pieces offered to the other member, and taken from it.
    pub offered: AtomicU64,
    pub taken: AtomicU64,
}

#[derive(Clone, Copy)]
pub(super) struct Slot<'a> {
    pub post: &'a Post,
    pub stage: Target<'a>,
    pub unit_name: Target<'a>,
    pub tag: Target<'a>,
}

/// A struct of atomics alone.
///
/// # Safety
///
/// Any bytes must make a valid value, and all of it must be changeable through a shared reference.
unsafe trait Atomics {}
// SAFETY: all fields are atomic integers.
unsafe impl Atomics for Bell {}
// SAFETY: all fields are atomic integers.
unsafe impl Atomics for Post {}
// SAFETY: all fields are atomic integers.
unsafe impl Atomics for Pair {}

pub(super) struct GroupMemory {
    mapping: MmapRaw,
    board_size: usize,
}

impl GroupMemory {
    fn board_size(members: usize) -> usize {
        SLOTS * SLOT + members * size_of::<Pair>()
    }

    /// The size of the file. Only the pages that are used take memory.
    pub fn size(members: usize) -> usize {
        size_of::<Bell>() + members * Self::board_size(members)
    }

    pub fn map(file: &File, members: usize) -> io::Result<Self> {
        let mapping = MmapRaw::map_raw(file)?;
        if mapping.len() != Self::size(members) {
            return Err(io::Error::other("it was made by another version of devicemesh"));
        }
        Ok(Self { mapping, board_size: Self::board_size(members) })
    }

    /// The slot that a member uses for a step. It is written again two steps later, by when every
    /// member has posted the step between and so has finished reading it.
    pub fn slot(&self, member: usize, step: u64) -> Slot<'_> {
        self.nth_slot(member, step as usize % 2)
    }

    /// The slot that a member uses for a piece of a send.
    pub fn send_slot(&self, member: usize, piece: u64) -> Slot<'_> {
        self.nth_slot(member, 2 + piece as usize % 2)
    }

    pub fn pair(&self, member: usize, other: usize) -> &Pair {
        self.at(self.board(member) + SLOTS * SLOT + other * size_of::<Pair>())
    }

    pub fn mark_failed(&self, step: u64) {
        self.bell().failed.fetch_max(!step, SeqCst);
        self.ring();
    }

    /// Whether a member gave up at this step or before it.
    pub fn failed_by(&self, step: u64) -> bool {
        !self.bell().failed.load(SeqCst) <= step
    }

    pub fn has_failed(&self) -> bool {
        self.bell().failed.load(SeqCst) != 0
    }

    pub fn has_sleepers(&self) -> bool {
        self.bell().sleepers.load(SeqCst) > 0
    }

    /// Wakes all sleepers. What they wait for must have been stored with `SeqCst` before.
    pub fn ring(&self) {
        if self.has_sleepers() {
            self.bell().rings.fetch_add(1, SeqCst);
            let _ = futex::wake(&self.bell().rings, Flags::empty(), i32::MAX as u32);
        }
    }

    /// Sleeps until the bell rings or `nap` has passed, unless `ready` holds already.
    pub fn sleep(&self, nap: Duration, ready: impl Fn() -> bool) {
        let bell = self.bell();
        // Either the member that rings sees this sleeper, or `ready` sees what that member stored.
        bell.sleepers.fetch_add(1, SeqCst);
        let rings = bell.rings.load(SeqCst);
        if !ready() {
            let nap = Timespec { tv_sec: nap.as_secs() as _, tv_nsec: nap.subsec_nanos().into() };
            // The caller looks again, whatever ended the sleep.
            let _ = futex::wait(&bell.rings, Flags::empty(), rings, Some(&nap));
        }
        bell.sleepers.fetch_sub(1, SeqCst);
    }

    fn bell(&self) -> &Bell {
        self.at(0)
    }

    fn board(&self, member: usize) -> usize {
        size_of::<Bell>() + member * self.board_size
    }

    fn nth_slot(&self, member: usize, index: usize) -> Slot<'_> {
        let start = self.board(member) + index * SLOT;
        let rest = Target::mapped(&self.mapping).part(start + size_of::<Post>()..start + SLOT);
        Slot {
            post: self.at(start),
            stage: rest.part(0..STAGE),
            unit_name: rest.part(STAGE..STAGE + UNIT_NAME),
            tag: rest.part(STAGE + UNIT_NAME..STAGE + UNIT_NAME + TAG),
        }
    }

    fn at<T: Atomics>(&self, offset: usize) -> &T {
        assert!(
            offset.is_multiple_of(align_of::<T>()) && offset + size_of::<T>() <= self.mapping.len()
        );
        // SAFETY: the place is in bounds and aligned, as the mapping starts on a page. Every process
        // uses it as the same `T`, and so touches it only through atomics.
        unsafe { &*self.mapping.as_ptr().add(offset).cast::<T>() }
    }
}

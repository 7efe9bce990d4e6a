//! Moving a group's members in step, and checking that they make the same call.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::memory::{Slot, TAG, UNIT_NAME};
use super::wait::Waiter;
use crate::comm::call::Signature;
use crate::comm::region::Source;
use crate::comm::tag::{MAX_ENCODED, ModelTag};
use crate::error::Result;
use crate::hash::stable_hash;

/// The last word of a posted call is a hash of its unit and its model's tag. These bits of that word say
/// which of the two the call has, and so whether the slot's `unit_name` and `tag` are this call's.
const HAS_UNIT: u64 = 1;
const HAS_TAG: u64 = 2;

/// Where a member's data is to be found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DataLocation {
    /// On the member's stage, a piece at a time. A member with no data to offer says this too.
    Stage,
    /// Whole, at this offset in the member's arena.
    Arena(u64),
}

impl Slot<'_> {
    /// Posts this member's call, and returns the posted words. The caller must store the post's
    /// step afterwards.
    pub fn announce(
        self,
        signature: Signature,
        unit: &str,
        model: Option<ModelTag>,
        location: DataLocation,
    ) -> [u64; 4] {
        let mut call = [0; 4];
        postcard::to_slice(&signature, bytemuck::cast_slice_mut(&mut call[..3]))
            .expect("a signature fits 24 bytes");
        if !unit.is_empty() {
            call[3] = stable_hash(unit.as_bytes()) << 2 | HAS_UNIT;
            let (mut unit_name, kept) = ([0; UNIT_NAME], unit.floor_char_boundary(UNIT_NAME));
            unit_name[..kept].copy_from_slice(&unit.as_bytes()[..kept]);
            self.unit_name.copy_from(Source::new(&unit_name));
        }
        if let Some(model) = model {
            call[3] = model.mix_into(call[3]) << 2 | HAS_TAG | call[3] & HAS_UNIT;
            const { assert!(MAX_ENCODED <= TAG) };
            let mut tag = [0; TAG];
            postcard::to_slice(&model, &mut tag).expect("the longest tag fits");
            self.tag.copy_from(Source::new(&tag));
        }
        self.post.call.iter().zip(call).for_each(|(word, value)| word.store(value, Relaxed));
        self.post.location.store(
            if let DataLocation::Arena(offset) = location { offset } else { u64::MAX },
            Relaxed,
        );
        call
    }

    pub fn location(self) -> DataLocation {
        match self.post.location.load(Relaxed) {
            u64::MAX => DataLocation::Stage,
            offset => DataLocation::Arena(offset),
        }
    }

    pub fn signature(self) -> Option<Signature> {
        postcard::from_bytes(bytemuck::cast_slice(&self.call())).ok()
    }

    fn call(self) -> [u64; 4] {
        self.post.call.each_ref().map(|word| word.load(Relaxed))
    }

    fn describe(self) -> (String, Option<ModelTag>) {
        let has = |part: u64| self.call()[3] & part != 0;
        let unit_name: [u64; UNIT_NAME / 8] =
            if has(HAS_UNIT) { self.unit_name.source().load(0) } else { Default::default() };
        let unit = String::from_utf8_lossy(bytemuck::cast_slice(&unit_name));
        let call = self
            .signature()
            .map_or("something unknown".into(), |call| call.describe(unit.trim_end_matches('\0')));
        let tag: [u8; TAG] = self.tag.source().load(0);
        (call, if has(HAS_TAG) { postcard::from_bytes(&tag).ok() } else { None })
    }
}

/// This member's progress through one collective.
pub(super) struct Steps<'a> {
    pub waiter: &'a Waiter<'a>,
    /// The last step that this member posted.
    pub step: &'a mut u64,
}

impl<'a> Steps<'a> {
    /// The slot that this member fills for its next step.
    pub fn next_slot(&self) -> Slot<'a> {
        self.waiter.memory.slot(self.waiter.members.me, *self.step + 1)
    }

    /// A member's slot for the step that all have just taken.
    pub fn slot(&self, member: usize) -> Slot<'a> {
        self.waiter.memory.slot(member, *self.step)
    }

    /// The first step of a call, in which the members compare calls.
    pub fn begin(&mut self, location: DataLocation) -> Result<()> {
        let mine = self.next_slot().announce(
            self.waiter.signature,
            self.waiter.unit,
            self.waiter.model,
            location,
        );
        self.advance()?;
        if (0..self.waiter.members.ranks.len()).any(|member| self.slot(member).call() != mine) {
            let members = 0..self.waiter.members.ranks.len();
            return Err(self.waiter.mismatch(members.map(|member| self.slot(member).describe())));
        }
        Ok(())
    }

    /// Posts the next step, and waits until all members have.
    pub fn advance(&mut self) -> Result<()> {
        let (memory, size) = (self.waiter.memory, self.waiter.members.ranks.len());
        let post = self.next_slot().post;
        *self.step += 1;
        let step = *self.step;
        post.step.store(step, SeqCst);
        let behind = || {
            (0..size).filter(move |&member| memory.slot(member, step).post.step.load(SeqCst) < step)
        };
        let all_here = || behind().next().is_none();
        // Only the last member to come rings the bell, so sleepers wake once a step.
        if all_here() {
            memory.ring();
            return Ok(());
        }
        self.waiter.until(all_here, || Ok(behind().collect()))
    }

    /// The last step of a call in which members used each other's buffers. After it, the owners may
    /// reuse them.
    pub fn release(&mut self) -> Result<()> {
        self.advance()?;
        // A member that gave up may have changed its buffer while this one was still reading it.
        fence(SeqCst);
        if self.waiter.memory.failed_by(*self.step) {
            return Err(self.waiter.abandoned(&[]));
        }
        Ok(())
    }
}

//! The collectives' algorithms. Data is cut into *pieces*, each with a member as its *owner*.
//!
//! *Collecting* brings each owner the terms of its sum, and *spreading* brings each piece to everyone.
//! A ring would spread the load no better, and would add in another order than shared memory does.

use std::ops::Range;
use std::slice::ChunksExactMut;

use super::connections::Connections;
use super::routes::{Routes, collector};
use crate::comm::ReduceOp;
use crate::comm::active_call::ActiveCall;
use crate::comm::call::{Call, Kind};
use crate::comm::reduce::reduce;
use crate::comm::region::{LINE, Source, Target};
use crate::device::{DType, View, ViewMut};
use crate::error::Result;

/// About so many bytes are handled in one go, which bounds the scratch memory and keeps it in
/// cache. Smaller windows are faster on loopback. But the network goes idle after each window, and
/// stays idle while the backward pass has the core.
const WINDOW: usize = 2 << 20;
/// An all-reduce cuts no smaller pieces than this, so in a small one some members own nothing.
const LEAST_PIECE: usize = 4 << 10;

/// For each owner, the bytes of its piece. The ranges ascend, and do not overlap.
type Pieces = Vec<Range<usize>>;

#[derive(Default)]
pub(super) struct Scratch {
    /// The terms that the other members of this member's [block](Routes::block) have sent.
    terms: Vec<u8>,
    /// This block's sums, for each owner that this member collects for.
    sums: Vec<u8>,
    /// The other blocks' sums of this member's piece.
    arrivals: Vec<u8>,
}

pub(super) struct Collective<'a> {
    pub connections: &'a mut Connections,
    pub routes: &'a Routes,
    pub active: &'a ActiveCall<'a>,
    pub dtype: DType,
}

impl Collective<'_> {
    pub fn run(&mut self, call: Call<'_>, scratch: &mut Scratch) -> Result<()> {
        let (me, size) = (self.routes.me, self.routes.size());
        let bytes = self.active.signature.count * self.dtype.size();
        let input = call.input.map(View::host_bytes).transpose()?.unwrap_or_default();
        let output = call.output.map(ViewMut::into_host_bytes).transpose()?.unwrap_or_default();
        let windows =
            |width: usize| (0..bytes).step_by(width).map(move |at| at..bytes.min(at + width));
        let width = (WINDOW / size).next_multiple_of(LINE).max(32 << 10);
        let each = |of: &Range<usize>| {
            Pieces::from_iter((0..size).map(|it| of.start + it * bytes..of.end + it * bytes))
        };
        let only = |root, of: Range<usize>| {
            Pieces::from_iter((0..size).map(|it| if it == root { of.clone() } else { 0..0 }))
        };

        match call.kind {
            Kind::AllReduce(op) => windows(width * size).try_for_each(|window| {
                let share = window.len().div_ceil(size).next_multiple_of(LINE).max(LEAST_PIECE);
                let edge = |owner| window.end.min(window.start + owner * share);
                let pieces = Pieces::from_iter((0..size).map(|owner| edge(owner)..edge(owner + 1)));
                self.reduce_in_place(op, output, &pieces, scratch)?;
                self.spread(output, &pieces)
            }),
            Kind::Reduce { op, root } => windows(width).try_for_each(|window| {
                self.reduce_in_place(op, output, &only(root, window), scratch)
            }),
            Kind::ReduceScatter(op) => windows(width).try_for_each(|window| {
                let pieces = each(&window);
                let terms = self.collect(op, input, &pieces, scratch)?;
                self.finish(
                    op,
                    terms,
                    Source::new(&input[pieces[me].clone()]),
                    Target::new(&mut output[window]),
                );
                Ok(())
            }),
            Kind::AllGather => windows(width).try_for_each(|window| {
                let pieces = each(&window);
                if call.input.is_some() {
                    output[pieces[me].clone()].copy_from_slice(&input[window]);
                }
                self.spread(output, &pieces)
            }),
            Kind::Broadcast { root } => {
                windows(WINDOW).try_for_each(|window| self.spread(output, &only(root, window)))
            }
            kind => self.directly(kind, input, output, bytes),
        }
    }

    /// Runs a gather, a scatter or an all-to-all, in which each byte has one destination and needs
    /// no relay.
    fn directly(
        &mut self,
        kind: Kind,
        input: &[u8],
        output: &mut [u8],
        bytes: usize,
    ) -> Result<()> {
        let (me, size) = (self.routes.me, self.routes.size());
        let (to, from) = match kind {
            _ if bytes == 0 => return Ok(()),
            Kind::Gather { root } => (root..root + 1, 0..size),
            Kind::Scatter { root } => (0..size, root..root + 1),
            _ => (0..size, 0..size),
        };
        let (mut round, mut own) = (self.connections.round(), &[][..]);
        for (member, piece) in to.zip(input.chunks(bytes)) {
            if member == me { own = piece } else { round[member].send(piece) }
        }
        for (member, piece) in from.zip(output.chunks_mut(bytes)) {
            if member == me { piece.copy_from_slice(own) } else { round[member].receive(piece) }
        }
        self.connections.complete(self.active, round)
    }

    fn spread(&mut self, data: &mut [u8], pieces: &Pieces) -> Result<()> {
        let (routes, me) = (self.routes, self.routes.me);
        let mut round = self.connections.round();
        for (owner, piece) in cut(data, pieces) {
            if owner == me {
                let piece = &*piece;
                routes.neighbours().chain(routes.relays()).for_each(|to| round[to].send(piece));
            } else if [owner, me].contains(&routes.relay(owner, me)) {
                round[owner].receive(piece);
            }
        }
        self.connections.complete(self.active, round)?;

        let mut round = self.connections.round();
        for (owner, piece) in cut(data, pieces) {
            match routes.relay(owner, me) {
                relay if relay == owner => {}
                relay if relay != me => round[relay].receive(piece),
                _ => {
                    let piece = &*piece;
                    routes.neighbours().for_each(|to| round[to].send(piece));
                }
            }
        }
        self.connections.complete(self.active, round)
    }

    fn reduce_in_place(
        &mut self,
        op: ReduceOp,
        data: &mut [u8],
        pieces: &Pieces,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let terms = self.collect(op, data, pieces, scratch)?;
        let own = Target::new(&mut data[pieces[self.routes.me].clone()]);
        self.finish(op, terms, own.source(), own);
        Ok(())
    }

    fn finish(&self, op: ReduceOp, terms: Vec<Option<&[u8]>>, own: Source<'_>, result: Target<'_>) {
        let sources = Vec::from_iter(terms.into_iter().map(|term| term.map_or(own, Source::new)));
        reduce(self.dtype, op, self.routes.size(), &sources, &[result]);
    }

    /// Returns the terms of this member's piece: one partial sum from each block. `None` stands for
    /// this member's own data, where its block has no other member.
    fn collect<'s>(
        &mut self,
        op: ReduceOp,
        data: &[u8],
        pieces: &Pieces,
        scratch: &'s mut Scratch,
    ) -> Result<Vec<Option<&'s [u8]>>> {
        let (me, size) = (self.routes.me, self.routes.size());
        let width = if op.keeps_partial_results(self.dtype) { self.routes.block } else { 1 };
        let blocks = (0..size).step_by(width).map(|start| start..size.min(start + width));
        let home = me / width * width..size.min(me / width * width + width);
        let (pitch, term) =
            (pieces.iter().map(Range::len).max().unwrap_or(0).max(1), |owner: usize| {
                &data[pieces[owner].clone()]
            });
        let owners = Vec::from_iter((0..size).filter(|&owner| collector(owner, &home) == me));

        // A block of one has nothing to add up.
        let mut sums = Vec::from_iter(owners.iter().map(|_| None));
        if home.len() > 1 {
            let mates = || home.clone().filter(|&mate| mate != me);
            let mut round = self.connections.round();
            for owner in (0..size).filter(|owner| !owners.contains(owner)) {
                round[collector(owner, &home)].send(term(owner));
            }
            let mut slots = room(&mut scratch.terms, owners.len() * (home.len() - 1), pitch);
            for &owner in &owners {
                mates()
                    .zip(&mut slots)
                    .for_each(|(mate, slot)| round[mate].receive(&mut slot[..pieces[owner].len()]));
            }
            self.connections.complete(self.active, round)?;

            let (mut slots, partial) =
                (scratch.terms.chunks(pitch), if op == ReduceOp::Avg { ReduceOp::Sum } else { op });
            for ((&owner, sum), slot) in
                owners.iter().zip(&mut sums).zip(room(&mut scratch.sums, owners.len(), pitch))
            {
                let len = pieces[owner].len();
                let mut sources =
                    Vec::from_iter(mates().zip(&mut slots).map(|(_, it)| Source::new(&it[..len])));
                sources.insert(me - home.start, Source::new(term(owner)));
                reduce(self.dtype, partial, home.len(), &sources, &[Target::new(&mut slot[..len])]);
                *sum = Some(&slot[..len]);
            }
        }

        let (mut round, mut own, len) = (self.connections.round(), None, pieces[me].len());
        for (&owner, sum) in owners.iter().zip(sums) {
            if owner == me { own = sum } else { round[owner].send(sum.unwrap_or(term(owner))) }
        }
        let others = blocks.filter(|block| *block != home);
        for (block, slot) in
            others.clone().zip(room(&mut scratch.arrivals, size.div_ceil(width) - 1, pitch))
        {
            round[collector(me, &block)].receive(&mut slot[..len]);
        }
        self.connections.complete(self.active, round)?;
        let mut terms = Vec::from_iter(
            others.zip(scratch.arrivals.chunks(pitch)).map(|(_, it)| Some(&it[..len])),
        );
        terms.insert(me / width, own);
        Ok(terms)
    }
}

/// Grows `memory` if need be, and cuts it into at least `count` slots of `pitch` bytes.
fn room(memory: &mut Vec<u8>, count: usize, pitch: usize) -> ChunksExactMut<'_, u8> {
    memory.resize(memory.len().max(count * pitch), 0);
    memory.chunks_exact_mut(pitch)
}

/// The pieces that are not empty, with their owners.
fn cut<'a>(mut data: &'a mut [u8], pieces: &Pieces) -> impl Iterator<Item = (usize, &'a mut [u8])> {
    let mut passed = 0;
    pieces.iter().enumerate().filter(|(_, piece)| !piece.is_empty()).map(move |(owner, piece)| {
        let (front, rest) = std::mem::take(&mut data).split_at_mut(piece.end - passed);
        let start = piece.start - passed;
        (data, passed) = (rest, piece.end);
        (owner, &mut front[start..])
    })
}

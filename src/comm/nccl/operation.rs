//! Each kind of call in NCCL's terms.

#![allow(unsafe_code)]

use std::ffi::c_int;

use super::api::{IN_PROGRESS, SUCCESS, data_type, reduction};
use super::communicators::{Comm, Communicators, Task};
use crate::comm::Kind;
use crate::device::DType;
use crate::device::cuda::{GpuSlice, Stream};
use crate::error::Result;

/// Elements on the group's GPU.
pub(super) type Operand<'a> = (GpuSlice<'a>, DType);

/// A call whose operands fit each other, as [`Call::check`](crate::comm::Call::check) has found.
#[derive(Clone, Copy)]
pub(super) struct Operation<'a> {
    pub kind: Kind,
    /// The group's size.
    pub size: usize,
    pub input: Option<Operand<'a>>,
    pub output: Option<Operand<'a>>,
}

impl Operation<'_> {
    pub fn launch(
        self,
        comms: &Communicators,
        comm: Comm,
        stream: Stream<'_>,
        task: Task<'_>,
    ) -> Result<()> {
        let Self { kind, size, input, output } = self;
        let stream = stream.raw.cu_stream();
        let raw = |(slice, dtype): Operand<'_>| {
            (slice.address, slice.len / dtype.size(), data_type(dtype))
        };
        let (Some((from, sent, dtype)), Some((to, received, _))) =
            (input.or(output).map(raw), output.or(input).map(raw))
        else {
            return Ok(());
        };
        // SAFETY: Counts come from the operands' own lengths, which have been checked against each
        // other, and peers against the group. The operands stay allocated until their fence is joined.
        comms.call(comm, task, |f, comm| unsafe {
            match kind {
                Kind::AllReduce(op) => {
                    (f.ncclAllReduce)(to, to, received, dtype, reduction(op), comm, stream)
                }
                Kind::ReduceScatter(op) => {
                    (f.ncclReduceScatter)(from, to, received, dtype, reduction(op), comm, stream)
                }
                Kind::Reduce { op, root } => (f.ncclReduce)(
                    to,
                    to,
                    received,
                    dtype,
                    reduction(op),
                    root as c_int,
                    comm,
                    stream,
                ),
                Kind::AllGather => (f.ncclAllGather)(from, to, sent, dtype, comm, stream),
                Kind::Broadcast { root } => {
                    (f.ncclBroadcast)(to, to, received, dtype, root as c_int, comm, stream)
                }
                _ => {
                    let [targets, sources] = peers(kind, size);
                    let mut statuses = vec![(f.ncclGroupStart)()];
                    for (peer, (from, count, dtype)) in
                        slices(input, targets).map(|(peer, part)| (peer, raw(part)))
                    {
                        statuses.push((f.ncclSend)(from, count, dtype, peer, comm, stream));
                    }
                    for (peer, (to, count, dtype)) in
                        slices(output, sources).map(|(peer, part)| (peer, raw(part)))
                    {
                        statuses.push((f.ncclRecv)(to, count, dtype, peer, comm, stream));
                    }
                    // `ncclGroupEnd` is called even after an error, or NCCL would take this
                    // thread's next call into the open group.
                    statuses.push((f.ncclGroupEnd)());
                    statuses
                        .into_iter()
                        .find(|status| ![SUCCESS, IN_PROGRESS].contains(status))
                        .unwrap_or(IN_PROGRESS)
                }
            }
        })
    }
}

type Peers = std::ops::Range<usize>;

/// The members that get the slices of a call's input, and those that fill the slices of its output.
fn peers(kind: Kind, size: usize) -> [Peers; 2] {
    let only = |peer: Option<usize>| peer.map_or(0..0, |peer| peer..peer + 1);
    match kind {
        Kind::Transfer { to, from } => [only(to), only(from)],
        Kind::Gather { root } => [only(Some(root)), 0..size],
        Kind::Scatter { root } => [0..size, only(Some(root))],
        _ => [0..size, 0..size],
    }
}

/// Cuts an operand into equal slices, one for each peer. An empty operand gives no slices.
fn slices(
    operand: Option<Operand<'_>>,
    peers: Peers,
) -> impl Iterator<Item = (c_int, Operand<'_>)> {
    operand.filter(|(slice, _)| slice.len > 0).into_iter().flat_map(move |(slice, dtype)| {
        let len = slice.len / peers.len();
        (0..)
            .zip(peers.clone())
            .map(move |(at, peer)| (peer as c_int, (slice.slice(at * len..(at + 1) * len), dtype)))
    })
}

//! Sends and receives, which involve two members and leave the others alone.
//!
//! Each side announces its send and its receive in a header. Data follows once the peer has
//! announced the matching half. So a send and a receive advance independently, and the headers show
//! a deadlock.

use super::connections::{Connections, Exchange};
use crate::comm::active_call::ActiveCall;
use crate::comm::call::{Call, Signature, distinct_peers};
use crate::comm::faults::Direction;
use crate::comm::header::{Encoded, Header};
use crate::device::{View, ViewMut, kernels};
use crate::error::{Result, error};

/// For each member, the send and the receive that it has announced and that this rank has yet to
/// match.
pub(super) struct Pairs(Vec<Announced>);

#[derive(Clone, Copy, Default)]
struct Announced {
    sends: Option<Signature>,
    receives: Option<Signature>,
}

impl Announced {
    fn direction(self) -> Option<Direction> {
        self.sends.map(|_| Direction::Send).or(self.receives.map(|_| Direction::Receive))
    }
}

/// The send to one member, and the receive from it, that a call has yet to begin.
struct PeerTransfer<'a> {
    peer: usize,
    input: Option<&'a [u8]>,
    output: Option<&'a mut [u8]>,
}

impl Pairs {
    pub fn new(members: usize) -> Self {
        Self(vec![Announced::default(); members])
    }

    /// Fails if a member is halfway through a `send_recv` with this rank, since that member cannot
    /// come to a collective.
    pub fn expect_none_begun(&self, active: &ActiveCall<'_>) -> Result<()> {
        let begun = self.0.iter().position(|pair| pair.direction().is_some());
        begun.map_or(Ok(()), |peer| {
            let (rank, peer) = (active.rank(), active.members.ranks[peer]);
            Err(error!(
                Mismatch,
                "rank {peer} waits for rank {rank} in send_recv, but rank {rank} is in {active}"
            ))
        })
    }

    pub fn run(
        &mut self,
        connections: &mut Connections,
        active: &ActiveCall<'_>,
        call: Call<'_>,
        to: Option<usize>,
        from: Option<usize>,
    ) -> Result<()> {
        let (me, [sent, wanted]) = (active.members.me, Header::halves(&call));
        let (input, output) = match (call.input, call.output) {
            (Some(input), Some(output)) if to == Some(me) => return kernels::copy(output, input),
            operands => operands,
        };
        let mut input = input.map(View::host_bytes).transpose()?;
        let mut output = output.map(ViewMut::into_host_bytes).transpose()?;
        let mut transfers = Vec::from_iter(distinct_peers(to, from).map(|peer| PeerTransfer {
            peer,
            input: input.take_if(|_| to == Some(peer)),
            output: output.take_if(|_| from == Some(peer)),
        }));
        let headers = Vec::from_iter(transfers.iter().map(|transfer| {
            Header::Transfer {
                sends: transfer.input.map(|_| sent),
                receives: transfer.output.as_ref().map(|_| wanted),
            }
            .encode()
        }));

        let mut round = connections.round();
        transfers
            .iter()
            .zip(&headers)
            .for_each(|(transfer, header)| round[transfer.peer].send(header));
        loop {
            for transfer in &mut transfers {
                let (peer, exchange) = (transfer.peer, &mut round[transfer.peer]);
                let theirs = &mut self.0[peer];
                if let Some(heard) = exchange.take_header() {
                    *theirs = announced(active, peer, &heard)?;
                }
                if let Some((input, expected)) = both(&mut transfer.input, &mut theirs.receives) {
                    active.compare_transfer([me, peer], [sent, expected])?;
                    exchange.send(input);
                }
                if let Some((output, offered)) = both(&mut transfer.output, &mut theirs.sends) {
                    active.compare_transfer([peer, me], [offered, wanted])?;
                    exchange.receive(output);
                }
                if transfer.input.is_some() || transfer.output.is_some() {
                    if let Some(direction) = theirs.direction() {
                        return Err(active.deadlock(peer, Some(direction)));
                    }
                    exchange.expect_header();
                }
            }
            if !round.iter().any(Exchange::is_busy) {
                return Ok(());
            }
            connections.advance(active, &mut round)?;
        }
    }
}

fn announced(active: &ActiveCall<'_>, peer: usize, heard: &Encoded) -> Result<Announced> {
    match Header::decode(heard)? {
        Header::Transfer { sends, receives } => Ok(Announced { sends, receives }),
        Header::Collective { .. } => Err(active.deadlock(peer, None)),
    }
}

/// Takes the two, or neither.
fn both<A, B>(a: &mut Option<A>, b: &mut Option<B>) -> Option<(A, B)> {
    if a.is_some() && b.is_some() { a.take().zip(b.take()) } else { None }
}

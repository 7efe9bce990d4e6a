//! Sends and receives, which involve two members and leave the others alone.
//!
//! Each side announces its halves in a header, and data follows once the matching half has been
//! announced. So a send and a receive advance apart from each other, and a deadlock is plain to see.

use super::wires::{Lane, Wires};
use crate::comm::call::{Call, Signature};
use crate::comm::faults::Direction;
use crate::comm::header::{Encoded, Header};
use crate::comm::turn::Turn;
use crate::device::{View, ViewMut, kernels};
use crate::error::{Result, error};

/// For each member, the halves that it has announced and that this one has yet to match.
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

/// What a call has yet to begin with one member.
struct Errand<'a> {
    peer: usize,
    input: Option<&'a [u8]>,
    output: Option<&'a mut [u8]>,
}

impl Pairs {
    pub fn new(members: usize) -> Self {
        Self(vec![Announced::default(); members])
    }

    /// A member that is halfway through a transfer with this one cannot come to a collective.
    pub fn expect_none_begun(&self, turn: &Turn<'_>) -> Result<()> {
        let begun = self.0.iter().position(|pair| pair.direction().is_some());
        begun.map_or(Ok(()), |peer| {
            let (rank, peer) = (turn.rank(), turn.members.ranks[peer]);
            Err(error!(
                Mismatch,
                "rank {peer} waits for rank {rank} in send_recv, but rank {rank} is in {turn}"
            ))
        })
    }

    pub fn run(
        &mut self,
        wires: &mut Wires,
        turn: &Turn<'_>,
        call: Call<'_>,
        to: Option<usize>,
        from: Option<usize>,
    ) -> Result<()> {
        let (me, [sent, wanted]) = (turn.members.me, Header::halves(&call));
        let (input, output) = match (call.input, call.output) {
            (Some(input), Some(output)) if to == Some(me) => return kernels::copy(output, input),
            operands => operands,
        };
        let mut input = input.map(View::host_bytes).transpose()?;
        let mut output = output.map(ViewMut::into_host_bytes).transpose()?;
        let mut errands =
            Vec::from_iter(to.into_iter().chain(from.filter(|_| from != to)).map(|peer| Errand {
                peer,
                input: input.take_if(|_| to == Some(peer)),
                output: output.take_if(|_| from == Some(peer)),
            }));
        let headers = Vec::from_iter(errands.iter().map(|errand| {
            Header::Transfer {
                sends: errand.input.map(|_| sent),
                receives: errand.output.as_ref().map(|_| wanted),
            }
            .encode()
        }));

        let mut round = wires.round();
        errands.iter().zip(&headers).for_each(|(errand, header)| round[errand.peer].send(header));
        loop {
            for errand in &mut errands {
                let (peer, lane) = (errand.peer, &mut round[errand.peer]);
                let theirs = &mut self.0[peer];
                if let Some(heard) = lane.take_header() {
                    *theirs = announced(turn, peer, &heard)?;
                }
                if let Some((input, expected)) = both(&mut errand.input, &mut theirs.receives) {
                    turn.compare_transfer([me, peer], [sent, expected])?;
                    lane.send(input);
                }
                if let Some((output, offered)) = both(&mut errand.output, &mut theirs.sends) {
                    turn.compare_transfer([peer, me], [offered, wanted])?;
                    lane.receive(output);
                }
                if errand.input.is_some() || errand.output.is_some() {
                    if let Some(direction) = theirs.direction() {
                        return Err(turn.deadlock(peer, Some(direction)));
                    }
                    lane.expect_header();
                }
            }
            if !round.iter().any(Lane::is_busy) {
                return Ok(());
            }
            wires.advance(turn, &mut round)?;
        }
    }
}

fn announced(turn: &Turn<'_>, peer: usize, heard: &Encoded) -> Result<Announced> {
    match Header::decode(heard)? {
        Header::Transfer { sends, receives } => Ok(Announced { sends, receives }),
        Header::Collective { .. } => Err(turn.deadlock(peer, None)),
    }
}

/// Takes the two, or neither.
fn both<A, B>(a: &mut Option<A>, b: &mut Option<B>) -> Option<(A, B)> {
    if a.is_some() && b.is_some() { a.take().zip(b.take()) } else { None }
}

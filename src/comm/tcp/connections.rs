//! A group's connections, and moving bytes over all of them at once.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;
use std::{mem, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use super::acceptor::{Acceptor, Ticket};
use crate::clock::Stopwatch;
use crate::comm::active_call::{ActiveCall, Caller, YIELDING};
use crate::comm::header::{self, Encoded, Header};
use crate::comm::members::Members;
use crate::error::{Error, Result, error};
use crate::net;
use crate::os::limits::is_exhaustion;
use crate::world::{Network, Whereabouts, World};

/// How long a rank that has lost a connection waits to hear the cause. A failing rank closes its
/// groups before it says why, and may have much to free in between.
const CAUSE_DELAY: Duration = Duration::from_secs(10);

const WRONG_NETWORK: &str = "if that is the wrong network, set DEVICEMESH_INTERFACE";

pub(super) struct Connections {
    network: Network,
    ticket: Ticket,
    peers: Vec<Peer>,
    /// For an expendable job, two of whose ranks may lose each other while both reach every coordinator.
    keepalive: Option<Duration>,
}

struct Peer {
    info: PeerInfo,
    stream: Option<TcpStream>,
}

/// What the members tell each other when they make a group.
#[derive(Serialize, Deserialize)]
struct PeerInfo {
    address: SocketAddr,
    ticket: u64,
    whereabouts: Whereabouts,
}

/// What is still to be sent to one member, and received from it, in order.
#[derive(Default)]
pub(super) struct Exchange<'a> {
    outgoing: VecDeque<&'a [u8]>,
    incoming: VecDeque<&'a mut [u8]>,
    /// A header that is expected after the incoming data, and how many of its bytes have come.
    header: Option<(Encoded, usize)>,
}

impl<'a> Exchange<'a> {
    pub fn send(&mut self, bytes: &'a [u8]) {
        self.outgoing.extend((!bytes.is_empty()).then_some(bytes));
    }

    pub fn receive(&mut self, bytes: &'a mut [u8]) {
        self.incoming.extend((!bytes.is_empty()).then_some(bytes));
    }

    /// Expects a header after the incoming data, unless one is expected already.
    pub fn expect_header(&mut self) {
        self.header.get_or_insert((header::BLANK, 0));
    }

    pub fn take_header(&mut self) -> Option<Encoded> {
        self.header.take_if(|(bytes, len)| *len == bytes.len()).map(|(bytes, _)| bytes)
    }

    pub fn is_busy(&self) -> bool {
        !self.interest().is_empty()
    }

    fn interest(&self) -> PollFlags {
        let when = |wanted, flag| if wanted { flag } else { PollFlags::empty() };
        when(!self.incoming.is_empty() || self.header.is_some(), PollFlags::IN)
            | when(!self.outgoing.is_empty(), PollFlags::OUT)
    }

    /// Writes once and reads once, and says whether any byte moved.
    fn advance(&mut self, mut stream: &TcpStream) -> io::Result<bool> {
        let moved = |outcome: io::Result<usize>| match outcome {
            Ok(0) => Err(io::Error::other("it closed the connection")),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(0),
            outcome => outcome,
        };
        let mut total = 0;
        if let Some(bytes) = self.outgoing.front_mut() {
            total = moved(stream.write(bytes))?;
            *bytes = &bytes[total..];
            self.outgoing.pop_front_if(|bytes| bytes.is_empty());
        }
        if let Some(bytes) = self.incoming.front_mut() {
            let len = moved(stream.read(bytes))?;
            *bytes = &mut mem::take(bytes)[len..];
            self.incoming.pop_front_if(|bytes| bytes.is_empty());
            total += len;
        } else if let Some((bytes, filled)) = &mut self.header {
            let len = moved(stream.read(&mut bytes[*filled..]))?;
            *filled += len;
            total += len;
        }
        Ok(total > 0)
    }
}

impl Connections {
    pub fn new(world: &World, network: Network, members: &Members, purpose: &str) -> Result<Self> {
        let ticket = world.resource(|| Acceptor::open(network))?.ticket(members.ranks.len() - 1);
        let mine = PeerInfo {
            address: ticket.address(),
            ticket: ticket.number,
            whereabouts: Whereabouts::here(),
        };
        let infos = world.meet(&members.ranks, purpose, &mine)?;
        let peers = infos.into_iter().map(|info| Peer { info, stream: None }).collect();
        let keepalive = members.client.is_expendable().then(|| world.default_timeout());
        Ok(Self { network, ticket, peers, keepalive })
    }

    /// An empty exchange for each member.
    pub fn round<'a>(&self) -> Vec<Exchange<'a>> {
        self.peers.iter().map(|_| Exchange::default()).collect()
    }

    /// Returns once all members have come with the same collective.
    pub fn agree(&mut self, active: &ActiveCall<'_>) -> Result<()> {
        let mine = Header::of_collective(active).encode();
        let (mut all, mut round) = (vec![header::BLANK; self.peers.len()], self.round());
        for (member, (exchange, theirs)) in round.iter_mut().zip(&mut all).enumerate() {
            if member == active.members.me {
                *theirs = mine;
            } else {
                exchange.send(&mine);
                exchange.receive(theirs);
            }
        }
        self.complete(active, round)?;
        let in_transfer = |theirs: &Encoded| {
            *theirs != mine && matches!(Header::decode(theirs), Ok(Header::Transfer { .. }))
        };
        if let Some(member) = all.iter().position(in_transfer) {
            return Err(active.abandoned(&[member]));
        }
        Header::compare(active, &all)
    }

    pub fn complete(
        &mut self,
        active: &ActiveCall<'_>,
        mut round: Vec<Exchange<'_>>,
    ) -> Result<()> {
        while round.iter().any(Exchange::is_busy) {
            self.advance(active, &mut round)?;
        }
        Ok(())
    }

    /// Waits until some bytes have moved.
    pub fn advance(&mut self, active: &ActiveCall<'_>, round: &mut [Exchange<'_>]) -> Result<()> {
        active.members.client.check()?;
        let since = Stopwatch::start();
        loop {
            let mut moved = false;
            for (member, exchange) in
                round.iter_mut().enumerate().filter(|(_, exchange)| exchange.is_busy())
            {
                let advanced =
                    self.stream(active, member)?.map_or(Ok(false), |it| exchange.advance(it));
                moved |= advanced.map_err(|cause| self.lost(active, member, &cause))?;
            }
            if moved {
                return Ok(());
            }
            if active.caller == Caller::Blocked && since.elapsed() < YIELDING {
                thread::yield_now();
                continue;
            }

            let awaited =
                Vec::from_iter((0..round.len()).filter(|&member| round[member].is_busy()));
            let (mut fds, mut unconnected) = (Vec::new(), Vec::new());
            for &member in &awaited {
                match &self.peers[member].stream {
                    Some(stream) => fds.push(PollFd::new(stream, round[member].interest())),
                    None => unconnected.push(member),
                }
            }
            // A new connection at the acceptor does not end this `poll`, so it is kept short while
            // one is expected.
            let soon = (since.elapsed() / 8).clamp(Duration::from_micros(100), active.nap());
            let nap =
                Timespec::try_from(if unconnected.is_empty() { active.nap() } else { soon }).ok();
            if poll(&mut fds, nap.as_ref()).unwrap_or(0) == 0 {
                // Only unconnected members are checked, since a connected one that has left may
                // still have bytes on their way.
                active.expect_present(&unconnected)?;
                active.keep_waiting(&awaited, &since)?;
            }
        }
    }

    /// The connection to `member`. Of two members, the one with the higher index dials, and the
    /// other gets `None` until then.
    fn stream(&mut self, active: &ActiveCall<'_>, member: usize) -> Result<Option<&TcpStream>> {
        if self.peers[member].stream.is_none() {
            let stream = match member < active.members.me {
                true => Some(self.dial(active, member)?),
                false => {
                    self.ticket.claim(member).map_err(|e| cannot_connect(active, member, e))?
                }
            };
            let prepared = stream.iter().try_for_each(|stream| {
                self.keepalive
                    .iter()
                    .try_for_each(|&timeout| net::enable_keepalive(stream, timeout))?;
                stream.set_nonblocking(true)
            });
            prepared.map_err(|cause| self.lost(active, member, &cause))?;
            self.peers[member].stream = stream;
        }
        Ok(self.peers[member].stream.as_ref())
    }

    fn dial(&self, active: &ActiveCall<'_>, member: usize) -> Result<TcpStream> {
        let (Members { client, timeout, .. }, since) = (active.members, Stopwatch::start());
        let keep_waiting = || {
            since.elapsed() < self.keepalive.unwrap_or(*timeout)
                && active.expect_present(&[member]).is_ok()
                && active.keep_waiting(&[member], &since).is_ok()
        };
        let address = self.address_of(member);
        let id = [self.peers[member].info.ticket, active.members.me as u64];
        net::connect(&[address], self.network.token, id, &keep_waiting).map_err(|cause| {
            if is_exhaustion(&cause) {
                return cannot_connect(active, member, cause);
            }
            if since.elapsed() < *timeout {
                return self.lost(active, member, &cause);
            }
            let call = format!("{active} (cannot reach {address}: {cause}; {WRONG_NETWORK})");
            client.give_up(&call, &active.world_ranks(&[member]), *timeout)
        })
    }

    fn address_of(&self, member: usize) -> SocketAddr {
        let address = self.peers[member].info.address;
        let is_everywhere = address.ip().is_unspecified();
        if is_everywhere { (self.network.first_host, address.port()).into() } else { address }
    }

    fn lost(&self, active: &ActiveCall<'_>, member: usize, cause: &io::Error) -> Error {
        let (Members { ranks, client, timeout, .. }, Peer { info, stream }) =
            (active.members, &self.peers[member]);
        let (rank, peer, place, address) =
            (active.rank(), ranks[member], &info.whereabouts, self.address_of(member));
        let symptom = match stream {
            Some(_) => {
                error!(RankFailed, "rank {rank} lost rank {peer} ({place}) in {active}: {cause}")
            }
            None => error!(
                System,
                "rank {rank} cannot reach rank {peer} ({place}) at {address}: {cause}; {WRONG_NETWORK}"
            ),
        };
        // Nobody needs the cause of an expendable job's end as much as its ranks need to go on.
        let delay = if client.is_expendable() { active.nap() } else { CAUSE_DELAY.min(*timeout) };
        (client.await_explanation(delay, Some(peer), &symptom))
            .or(active.expect_present(&[member]).err())
            .unwrap_or(symptom.blaming(peer))
    }
}

/// The error for a connection that fails for a cause in this rank's own process.
fn cannot_connect(active: &ActiveCall<'_>, member: usize, cause: io::Error) -> Error {
    let (rank, peer) = (active.rank(), active.members.ranks[member]);
    Error::system(format_args!("connect rank {rank} to rank {peer} in {active}"), cause)
        .blaming(rank)
}

//! A real coordinator with simulated ranks, for measuring it.
//!
//! A simulated rank has a real connection, and no thread. They all live in one process, and the coordinator
//! in another. The job has one service.

use std::io::{self, BufReader};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::World;
use super::coordinator::Coordinator;
use super::flight_recorder::RecentCalls;
use super::host::{Identity, Whereabouts};
use super::rank_list::RankList;
use super::service::{ServiceId, ServiceServer};
use super::wire::{
    self, Context, FromCoordinator, Hello, Invitation, Meeting, MeetingKey, Notes, Recipients,
    Status, ToCoordinator,
};
use crate::error::{Error, Result, error};
use crate::net::{self, ConnectionId, Token, frame};

pub(crate) struct SimulatedJob {
    /// Only in the first of the two processes.
    _coordinator: Option<Coordinator>,
    invitation: Invitation,
    token: Token,
    timeout: Duration,
    size: usize,
    /// Those that have connected. Only in the second process.
    pub ranks: Vec<SimulatedRank>,
}

pub(crate) struct SimulatedRank(BufReader<TcpStream>);

impl SimulatedJob {
    /// Both ranks of the real `world` call this.
    pub fn start(world: &World, size: usize, server: Box<dyn ServiceServer>) -> Result<Self> {
        let (token, timeout) = (Token::of(&Token::draw()?), world.timeout());
        let start =
            || Coordinator::start(Ipv4Addr::LOCALHOST.into(), size, token, timeout, vec![server]);
        let coordinator = (world.rank() == 0).then(start).transpose()?;
        let invitation = coordinator.as_ref().map(|it| (it.invitation(), token));
        let shared = world.meet(&[0, 1], "start the benchmark", &invitation)?.swap_remove(0);
        let (invitation, token) =
            shared.ok_or_else(|| error!(Mismatch, "rank 0 sent no address"))?;
        net::reserve_files(size + 32, format_args!("{size} simulated ranks"))?;
        Ok(Self { _coordinator: coordinator, invitation, token, timeout, size, ranks: Vec::new() })
    }

    pub fn connect_next_rank(&mut self) -> io::Result<&SimulatedRank> {
        let (rank, stream) = (self.ranks.len(), TcpStream::connect(self.invitation.address)?);
        net::handshake(&stream, self.token, ConnectionId::default(), &|| true)?;
        stream.set_read_timeout(Some(self.timeout))?;
        frame::send(&stream, &Hello { rank, size: self.size, whereabouts: Whereabouts::here() })?;
        self.ranks.push(SimulatedRank(BufReader::with_capacity(256, stream)));
        Ok(&self.ranks[rank])
    }

    pub fn meet_with_equal_notes(&mut self, purpose: &str) -> io::Result<()> {
        self.meet(purpose, Recipients::All, |_| Ok(Vec::new())).map(drop)
    }

    /// The two meetings in which the ranks of a real job learn which of them share a host.
    pub fn learn_hosts(&mut self, purpose: &str, ranks_per_host: usize) -> io::Result<()> {
        let identity = |rank| {
            wire::encode(
                &[0, 1].map(|key| crate::hash::random(key, (rank / ranks_per_host) as u64)),
            )
        };
        let notes = self.meet(purpose, Recipients::First, identity)?;
        let identities = notes.iter().map(wire::decode).collect::<Result<_>>();
        let map = Identity::maps(identities.map_err(io::Error::other)?);
        self.meet(purpose, Recipients::All, |rank| wire::encode(&(rank == 0).then_some(&map)))
            .map(drop)
    }

    pub fn say_goodbye(&mut self) -> io::Result<()> {
        self.ranks.iter().try_for_each(|rank| rank.tell(&ToCoordinator::Goodbye))?;
        let is_left = |message| matches!(message, FromCoordinator::Left(_)).then_some(());
        self.ranks.iter_mut().try_for_each(|rank| rank.receive_until(is_left))
    }

    /// Returns the notes that the first rank gets.
    fn meet(
        &mut self,
        purpose: &str,
        recipients: Recipients,
        note: impl Fn(usize) -> Result<Vec<u8>>,
    ) -> io::Result<Notes> {
        let members = RankList::of(0..self.ranks.len());
        let key =
            MeetingKey { members, purpose: purpose.into(), recipients, context: Context::Main };
        for (number, rank) in self.ranks.iter().enumerate() {
            let note = note(number).map_err(io::Error::other)?;
            rank.tell(&ToCoordinator::Meet(Meeting { key: key.clone(), note }))?;
        }
        let mut notes = Notes::default();
        for rank in self.ranks.iter_mut().rev() {
            notes = rank.receive_until(|message| match message {
                FromCoordinator::Met(_, notes) => Some(notes),
                _ => None,
            })?;
        }
        Ok(notes)
    }
}

impl SimulatedRank {
    pub fn send_to_service(&self, message: &impl Serialize) -> io::Result<()> {
        let bytes = wire::encode(message).map_err(io::Error::other)?;
        self.tell(&ToCoordinator::Service(ServiceId(0), bytes))
    }

    /// `None` if the next message is not the service's.
    pub fn receive_from_service<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let FromCoordinator::Service(_, bytes) = frame::receive(&mut self.0)? else {
            return Ok(None);
        };
        wire::decode(&bytes).map(Some).map_err(io::Error::other)
    }

    /// Waits for a status poll, and has `answer` answer the service's question in it.
    pub fn answer_status_poll(
        &mut self,
        answer: impl FnOnce(&[u8]) -> Option<Vec<u8>>,
    ) -> io::Result<()> {
        let question = self.receive_until(|message| match message {
            FromCoordinator::StatusPoll { question } => Some(question),
            _ => None,
        })?;
        let for_service = question.and_then(|(_, question)| answer(&question));
        self.tell(&ToCoordinator::Status(Status {
            recent_calls: RecentCalls::default(),
            for_service,
        }))
    }

    pub fn await_failure(&mut self) -> io::Result<Error> {
        self.receive_until(|message| match message {
            FromCoordinator::Failed(cause) => Some(cause),
            _ => None,
        })
    }

    fn tell(&self, message: &ToCoordinator) -> io::Result<()> {
        frame::send(self.0.get_ref(), message)
    }

    /// Passes over the messages that `pick` does not take.
    fn receive_until<T>(&mut self, pick: impl Fn(FromCoordinator) -> Option<T>) -> io::Result<T> {
        loop {
            if let Some(picked) = pick(frame::receive(&mut self.0)?) {
                return Ok(picked);
            }
        }
    }
}

//! The thread that receives the coordinator's messages, and hands each to the part that it is for.

use std::io::{self, BufReader};
use std::net::{IpAddr, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::CoordinatorClient;
use super::connection::Connection;
use crate::error::{Error, Result, error};
use crate::net::{self, Token, frame};
use crate::os::limits::is_exhaustion;
use crate::world::flight_recorder::FlightRecorder;
use crate::world::host::Whereabouts;
use crate::world::service::{ServiceId, Services};
use crate::world::wire::{Context, FromCoordinator, Hello, Invitation, Status, ToCoordinator};

pub(in crate::world) struct Dispatcher {
    pub client: Arc<CoordinatorClient>,
    pub recorder: Arc<FlightRecorder>,
    pub services: Services,
}

impl Dispatcher {
    /// Connects to the coordinator, and starts the thread. The thread ends with the connection.
    /// Returns the connection's two ends: this rank's address, and the coordinator's.
    pub fn start(self, to: &Invitation, token: Token, timeout: Duration) -> Result<[IpAddr; 2]> {
        let client = Arc::clone(&self.client);
        let hello =
            Hello { rank: client.rank, size: client.job_size, whereabouts: Whereabouts::here() };
        client.first_rank.get_or_init(|| to.first_rank.clone());
        let start = || -> io::Result<_> {
            let (connection, incoming) = Connection::open(&to.addresses(), token, &hello, timeout)?;
            let ends = [incoming.local_addr()?.ip(), incoming.peer_addr()?.ip()];
            client.connection.get_or_init(|| connection);
            let thread = thread::Builder::new().name("devicemesh-client".into());
            thread.spawn(move || self.run(incoming)).map(|_| ends)
        };
        start().map_err(|cause| {
            if is_exhaustion(&cause) || client.connection.get().is_some() {
                let action = format!("connect rank {} to its job", client.rank);
                return client.fail(Error::system(action, cause).blaming(client.rank));
            }
            Error::system(format!("reach {} at {}", client.first_rank(), to.address), cause)
                .blaming(0)
        })
    }

    fn run(&self, incoming: TcpStream) {
        let (client, mut reader) = (&self.client, BufReader::new(incoming));
        let end = loop {
            match frame::receive(&mut reader) {
                Ok(message) => self.dispatch(message),
                Err(end) => break end,
            }
        };
        if !client.has_left(0) && !client.has_left(client.rank) {
            let fate = if net::is_unreachable(&end) { "is unreachable" } else { "died" };
            client.record(error!(RankFailed, "{} {fate}", client.first_rank()).blaming(0));
        }
        client.inbox.update(|heard| heard.coordinator_closed = true);
    }

    fn dispatch(&self, message: FromCoordinator) {
        let (client, inbox) = (&self.client, &self.client.inbox);
        match message {
            FromCoordinator::Met(context, notes) => inbox.update(|heard| {
                heard.notes.insert(context, notes);
                if matches!(context, Context::Turn(_)) {
                    heard.turns.push_back(context);
                }
            }),
            FromCoordinator::Left(ranks) => {
                let ranks = ranks.expand(client.job_size).unwrap_or_default();
                inbox.update(|heard| heard.left.extend(ranks));
            }
            FromCoordinator::Service(ServiceId(id), message) => {
                if let Some(Err(cause)) = self.services.get(id).map(|it| it.receive(&message)) {
                    client.fail(cause);
                }
                inbox.wake_waiters();
            }
            FromCoordinator::StatusPoll { question } => self.answer_status_poll(question),
            FromCoordinator::Report(report) => inbox.update(|heard| heard.report = Some(report)),
            FromCoordinator::Pong => inbox.update(|heard| heard.pongs += 1),
            FromCoordinator::Failed(cause) => _ = client.record(cause),
        }
    }

    fn answer_status_poll(&self, question: Option<(ServiceId, Vec<u8>)>) {
        self.services.iter().for_each(|service| service.send_pending());
        let for_service =
            question.and_then(|(ServiceId(id), question)| self.services.get(id)?.answer(&question));
        let answer = Status { recent_calls: self.recorder.recent_calls(), for_service };
        self.client.tell(&ToCoordinator::Status(answer));
    }
}

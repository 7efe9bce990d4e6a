//! The thread that receives the coordinator's messages, and hands each to the part that it is for.

use std::io::{self, BufReader};
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::Link;
use super::connection::Connection;
use crate::error::{Error, Result, error};
use crate::net::{self, Token, frame};
use crate::world::host::Whereabouts;
use crate::world::journal::Journal;
use crate::world::service::{ServiceId, Services};
use crate::world::wire::{Answer, FromCoordinator, Hello, Invitation, ToCoordinator};

pub(in crate::world) struct Dispatcher {
    pub link: Arc<Link>,
    pub journal: Arc<Journal>,
    pub services: Services,
}

impl Dispatcher {
    /// Connects to the coordinator, and starts the thread. That ends with the connection.
    pub fn start(self, to: &Invitation, token: Token, timeout: Duration) -> Result<()> {
        let link = Arc::clone(&self.link);
        let hello =
            Hello { rank: link.rank, size: link.job_size, whereabouts: Whereabouts::here() };
        link.first_rank.get_or_init(|| to.first_rank.clone());
        let start = || -> io::Result<()> {
            let (connection, incoming) = Connection::open(to.address, token, &hello, timeout)?;
            link.connection.get_or_init(|| connection);
            let thread = thread::Builder::new().name("devicemesh-link".into());
            thread.spawn(move || self.run(incoming)).map(drop)
        };
        let action = format!("reach {} at {}", link.first_rank(), to.address);
        start().map_err(|cause| Error::system(action, cause).blaming(0))
    }

    fn run(&self, incoming: TcpStream) {
        let (link, mut reader) = (&self.link, BufReader::new(incoming));
        let end = loop {
            match frame::receive(&mut reader) {
                Ok(message) => self.dispatch(message),
                Err(end) => break end,
            }
        };
        if !link.has_left(0) && !link.has_left(link.rank) {
            let fate = if net::is_unreachable(&end) { "is unreachable" } else { "died" };
            link.record(error!(RankFailed, "{} {fate}", link.first_rank()).blaming(0));
        }
        link.inbox.update(|heard| heard.coordinator_closed = true);
    }

    fn dispatch(&self, message: FromCoordinator) {
        let (link, inbox) = (&self.link, &self.link.inbox);
        match message {
            FromCoordinator::Met(notes) => inbox.update(|heard| heard.notes = Some(notes)),
            FromCoordinator::Left(ranks) => {
                let ranks = ranks.expand(link.job_size).unwrap_or_default();
                inbox.update(|heard| heard.left.extend(ranks));
            }
            FromCoordinator::Service(ServiceId(id), message) => {
                if let Some(Err(cause)) = self.services.get(id).map(|it| it.receive(&message)) {
                    link.fail(cause);
                }
                inbox.wake_waiters();
            }
            FromCoordinator::RollCall { question } => self.answer_roll_call(question),
            FromCoordinator::Report(report) => inbox.update(|heard| heard.report = Some(report)),
            FromCoordinator::Pong => inbox.update(|heard| heard.pongs += 1),
            FromCoordinator::Failed(cause) => _ = link.record(cause),
        }
    }

    fn answer_roll_call(&self, question: Option<(ServiceId, Vec<u8>)>) {
        self.services.iter().for_each(|service| service.send_pending());
        let for_service =
            question.and_then(|(ServiceId(id), question)| self.services.get(id)?.answer(&question));
        let answer = Answer { position: self.journal.position(), for_service };
        self.link.tell(&ToCoordinator::Present(answer));
    }
}

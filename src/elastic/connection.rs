//! The thread that keeps a rank connected to the run's coordinator: it pings, listens, and dials again.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::session::{Known, Shared};
use crate::clock::{Deadline, LONGEST_NAP, Stopwatch};
use crate::error::{Error, Result, error};
use crate::net::{self, ConnectionId, Token, frame};
use crate::quorum::protocol::Order;
use crate::quorum::wire::{FromCoordinator, Join, Terms, ToCoordinator};
use crate::quorum::{self, news};
use crate::world::store::Notice;

/// The pings within one deadline.
const PINGS: u32 = 10;

pub(super) struct Connection {
    shared: Arc<Shared>,
    address: (String, u16),
    token: Token,
    stream: Arc<TcpStream>,
    /// The bytes of a message that has not arrived whole.
    received: Vec<u8>,
    timeout: Duration,
}

impl Connection {
    /// The coordinator may start up to `timeout` later.
    pub fn dial(
        shared: &Arc<Shared>,
        address: (String, u16),
        token: Token,
        timeout: Duration,
    ) -> Result<Self> {
        let stream = open(&address, token, &Deadline::after(timeout))
            .map_err(|cause| unreachable(&address, cause))?;
        Ok(Self {
            shared: Arc::clone(shared),
            address,
            token,
            stream,
            received: Vec::new(),
            timeout,
        })
    }

    pub fn own_ip(&self) -> Result<IpAddr> {
        self.stream
            .local_addr()
            .map(|own| own.ip())
            .map_err(|cause| unreachable(&self.address, cause))
    }

    /// Joins the run, and starts the thread.
    pub fn keep(mut self, join: Join) -> Result<Terms> {
        let terms =
            self.greet(&join, self.timeout).map_err(|cause| unreachable(&self.address, cause))?;
        let thread = thread::Builder::new().name("devicemesh-elastic".into()).spawn(move || {
            let mut deadline = terms.deadline;
            while !self.shared.known.lock().has_ended {
                let end = self.listen(&join, deadline);
                tracing::debug!(%end, "the connection to the run's coordinator has ended");
                self.shared.update(Known::disconnect);
                deadline = self.reconnect(&join, deadline).map_or(deadline, |terms| terms.deadline);
            }
        });
        thread
            .map(|_| terms)
            .map_err(|cause| Error::system("start a thread for the run's coordinator", cause))
    }

    fn greet(&mut self, join: &Join, patience: Duration) -> io::Result<Terms> {
        frame::send(&*self.stream, &ToCoordinator::Join(join.clone()))?;
        // The coordinator repeats them.
        self.shared.known.lock().news.clear();
        let deadline = Deadline::after(patience);
        loop {
            match self.receive()? {
                Some(FromCoordinator::Welcome(terms)) => return Ok(terms),
                Some(FromCoordinator::Refusal(cause)) => return Err(io::Error::other(cause)),
                _ if deadline.has_passed() => return Err(ErrorKind::TimedOut.into()),
                _ => {}
            }
        }
    }

    /// Returns `None` if the rank leaves the run meanwhile. Whoever needs the coordinator has a deadline of its own.
    fn reconnect(&mut self, join: &Join, patience: Duration) -> Option<Terms> {
        // The coordinator takes the end of a rank's latest connection for its death. So these stay open until it
        // has welcomed a later one.
        let mut earlier = Vec::new();
        while !self.shared.known.lock().has_ended {
            match open(&self.address, self.token, &Deadline::after(patience)) {
                Ok(stream) => {
                    earlier.push(std::mem::replace(&mut self.stream, stream));
                    self.received.clear();
                    if let Ok(terms) = self.greet(join, patience) {
                        return Some(terms);
                    }
                }
                Err(_) => thread::sleep(LONGEST_NAP),
            }
        }
        None
    }

    /// Returns why the connection has ended.
    fn listen(&mut self, join: &Join, deadline: Duration) -> io::Error {
        let (shared, mut silence, mut next_ping) =
            (Arc::clone(&self.shared), Stopwatch::start(), None::<Instant>);
        loop {
            let message = match self.receive() {
                Ok(message) => message,
                Err(cause) => return cause,
            };
            let mut known = shared.known.lock();
            if known.has_ended {
                return ErrorKind::ConnectionAborted.into();
            }
            match message {
                // The first ping says that this rank has a view, so that its replica can be given keys.
                Some(message @ FromCoordinator::View(_)) if next_ping.is_none() => {
                    (known.stream, next_ping) =
                        (Some(Arc::clone(&self.stream)), Some(Instant::now()));
                    known.request(|machine| Some(machine.hello()));
                    hear(&shared, &mut known, message, (join, deadline));
                }
                Some(message) => {
                    silence = Stopwatch::start();
                    hear(&shared, &mut known, message, (join, deadline));
                }
                None if silence.elapsed() > deadline => return ErrorKind::TimedOut.into(),
                None => {}
            }
            if next_ping.is_some_and(|time| Instant::now() >= time) {
                next_ping = Some(Instant::now() + deadline / PINGS);
                known.ping(shared.origin);
            }
            drop(known);
            shared.changed.notify_all();
        }
    }

    /// `None` after a nap with no message.
    fn receive(&mut self) -> io::Result<Option<FromCoordinator>> {
        while !frame::is_complete(&self.received) {
            let mut chunk = [0; 4096];
            match (&*self.stream).read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(len) => self.received.extend(&chunk[..len]),
                Err(cause)
                    if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    return Ok(None);
                }
                Err(cause) => return Err(cause),
            }
        }
        let mut rest = &self.received[..];
        let message = frame::receive(&mut rest)?;
        self.received.drain(..self.received.len() - rest.len());
        Ok(Some(message))
    }
}

fn hear(
    shared: &Shared,
    known: &mut Known,
    message: FromCoordinator,
    (join, deadline): (&Join, Duration),
) {
    match message {
        FromCoordinator::Welcome(_) => {}
        FromCoordinator::View(view) => {
            known.done = known.done.max(view.done);
            known.view = Some(view);
            known.dissolve_closed_link();
        }
        FromCoordinator::Pong { sent } => {
            known.lease = shared.origin.checked_add(sent.saturating_add(deadline))
        }
        FromCoordinator::Order(id, order, key)
            if known.machine.as_ref().is_some_and(|machine| machine.id == id) =>
        {
            match (&order, key) {
                (&Order::Serve(healer), Some(key)) => known.healers.push((healer, key)),
                (_, Some(key)) => known.key = Some(key),
                _ => {}
            }
            known.request(|machine| machine.hear(order));
        }
        FromCoordinator::Order(..) => {}
        FromCoordinator::News(line) => {
            news::remember(&mut known.news, line);
            let lines = String::from_iter(known.news.iter().map(|line| format!("\n  {line}")));
            shared.job.set_remark(format!(
                "\nthis job is replica {} of an elastic run, in which:{lines}",
                join.replica
            ));
        }
        FromCoordinator::Refusal(cause) => _ = shared.job.fail(cause),
        FromCoordinator::Lost => {
            Notice::RunFailed.mark();
            shared.job.fail(quorum::lost());
        }
    }
}

fn open(
    (host, port): &(String, u16),
    token: Token,
    deadline: &Deadline,
) -> io::Result<Arc<TcpStream>> {
    let stream = net::dial_until(host, *port, deadline)?;
    net::handshake(&stream, token, ConnectionId::default(), &|| !deadline.has_passed())?;
    stream.set_read_timeout(Some(LONGEST_NAP / 2))?;
    stream.set_write_timeout(Some(LONGEST_NAP))?;
    Ok(Arc::new(stream))
}

fn unreachable((host, port): &(String, u16), cause: io::Error) -> Error {
    Notice::RunFailed.mark();
    error!(System, "cannot join the run's coordinator at {host} port {port}: {cause}")
}

//! A listener that admits only those peers which have the job's token.
//!
//! In the *handshake*, the listener sends a challenge, the peer sends a proof of fixed size, and
//! the listener sends a proof of its own. The token itself never travels, so connecting to a wrong
//! address gives nothing away.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

use super::token::{Proof, Token, nonce};
use crate::clock::Stopwatch;

/// The listener's first bytes. Change them with any protocol that follows a handshake, so that two
/// versions refuse each other.
pub(super) const GREETING: [u8; 16] = *b"devicemesh net 3";
/// The bytes in a peer's reply: a nonce, a connection id and a proof.
const REPLY: usize = 64;
const REFUSAL: Proof = [0; 32];

/// With so many handshakes under way, no connection is accepted, and those older than
/// [`CROWDED_LIMIT`] are dropped.
const MAX_CANDIDATES: usize = 256;
pub(super) const CROWDED_LIMIT: Duration = Duration::from_secs(1);
const USUAL_LIMIT: Duration = Duration::from_secs(60);
/// For how long accepting must fail before that is reported. Dropping strays may free some files before.
const FAILING_LIMIT: Duration = Duration::from_millis(1500);
const NAP: Duration = Duration::from_millis(50);

/// What a peer says that its connection is for. Only the TCP transport uses it.
pub type ConnectionId = [u64; 2];

/// Dropping it frees the port. Connections that were admitted stay open.
pub struct Listener {
    address: SocketAddr,
    stop: UnixStream,
    /// Why it has been unable to accept a waiting peer, until it is able again.
    trouble: Arc<Mutex<Option<Errno>>>,
    thread: Option<JoinHandle<()>>,
}

impl Listener {
    /// `admit` gets each admitted stream, in blocking mode, and must not wait. With no token, every
    /// peer is admitted once it has sent something.
    pub fn open(
        listener: TcpListener,
        token: Option<Token>,
        mut admit: impl FnMut(TcpStream, ConnectionId) + Send + 'static,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        // The standard library's backlog of 128 would make a large job's ranks dial again after a second.
        rustix::net::listen(&listener, i32::MAX)?;
        let (address, (stop, stopped)) = (listener.local_addr()?, UnixStream::pair()?);
        let trouble = Arc::<Mutex<Option<Errno>>>::default();
        let noted = Arc::clone(&trouble);
        let thread =
            thread::Builder::new().name("devicemesh-listener".into()).spawn(move || {
                if let Err(cause) = accept_loop(&listener, &stopped, token, &noted, &mut admit) {
                    tracing::error!(%cause, %address, "cannot take connections");
                    *noted.lock() = Errno::from_io_error(&cause);
                }
            })?;
        Ok(Self { address, stop, trouble, thread: Some(thread) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Fails while a peer is kept waiting by something that lasts, such as the limit on open files.
    pub fn check(&self) -> io::Result<()> {
        self.trouble.lock().map_or(Ok(()), |errno| Err(errno.into()))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.stop.shutdown(Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn accept_loop(
    listener: &TcpListener,
    stopped: &UnixStream,
    token: Option<Token>,
    trouble: &Mutex<Option<Errno>>,
    admit: &mut dyn FnMut(TcpStream, ConnectionId),
) -> io::Result<()> {
    let (mut candidates, mut refused) = (Vec::<Candidate>::new(), false);
    let mut failing_since = None;
    loop {
        let crowded = std::mem::take(&mut refused) || candidates.len() >= MAX_CANDIDATES;
        candidates.retain(|candidate| {
            candidate.since.elapsed() < if crowded { CROWDED_LIMIT } else { USUAL_LIMIT }
        });
        let accepting = if crowded { PollFlags::empty() } else { PollFlags::IN };
        let mut fds = vec![PollFd::new(stopped, PollFlags::IN), PollFd::new(listener, accepting)];
        fds.extend(
            candidates.iter().map(|candidate| PollFd::new(&candidate.stream, PollFlags::IN)),
        );
        let limit = Timespec::try_from(NAP).ok().filter(|_| crowded || !candidates.is_empty());
        retry_on_intr(|| poll(&mut fds, limit.as_ref()))?;
        let ready = Vec::from_iter(fds.iter().map(|fd| !fd.revents().is_empty()));
        if ready[0] {
            return Ok(());
        }

        for (mut candidate, &spoke) in std::mem::take(&mut candidates).into_iter().zip(&ready[2..])
        {
            match if spoke { candidate.hear(token) } else { Ok(None) } {
                Ok(None) => candidates.push(candidate),
                Ok(Some(id)) => admit(candidate.stream, id),
                Err(cause) => tracing::debug!(%cause, "turned a connection away"),
            }
        }
        match ready[1].then(|| listener.accept()) {
            Some(Err(cause)) if cause.kind() != ErrorKind::WouldBlock => {
                refused = true;
                if failing_since.get_or_insert_with(Stopwatch::start).elapsed() >= FAILING_LIMIT {
                    *trouble.lock() = Errno::from_io_error(&cause);
                }
            }
            Some(accepted) => {
                (failing_since, *trouble.lock()) = (None, None);
                let greet = |(stream, _)| Candidate::greet(stream, token.is_some());
                candidates.extend(accepted.and_then(greet));
            }
            None => {}
        }
    }
}

struct Candidate {
    stream: TcpStream,
    since: Stopwatch,
    challenge: [u8; 16],
    reply: Vec<u8>,
}

impl Candidate {
    fn greet(mut stream: TcpStream, challenges: bool) -> io::Result<Self> {
        let challenge = nonce()?;
        stream.set_nodelay(true)?;
        if challenges {
            stream.write_all(&[GREETING, challenge].concat())?;
        }
        stream.set_nonblocking(true)?;
        Ok(Self { stream, since: Stopwatch::start(), challenge, reply: Vec::new() })
    }

    /// Reads the peer's reply, and answers it. `None` until the whole reply has come.
    fn hear(&mut self, token: Option<Token>) -> io::Result<Option<ConnectionId>> {
        let Some(token) = token else {
            return self.stream.set_nonblocking(false).map(|()| Some(ConnectionId::default()));
        };
        match (&self.stream).take((REPLY - self.reply.len()) as u64).read_to_end(&mut self.reply) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
            _ if self.reply.len() < REPLY => return Err(ErrorKind::UnexpectedEof.into()),
            _ => self.stream.set_nonblocking(false)?,
        }
        let (claim, proof) = self.reply.split_at(32);
        if !token.accepts(&[b"caller", &self.challenge, claim], proof) {
            self.stream.write_all(&REFUSAL)?;
            return Err(ErrorKind::PermissionDenied.into());
        }
        self.stream.write_all(&token.prove(&[b"listener", &self.challenge, claim]))?;
        Ok(Some(bytemuck::pod_read_unaligned(&claim[16..])))
    }
}

/// The peer's side of the handshake. While the listener is silent, `keep_waiting` is called 20
/// times a second.
pub fn handshake(
    stream: &TcpStream,
    token: Token,
    id: ConnectionId,
    keep_waiting: &dyn Fn() -> bool,
) -> io::Result<()> {
    let receive = || {
        let mut bytes = Vec::new();
        loop {
            match stream.take(32 - bytes.len() as u64).read_to_end(&mut bytes) {
                Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
                Err(_) if keep_waiting() => {}
                Err(_) => return Err(io::Error::new(ErrorKind::TimedOut, "no reply")),
                Ok(_) if bytes.len() < 32 => {
                    return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up"));
                }
                Ok(_) => return Ok(bytes),
            }
        }
    };
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(NAP))?;
    let greeting = receive()?;
    let Some(challenge) = greeting.strip_prefix(&GREETING) else {
        return Err(io::Error::other("it is not this version of devicemesh"));
    };
    let claim = [nonce()?, bytemuck::cast(id)].concat();
    let reply = [&claim[..], &token.prove(&[b"caller", challenge, &claim])].concat();
    Write::write_all(&mut { stream }, &reply)?;
    if !token.accepts(&[b"listener", challenge, &claim], &receive()?) {
        let words = "it belongs to another job, or has another DEVICEMESH_TOKEN";
        return Err(io::Error::new(ErrorKind::PermissionDenied, words));
    }
    stream.set_read_timeout(None)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Receiver};

    use super::*;

    fn listener() -> (Listener, Receiver<ConnectionId>) {
        let (admitted, ids) = mpsc::channel();
        let admit = move |_, id| admitted.send(id).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (Listener::open(listener, Some(Token::of("ours")), admit).unwrap(), ids)
    }

    fn connect(listener: &Listener, token: &str, id: ConnectionId) -> io::Result<()> {
        handshake(&TcpStream::connect(listener.address())?, Token::of(token), id, &|| true)
    }

    #[test]
    fn only_the_token_opens_it_and_a_crowd_of_strays_keeps_nobody_out() {
        let (listener, ids) = listener();
        let stray = |index: usize| {
            let mut stream = TcpStream::connect(listener.address()).unwrap();
            stream.write_all(&vec![7; index % 70]).unwrap();
            stream
        };
        let _strays = Vec::from_iter((0..MAX_CANDIDATES + 50).map(stray));
        assert_eq!(
            connect(&listener, "theirs", [1, 2]).unwrap_err().kind(),
            ErrorKind::PermissionDenied
        );
        connect(&listener, "ours", [3, 4]).unwrap();
        drop(listener);
        assert_eq!(Vec::from_iter(ids), [[3, 4]]);
    }

    #[test]
    fn a_recorded_reply_does_not_open_it_again() {
        let (listener, ids) = listener();
        let [mut first, mut second] =
            [(); 2].map(|()| TcpStream::connect(listener.address()).unwrap());
        let (mut greeting, claim) = ([0; 32], [5; 32]);
        first.read_exact(&mut greeting).unwrap();
        let reply = [claim, Token::of("ours").prove(&[b"caller", &greeting[16..], &claim])];
        for stream in [&mut first, &mut second] {
            stream.write_all(reply.as_flattened()).unwrap();
            stream.read_to_end(&mut Vec::new()).unwrap();
        }
        drop(listener);
        assert_eq!(ids.iter().count(), 1);
    }
}

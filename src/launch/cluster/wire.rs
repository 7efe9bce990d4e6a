//! The messages between the launchers of a job and the rendezvous, and the connection that carries
//! them.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::clock::{LONGEST_NAP, Stopwatch};
use crate::error::{Error, Result};
use crate::launch::attempt::Attempt;
use crate::launch::threads::spawn_source;
use crate::net::{self, frame};

/// How a launcher was started.
#[derive(Serialize, Deserialize)]
pub(in crate::launch) struct NodeSettings {
    pub host: String,
    /// `None` takes any node number that is free.
    pub node: Option<usize>,
    pub nodes: usize,
    pub ranks: usize,
    pub max_restarts: usize,
    pub role: String,
    /// The address to which it has connected.
    pub dialled: Option<IpAddr>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::launch) enum ToRendezvous {
    Join(NodeSettings),
    /// The first sign of a failure on the sender's host.
    FirstFailure(Error),
    Signal(i32),
    /// All ranks on the sender's host have ended.
    Done(Result<()>),
    /// The sending launcher has lost its output, and lets its ranks save.
    OutputLost(Error),
    /// The sending launcher cannot go on.
    Quit(Error),
}

#[derive(Serialize, Deserialize)]
pub(in crate::launch) enum FromRendezvous {
    Start(Attempt),
    FirstFailure(Error),
    /// A signal, with the host whose launcher got it.
    Signal(i32, String),
    /// A launcher has lost its output, so all let their ranks save and end.
    OutputLost(Error),
    /// All launchers are done. If there are restarts left, a failure is followed by a start.
    Verdict(Result<()>),
    /// The job is over, at least for the receiver.
    Abort(Error),
}

/// A connection on which both sides send heartbeats, so that silence means that the other side is
/// lost.
pub(super) struct Connection(Arc<Mutex<TcpStream>>);

impl Connection {
    /// `hear` gets each message. Its last call gets the reason for the connection's end, which
    /// completes "the launcher ...".
    pub fn open<T: DeserializeOwned>(
        stream: TcpStream,
        timeout: Duration,
        mut hear: impl FnMut(Result<T, &'static str>) + Send + 'static,
    ) -> Result<Self> {
        let prepare = || {
            net::enable_keepalive(&stream, timeout)?;
            stream.set_read_timeout(Some(timeout))?;
            stream.set_write_timeout(Some(timeout))?;
            stream.try_clone()
        };
        let writer = prepare().map_err(|cause| Error::system("talk to another launcher", cause))?;
        let connection = Self(Arc::new(Mutex::new(writer)));
        let writer = Arc::clone(&connection.0);
        spawn_source("cluster", move || {
            let Err(end) = listen(&stream, &writer, timeout, &mut |message| hear(Ok(message)));
            hear(Err(match end.kind() {
                ErrorKind::WouldBlock => "does not answer",
                _ if net::is_unreachable(&end) => "is unreachable",
                _ => "died",
            }));
        })?;
        Ok(connection)
    }

    /// This end's address.
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.0.lock().local_addr().ok().map(|address| address.ip().to_canonical())
    }

    pub fn send(&self, message: &impl Serialize) {
        // The listening thread reports a broken connection.
        let _ = frame::send(&*self.0.lock(), &Some(message));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.0.lock().shutdown(Shutdown::Both);
    }
}

/// On the wire, `None` is a heartbeat.
fn listen<T: DeserializeOwned>(
    stream: &TcpStream,
    writer: &Mutex<TcpStream>,
    timeout: Duration,
    hear: &mut dyn FnMut(T),
) -> io::Result<std::convert::Infallible> {
    let beat = (timeout / 8).min(Duration::from_secs(1));
    let (mut heard, mut said) = (Stopwatch::start(), Instant::now());
    let nap = Timespec::try_from(beat.min(LONGEST_NAP)).ok();
    loop {
        let mut fds = [PollFd::new(stream, PollFlags::IN)];
        if retry_on_intr(|| poll(&mut fds, nap.as_ref()))? > 0 {
            frame::receive::<Option<T>>(stream)?.into_iter().for_each(&mut *hear);
            heard = Stopwatch::start();
        } else if heard.elapsed() > timeout {
            return Err(ErrorKind::WouldBlock.into());
        }
        if said.elapsed() >= beat {
            // A failed write does not end this loop, since a peer that has hung up may have left
            // messages to read.
            match frame::send(&*writer.lock(), &None::<()>) {
                Err(cause) if net::is_unreachable(&cause) => return Err(cause),
                _ => said = Instant::now(),
            }
        }
    }
}

#[test]
fn damaged_messages_cause_no_panic_and_take_little_memory() {
    let settings = NodeSettings {
        host: "b".into(),
        node: Some(1),
        nodes: 2,
        ranks: 4,
        max_restarts: 0,
        role: "default".into(),
        dialled: None,
    };
    let cause = crate::error::error!(Timeout, "late");
    net::fuzz::messages(
        &[ToRendezvous::Join(settings), ToRendezvous::Done(Err(cause.clone()))].map(Some),
    );
    let attempt = Attempt::on_one_host(1, 0).unwrap();
    net::fuzz::messages(
        &[
            FromRendezvous::Start(Attempt {
                token: crate::launch::attempt::DrawnToken(None),
                ..attempt
            }),
            FromRendezvous::Abort(cause),
        ]
        .map(Some),
    );
}

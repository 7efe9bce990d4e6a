//! The coordinator's threads: one that reads each connection, and one that has the [`Roster`].

use std::io::{self, BufReader};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::news::{Herald, News};
use super::roster::{Job, Roster};
use super::wire::{Join, Terms, ToCoordinator};
use crate::clock::LONGEST_NAP;
use crate::error::{Error, Result, ensure, error};
use crate::net::{self, Listener, Reach, Token, frame};
use crate::world;

/// The most replicas of a run.
const MAX_REPLICAS: usize = 1024;
const LINGER: Duration = Duration::from_secs(2);

/// The server that says which replicas take part in each step. Dropping it closes every connection.
pub struct Coordinator {
    listener: Listener,
    roster: Arc<Mutex<Roster>>,
    inputs: Sender<Input>,
    thread: Option<JoinHandle<()>>,
}

/// How far a run has come, as far as its coordinator has seen.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Starting,
    Training,
    Finished,
    Lost,
}

enum Input {
    Joined(Arc<TcpStream>, Join),
    Heard((Job, usize), Arc<TcpStream>, ToCoordinator),
    Closed((Job, usize), Arc<TcpStream>, io::Error),
    Stop,
}

impl Coordinator {
    /// Listens at `HOST:PORT` for a run of so many `replicas`, of which `least` may make a step, and asks for
    /// `DEVICEMESH_TOKEN`. `news` gets a line whenever a replica leaves or comes back.
    pub fn listen(
        address: &str,
        replicas: usize,
        least: usize,
        news: impl Fn(&str) + Send + 'static,
    ) -> Result<Self> {
        let ((host, port), terms) = (world::host_and_port(address)?, Terms::new(replicas, least)?);
        let token = world::token().ok_or_else(|| {
            error!(
                Environment,
                "the coordinator needs a DEVICEMESH_TOKEN; give it and all replicas the same secret"
            )
        })?;
        let herald = Herald::start(news)?;
        let listener = net::listen(&host, port, Reach::AnyHost)?;
        Self::start(listener, Token::of(&token), terms, move |line| herald.tell(line))
    }

    /// `news` must not wait.
    pub(crate) fn start(
        listener: TcpListener,
        token: Token,
        terms: Terms,
        news: impl Fn(&str) + Send + 'static,
    ) -> Result<Self> {
        let roster =
            Roster::new(terms, net::random_number("the coordinator's id")? as u64, News::new(news));
        let (roster, (inputs, arrivals)) = (Arc::new(Mutex::new(roster)), mpsc::channel());
        let (sender, shared) = (inputs.clone(), Arc::clone(&roster));
        // A connection that gets no thread is closed, and its rank tries again.
        let admit = move |stream, _| {
            let sender = sender.clone();
            let _ = thread::Builder::new()
                .name("devicemesh-roster".into())
                .spawn(move || read(stream, &sender));
        };
        let start = || -> io::Result<_> {
            let listener = Listener::open(listener, Some(token), admit)?;
            let thread = thread::Builder::new().name("devicemesh-quorum".into());
            Ok((listener, thread.spawn(move || serve(&shared, &arrivals))?))
        };
        // Each rank has a connection, and their number is not known yet.
        let _ = net::reserve_files(world::MAX_RANKS, "the run's ranks");
        let (listener, thread) =
            start().map_err(|cause| Error::system("start the run's coordinator", cause))?;
        Ok(Self { listener, roster, inputs, thread: Some(thread) })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    /// Returns once the run has finished or is lost, and its ranks have gone.
    pub fn wait(self) -> Result<()> {
        while matches!(self.stage(), Stage::Starting | Stage::Training) || self.is_in_use() {
            thread::sleep(LONGEST_NAP);
        }
        if self.stage() == Stage::Lost { Err(super::lost()) } else { Ok(()) }
    }

    pub(crate) fn stage(&self) -> Stage {
        self.roster.lock().stage()
    }

    /// Whether any rank answers, or has just done so. A replica that is starting again is to hear how the run has ended.
    pub(crate) fn is_in_use(&self) -> bool {
        self.roster.lock().idle_time() < LINGER
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        let _ = self.inputs.send(Input::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Terms {
    pub(crate) fn new(replicas: usize, least: usize) -> Result<Self> {
        ensure!(
            (1..=MAX_REPLICAS).contains(&replicas),
            "a run has 1 to {MAX_REPLICAS} replicas, not {replicas}"
        );
        ensure!(
            (1..=replicas).contains(&least),
            "--min-replicas must be from 1 to the run's {replicas} replicas, not {least}"
        );
        Ok(Self { replicas, least, deadline: world::replica_timeout()? })
    }
}

fn read(stream: TcpStream, inputs: &Sender<Input>) -> Option<()> {
    stream.set_write_timeout(Some(LONGEST_NAP)).ok()?;
    let stream = Arc::new(stream);
    let mut reader = BufReader::new(&*stream);
    let ToCoordinator::Join(join) = frame::receive(&mut reader).ok()? else { return None };
    let rank = (join.job, join.rank);
    inputs.send(Input::Joined(Arc::clone(&stream), join)).ok()?;
    loop {
        match frame::receive(&mut reader) {
            Ok(message) => inputs.send(Input::Heard(rank, Arc::clone(&stream), message)).ok()?,
            Err(cause) => return inputs.send(Input::Closed(rank, Arc::clone(&stream), cause)).ok(),
        }
    }
}

fn serve(roster: &Mutex<Roster>, inputs: &Receiver<Input>) {
    let mut last_tick = Instant::now();
    loop {
        let input = inputs.recv_timeout(LONGEST_NAP / 2);
        let mut roster = roster.lock();
        match input {
            Ok(Input::Joined(stream, join)) => roster.join(stream, join),
            Ok(Input::Heard(rank, stream, message)) => roster.hear(rank, &stream, message),
            Ok(Input::Closed(rank, stream, cause)) => {
                roster.closed(rank, &stream, net::is_hang_up(&cause))
            }
            Ok(Input::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
        }
        if last_tick.elapsed() >= LONGEST_NAP / 2 {
            last_tick = Instant::now();
            roster.tick();
        }
    }
}

//! What a rank knows from the run's coordinator, and what it tells it. A [connection](super::connection) keeps that current.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::ranks::Ranks;
use crate::clock::{Deadline, LONGEST_NAP};
use crate::error::{Error, Result, error};
use crate::net::{self, ConnectionId, Listener, Reach, Token, frame};
use crate::quorum::Coordinator;
use crate::quorum::protocol::{Duty, Epoch, Id, Replica, Request};
use crate::quorum::wire::{Chore, Join, Key, Place, Terms, ToCoordinator, View};
use crate::world::{self, CoordinatorClient, Whereabouts};

/// The bits of an id below the replica's number. So the replica with the lowest number founds a run.
const RANDOM_BITS: u32 = 48;
/// How often a waiting rank looks whether its own replica has failed.
const NAP: Duration = Duration::from_millis(20);

/// Dropping it tells the coordinator that this replica has ended.
pub(super) struct Session {
    pub shared: Arc<Shared>,
    pub terms: Terms,
    pub token: Token,
    /// Where this rank listens.
    pub ip: IpAddr,
    _listener: Listener,
    /// That of a replica which is alone.
    _coordinator: Option<Coordinator>,
}

pub(super) struct Shared {
    pub known: Mutex<Known>,
    pub changed: Condvar,
    /// The client of the replica's own job.
    pub job: Arc<CoordinatorClient>,
    /// Pings count their time from here.
    pub origin: Instant,
}

#[derive(Default)]
pub(super) struct Known {
    /// `None` while there is no connection, and so is `view`.
    pub stream: Option<Arc<TcpStream>>,
    pub view: Option<View>,
    /// Until then the coordinator will not drop this replica for its silence.
    pub lease: Option<Instant>,
    pub done: Chore,
    /// Only rank 0 has the protocol's state machine, the key of its duty, and the healings that it has yet to begin.
    pub machine: Option<Replica>,
    pub key: Option<Key>,
    pub healers: Vec<(Id, Key)>,
    /// The link, which is dissolved once its epoch has closed.
    pub link: Option<(Key, Arc<CoordinatorClient>)>,
    /// Ranks of other replicas that have dialled this one.
    callers: Vec<(ConnectionId, TcpStream)>,
    pub news: VecDeque<String>,
    pub has_ended: bool,
}

/// What rank 0 tells its replica between two steps.
#[derive(Serialize, Deserialize)]
pub(super) struct Briefing {
    pub id: Id,
    pub task: Task,
    pub healers: Vec<(Id, Key)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Task {
    Wait,
    Load,
    Heal(Key),
    Train(Key, Epoch),
    Pause {
        saves: bool,
    },
    /// The run is over.
    End,
}

impl Session {
    /// Returns once the coordinator has welcomed this rank.
    pub fn start(ranks: &Ranks) -> Result<Self> {
        let (world, replica) = (ranks.world(), world::replica_number()?);
        let (mut coordinator, job) =
            (None, ranks.follow_first(|| net::random_number("the replica's id"))? as u64);
        let ((host, port), token) = match world::coordinator_address()
            .filter(|_| world.is_replica())
        {
            Some(address) => {
                (world::host_and_port(&address)?, Token::of(&world::token().ok_or_else(no_token)?))
            }
            None => ranks.follow_first(|| {
                let ip = world
                    .network()
                    .map_or("127.0.0.1".into(), |network| network.first_host.to_string());
                let (listener, token) =
                    (net::listen(&ip, 0, Reach::ThisHost)?, Token::of(&Token::draw()?));
                let port = coordinator
                    .insert(Coordinator::start(listener, token, Terms::new(1, 1)?, |_| {})?)
                    .address()
                    .port();
                Ok(((ip, port), token))
            })?,
        };

        let id = Id::from(replica) << RANDOM_BITS | job >> (Id::BITS - RANDOM_BITS + 1);
        let mut machine = Replica::new(id);
        machine.standing.seen =
            (world.is_replica() && std::env::var_os(world::REJOINS).is_some()).into();
        let known = Known { machine: (world.rank() == 0).then_some(machine), ..Known::default() };
        let (known, job_client) = (Mutex::new(known), Arc::clone(world.client()));
        let shared = Arc::new(Shared {
            known,
            changed: Condvar::new(),
            job: job_client,
            origin: Instant::now(),
        });
        let connection = Connection::dial(&shared, (host.clone(), port), token, world.timeout())?;

        let ip = world::own_address(Reach::AnyHost, &host, connection.own_ip()?)?;
        let listen = || -> io::Result<_> {
            let shared = Arc::clone(&shared);
            Listener::open(TcpListener::bind((ip, 0))?, Some(token), move |stream, id| {
                shared.update(|known| known.callers.push((id, stream)));
            })
        };
        let listener = listen().map_err(|cause| {
            Error::system(format_args!("listen for other replicas on {ip}"), cause)
        })?;
        let (rank, size, address) = (world.rank(), world.size(), listener.address());
        let terms = connection.keep(Join {
            job,
            replica,
            rank,
            size,
            whereabouts: Whereabouts::here(),
            address,
        })?;
        Ok(Self { shared, terms, token, ip, _listener: listener, _coordinator: coordinator })
    }

    /// Rank 0 calls it. It waits a nap for a task.
    pub fn brief(&self) -> Briefing {
        let mut known = self.shared.known.lock();
        let has_news = |known: &Known| {
            !matches!(known.task(), Task::Wait | Task::Pause { .. }) || !known.healers.is_empty()
        };
        Deadline::after(NAP).wait_until(&self.shared.changed, &mut known, has_news);
        let (id, task) = (known.machine.as_ref().map_or(0, |machine| machine.id), known.task());
        Briefing { id, task, healers: std::mem::take(&mut known.healers) }
    }

    pub fn loaded(&self, step: u64) {
        self.shared.known.lock().request(|machine| machine.loaded(step));
    }

    /// Says that the healing with this key has nearly caught up.
    pub fn ready(&self, key: Key) {
        let mut known = self.shared.known.lock();
        let is_current = known.key == Some(key);
        known.request(|machine| {
            (is_current && machine.duty == Duty::Heal).then_some(Request::Ready)
        });
    }

    /// Asks for another healing in place of the one with this key.
    pub fn give_up(&self, key: Key) {
        let mut known = self.shared.known.lock();
        let is_open = !known.has_closed(key);
        known.request(|machine| is_open.then(|| machine.hello()));
    }

    pub fn vote_against(&self, epoch: u64, suspect: Option<Id>) {
        let mut known = self.shared.known.lock();
        suspect.into_iter().for_each(|id| known.send(&ToCoordinator::Suspect(id)));
        known.request(|machine| machine.vote(epoch, false));
    }

    /// Rank 0 votes for a step, and returns whether that was committed.
    pub fn vote_for(&self, id: Id, epoch: u64, step: u64, timeout: Duration) -> Result<bool> {
        if !self.shared.known.lock().request(|machine| machine.vote(epoch, true)) {
            return Ok(false);
        }
        let verdict = self.shared.wait(timeout, |known| {
            let Replica { id: now, standing, .. } = known.machine.as_ref()?;
            let is_committed =
                *now == id && standing.committed.as_ref().is_some_and(|it| it.step == step);
            standing.vote.is_none().then_some(is_committed)
        })?;
        verdict.ok_or_else(|| {
            self.shared.timed_out(format_args!("for the vote on step {step}"), timeout)
        })
    }

    /// The connection of the rank that has dialled this one for `key` as its `caller`. `None` if the key has closed.
    pub fn accept(&self, key: Key, caller: usize, timeout: Duration) -> Result<Option<TcpStream>> {
        let (wanted, what) =
            (connection_id(key, caller), format_args!("for another replica to connect"));
        let found = self.shared.wait(timeout, |known| {
            known.callers.retain(|([coordinator, _], _)| *coordinator == key.coordinator);
            let at = known.callers.iter().position(|(id, _)| *id == wanted);
            at.map(|at| Some(known.callers.swap_remove(at).1))
                .or(known.has_closed(key).then_some(None))
        })?;
        // Whoever has come for an earlier key has given up.
        self.shared.known.lock().callers.retain(|([_, id], _)| id >> CALLER_BITS >= key.serial);
        found.ok_or_else(|| self.shared.timed_out(what, timeout))
    }

    /// What fails unless this replica leads the run.
    pub fn guard(&self, patience: Duration) -> impl Fn() -> Result<()> + Send + Sync + use<> {
        let shared = Arc::clone(&self.shared);
        move || match shared
            .wait(patience, |known| known.place().or(known.has_ended.then_some(Place::Leader)))?
        {
            Some(Place::Leader) => Ok(()),
            _ => Err(error!(
                Invalid,
                "this replica does not lead its run, and so may not save; save within `Elastic::once`"
            )),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shared.update(|known| {
            known.has_ended = true;
            known.stream.iter().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
            known.disconnect();
        });
    }
}

/// The bits of a connection's id that hold the caller's place among the members.
const CALLER_BITS: u32 = 16;

fn connection_id(key: Key, caller: usize) -> ConnectionId {
    [key.coordinator, key.serial << CALLER_BITS | caller as u64]
}

fn no_token() -> Error {
    error!(
        Environment,
        "{} is set, and DEVICEMESH_TOKEN is not; give it the coordinator's",
        world::COORDINATOR
    )
}

impl Shared {
    pub fn update<T>(&self, change: impl FnOnce(&mut Known) -> T) -> T {
        let result = change(&mut self.known.lock());
        self.changed.notify_all();
        result
    }

    /// Waits until `find` finds something. It returns `None` after the `timeout`, and fails if the replica does.
    pub fn wait<T>(
        &self,
        timeout: Duration,
        mut find: impl FnMut(&mut Known) -> Option<T>,
    ) -> Result<Option<T>> {
        let (deadline, mut known) = (Deadline::after(timeout), self.known.lock());
        loop {
            self.job.check()?;
            match (find(&mut known), deadline.nap()) {
                (None, nap) if !nap.is_zero() => {
                    _ = self.changed.wait_for(&mut known, nap.min(NAP))
                }
                (found, _) => return Ok(found),
            }
        }
    }

    /// Whether an epoch or a healing goes on, and this replica too.
    pub fn is_open(&self, key: Key) -> bool {
        self.job.check().is_ok() && !self.known.lock().has_closed(key)
    }

    /// Connects to the rank that is to be dialled for `key`, as its `caller`. The error completes "a replica ...".
    pub fn dial(
        &self,
        key: Key,
        caller: usize,
        token: Token,
        patience: Duration,
    ) -> Result<TcpStream> {
        let find = |known: &mut Known| {
            known
                .view
                .as_ref()
                .and_then(|view| view.address_for(key))
                .map(Some)
                .or(known.has_closed(key).then_some(None))
        };
        let address: Option<SocketAddr> = self.wait(patience, find)?.flatten();
        let address = address.ok_or_else(|| error!(RankFailed, "has nobody to connect to"))?;
        let deadline = Deadline::after(patience);
        let stream = net::connect(&[address], token, connection_id(key, caller), &|| {
            self.is_open(key) && !deadline.has_passed()
        });
        let stream = stream.and_then(|stream| {
            stream.set_read_timeout(Some(NAP))?;
            stream.set_write_timeout(Some(LONGEST_NAP)).map(|()| stream)
        });
        stream.map_err(|cause| {
            Error::system(format_args!("connect to {address} (try DEVICEMESH_INTERFACE)"), cause)
        })
    }

    /// `what` completes "waited 10 s ...".
    pub fn timed_out(&self, what: std::fmt::Arguments<'_>, timeout: Duration) -> Error {
        let known = self.known.lock();
        let state = match (&known.view, known.news.back()) {
            (None, _) => "; its coordinator does not answer".into(),
            (_, Some(line)) => format!("; the last news was that {line}"),
            _ => String::new(),
        };
        error!(Timeout, "this replica waited {timeout:?} {what}{state}")
    }
}

impl Known {
    pub fn has_closed(&self, key: Key) -> bool {
        self.view.as_ref().is_none_or(|view| view.has_closed(key))
    }

    /// `None` unless it is certain: a replica that has stood still may have been dropped, and not have heard yet.
    pub fn place(&self) -> Option<Place> {
        let is_current = self.lease.is_some_and(|end| Instant::now() < end);
        self.view
            .as_ref()
            .map(|view| view.place)
            .filter(|&place| is_current && place != Place::Unknown)
    }

    fn task(&self) -> Task {
        let (Some(machine), true) = (&self.machine, self.done < Chore::END) else {
            return Task::End;
        };
        match (&machine.duty, machine.epoch(), self.key.filter(|&key| !self.has_closed(key))) {
            (Duty::Load, ..) => Task::Load,
            (Duty::Heal, _, Some(key)) => Task::Heal(key),
            (_, Some(epoch), Some(key)) => Task::Train(key, epoch.clone()),
            (Duty::Pause, ..) => Task::Pause { saves: self.place() == Some(Place::Leader) },
            _ => Task::Wait,
        }
    }

    /// Sends what `ask` makes of the state machine, on rank 0, and returns whether that was anything.
    pub fn request(&mut self, ask: impl FnOnce(&mut Replica) -> Option<Request>) -> bool {
        let request = self.machine.as_mut().and_then(|machine| Some((ask(machine)?, machine.id)));
        request.map(|(request, id)| self.send(&ToCoordinator::Request(id, request))).is_some()
    }

    pub fn ping(&mut self, origin: Instant) {
        self.send(&ToCoordinator::Ping { sent: origin.elapsed(), done: self.done });
    }

    /// After a failure nothing more is sent, so the connection falls silent and is replaced.
    pub fn send(&mut self, message: &ToCoordinator) {
        self.stream.take_if(|stream| frame::send(&**stream, message).is_err());
    }

    pub fn disconnect(&mut self) {
        (self.stream, self.view, self.lease) = (None, None, None);
        self.dissolve_closed_link();
    }

    pub fn dissolve_closed_link(&mut self) {
        let view = &self.view;
        if let Some((_, link)) =
            self.link.take_if(|(key, _)| view.as_ref().is_none_or(|view| view.has_closed(*key)))
        {
            link.dissolve();
        }
    }
}

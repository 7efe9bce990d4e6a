//! The rendezvous, which decides for all launchers of a job when to start, restart and end.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::wire::{Connection, FromRendezvous, NodeSettings, ToRendezvous};
use crate::clock::Deadline;
use crate::error::{Error, ErrorKind, Ranks, Result, ensure, error, numbered};
use crate::launch::Job;
use crate::launch::attempt::{Attempt, DrawnToken};
use crate::net::{Listener, Reach, Token};
use crate::world::store::Server;
use crate::world::{self, MAX_RANKS};

/// The thread of the rendezvous. Dropping it waits until that thread has passed on node 0's last
/// messages.
pub(super) struct RendezvousServer {
    listener: Option<Listener>,
    inputs: Sender<Input>,
    thread: Option<JoinHandle<()>>,
}

enum Input {
    Accepted(TcpStream),
    /// The number of a connection, and a message from it or the reason for its end.
    Heard(usize, Result<ToRendezvous, &'static str>),
    /// Node 0 is leaving.
    Closing,
}

struct Rendezvous {
    host: String,
    /// Where the rendezvous listens, and so where the stores do.
    ip: IpAddr,
    size: usize,
    max_restarts: usize,
    timeout: Duration,
    join_timeout: Duration,
    token: DrawnToken,
    connections: HashMap<usize, Connection>,
    nodes: BTreeMap<usize, Node>,
    /// Each attempt has a store of its own, so that it reads nothing of the one before.
    store: Option<Server>,
    restarts: usize,
    first_failure: Option<Error>,
    /// Whether all nodes have been told how the job ends.
    over: bool,
}

struct Node {
    connection: usize,
    settings: NodeSettings,
    ranks: Range<usize>,
    result: Option<Result<()>>,
}

impl RendezvousServer {
    pub fn start(
        listener: TcpListener,
        job: &Job,
        token: Token,
        timeout: Duration,
    ) -> Result<Self> {
        let refused = |cause| Error::system("listen for the other launchers", cause);
        let rendezvous = Rendezvous {
            host: job.host.clone(),
            ip: listener.local_addr().map_err(refused)?.ip(),
            size: job.nodes,
            max_restarts: job.max_restarts.unwrap_or(0),
            timeout,
            join_timeout: job.join_timeout.unwrap_or(timeout),
            token: DrawnToken::new()?,
            connections: HashMap::new(),
            nodes: BTreeMap::new(),
            store: None,
            restarts: 0,
            first_failure: None,
            over: false,
        };
        let (inputs, inbox) = mpsc::channel();
        let (accepted, connections) = (inputs.clone(), inputs.clone());
        let admit = move |stream, _| _ = accepted.send(Input::Accepted(stream));
        let listener = Listener::open(listener, Some(token), admit).map_err(refused)?;
        let thread = thread::Builder::new().name("rendezvous".into());
        let thread = thread.spawn(move || rendezvous.run(&inbox, &connections)).map_err(refused)?;
        Ok(Self { listener: Some(listener), inputs, thread: Some(thread) })
    }
}

impl Drop for RendezvousServer {
    fn drop(&mut self) {
        self.listener = None;
        let _ = self.inputs.send(Input::Closing);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Rendezvous {
    fn run(mut self, inbox: &Receiver<Input>, inputs: &Sender<Input>) {
        let (deadline, mut closing) = (Deadline::after(self.join_timeout), false);
        for number in 0.. {
            let gathering = self.store.is_none() && !self.over;
            match if gathering {
                deadline.receive(inbox)
            } else {
                inbox.recv_timeout(Duration::MAX)
            } {
                Ok(Input::Accepted(stream)) => {
                    let inputs = inputs.clone();
                    let hear = move |heard| _ = inputs.send(Input::Heard(number, heard));
                    self.connections.extend(
                        Connection::open(stream, self.timeout, hear)
                            .map(|connection| (number, connection)),
                    );
                }
                Ok(Input::Heard(connection, heard)) => self.hear(connection, heard),
                Ok(Input::Closing) => closing = true,
                Err(_) => self.end(FromRendezvous::Abort(self.absence_error())),
            }
            if closing
                && self
                    .nodes
                    .get(&0)
                    .is_none_or(|own| !self.connections.contains_key(&own.connection))
            {
                return;
            }
        }
    }

    fn hear(&mut self, connection: usize, heard: Result<ToRendezvous, &'static str>) {
        if heard.is_err() {
            self.connections.remove(&connection);
        }
        let Some((&number, node)) =
            self.nodes.iter_mut().find(|(_, node)| node.connection == connection)
        else {
            if let Ok(ToRendezvous::Join(settings)) = heard
                && let Err(refusal) = self.admit(connection, settings)
            {
                self.connections
                    .remove(&connection)
                    .inspect(|connection| connection.send(&FromRendezvous::Abort(refusal)));
            }
            return;
        };
        let host = node.settings.host.clone();
        let placed =
            |cause: Error| Error::new(cause.kind(), format_args!("on host {host}, {cause}"));
        match heard {
            // A launcher that leaves before the job starts may be started again, with better flags.
            Err(_) if self.store.is_none() => _ = self.nodes.remove(&number),
            Err(fate) => {
                let ranks = Vec::from_iter(node.ranks.clone());
                let cause = error!(
                    RankFailed,
                    "the launcher on host {host}, with {}, {fate}",
                    Ranks(&ranks)
                );
                self.end(FromRendezvous::Abort(cause.blaming(ranks[0])));
            }
            Ok(ToRendezvous::Quit(cause)) => self.end(FromRendezvous::Abort(placed(cause))),
            Ok(ToRendezvous::OutputLost(cause)) => {
                self.end(FromRendezvous::OutputLost(placed(cause)))
            }
            Ok(ToRendezvous::Signal(signal)) => self.end(FromRendezvous::Signal(signal, host)),
            Ok(ToRendezvous::FirstFailure(cause)) if self.first_failure.is_none() => {
                self.tell_all(&FromRendezvous::FirstFailure(cause.clone()));
                self.first_failure = Some(cause);
            }
            Ok(ToRendezvous::Done(result)) => {
                node.result = Some(result);
                self.judge();
            }
            Ok(ToRendezvous::FirstFailure(_) | ToRendezvous::Join(_)) => {}
        }
    }

    fn admit(&mut self, connection: usize, settings: NodeSettings) -> Result<()> {
        for (flag, ours, theirs) in [
            ("nnodes", self.size, settings.nodes),
            ("max-restarts", self.max_restarts, settings.max_restarts),
        ] {
            ensure!(
                ours == theirs,
                "--{flag} is {theirs} here, but {ours} on the job's first host"
            );
        }
        let free = || (1..self.size).find(|number| !self.nodes.contains_key(number));
        let number =
            settings.node.or_else(free).filter(|&number| number < self.size && settings.ranks > 0);
        let number =
            number.ok_or_else(|| error!(Invalid, "the job has its {} hosts already", self.size))?;
        if let Some(Node { settings: NodeSettings { host, .. }, .. }) = self.nodes.get(&number) {
            return Err(error!(
                Invalid,
                "host {host} is node {number} already; give each its own --node-rank"
            ));
        }
        self.nodes.insert(number, Node { connection, settings, ranks: 0..0, result: None });
        if self.nodes.len() == self.size {
            self.begin();
        }
        Ok(())
    }

    fn begin(&mut self) {
        if let Err(cause) = self.try_begin() {
            self.end(FromRendezvous::Abort(cause));
        }
    }

    fn try_begin(&mut self) -> Result<()> {
        let mut world_size = 0_usize;
        for node in self.nodes.values_mut() {
            (node.ranks, node.result) =
                (world_size..world_size.saturating_add(node.settings.ranks), None);
            world_size = node.ranks.end;
        }
        ensure!(world_size <= MAX_RANKS, "a job has at most {MAX_RANKS} ranks, not {world_size}");
        let token = self.token.in_effect();
        let store = Server::bind(&self.ip.to_string(), 0, Reach::ThisHost, token)?;
        let port = self.store.insert(store).address().port();
        let mut role_sizes = HashMap::<&str, usize>::new();
        let first_role_ranks =
            Vec::from_iter(self.nodes.values().map(|Node { settings, .. }| {
                let size = role_sizes.entry(&settings.role).or_default();
                *size += settings.ranks;
                *size - settings.ranks
            }));
        for ((&number, node), first_role_rank) in self.nodes.iter().zip(first_role_ranks) {
            let attempt = Attempt {
                restarts: self.restarts,
                node: number,
                first_rank: node.ranks.start,
                world_size,
                first_role_rank,
                role_size: role_sizes[node.settings.role.as_str()],
                first_address: self.own_address_for(number),
                first_host: world::host_name(),
                port: Some(port),
                token: self.token.clone(),
            };
            self.tell(node, &FromRendezvous::Start(attempt));
        }
        Ok(())
    }

    /// The address at which other launchers' connections have arrived, for a node to which the
    /// job's address is not that, but a service's or a NAT gateway's.
    fn own_address_for(&self, number: usize) -> Option<IpAddr> {
        let arrived_at = |node: &Node| self.connections.get(&node.connection)?.local_ip();
        if number > 0 {
            let node = &self.nodes[&number];
            return arrived_at(node).filter(|&ip| Some(ip) != node.settings.dialled);
        }
        if self.host_is_own() {
            return None;
        }
        self.nodes.values().filter_map(arrived_at).find(|ip| !ip.is_loopback())
    }

    /// Whether the job's address is one of this host's own.
    fn host_is_own(&self) -> bool {
        let addresses = (self.host.as_str(), 0).to_socket_addrs();
        addresses.is_ok_and(|mut all| all.any(|address| TcpListener::bind(address).is_ok()))
    }

    /// Gives the verdict on an attempt, once all nodes are done. The cause is taken from the
    /// culprit's own launcher, since that alone has seen how the process ended.
    fn judge(&mut self) {
        if self.over || self.nodes.values().any(|node| node.result.is_none()) {
            return;
        }
        let culprit = self.first_failure.take().and_then(|failure| failure.rank());
        let failures =
            self.nodes.values().filter_map(|node| Some((node, node.result.clone()?.err()?)));
        let best = failures.min_by_key(|(node, cause)| {
            let elsewhere = culprit.is_none_or(|rank| !node.ranks.contains(&rank));
            (cause.kind() == ErrorKind::Preempted, elsewhere, cause.rank() != culprit)
        });
        match best.map(|(_, cause)| cause) {
            Some(cause) if self.restarts < self.max_restarts => {
                self.tell_all(&FromRendezvous::Verdict(Err(cause)));
                self.restarts += 1;
                self.begin();
            }
            cause => self.end(FromRendezvous::Verdict(cause.map_or(Ok(()), Err))),
        }
    }

    fn absence_error(&self) -> Error {
        let absent = Vec::from_iter((0..self.size).filter(|node| !self.nodes.contains_key(node)));
        let absent = numbered("node", &absent);
        let doubt = match self.host_is_own() {
            true => "",
            false => "; that is no address of this host's own, so check it and --node-rank",
        };
        error!(
            Timeout,
            "waited {:?} for the launcher on {absent} of {}, which must reach this host as {:?}{doubt}",
            self.join_timeout,
            self.size,
            self.host
        )
    }

    fn end(&mut self, last_word: FromRendezvous) {
        self.tell_all(&last_word);
        self.over = true;
    }

    fn tell_all(&self, message: &FromRendezvous) {
        self.nodes.values().for_each(|node| self.tell(node, message));
    }

    fn tell(&self, node: &Node, message: &FromRendezvous) {
        if !self.over
            && let Some(connection) = self.connections.get(&node.connection)
        {
            connection.send(message);
        }
    }
}

//! Between the ranks' connections and the protocol: who is there, who is silent, and who is to be told what.

use std::collections::HashMap;
use std::mem;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connections::{Connection, Connections, Presence};
use super::news::News;
use super::protocol::{Coordinator, Event, Id, Order, Outcome, Request, Role};
use super::server::Stage;
use super::wire::{Chore, FromCoordinator, Join, Key, Place, Terms, ToCoordinator, View};
use crate::clock::{Deadline, Stopwatch};
use crate::error::{Error, error};
use crate::net::frame;
use crate::world::MAX_RANKS;

/// If so many sums fail in a row while all members answer, and for longer than the deadline, one member must go.
const FAILURES: usize = 3;

/// A replica's [`Join::job`].
pub(super) type Job = u64;

pub(super) struct Roster {
    terms: Terms,
    machine: Coordinator,
    replicas: HashMap<Job, Connections>,
    news: News,
    /// It runs from the first hello.
    last_call: Option<Deadline>,
    latest: Key,
    /// The key of the latest epoch.
    epoch: Key,
    /// The members of the last step that this coordinator has committed.
    members: Vec<Id>,
    failures: Option<(usize, Stopwatch)>,
    suspect: Option<Id>,
    /// It changes only when it is lost, so that one which wakes up takes no chore back.
    leader: Option<Id>,
    done: Chore,
    is_lost: bool,
    last_message: Instant,
}

impl Roster {
    pub fn new(terms: Terms, coordinator: u64, news: News) -> Self {
        let latest = Key { coordinator, serial: 0 };
        let machine = Coordinator::new(terms.replicas, terms.least);
        let (replicas, last_call, members, failures, suspect, done, is_lost) = Default::default();
        Self {
            terms,
            machine,
            replicas,
            news,
            last_call,
            latest,
            epoch: latest,
            members,
            failures,
            suspect,
            leader: None,
            done,
            is_lost,
            last_message: Instant::now(),
        }
    }

    pub fn stage(&self) -> Stage {
        match () {
            _ if self.done == Chore::END => Stage::Finished,
            _ if self.is_lost => Stage::Lost,
            _ if self.members.is_empty() => Stage::Starting,
            _ => Stage::Training,
        }
    }

    /// Whether any rank has been heard within the deadline.
    fn has_company(&self) -> bool {
        let mut ranks = self.replicas.values().flat_map(|replica| replica.ranks.iter().flatten());
        ranks.any(|rank| !rank.is_silent(self.terms.deadline))
    }

    /// How long there has been no company.
    pub fn idle_time(&self) -> Duration {
        if self.has_company() { Duration::ZERO } else { self.last_message.elapsed() }
    }

    pub fn join(&mut self, stream: Arc<TcpStream>, join: Join) {
        let Join { job, rank, size, .. } = join;
        let size_of_job = self.replicas.get(&job).map_or(size, |replica| replica.ranks.len());
        if rank >= size || size > MAX_RANKS || size != size_of_job {
            let refusal = error!(Mismatch, "a replica cannot have a rank {rank} of {size}");
            let _ = frame::send(&*stream, &FromCoordinator::Refusal(refusal));
            return;
        }
        let is_near = stream.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback());
        let host = if is_near {
            String::new()
        } else {
            format!(" on host {}", join.whereabouts.host.escape_debug())
        };
        let name = format!("replica {}{host}", join.replica);
        let connection = Connection { stream, join, silence: None, view: None };
        connection.send(&FromCoordinator::Welcome(self.terms));
        self.news
            .recent
            .iter()
            .for_each(|line| connection.send(&FromCoordinator::News(line.clone())));
        if self.is_lost {
            connection.send(&FromCoordinator::Lost);
        }
        let replica =
            self.replicas.entry(job).or_insert_with(|| Connections::new(name.clone(), size));
        if rank == 0 {
            (replica.name, replica.hello) = (name, None);
        }
        replica.ranks[rank] = Some(connection);
        self.drop_for_now(job, &format!("its rank {rank} had lost the coordinator"));
        self.send_views();
    }

    /// `stream` tells a rank's connection from one that it has replaced.
    pub fn hear(
        &mut self,
        (job, rank): (Job, usize),
        stream: &Arc<TcpStream>,
        message: ToCoordinator,
    ) {
        let deadline = self.terms.deadline;
        self.last_message = Instant::now();
        let Some(connection) = self.connection((job, rank), stream) else { return };
        match message {
            ToCoordinator::Ping { sent, done } => {
                let was_silent = connection.is_silent(deadline);
                connection.silence = Some(Stopwatch::start());
                if was_silent || done > self.done {
                    self.done = self.done.max(done);
                    self.send_views();
                }
                self.connection((job, rank), stream)
                    .inspect(|it| it.send(&FromCoordinator::Pong { sent }));
            }
            ToCoordinator::Request(id, request) => self.request(job, id, request),
            ToCoordinator::Suspect(id) => self.suspect = Some(id),
            ToCoordinator::Unreachable(key, cause) => {
                let mut replicas = self.replicas.iter();
                let healer = replicas.find(|(_, it)| it.healing.is_some_and(|(its, _)| its == key));
                if let Some((&healer, _)) = healer {
                    let source = &self.replicas[&job].name;
                    self.expel(healer, error!(System, "{source} is to heal it, and {cause}"));
                }
            }
            ToCoordinator::Join(_) => {}
        }
        self.admit(job);
    }

    /// A process closes its connection only by ending. It keeps an old one open until it has a new one.
    pub fn closed(&mut self, (job, rank): (Job, usize), stream: &Arc<TcpStream>, has_ended: bool) {
        let Some(connection) = self.connection((job, rank), stream) else { return };
        let cause = format!("its rank {rank} ({}) has ended", connection.join.whereabouts);
        let replica = self.replica(job);
        replica.ranks[rank] = None;
        if has_ended && replica.presence != Presence::Dead {
            let (was, id) = (mem::replace(&mut replica.presence, Presence::Dead), replica.id);
            if was == Presence::Present {
                self.note_departure(job, &cause);
            }
            id.into_iter().for_each(|id| self.handle(Event::Dead(id)));
        }
        if has_ended && self.replicas[&job].ranks.iter().all(Option::is_none) {
            self.replicas.remove(&job);
        }
    }

    /// Looks at the deadlines. It is called after each nap.
    pub fn tick(&mut self) {
        let deadline = self.terms.deadline;
        self.failures.iter().for_each(|(_, since)| _ = since.elapsed());
        let silent =
            self.replicas.iter().filter_map(|(&job, it)| Some((job, it.silent_rank(deadline)?)));
        for (job, rank) in Vec::from_iter(silent) {
            self.drop_for_now(job, &format!("its rank {rank} has been silent for {deadline:?}"));
        }
        if self.last_call.as_ref().is_some_and(Deadline::has_passed) {
            self.last_call = Some(Deadline::after(Duration::MAX));
            self.handle(Event::LastCall);
            let has_state =
                |id| matches!(self.machine.role(id), Some(Role::New(it)) if it.committed.is_some());
            if self.replicas.values().filter_map(|replica| replica.id).any(has_state) {
                self.news.tell(format_args!(
                    "the run waits for a majority of the replicas of its last step"
                ));
                self.send_views();
            }
        }
    }

    fn replica(&mut self, job: Job) -> &mut Connections {
        self.replicas.get_mut(&job).expect("a rank of it has joined")
    }

    fn connection(
        &mut self,
        (job, rank): (Job, usize),
        stream: &Arc<TcpStream>,
    ) -> Option<&mut Connection> {
        let connection = self.replicas.get_mut(&job)?.ranks.get_mut(rank)?.as_mut()?;
        Arc::ptr_eq(&connection.stream, stream).then_some(connection)
    }

    fn job_of(&self, id: Id) -> Option<Job> {
        self.replicas.iter().find(|(_, replica)| replica.id == Some(id)).map(|(&job, _)| job)
    }

    fn name_of(&self, id: Id) -> String {
        self.job_of(id).map_or("a replica".into(), |job| self.replicas[&job].name.clone())
    }

    fn request(&mut self, job: Job, id: Id, request: Request) {
        let replica = self.replica(job);
        match (request, replica.presence) {
            (_, Presence::Dead) => {}
            (Request::Hello(standing), _) => {
                replica.hello = Some(standing);
                if let Some(old) = replica.id.replace(id).filter(|&old| old != id) {
                    self.handle(Event::Dead(old));
                }
            }
            (_, Presence::Absent) => {}
            (request, Presence::Present) => {
                let current = self.machine.epoch().map(|epoch| Request::No { epoch: epoch.number });
                if current.as_ref() == Some(&request) {
                    self.count_failure(id);
                }
                self.handle(Event::Request(id, request));
            }
        }
    }

    /// Passes a replica's hello on to the protocol, once all its ranks are there.
    fn admit(&mut self, job: Job) {
        let (replica, Terms { replicas, deadline, .. }) = (&self.replicas[&job], self.terms);
        if replica.hello.is_none()
            || replica.presence == Presence::Dead
            || replica.silent_rank(deadline).is_some()
        {
            return;
        }
        let others = self
            .replicas
            .iter()
            .filter(|&(&other, it)| other != job && it.presence == Presence::Present);
        let (size, sizes) =
            (replica.ranks.len(), Vec::from_iter(others.map(|(_, it)| it.ranks.len())));
        if sizes.len() >= replicas {
            return self
                .expel(job, error!(Invalid, "the run has all its {replicas} replicas already"));
        }
        if let Some(usual) = sizes.into_iter().find(|&other| other != size) {
            return self.expel(
                job,
                error!(Mismatch, "it has {size} ranks, and the other replicas have {usual}"),
            );
        }
        let replica = self.replica(job);
        replica.presence = Presence::Present;
        let Some((id, standing)) = replica.id.zip(replica.hello.take()) else { return };
        self.last_call.get_or_insert_with(|| Deadline::after(deadline));
        self.handle(Event::Request(id, Request::Hello(standing)));
    }

    /// Leaves a replica out until it has said hello again.
    fn drop_for_now(&mut self, job: Job, cause: &str) {
        let replica = self.replica(job);
        let (Presence::Present, Some(id)) = (replica.presence, replica.id) else { return };
        replica.presence = Presence::Absent;
        self.note_departure(job, cause);
        self.handle(Event::Silent(id));
        // A new connection begins with a hello in any case.
        let replica = self.replica(job);
        if replica.ranks[0].as_ref().is_some_and(|first| first.silence.is_some()) {
            replica.tell_first(&FromCoordinator::Order(id, Order::Recall, None));
        }
    }

    /// `cause` says why it cannot be in the run.
    fn expel(&mut self, job: Job, cause: Error) {
        let replica = self.replica(job);
        let refusal = cause.reworded(format_args!("{} is turned away: {cause}", replica.name));
        replica.tell_all(&FromCoordinator::Refusal(refusal));
        replica.hello = None;
        self.drop_for_now(job, &cause.to_string());
    }

    fn note_departure(&mut self, job: Job, cause: &str) {
        self.failures = None;
        if self.done != Chore::END {
            let when = self
                .machine
                .committed()
                .map_or(String::new(), |last| format!(" after step {}", last.step));
            self.news.tell(format_args!("{} left{when}: {cause}", self.replicas[&job].name));
        }
    }

    /// Members that reach the coordinator may still not reach each other. The first stays, so that some side does.
    fn count_failure(&mut self, accuser: Id) {
        let (count, since) = self.failures.get_or_insert_with(|| (0, Stopwatch::start()));
        *count += 1;
        let (count, suspect) = (*count, self.suspect.take());
        if count < FAILURES || since.elapsed() < self.terms.deadline {
            return;
        }
        let followers = self.machine.epoch().map_or(&[][..], |epoch| &epoch.members[1..]);
        let mut candidates = suspect.into_iter().chain([accuser]).chain(followers.last().copied());
        if let Some(job) =
            candidates.find(|id| followers.contains(id)).and_then(|id| self.job_of(id))
        {
            self.expel(
                job,
                error!(
                    System,
                    "the sum between it and the other replicas has failed {count} times in a row"
                ),
            );
        }
    }

    fn handle(&mut self, event: Event) {
        let orders = self.machine.handle(event);
        let keys = Vec::from_iter(
            orders.iter().enumerate().map(|(at, order)| self.prepare(order, orders.get(at + 1))),
        );
        if self.machine.is_lost()
            && self.done != Chore::END
            && !mem::replace(&mut self.is_lost, true)
        {
            self.replicas.values().for_each(|replica| replica.tell_all(&FromCoordinator::Lost));
        }
        // The views go first, so that no rank acts on an order with the view from before it.
        self.send_views();
        let jobs =
            HashMap::<_, _>::from_iter(self.replicas.values().filter_map(|it| Some((it.id?, it))));
        for ((id, order), key) in orders.into_iter().zip(keys) {
            jobs.get(&id)
                .inspect(|replica| replica.tell_first(&FromCoordinator::Order(id, order, key)));
        }
    }

    /// Tells the news of an order, and returns the key that goes with it.
    fn prepare(&mut self, (id, order): &(Id, Order), next: Option<&(Id, Order)>) -> Option<Key> {
        match (order, next) {
            (Order::Begin(epoch), _) => {
                if epoch.members[0] == *id {
                    self.latest.serial += 1;
                    self.epoch = self.latest;
                }
                return Some(self.epoch);
            }
            (Order::Heal, Some(&(source, _))) => {
                self.latest.serial += 1;
                if !self.members.is_empty() {
                    let [healer, source] = [*id, source].map(|id| self.name_of(id));
                    self.news.tell(format_args!("{healer} takes the run's state from {source}"));
                }
                let (job, key) = (self.job_of(*id)?, self.latest);
                self.replica(job).healing = Some((key, source));
                return Some(key);
            }
            (Order::Serve(_), _) => return Some(self.latest),
            (Order::Commit { outcome, .. }, _) => self.note_commit(outcome),
            (Order::Pause, next) if !matches!(next, Some((_, Order::Pause))) => {
                let (left, Terms { replicas, .. }) = (self.machine.holders().len(), self.terms);
                self.news.tell(format_args!(
                    "the run waits, since {left} of its {replicas} replicas are too few"
                ));
            }
            _ => {}
        }
        None
    }

    fn note_commit(&mut self, Outcome { step, members, .. }: &Outcome) {
        self.failures = None;
        if *members == self.members {
            return;
        }
        let strength = format!("{} of {} replicas", members.len(), self.terms.replicas);
        let before = mem::replace(&mut self.members, members.clone());
        let new = Vec::from_iter(
            members.iter().filter(|id| !before.contains(id)).map(|&id| self.name_of(id)),
        );
        if before.is_empty() || new.is_empty() {
            self.news.tell(format_args!("step {step} had {strength}"));
        } else {
            self.news
                .tell(format_args!("step {step} had {strength}: {} came back", new.join(" and ")));
        }
    }

    fn send_views(&mut self) {
        let holders = self.machine.holders();
        self.leader = self.leader.filter(|id| holders.contains(id)).or(holders.first().copied());
        let address_of = |id: Id| {
            let ranks = self.replicas[&self.job_of(id)?].ranks.iter();
            Some(Vec::from_iter(ranks.map(|rank| rank.as_ref().map(|it| it.join.address))))
        };
        // Each open key, with the replicas that it is for and the addresses of the one that is dialled.
        let mut open = Vec::from_iter(self.machine.epoch().and_then(|epoch| {
            Some((self.epoch, epoch.members.clone(), address_of(epoch.members[0])?))
        }));
        open.extend(self.replicas.values().filter_map(|replica| {
            let (id, (key, source)) = replica.id.zip(replica.healing)?;
            let is_open = matches!(self.machine.role(id)?, Role::Healing { source: Some(its), .. } if *its == source);
            is_open.then(|| Some((key, vec![id, source], address_of(id)?)))?
        }));

        let news = mem::take(&mut self.news.unsent);
        for replica in self.replicas.values_mut() {
            let place = match replica.id.and_then(|id| self.machine.role(id)) {
                Some(Role::Holder { .. }) if replica.id == self.leader => Place::Leader,
                Some(Role::Holder { .. }) => Place::Follower,
                Some(Role::Healing { .. }) => Place::Behind,
                Some(Role::New(_)) | None => Place::Unknown,
            };
            let own = Vec::from_iter(
                open.iter().filter(|(_, ids, _)| replica.id.is_some_and(|id| ids.contains(&id))),
            );
            for connection in replica.ranks.iter_mut().flatten() {
                let rank = connection.join.rank;
                let open = own.iter().filter_map(|(key, _, addresses)| {
                    Some((*key, connection.route_to((*addresses.get(rank)?)?)))
                });
                // Only rank 0 waits for chores, so the others are spared a message in each step.
                let done = if rank == 0 { self.done } else { Chore::default() };
                let view = View { place, latest: self.latest, open: open.collect(), done };
                // The socket of a frozen rank would fill up. It gets its view when it pings again.
                let is_asleep =
                    connection.silence.is_some() && connection.is_silent(2 * self.terms.deadline);
                if !is_asleep {
                    news.iter()
                        .for_each(|line| connection.send(&FromCoordinator::News(line.clone())));
                    if connection.view.as_ref() != Some(&view) {
                        connection.send(&FromCoordinator::View(view.clone()));
                        connection.view = Some(view);
                    }
                }
            }
        }
    }
}

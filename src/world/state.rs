//! What all handles of a [`World`](super::World) share, from joining the job to the goodbye.

use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::client::{CoordinatorClient, Dispatcher};
use super::coordinator::Coordinator;
use super::debug_socket::DebugSocket;
use super::env::{CpuBackend, RankInfo};
use super::first_cause::FirstCause;
use super::flight_recorder::FlightRecorder;
use super::host::{HostMap, Hosts, Identity};
use super::in_flight::InFlight;
use super::rank_list::RankList;
use super::service::{ServiceClient, ServiceId, ServiceServer, Services};
use super::store::{self, LauncherStore};
use super::wire::{self, Context, Invitation, Meeting, MeetingKey, Recipients};
use crate::error::{Result, error};
use crate::net::Token;

/// Makes one rank's client of a service.
pub(crate) type MakeService = fn(&Arc<CoordinatorClient>, ServiceId) -> Arc<dyn ServiceClient>;

pub(super) struct WorldState {
    pub place: RankInfo,
    pub timeout: Duration,
    pub client: Arc<CoordinatorClient>,
    pub recorder: Arc<FlightRecorder>,
    pub in_flight: Arc<InFlight>,
    pub services: Services,
    /// In an [expendable](super::expendable) job, those of the rank's own job. They stand in for any that it lacks.
    pub inherited_services: Services,
    /// A number that tells jobs apart. It is 0 in a world of one.
    pub job: u64,
    /// Whether the job is one replica of an elastic run.
    pub is_replica: bool,
    /// `None` unless our own launcher started this rank.
    pub launcher: Option<Arc<LauncherStore>>,
    /// Held by rank 0, or by all ranks if they are threads.
    pub coordinator: Mutex<Option<Arc<Coordinator>>>,
    /// The job's store, if this rank hosts it. It is needed only until all ranks have joined.
    pub store: Option<store::Server>,
    /// `None` in a world of one.
    pub network: Option<Network>,
    pub hosts: Hosts,
    pub debug_socket: Option<DebugSocket>,
    pub models_built: AtomicU32,
    #[cfg(feature = "mpi")]
    pub mpi: Mutex<Option<super::mpi::Session>>,
    /// What transports keep for the life of the job. It is dropped just after the goodbye.
    pub resources: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    /// Whether a [`ScopedWorld`](super::leave::ScopedWorld) decides when this rank leaves.
    pub is_scoped: AtomicBool,
    pub has_left: AtomicBool,
}

/// What a rank needs to talk to others directly.
#[derive(Clone, Copy)]
pub(crate) struct Network {
    /// Where this rank listens. On rank 0's host that may be every address.
    pub ip: IpAddr,
    /// The address by which this rank reaches rank 0's host.
    pub first_host: IpAddr,
    pub token: Token,
    pub backend: CpuBackend,
}

impl WorldState {
    /// A rank that is not connected yet. It takes all ranks to be on one host, until it learns better.
    pub fn new(
        place: RankInfo,
        timeout: Duration,
        launcher: Option<LauncherStore>,
        services: &[MakeService],
    ) -> Self {
        let launcher = launcher.map(Arc::new);
        let client =
            Arc::new(CoordinatorClient::new(place, FirstCause::new(place.rank, launcher.clone())));
        Self {
            place,
            timeout,
            recorder: Arc::default(),
            in_flight: Arc::new(InFlight::new(Arc::clone(&client))),
            services: (0..).zip(services).map(|(id, make)| make(&client, ServiceId(id))).collect(),
            inherited_services: Services::new(),
            job: 0,
            is_replica: false,
            client,
            launcher,
            coordinator: Mutex::default(),
            store: None,
            network: None,
            hosts: Hosts::new(place, [(); 2].map(|()| vec![0; place.size])),
            debug_socket: None,
            models_built: AtomicU32::new(0),
            #[cfg(feature = "mpi")]
            mpi: Mutex::default(),
            resources: Mutex::default(),
            is_scoped: false.into(),
            has_left: false.into(),
        }
    }

    /// The coordinator's sides of the services. Only rank 0 calls this.
    pub fn servers(&self) -> Vec<Box<dyn ServiceServer>> {
        self.services.iter().map(|service| service.server()).collect()
    }

    /// `ip` is where this rank is to listen.
    pub fn connect(
        &mut self,
        to: &Invitation,
        ip: IpAddr,
        token: Token,
        backend: CpuBackend,
    ) -> Result<()> {
        let (client, recorder) = (Arc::clone(&self.client), Arc::clone(&self.recorder));
        let dispatcher = Dispatcher { client, recorder, services: self.services.clone() };
        let [own, first_host] = dispatcher.start(to, token, self.timeout)?;
        // Peers take a rank that listens on all addresses to be on rank 0's host.
        let ip = if ip.is_unspecified() && !first_host.is_loopback() { own } else { ip };
        (self.network, self.job) = (Some(Network { ip, first_host, token, backend }), to.job);
        Ok(())
    }

    /// Returns once all ranks have come.
    fn learn_hosts(&mut self) -> Result<()> {
        let all = Vec::from_iter(0..self.place.size);
        let purpose = match self.network.map(|network| network.backend) {
            None | Some(CpuBackend::Nearest) => "join the job".into(),
            Some(other) => format!("join the job with the transport {other:?}"),
        };
        let mine = Identity::of_this_process()?;
        let [hosts, memories] = self.decide(&all, &purpose, &mine, Identity::maps, self.timeout)?;
        let expand = |map: HostMap| map.host_of_each_rank(self.place.size).ok_or_else(no_verdict);
        self.hosts = Hosts::new(self.place, [expand(hosts)?, expand(memories)?]);
        if self.hosts.of_rank.contains(&1) {
            self.client.note_several_hosts();
        }
        Ok(())
    }

    /// The last part of joining, which returns once all ranks have come.
    pub fn finish_joining(&mut self) -> Result<()> {
        self.services.iter().try_for_each(|service| service.before_join())?;
        self.learn_hosts()?;
        self.store = None;
        let this_host = self.hosts.of_rank[self.place.rank];
        self.services.iter().try_for_each(|service| service.after_join(this_host))
    }

    /// Waits for all operations in flight, and then for the services. If those ended well, a failure
    /// elsewhere is not this rank's error.
    pub fn settle(&self) -> Result<()> {
        self.services.iter().for_each(|service| service.send_pending());
        self.in_flight.wait()?;
        self.services.iter().try_for_each(|service| service.settle())
    }

    pub fn meet<T>(
        &self,
        members: &[usize],
        purpose: String,
        (context, recipients): (Context, Recipients),
        note: &T,
        timeout: Duration,
    ) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        let note = wire::encode(note)?;
        if members == [self.place.rank] {
            return self.client.check().and_then(|()| Ok(vec![wire::decode(&note)?]));
        }
        let listed = RankList::of(members.iter().copied());
        let key = MeetingKey { members: listed, purpose, recipients, context };
        let notes = self.client.meet(Meeting { key, note }, timeout)?;
        notes.iter().take(members.len()).map(wire::decode).collect()
    }

    pub fn decide<T, V>(
        &self,
        members: &[usize],
        purpose: &str,
        note: &T,
        verdict: impl FnOnce(Vec<T>) -> V,
        timeout: Duration,
    ) -> Result<V>
    where
        T: Serialize + DeserializeOwned,
        V: Serialize + DeserializeOwned,
    {
        let notes =
            self.meet(members, purpose.into(), (Context::Main, Recipients::First), note, timeout)?;
        let mine = (members[0] == self.place.rank).then(|| verdict(notes));
        let all =
            self.meet(members, purpose.into(), (Context::Main, Recipients::All), &mine, timeout)?;
        all.into_iter().next().flatten().ok_or_else(no_verdict)
    }
}

fn no_verdict() -> crate::Error {
    error!(Mismatch, "a meeting's first member sent no result; do all ranks run one program?")
}

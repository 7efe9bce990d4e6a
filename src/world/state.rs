//! What all handles of a [`World`](super::World) share, from joining the job to the goodbye.

use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::thread;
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
use super::host::{self, HostMap, Hosts};
use super::in_flight::InFlight;
use super::membership::Membership;
use super::rank_list::RankList;
use super::service::{ServiceClient, ServiceId, ServiceServer, Services};
use super::store::LauncherStore;
use super::wire::{self, Invitation, Meeting, MeetingKey, Recipients};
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
    /// `None` unless our own launcher started this rank.
    pub launcher: Option<Arc<LauncherStore>>,
    /// Held by rank 0, or by all ranks if they are threads.
    pub coordinator: Option<Arc<Coordinator>>,
    /// `None` in a world of one.
    pub network: Option<Network>,
    pub hosts: Hosts,
    pub debug_socket: Option<DebugSocket>,
    pub models_built: AtomicU32,
    #[cfg(feature = "mpi")]
    pub mpi: Option<super::mpi::Session>,
    /// What transports keep for the life of the job. It is dropped just after the goodbye.
    pub resources: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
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
            client,
            launcher,
            coordinator: None,
            network: None,
            hosts: Hosts::new(place, vec![0; place.size]),
            debug_socket: None,
            models_built: AtomicU32::new(0),
            #[cfg(feature = "mpi")]
            mpi: None,
            resources: Mutex::default(),
        }
    }

    /// The coordinator's sides of the services. Only rank 0 calls this.
    pub fn servers(&self) -> Vec<Box<dyn ServiceServer>> {
        self.services.iter().map(|service| service.server()).collect()
    }

    pub fn connect(&mut self, to: &Invitation, network: Network) -> Result<()> {
        let (client, recorder) = (Arc::clone(&self.client), Arc::clone(&self.recorder));
        let dispatcher = Dispatcher { client, recorder, services: self.services.clone() };
        dispatcher.start(to, network.token, self.timeout)?;
        self.network = Some(network);
        Ok(())
    }

    /// Returns once all ranks have come.
    fn learn_hosts(&mut self) -> Result<()> {
        let all = Vec::from_iter(0..self.place.size);
        let purpose = match self.network.map(|network| network.backend) {
            None | Some(CpuBackend::Nearest) => "join the job".into(),
            Some(other) => format!("join the job with the transport {other:?}"),
        };
        let map = self.decide(&all, &purpose, &host::identity()?, HostMap::of, self.timeout)?;
        let of_rank = map.host_of_each_rank(self.place.size).ok_or_else(no_verdict)?;
        self.hosts = Hosts::new(self.place, of_rank);
        if self.hosts.of_rank.contains(&1) {
            self.client.note_several_hosts();
        }
        Ok(())
    }

    /// The last part of joining, which returns once all ranks have come.
    pub fn finish_joining(&mut self) -> Result<()> {
        self.services.iter().try_for_each(|service| service.before_join())?;
        self.learn_hosts()?;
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
        recipients: Recipients,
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
        let key =
            MeetingKey { members: RankList::of(members.iter().copied()), purpose, recipients };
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
        let notes = self.meet(members, purpose.into(), Recipients::First, note, timeout)?;
        let mine = (members[0] == self.place.rank).then(|| verdict(notes));
        let all = self.meet(members, purpose.into(), Recipients::All, &mine, timeout)?;
        all.into_iter().next().flatten().ok_or_else(no_verdict)
    }
}

fn no_verdict() -> crate::Error {
    error!(Mismatch, "a meeting's first member sent no result; do all ranks run one program?")
}

impl Drop for WorldState {
    fn drop(&mut self) {
        if thread::panicking() {
            self.client.fail_as_own_fault("panicked");
        }
        self.services.iter().for_each(|service| service.before_goodbye());
        // A failure has been recorded and spread by whoever found it.
        let _ = self.settle();
        self.client.say_goodbye();
        self.resources.lock().clear();
        #[cfg(feature = "mpi")]
        if let Some(mpi) = self.mpi.take()
            && self.client.await_goodbyes(&Vec::from_iter(0..self.place.size), self.timeout)
        {
            mpi.end();
        }
        self.client.hang_up();
        // Rank 0 keeps the coordinator up for the other ranks, which could not learn of a death
        // without it.
        if let Some(coordinator) = self.coordinator.take().and_then(Arc::into_inner) {
            coordinator.wait(Membership::all_left, self.timeout);
        }
    }
}

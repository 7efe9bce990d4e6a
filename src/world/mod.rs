//! The ranks of a job, and how each learns that another has failed.
//!
//! Ranks find each other through the *store*. From then on each rank is a *client* of the
//! *coordinator*, a server in rank 0 that notices deaths and spreads the first cause of a failure.
//! The coordinator also runs *meetings*. A meeting is an all-gather of small objects, called
//! *notes*, in which the members of a new mesh or group compare what they are building. Higher
//! layers add their own work to the coordinator as [services](service).

mod client;
mod coordinator;
pub(crate) mod debug_socket;
mod env;
pub(crate) mod error_file;
mod expendable;
mod first_cause;
mod flight_recorder;
mod host;
mod in_flight;
mod join;
mod leave;
mod membership;
#[cfg(feature = "mpi")]
mod mpi;
mod rank_list;
pub(crate) mod service;
#[cfg(feature = "cli")]
pub(crate) mod simulation;
mod stall_report;
mod state;
pub(crate) mod store;
pub(crate) mod wire;

use std::any::Any;
use std::net::Ipv4Addr;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, panic, thread};

use once_cell::sync::Lazy;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::client::{CoordinatorClient, Turn};
use self::coordinator::Coordinator;
pub(crate) use self::env::{
    COORDINATOR, CpuBackend, MAX_RANKS, REJOINS, REPLICA, SUPERVISED, coordinator_address,
    describe_launcher, host_and_port, is_inside_a_job, launched, own_variable, replica_number,
    replica_timeout, timeout, token,
};
use self::env::{MAX_TIMEOUT, RankInfo};
pub(crate) use self::expendable::Expendable;
pub(crate) use self::flight_recorder::{FlightRecorder, RecordId};
pub(crate) use self::host::{Whereabouts, name as host_name};
#[allow(unused_imports, reason = "only optional transports name it")]
pub(crate) use self::in_flight::InFlightGuard;
pub(crate) use self::in_flight::{InFlight, Postponed};
pub(crate) use self::join::own_address;
use self::membership::Membership;
pub(crate) use self::rank_list::RankList;
use self::service::ServiceClient;
pub(crate) use self::stall_report::Wait;
use self::state::WorldState;
pub(crate) use self::state::{MakeService, Network};
use self::wire::{Context, Recipients};
use crate::error::{Error, Result, ensure};
use crate::net::Token;
use crate::os;

/// The most ranks that [`World::on_threads`] starts.
const MAX_THREADS: usize = 256;

/// The job of this process. It is weak, because a static is never dropped.
static GLOBAL: Lazy<Mutex<Weak<WorldState>>> = Lazy::new(Mutex::default);

fn leave_at_exit() {
    // Another thread holds the lock only while it joins, and then there is no job to leave.
    if let Some(state) = GLOBAL.try_lock().and_then(|global| global.upgrade()) {
        state.leave_at_exit();
    }
}

/// This rank's membership of a job.
///
/// A `World` is a cheap handle, and meshes and groups keep one. Dropping the last says goodbye,
/// which is how the other ranks tell a clean end from a death. Rank 0 then stays until they have
/// said goodbye too, or the timeout has passed. So do ranks that have used GPUs or MPI together.
/// If another thread keeps a handle, the goodbye comes when [`launch::run`](crate::launch::run)
/// returns, or in a program without that, when `main` ends with status 0.
///
/// ```
/// // With no launcher, a program is a world of one.
/// let world = devicemesh::World::global()?;
/// assert_eq!((world.rank(), world.size()), (0, 1));
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone)]
pub struct World {
    state: Arc<WorldState>,
    timeout: Duration,
    /// Where this handle's meetings take place.
    context: Context,
}

impl World {
    /// [`global`](Self::global), with these services if the job is joined now.
    pub(crate) fn of_process(services: &[MakeService]) -> Result<Self> {
        let mut global = GLOBAL.lock();
        if let Some(state) = global.upgrade().filter(|state| state.client.is_in_own_process()) {
            return Ok(Self::of(state));
        }
        let mut state = join::from_env(env::timeout()?, services)?;
        state.is_replica = coordinator_address().is_some();
        state.finish_joining().map_err(|cause| state.client.fail(cause))?;
        let world = Self::of(Arc::new(state));
        *global = Arc::downgrade(&world.state);
        if env::launched() {
            os::process::on_clean_exit(leave_at_exit);
            env::mark_as_joined();
        }
        Ok(world)
    }

    /// [`on_threads`](Self::on_threads), with these services.
    pub(crate) fn of_threads<T: Send>(
        services: &[MakeService],
        backend: CpuBackend,
        size: usize,
        main: impl Fn(Self) -> T + Sync,
    ) -> Result<Vec<T>> {
        ensure!(
            (1..=MAX_THREADS).contains(&size),
            "a job of threads has 1 to {MAX_THREADS} ranks, not {size}"
        );
        let timeout = env::timeout()?;
        let (ip, token) = (Ipv4Addr::LOCALHOST.into(), Token::of(&Token::draw()?));
        let new =
            |rank| WorldState::new(RankInfo::on_one_host(rank, size), timeout, None, services);
        let states = Vec::from_iter((0..size).map(new));
        let servers = states[0].servers();
        let coordinator = Arc::new(Coordinator::start(ip, size, token, timeout, servers)?);
        let join = |mut state: WorldState| {
            state.connect(&coordinator.invitation(), ip, token, backend)?;
            *state.coordinator.get_mut() = Some(Arc::clone(&coordinator));
            Ok(Self::of(Arc::new(state)))
        };
        let worlds = states.into_iter().map(join).collect::<Result<Vec<_>>>()?;
        // A goodbye reaches only the ranks that the coordinator has admitted, so no rank starts
        // before all are.
        if !coordinator.wait(Membership::all_arrived, timeout) {
            return Err(coordinator.absence_error(timeout));
        }
        thread::scope(|scope| {
            let start = |world: Self| {
                let thread = thread::Builder::new().name(format!("rank {}", world.rank()));
                thread
                    .spawn_scoped(scope, || main(world))
                    .map_err(|e| Error::system("start a rank's thread", e))
            };
            let ranks = worlds.into_iter().map(start).collect::<Result<Vec<_>>>()?;
            Ok(ranks
                .into_iter()
                .map(|rank| rank.join().unwrap_or_else(|p| panic::resume_unwind(p)))
                .collect())
        })
    }

    fn of(state: Arc<WorldState>) -> Self {
        Self { timeout: state.timeout, context: Context::Main, state }
    }

    /// This rank's number in the job.
    pub fn rank(&self) -> usize {
        self.state.place.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.state.place.size
    }

    /// This rank's number on its host.
    pub fn local_rank(&self) -> usize {
        self.state.hosts.local_rank
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.state.hosts.local_size
    }

    /// The longest that any one wait lasts: `DEVICEMESH_TIMEOUT` seconds, or 10 minutes.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// A handle to the same job with another timeout. Meshes and groups that are built from it
    /// inherit that, and so does all that is derived from them.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(MAX_TIMEOUT), ..self.clone() }
    }

    /// A handle for the one thread that works for a `model` in the background. Its [`meet`](Self::meet) and
    /// [`gather`](Self::gather) do not depend on what other threads do.
    pub(crate) fn in_background(&self, model: u32) -> Self {
        Self { context: Context::Background(model), ..self.clone() }
    }

    /// Fails the job: every rank gets "rank N failed: `cause`" from its current or next call.
    ///
    /// Returns the job's first cause, which is another one if the job had failed already.
    pub fn abort(&self, cause: impl fmt::Display) -> Error {
        self.client().fail_as_own_fault(format_args!("failed: {cause}"))
    }

    /// The first cause, if the job has failed.
    pub(crate) fn check(&self) -> Result<()> {
        self.client().check()
    }

    /// Fails the job with `cause` as it is, unless it has failed already, and returns the first cause.
    pub(crate) fn fail(&self, cause: Error) -> Error {
        self.client().fail(cause)
    }

    /// Waits for the operations that this rank has started, which may yet fail.
    pub(crate) fn settle(&self) -> Result<()> {
        self.state.settle()
    }

    /// Asks our launcher, if it started this rank, to allow time for a save after SIGTERM.
    pub(crate) fn expect_preemption(&self) -> Result<()> {
        self.state.launcher.iter().try_for_each(|store| store.expect_preemption())
    }

    /// An all-gather of objects: gives each of `members` the `note` of every member. All must come
    /// with the same `purpose`, or the job fails. The purpose completes the sentence "rank 3 tried
    /// to ...", so it must differ between any two things that must not be mixed up.
    ///
    /// Equal notes of neighbouring members travel once. If all notes differ and there may be
    /// thousands, use [`decide`](Self::decide) or [`gather`](Self::gather), which send the whole
    /// list to one member only.
    pub(crate) fn meet<T>(
        &self,
        members: &[usize],
        purpose: impl fmt::Display,
        note: &T,
    ) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        self.state.meet(
            members,
            purpose.to_string(),
            (self.context, Recipients::All),
            note,
            self.timeout,
        )
    }

    /// As [`meet`](Self::meet), but only the first member gets the notes, and the others an empty list.
    pub(crate) fn gather<T>(
        &self,
        members: &[usize],
        purpose: impl fmt::Display,
        note: &T,
    ) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        self.state.meet(
            members,
            purpose.to_string(),
            (self.context, Recipients::First),
            note,
            self.timeout,
        )
    }

    /// The first of `members` works out a `verdict` from the notes of all, and all return that.
    #[allow(dead_code, reason = "only optional transports use it")]
    pub(crate) fn decide<T, V>(
        &self,
        members: &[usize],
        purpose: &str,
        note: &T,
        verdict: impl FnOnce(Vec<T>) -> V,
    ) -> Result<V>
    where
        T: Serialize + DeserializeOwned,
        V: Serialize + DeserializeOwned,
    {
        self.state.decide(members, purpose, note, verdict, self.timeout)
    }

    /// The number of each rank's host. Hosts are in the order of their first ranks.
    pub(crate) fn hosts(&self) -> &[usize] {
        &self.state.hosts.of_rank
    }

    pub(crate) fn spans_hosts(&self, ranks: &[usize]) -> bool {
        ranks.iter().any(|&rank| self.hosts()[rank] != self.hosts()[ranks[0]])
    }

    pub(crate) fn may_share_memory(&self, ranks: &[usize]) -> bool {
        let memories = &self.state.hosts.memory_of_rank;
        ranks.iter().all(|&rank| memories[rank] == memories[ranks[0]])
    }

    pub(crate) fn network(&self) -> Option<Network> {
        self.state.network
    }

    pub(crate) fn client(&self) -> &Arc<CoordinatorClient> {
        &self.state.client
    }

    pub(crate) fn recorder(&self) -> &Arc<FlightRecorder> {
        &self.state.recorder
    }

    pub(crate) fn in_flight(&self) -> &Arc<InFlight> {
        &self.state.in_flight
    }

    /// This rank's client of a service, if the job was made with that service.
    pub(crate) fn service<T: ServiceClient>(&self) -> Option<&T> {
        self.state.services.iter().find_map(|service| (&**service as &dyn Any).downcast_ref())
    }

    /// As [`service`](Self::service), for background work, which must not keep a `World`.
    pub(crate) fn shared_service<T: ServiceClient>(&self) -> Option<Arc<T>> {
        let mut services =
            self.state.services.iter().chain(&self.state.inherited_services).cloned();
        services.find_map(|service| (service as Arc<dyn Any + Send + Sync>).downcast().ok())
    }

    /// The job's one resource of type `T`, which `make` makes on first use. It is dropped just
    /// after the goodbye.
    pub(crate) fn resource<T: Any + Send + Sync>(
        &self,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut resources = self.state.resources.lock();
        if let Some(resource) = resources.iter().find_map(|it| Arc::clone(it).downcast().ok()) {
            return Ok(resource);
        }
        let resource = Arc::new(make()?);
        resources.push(Arc::clone(&resource) as _);
        Ok(resource)
    }

    /// The timeout that the job was joined with, which [`with_timeout`](Self::with_timeout) does
    /// not change.
    pub(crate) fn default_timeout(&self) -> Duration {
        self.state.timeout
    }

    /// How many models this rank has built in this job.
    pub(crate) fn models_built(&self) -> &AtomicU32 {
        &self.state.models_built
    }

    /// A number that tells jobs apart.
    pub(crate) fn job(&self) -> u64 {
        self.state.job
    }

    /// Whether the job is one replica of an elastic run.
    pub(crate) fn is_replica(&self) -> bool {
        self.state.is_replica
    }

    pub(crate) fn is_same_job(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }

    pub(crate) fn cause_reached_launcher(&self) -> bool {
        self.client().cause_reached_launcher()
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World(rank {} of {})", self.rank(), self.size())
    }
}

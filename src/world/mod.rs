//! The ranks of a job, and how each learns that another has failed.
//!
//! Ranks find each other through the *store*. From then on each keeps a *link* to the *coordinator* in
//! rank 0, which notices deaths, spreads the first cause, and arranges *meetings*, where the
//! members of a new mesh or group compare what they are building and swap small notes.

mod census;
mod coordinator;
mod env;
mod first_cause;
mod host;
pub(crate) mod hotline;
mod in_flight;
mod join;
mod journal;
mod link;
mod membership;
#[cfg(feature = "mpi")]
mod mpi;
mod rank_list;
mod roster;
pub(crate) mod service;
#[cfg(feature = "cli")]
pub(crate) mod simulation;
pub(crate) mod store;
pub(crate) mod wire;

use std::any::Any;
use std::net::Ipv4Addr;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fmt, panic, thread};

use once_cell::sync::Lazy;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::census::Wait;
use self::coordinator::Coordinator;
pub(crate) use self::env::{
    Carrier, MAX_RANKS, SUPERVISED, describe_launcher, launched, setting, timeout, token,
};
use self::env::{MAX_TIMEOUT, Placement};
pub(crate) use self::host::{Whereabouts, name as host_name};
pub(crate) use self::in_flight::InFlight;
#[allow(unused_imports, reason = "only optional transports name it")]
pub(crate) use self::in_flight::InFlightGuard;
pub(crate) use self::journal::{Journal, LineId};
pub(crate) use self::link::Link;
pub(crate) use self::membership::Network;
use self::membership::{MakeService, Membership};
pub(crate) use self::rank_list::RankList;
use self::roster::Roster;
use self::service::ServiceClient;
use self::wire::Audience;
use crate::error::{Error, Result, ensure};
use crate::net::Token;

/// The most ranks that [`World::on_threads`] starts.
const MAX_THREADS: usize = 256;

/// This rank's membership of a job.
///
/// A `World` is a cheap handle, and meshes and groups keep one. Dropping the last says goodbye,
/// which is how the other ranks tell a clean end from a death. Rank 0 then stays until they have
/// said goodbye too, or the timeout has passed. So do ranks that have used GPUs or MPI together.
///
/// ```
/// // With no launcher, a program is a world of one.
/// let world = devicemesh::World::global()?;
/// assert_eq!((world.rank(), world.size()), (0, 1));
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone)]
pub struct World {
    membership: Arc<Membership>,
    timeout: Duration,
}

impl World {
    /// [`global`](Self::global), with these services if the job is joined now.
    pub(crate) fn of_process(services: &[MakeService]) -> Result<Self> {
        // Weak, because a static is never dropped and so would never say goodbye.
        static GLOBAL: Lazy<Mutex<Weak<Membership>>> = Lazy::new(Mutex::default);
        let mut global = GLOBAL.lock();
        if let Some(membership) = global.upgrade() {
            return Ok(Self::of(membership));
        }
        let mut membership = join::from_env(env::timeout()?, services)?;
        membership.introduce().map_err(|cause| membership.link.fail(cause))?;
        let world = Self::of(Arc::new(membership));
        *global = Arc::downgrade(&world.membership);
        Ok(world)
    }

    /// [`on_threads`](Self::on_threads), with these services.
    pub(crate) fn of_threads<T: Send>(
        services: &[MakeService],
        carrier: Carrier,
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
            |rank| Membership::new(Placement::on_one_host(rank, size), timeout, None, services);
        let memberships = Vec::from_iter((0..size).map(new));
        let servers = memberships[0].servers();
        let coordinator = Arc::new(Coordinator::start(ip, size, token, timeout, servers)?);
        let join = |mut membership: Membership| {
            membership.connect(
                &coordinator.invitation(),
                Network { ip, first_host: ip, token, carrier },
            )?;
            membership.coordinator = Some(Arc::clone(&coordinator));
            Ok(Self::of(Arc::new(membership)))
        };
        let worlds = memberships.into_iter().map(join).collect::<Result<Vec<_>>>()?;
        // A goodbye reaches only the ranks that the coordinator has seated.
        if !coordinator.wait(Roster::all_arrived, Instant::now() + timeout) {
            return Err(coordinator.no_show(timeout));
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

    fn of(membership: Arc<Membership>) -> Self {
        Self { timeout: membership.timeout, membership }
    }

    /// This rank's number in the job.
    pub fn rank(&self) -> usize {
        self.membership.place.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.membership.place.size
    }

    /// This rank's number on its host.
    pub fn local_rank(&self) -> usize {
        self.membership.hosts.local_rank
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.membership.hosts.local_size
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

    /// Fails the job: every rank gets "rank N failed: `cause`" from its current or next call.
    ///
    /// Returns the job's first cause, which is another one if the job had failed already.
    pub fn abort(&self, cause: impl fmt::Display) -> Error {
        self.link().fail_by_itself(format_args!("failed: {cause}"))
    }

    /// The first cause, if the job has failed.
    pub(crate) fn check(&self) -> Result<()> {
        self.link().check()
    }

    /// Fails the job with `cause` as it is, unless it has failed already, and returns the first cause.
    pub(crate) fn fail(&self, cause: Error) -> Error {
        self.link().fail(cause)
    }

    /// Waits for the operations that this rank has started, which may yet fail.
    pub(crate) fn settle(&self) -> Result<()> {
        self.membership.settle()
    }

    /// Asks our launcher, if it started this rank, to allow time for a save after SIGTERM.
    pub(crate) fn expect_preemption(&self) -> Result<()> {
        self.membership.launcher.iter().try_for_each(|store| store.expect_preemption())
    }

    /// Swaps a note with each of `members`, who must all come for the same `purpose`. That
    /// completes the sentence "rank 3 tried to ...", and so must tell apart what must not be mixed.
    ///
    /// Equal notes of neighbours travel once. Where all notes differ and there may be thousands,
    /// [`decide`](Self::decide) or [`gather`](Self::gather) spare each member the whole list.
    pub(crate) fn meet<T>(
        &self,
        members: &[usize],
        purpose: impl fmt::Display,
        note: &T,
    ) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        self.membership.meet(members, purpose.to_string(), Audience::All, note, self.timeout)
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
        self.membership.meet(members, purpose.to_string(), Audience::First, note, self.timeout)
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
        self.membership.decide(members, purpose, note, verdict, self.timeout)
    }

    /// The number of each rank's host. Hosts are in the order of their first ranks.
    pub(crate) fn hosts(&self) -> &[usize] {
        &self.membership.hosts.of_rank
    }

    pub(crate) fn spans_hosts(&self, ranks: &[usize]) -> bool {
        ranks.iter().any(|&rank| self.hosts()[rank] != self.hosts()[ranks[0]])
    }

    pub(crate) fn network(&self) -> Option<Network> {
        self.membership.network
    }

    pub(crate) fn link(&self) -> &Arc<Link> {
        &self.membership.link
    }

    pub(crate) fn journal(&self) -> &Arc<Journal> {
        &self.membership.journal
    }

    pub(crate) fn in_flight(&self) -> &Arc<InFlight> {
        &self.membership.in_flight
    }

    /// This rank's client of a service, if the job was made with that service.
    pub(crate) fn service<T: ServiceClient>(&self) -> Option<&T> {
        self.membership.services.iter().find_map(|service| (&**service as &dyn Any).downcast_ref())
    }

    /// As [`service`](Self::service), for background work, which must not keep a `World`.
    pub(crate) fn shared_service<T: ServiceClient>(&self) -> Option<Arc<T>> {
        let mut services = self.membership.services.iter().cloned();
        services.find_map(|service| (service as Arc<dyn Any + Send + Sync>).downcast().ok())
    }

    /// The job's tenant of this type, which `make` makes the first time.
    pub(crate) fn tenant<T: Any + Send + Sync>(
        &self,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut tenants = self.membership.tenants.lock();
        if let Some(tenant) = tenants.iter().find_map(|it| Arc::clone(it).downcast().ok()) {
            return Ok(tenant);
        }
        let tenant = Arc::new(make()?);
        tenants.push(Arc::clone(&tenant) as _);
        Ok(tenant)
    }

    /// The timeout, whatever [`with_timeout`](Self::with_timeout) has made of it.
    #[allow(dead_code, reason = "only optional transports use it")]
    pub(crate) fn default_timeout(&self) -> Duration {
        self.membership.timeout
    }

    /// How many models this rank has built in this job.
    #[allow(dead_code, reason = "the training engine is about to use it")]
    pub(crate) fn models_built(&self) -> &AtomicU32 {
        &self.membership.models_built
    }

    pub(crate) fn is_same_job(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.membership, &other.membership)
    }

    pub(crate) fn cause_reached_launcher(&self) -> bool {
        self.link().cause_reached_launcher()
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World(rank {} of {})", self.rank(), self.size())
    }
}

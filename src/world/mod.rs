//! The ranks of a job, and how each learns that another has failed.
//!
//! Ranks find each other through the *store*. From then on each keeps a *link* to the *coordinator* in
//! rank 0, which notices deaths, spreads the first cause, and arranges *meetings*, where the
//! members of a new mesh or group compare what they are building and swap small notes.

mod census;
pub(crate) mod checks;
mod coordinator;
mod env;
pub(crate) mod faults;
mod host;
pub(crate) mod hotline;
mod join;
mod journal;
mod link;
mod membership;
#[cfg(feature = "mpi")]
mod mpi;
mod rank_list;
mod roster;
#[cfg(feature = "cli")]
pub mod simulation;
pub(crate) mod store;
mod timeline;
mod wire;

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

use self::coordinator::Coordinator;
pub(crate) use self::env::{
    Carrier, MAX_RANKS, SUPERVISED, describe_launcher, launched, timeout, token,
};
use self::env::{MAX_TIMEOUT, Placement};
pub(crate) use self::host::{Whereabouts, name as host_name};
pub(crate) use self::journal::LineId;
#[cfg(feature = "cuda")]
pub(crate) use self::link::Errand;
pub(crate) use self::link::Link;
use self::membership::Membership;
pub(crate) use self::membership::Network;
use self::roster::Roster;
pub(crate) use self::timeline::{Label, Span, TRACE, replace_trace};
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
    /// The job of this process, as its launcher's variables describe it. The first call joins it,
    /// and returns once all ranks have.
    pub fn global() -> Result<Self> {
        // Weak, because a static is never dropped and so would never say goodbye.
        static GLOBAL: Lazy<Mutex<Weak<Membership>>> = Lazy::new(Mutex::default);
        let mut global = GLOBAL.lock();
        if let Some(membership) = global.upgrade() {
            return Ok(Self::of(membership));
        }
        let mut membership = join::from_env(env::timeout()?)?;
        membership.introduce().map_err(|cause| membership.link.fail(cause))?;
        let world = Self::of(Arc::new(membership));
        *global = Arc::downgrade(&world.membership);
        Ok(world)
    }

    /// Runs a job of `size` ranks, at most 256, as threads of this process, and returns what each
    /// returned. It is meant for tests: a rank's panic is passed on to the caller.
    ///
    /// ```
    /// let ranks = devicemesh::World::on_threads(3, |world| world.rank())?;
    /// assert_eq!(ranks, [0, 1, 2]);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn on_threads<T: Send>(size: usize, main: impl Fn(Self) -> T + Sync) -> Result<Vec<T>> {
        let carrier =
            if Carrier::from_env()? == Carrier::Tcp { Carrier::Tcp } else { Carrier::Nearest };
        Self::on_threads_over(carrier, size, main)
    }

    /// As [`on_threads`](Self::on_threads), whatever transport the environment asks for.
    pub(crate) fn on_threads_over<T: Send>(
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
        let coordinator = Arc::new(Coordinator::start(ip, size, token, timeout)?);
        let network = Some(Network { ip, first_host: ip, token, carrier });
        let join = |rank| {
            let place = Placement::on_one_host(rank, size);
            let link = Link::new(place, None);
            link.connect(&coordinator.invitation(), token, timeout)?;
            Ok(Self::of(Arc::new(Membership::new(
                place,
                timeout,
                link,
                Some(Arc::clone(&coordinator)),
                network,
            ))))
        };
        let worlds = (0..size).map(join).collect::<Result<Vec<_>>>()?;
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
    #[cfg(feature = "cuda")]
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
    #[cfg(feature = "cuda")]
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

//! How the ranks find the coordinator through the store.
//!
//! torchrun's store outlives a restart, so a fixed key could hold the address of a dead attempt.
//! Instead each rank draws a ticket from a counter, and rank 0 answers the tickets that have been
//! drawn. No earlier attempt can have answered a ticket that did not exist yet.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use super::coordinator::Coordinator;
use super::debug_socket::DebugSocket;
use super::env::{self, CpuBackend, Launcher, RankInfo, StoreLocation};
use super::membership::Membership;
use super::state::{MakeService, WorldState};
use super::store::{self, LauncherStore};
use super::wire::{self, Invitation};
use crate::clock::{LONGEST_NAP, Stopwatch};
use crate::error::{Error, Result, error};
use crate::net::{self, Reach, Token};

/// Ranks try at most so many addresses of rank 0's host, each of which may take seconds.
const MAX_OTHER_IPS: usize = 8;

/// The store's keys for one job. They are derived from the job's token if it has one, since anyone
/// can read torchrun's store.
struct Keys(u128);

impl Keys {
    fn tickets(&self) -> String {
        format!("devicemesh/{:x}/tickets", self.0)
    }

    fn answer(&self, ticket: i64) -> String {
        format!("devicemesh/{:x}/invitation/{ticket}", self.0)
    }
}

/// Connects this process to the job that its environment describes.
pub(super) fn from_env(timeout: Duration, services: &[MakeService]) -> Result<WorldState> {
    let (launcher, backend) = (Launcher::find(), CpuBackend::from_env()?);
    if launcher.is_none() {
        env::require_one_host()?;
    }
    let place = launcher.map_or(Ok(RankInfo::on_one_host(0, 1)), Launcher::rank_info)?;
    let Some(launcher) = launcher.filter(|&it| place.size > 1 || it == Launcher::Ours) else {
        return Ok(WorldState::new(place, timeout, None, services));
    };
    #[cfg(feature = "mpi")]
    let mpi =
        (backend == CpuBackend::Mpi).then(|| super::mpi::Session::start(place)).transpose()?;
    #[cfg(feature = "mpi")]
    let first_host = mpi.as_ref().map(super::mpi::Session::first_host);
    #[cfg(not(feature = "mpi"))]
    let first_host = None;

    let StoreLocation { host, port, is_hosted_here, token, store_token } =
        launcher.store_location(place, first_host)?;
    let server =
        is_hosted_here.then(|| store::Server::bind(&host, port, place.reach(), store_token));
    let server = server.transpose()?;
    let route = server.as_ref().map_or(&*host, |it| net::route_to_own(&host, it.address()));
    let mut store = store::Client::connect(route, port, store_token, timeout)?;
    let mut state = WorldState::new(place, timeout, LauncherStore::connect()?, services);
    state.store = server;
    let client = Arc::clone(&state.client);
    let keys = Keys(token.map_or(0, |token| token.derive("keys")));
    let ip = own_address(place.reach(), &host, store.local_ip())?;

    let (coordinator, mut invitation) = if place.rank == 0 {
        let drawn = Token::of(&Token::draw()?);
        let coordinator =
            Coordinator::start(ip, place.size, token.unwrap_or(drawn), timeout, state.servers())?;
        // A sandbox may forbid listing the interfaces, and most jobs do not need the list.
        let mut other_ips = net::own_addresses().unwrap_or_default();
        other_ips.truncate(if ip.is_unspecified() { MAX_OTHER_IPS } else { 0 });
        let token = token.is_none().then_some(drawn);
        let invitation = Invitation { token, other_ips, ..coordinator.invitation() };
        (Some(Arc::new(coordinator)), invitation)
    } else {
        (
            None,
            await_invitation(&mut store, &keys, place.rank, timeout)
                .map_err(|it| client.fail(it))?,
        )
    };
    let published = wire::encode(&invitation)?;
    if invitation.address.ip().is_unspecified() {
        invitation.direct_to(store.address().ip());
    }
    let token = token.or(invitation.token).ok_or_else(|| {
        error!(Environment, "rank 0 has a DEVICEMESH_TOKEN, and this rank has none")
    })?;
    // The other ranks hang up on the store now, so that rank 0 needs one open file for each and not two.
    let inviting = coordinator.clone().map(|coordinator| (coordinator, store));
    state.connect(&invitation, ip, token, backend)?;
    *state.coordinator.get_mut() = coordinator;
    // A job can do without the debug socket, so a failure to open it is ignored.
    state.debug_socket = DebugSocket::open(invitation.job, Arc::clone(&client)).ok();
    #[cfg(feature = "mpi")]
    {
        *state.mpi.get_mut() = mpi;
    }
    if let Some((coordinator, mut store)) = inviting
        && let Err(cause) = invite(&state, &coordinator, &mut store, &keys, &published)
    {
        client.fail(cause);
    }
    Ok(state)
}

/// Where this rank listens, given its address on the route to the store's `host`.
pub(crate) fn own_address(reach: Reach, host: &str, routed: IpAddr) -> Result<IpAddr> {
    match (reach, env::setting("DEVICEMESH_INTERFACE")) {
        (Reach::ThisHost, _) if routed.is_loopback() => Ok(routed),
        (Reach::ThisHost, _) => Ok(Ipv4Addr::LOCALHOST.into()),
        (Reach::AnyHost, Some(wanted)) => net::interface(&wanted, routed),
        (Reach::AnyHost, None) => Ok(reach.widen(host, routed)),
    }
}

fn await_invitation(
    store: &mut store::Client,
    keys: &Keys,
    rank: usize,
    timeout: Duration,
) -> Result<Invitation> {
    let ticket = store.add(&keys.tickets(), 1)?;
    let late = || {
        let cause = "for rank 0 to join the job with the same DEVICEMESH_TOKEN, if any";
        error!(Timeout, "rank {rank} waited {timeout:?} {cause}").blaming(0)
    };
    wire::decode(&store.get(&keys.answer(ticket), timeout)?.ok_or_else(late)?)
}

/// Answers tickets until all ranks have arrived, or the deadline passes.
fn invite(
    WorldState { timeout, store: server, .. }: &WorldState,
    coordinator: &Coordinator,
    store: &mut store::Client,
    keys: &Keys,
    invitation: &[u8],
) -> Result<()> {
    let (start, timeout, mut answered) = (Stopwatch::start(), *timeout, 0);
    loop {
        let drawn = store.add(&keys.tickets(), 0)?;
        for ticket in (answered + 1..=drawn).take_while(|_| start.elapsed() < timeout) {
            store.set(&keys.answer(ticket), invitation)?;
        }
        answered = drawn;
        // The pause grows with the wait, so polling adds at most a tenth to the wait, and little
        // traffic.
        let pause = (start.elapsed() / 10).clamp(Duration::from_micros(500), LONGEST_NAP);
        if coordinator.wait(Membership::all_arrived, pause) {
            return Ok(());
        }
        (coordinator.check().and(server.iter().try_for_each(store::Server::check)))
            .map_err(|cause| Error::system("let all ranks connect to rank 0", cause).blaming(0))?;
        if start.elapsed() > timeout {
            return Err(coordinator.absence_error(timeout));
        }
    }
}

//! How the ranks find the hub through the store.
//!
//! torchrun's store outlives a restart, so a fixed key could hold the address of a dead attempt.
//! Instead each rank draws a ticket from a counter, and rank 0 answers the tickets that have been
//! drawn. No earlier attempt can have answered a ticket that did not exist yet.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::env::{self, Placement, Rendezvous};
use super::hub::Hub;
use super::link::Link;
use super::roster::Roster;
use super::{Membership, store, wire};
use crate::error::{Result, error};

const TICKETS: &str = "devicemesh/tickets";

fn answer(ticket: i64) -> String {
    format!("devicemesh/invitation/{ticket}")
}

/// Connects this process to the job that its environment describes.
pub(super) fn from_env(timeout: Duration) -> Result<Membership> {
    let place = Placement::from_env()?;
    if place.size == 1 && !env::supervised() {
        return Ok(Membership::new(place, timeout, Link::new(0, None), None));
    }
    let Rendezvous { host, port, hosted_by_launcher } = Rendezvous::from_env()?;
    let hosting = place.rank == 0 && !hosted_by_launcher;
    // Needed only until all ranks have reached the hub.
    let _server = hosting.then(|| store::Server::bind(&host, port)).transpose()?;
    let connect = || store::Client::connect(&host, port, timeout);
    let mut store = connect()?;
    let link = Link::new(place.rank, env::supervised().then(connect).transpose()?);

    if place.rank != 0 {
        let ticket = store.add(TICKETS, 1)?;
        let invitation = store.get(&answer(ticket), timeout)?.ok_or_else(|| {
            let rank = place.rank;
            link.fail(
                error!(Timeout, "rank {rank} waited {timeout:?} for rank 0 to join the job")
                    .blaming(0),
            )
        })?;
        link.connect(wire::decode(&invitation)?, place, timeout)?;
        return Ok(Membership::new(place, timeout, link, None));
    }

    let hub = Hub::start(store.local_ip(), place.size)?;
    link.connect(hub.invitation(), place, timeout)?;
    if let Err(cause) = invite(&hub, &mut store, timeout) {
        link.fail(cause);
    }
    Ok(Membership::new(place, timeout, link, Some(Arc::new(hub))))
}

/// Answers tickets until all ranks have arrived, or the deadline passes.
fn invite(hub: &Hub, store: &mut store::Client, timeout: Duration) -> Result<()> {
    let invitation = wire::encode(&hub.invitation())?;
    let start = Instant::now();
    let mut answered = 0;
    loop {
        let drawn = store.add(TICKETS, 0)?;
        (answered + 1..=drawn).try_for_each(|ticket| store.set(&answer(ticket), &invitation))?;
        answered = drawn;
        // Polling slows as the wait grows, so it costs a tenth of the wait and little traffic.
        let pause =
            (start.elapsed() / 10).clamp(Duration::from_micros(500), Duration::from_millis(200));
        if hub.wait(Roster::all_arrived, Instant::now() + pause) {
            return Ok(());
        }
        if start.elapsed() > timeout {
            return Err(hub.no_show(timeout));
        }
    }
}

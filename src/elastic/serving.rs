//! Healing another replica: a snapshot of this rank's state, and then the summed gradients of each later step.
//!
//! A thread sends each as a [parcel](super::parcel), so training stops only for the copies.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use super::guarded::Guarded;
use super::parcel::{Packer, Parcel, Spares};
use super::session::Session;
use crate::checkpoint::State;
use crate::error::{Error, Result};
use crate::model::{Engine, Tally};
use crate::quorum::protocol::Id;
use crate::quorum::wire::{Key, ToCoordinator};

/// The most steps that wait to be sent. If a healing falls further behind, training waits for it.
pub(super) const MOST_BEHIND: usize = 8;

/// A healer that takes nothing for so many times as long as a connection may take is stuck, and holds up training no longer.
const STUCK: u32 = 5;

pub(super) struct Serving {
    pub healer: Id,
    pub key: Key,
    parcels: SyncSender<Parcel>,
    spares: Spares,
}

impl Serving {
    pub fn start(session: &Session, (healer, key): (Id, Key)) -> Result<Self> {
        let (shared, token, patience) =
            (Arc::clone(&session.shared), session.token, 2 * session.terms.deadline);
        let (parcels, queue) = mpsc::sync_channel(MOST_BEHIND);
        let serve = move || match shared.dial(key, 0, token, patience) {
            // The healer sees any failure too, and asks again.
            Ok(stream) => {
                let mut stream = Guarded::new(stream, &shared, key);
                stream.patience = STUCK * patience;
                let _ = send(stream, &queue);
            }
            Err(cause) => {
                // A healer that has died is no news.
                if let Ok(None) =
                    shared.wait(patience / 8, |known| known.has_closed(key).then_some(()))
                {
                    shared.known.lock().send(&ToCoordinator::Unreachable(key, cause.to_string()));
                }
            }
        };
        let thread = thread::Builder::new().name("devicemesh-heal".into()).spawn(serve);
        thread.map_err(|cause| Error::system("start a thread to heal a replica", cause))?;
        Ok(Self { healer, key, parcels, spares: Spares::default() })
    }
}

/// `steps` are those that the state has made, and those that the run is to make.
pub(super) fn send_snapshot(to: &[Serving], state: &State<'_>, steps: &Range<u64>) -> Result<()> {
    packer(to).map_or(Ok(()), |packer| {
        packer.pack(&(steps, state.outline()?), |read| state.read_values(read))
    })
}

pub(super) fn send_step<'a>(
    to: impl IntoIterator<Item = &'a Serving>,
    engine: &Engine,
    tally: &Tally,
) -> Result<()> {
    let Some(packer) = packer(to) else { return Ok(()) };
    engine.sharding().waits.count_as("serve", || {
        packer.pack(tally, |read| {
            tally.units.iter().try_for_each(|&unit| engine.read_sum(unit, &mut *read))
        })
    })
}

/// Waits until each of them has room for one more parcel. `None` if there are none.
fn packer<'a>(to: impl IntoIterator<Item = &'a Serving>) -> Option<Packer> {
    let mut packer = None;
    for serving in to {
        let _ = serving
            .parcels
            .send(packer.get_or_insert_with(|| Packer::new(&serving.spares)).add_parcel());
    }
    packer
}

fn send(mut stream: Guarded, queue: &Receiver<Parcel>) -> io::Result<()> {
    queue.iter().flatten().try_for_each(|chunk| stream.write_all(chunk.bytes()))
}

//! Healing another replica: a snapshot of this rank's state, and then the summed gradients of each later step.
//!
//! Each travels as a *parcel*: a message, and then its values as they lie in memory. A thread sends them, so training
//! stops only for the copies.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use memmap2::{Advice, MmapMut};
use serde::Serialize;

use super::guarded::Guarded;
use super::session::Session;
use crate::checkpoint::State;
use crate::device::View;
use crate::error::{Error, Result};
use crate::model::{Engine, Tally};
use crate::net::frame;
use crate::quorum::protocol::Id;
use crate::quorum::wire::{Key, ToCoordinator};

/// The most steps that wait to be sent. If a healing falls further behind, training waits for it.
pub(super) const MOST_BEHIND: usize = 8;

/// A healer that takes nothing for so many times as long as a connection may take is stuck, and holds up training no longer.
const STUCK: u32 = 5;

pub(super) struct Serving {
    pub healer: Id,
    pub key: Key,
    parcels: SyncSender<Arc<Parcel>>,
}

pub(super) struct Parcel {
    message: Vec<u8>,
    values: MmapMut,
}

impl Serving {
    pub fn start(
        session: &Session,
        (healer, key): (Id, Key),
        snapshot: &Arc<Parcel>,
    ) -> Result<Self> {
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
        let serving = Self { healer, key, parcels };
        serving.send(snapshot);
        Ok(serving)
    }

    pub fn send(&self, parcel: &Arc<Parcel>) {
        let _ = self.parcels.send(Arc::clone(parcel));
    }
}

fn send(mut stream: Guarded, queue: &Receiver<Arc<Parcel>>) -> io::Result<()> {
    queue.iter().try_for_each(|parcel| {
        stream.write_all(&parcel.message).and_then(|()| stream.write_all(&parcel.values))
    })
}

/// Lends some tensors in turn.
type Lend<'a> = &'a dyn Fn(&mut dyn FnMut(View<'_>) -> Result<()>) -> Result<()>;

impl Parcel {
    /// `steps` are those that the state has made, and those that the run is to make.
    pub fn snapshot(state: &State<'_>, steps: &Range<u64>) -> Result<Arc<Self>> {
        Self::new(&(steps, state.outline()?), &|read| state.read_values(read))
    }

    pub fn step(engine: &Engine, tally: &Tally) -> Result<Arc<Self>> {
        Self::new(tally, &|read| {
            tally.units.iter().try_for_each(|&unit| engine.read_sum(unit, &mut *read))
        })
    }

    fn new(head: &impl Serialize, lend: Lend<'_>) -> Result<Arc<Self>> {
        let (mut message, mut len) = (Vec::new(), 0);
        lend(&mut |tensor| {
            len += tensor.len() * size_of::<f32>();
            Ok(())
        })?;
        let values = frame::send(&mut message, head).and_then(|()| MmapMut::map_anon(len));
        let mut values = values
            .map_err(|cause| Error::system("copy this rank's state for another replica", cause))?;
        // Faults on small pages would take longer than the copy.
        let _ = values.advise(Advice::HugePage);
        let mut rest = &mut values[..];
        lend(&mut |tensor| {
            tensor.read_in_pieces(|piece| {
                let place = rest
                    .split_off_mut(..size_of_val(piece))
                    .expect("the tensors have been measured");
                place.copy_from_slice(bytemuck::cast_slice(piece));
                Ok(())
            })
        })?;
        Ok(Arc::new(Self { message, values }))
    }
}

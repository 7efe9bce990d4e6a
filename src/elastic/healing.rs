//! Being healed: reading what [serving](super::serving) sends, straight into the model and its optimizers.

use std::io::{self, Read};
use std::ops::Range;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;

use super::guarded::Guarded;
use super::session::Session;
use crate::checkpoint::{Outline, State};
use crate::device::ViewMut;
use crate::error::{Error, Result};
use crate::model::{Engine, Tally};
use crate::net::{self, frame};
use crate::quorum::wire::Key;

/// How long a rank waits for the next step, before it looks for other orders.
const NAP: Duration = Duration::from_millis(4);

pub(super) struct Healing {
    pub key: Key,
    /// `None` once the source has been lost.
    source: Option<Guarded>,
    /// How many steps it has caught up.
    pub steps: usize,
    pub is_ready: bool,
}

impl Healing {
    /// Waits for the source's rank to connect.
    pub fn accept(session: &Session, key: Key, timeout: Duration) -> Result<Self> {
        let stream = session.accept(key, 0, timeout)?.filter(|stream| {
            net::enable_probes(stream, session.terms.deadline)
                .and_then(|()| stream.set_read_timeout(Some(NAP)))
                .is_ok()
        });
        let source = stream.map(|stream| Guarded::new(stream, &session.shared, key));
        Ok(Self { key, source, steps: 0, is_ready: false })
    }

    /// Overwrites `state`. If the source is lost meanwhile, it returns `None` and leaves garbage.
    pub fn read_snapshot(
        &mut self,
        state: &mut State<'_>,
    ) -> Result<Option<(Range<u64>, Outline)>> {
        let Some((steps, outline)) = self.receive() else { return Ok(None) };
        let written = state.write_values(&outline, |tensor| self.fill(tensor));
        self.unless_lost(written.map(|()| (steps, outline)))
    }

    /// Gives the model the gradients of the next step.
    pub fn read_step(&mut self, engine: &Engine) -> Result<Option<Tally>> {
        let Some(tally) = self.receive::<Tally>() else { return Ok(None) };
        let written =
            tally.units.iter().try_for_each(|&unit| engine.write_sum(unit, |sum| self.fill(sum)));
        self.steps += 1;
        self.unless_lost(written.map(|()| tally))
    }

    /// Whether [`read_step`](Self::read_step) would find a step, or the end of the stream, within a nap.
    pub fn has_next(&self) -> bool {
        let Some(source) = &self.source else { return true };
        poll(
            &mut [PollFd::new(&source.stream, PollFlags::IN)],
            Timespec::try_from(NAP).ok().as_ref(),
        )
        .is_ok_and(|ready| ready > 0)
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        self.read(|source| frame::receive(source)).ok()
    }

    fn fill(&mut self, tensor: ViewMut<'_>) -> Result<()> {
        tensor.fill_in_pieces(|piece| {
            self.read(|source| source.read_exact(bytemuck::cast_slice_mut(piece)))
        })
    }

    fn read<T>(&mut self, read: impl FnOnce(&mut Guarded) -> io::Result<T>) -> Result<T> {
        self.source.as_mut().map_or(Err(io::ErrorKind::NotConnected.into()), read).map_err(
            |cause| {
                self.source = None;
                Error::system("read from the replica that heals this one", cause)
            },
        )
    }

    fn unless_lost<T>(&self, result: Result<T>) -> Result<Option<T>> {
        if self.source.is_some() { result.map(Some) } else { Ok(None) }
    }
}

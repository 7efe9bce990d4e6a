//! The start of every save and load, and what a model keeps from one to the next.

use parking_lot::{Mutex, MutexGuard};

use super::background::Background;
use super::base::BaseChecksums;
use super::claim::Claims;
use super::peers::Peers;
use crate::error::{Result, error};
use crate::model::DataParallel;
use crate::world::Turn;

#[derive(Default)]
pub(super) struct Kept {
    pub background: Background,
    pub claims: Claims,
    pub base: BaseChecksums,
}

/// The right to save or load a model. All its ranks have it at once.
pub(super) struct Access<'a> {
    pub peers: Peers,
    _turn: Option<Turn>,
    pub kept: MutexGuard<'a, Kept>,
}

impl<'a> Access<'a> {
    /// Waits for a save in the background. Fails the job unless all ranks have come for this `purpose`, after the
    /// same steps.
    pub fn new(model: &'a dyn DataParallel, purpose: &str) -> Result<Self> {
        let (engine, peers) = (model.engine(), Peers::of(model.engine().sharding()));
        let kept = engine.attachment::<Mutex<Kept>>().try_lock_for(peers.world.timeout());
        let mut kept = kept.ok_or_else(|| {
            error!(Timeout, "the model is being saved or loaded in another thread")
        })?;
        kept.background.finish();
        Ok(Self { _turn: engine.take_turn(purpose)?, peers, kept })
    }
}

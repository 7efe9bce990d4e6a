//! Letting threads save or load several models at once, although those models share their groups.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use super::active_call::SUSPICIOUS;
use super::deadlock::WatchedGroup;
use crate::error::Result;
use crate::world::{Turn, World};

/// The turns of one model.
pub(crate) struct Turns {
    world: World,
    ranks: Vec<usize>,
    model: u32,
    models: Arc<LiveModels>,
    /// To the search for deadlocks, each turn is a collective of this group, made by the thread that built the model.
    watched: Arc<WatchedGroup>,
    taken: AtomicU64,
}

#[derive(Default)]
struct LiveModels(AtomicUsize);

impl Turns {
    pub fn new(world: &World, ranks: &[usize], model: u32) -> Result<Self> {
        let models = world.resource(|| Ok(LiveModels::default()))?;
        models.0.fetch_add(1, Ordering::Relaxed);
        let watched = WatchedGroup::new(world, &format!("turns of model {model}"), ranks);
        Ok(Self {
            world: world.clone(),
            ranks: ranks.into(),
            model,
            models,
            watched,
            taken: 0.into(),
        })
    }

    /// Waits for the model's turn, and begins it with `first_calls`. A model of one rank makes no collective, and
    /// needs no turn. One thread at a time may call this.
    pub fn take(&self, first_calls: impl FnOnce() -> Result<()>) -> Result<Option<Turn>> {
        if self.ranks.len() == 1 {
            return first_calls().map(|()| None);
        }
        let number = self.taken.fetch_add(1, Ordering::Relaxed) + 1;
        self.watched.begin_collective(number);
        let purpose = format!("save or load model {}", self.model);
        let turn = Turn::request(self.world.client(), &self.ranks, self.model, purpose);
        // A rank's only model can get in no other's way. Its collectives then go first, because they find at
        // once, on a GPU too, that another rank has gone on training.
        if self.models.0.load(Ordering::Relaxed) == 1 {
            first_calls().and_then(|()| self.wait(&turn, number))?;
        } else {
            self.wait(&turn, number).and_then(|()| first_calls())?;
        }
        Ok(Some(turn))
    }

    fn wait(&self, turn: &Turn, number: u64) -> Result<()> {
        let mut blocked = None;
        turn.wait(self.world.timeout(), SUSPICIOUS, || {
            // Other threads may well take their turns in any order.
            if self.watched.is_called_by_this_thread() {
                let call = format!("a save or a load of model {}", self.model);
                blocked
                    .get_or_insert_with(|| self.watched.block_in_collective(number, call))
                    .report();
            }
        })
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        self.models.0.fetch_sub(1, Ordering::Relaxed);
    }
}

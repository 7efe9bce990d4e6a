//! Tokenising a stream on all cores, in bounded memory.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

use crate::error::{Error, Result};

/// What a round takes for each thread.
const ROUND_BYTES: usize = 256 << 10;
/// What an item counts for, however small it is.
const LEAST_BYTES: usize = 256;

/// Gives each item and what `work` makes of it to `finish`, in order. Items are taken in rounds, by their `size`.
pub(super) fn map_in_order<Item: Sync, Made: Send>(
    mut items: impl Iterator<Item = Item>,
    size: impl Fn(&Item) -> usize,
    work: impl Fn(&Item) -> Made + Sync,
    mut finish: impl FnMut(&Item, Made) -> Result<()>,
) -> Result<()> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    loop {
        let (mut round, mut bytes) = (Vec::new(), 0);
        while bytes < threads * ROUND_BYTES
            && let Some(item) = items.next()
        {
            bytes += size(&item).max(LEAST_BYTES);
            round.push(item);
        }
        let next = AtomicUsize::new(0);
        let take_items = || {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            Vec::from_iter(indices.map_while(|index| Some((index, work(round.get(index)?)))))
        };
        let mut made = thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, take_items);
            let helpers = (1..threads.min(round.len())).map(spawn).collect::<Result<Vec<_>, _>>();
            let mut made = take_items();
            for helper in helpers.map_err(|cause| Error::system("start a thread", cause))? {
                made.extend(helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
            }
            Ok::<_, Error>(made)
        })?;
        made.sort_unstable_by_key(|(index, _)| *index);
        made.into_iter().try_for_each(|(index, made)| finish(&round[index], made))?;
        if bytes < threads * ROUND_BYTES {
            return Ok(());
        }
    }
}

//! The collectives of this process that belong to a unit or a bucket, as `tracing` spans record them.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Condvar, Mutex};

use devicemesh::Result;
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

use crate::common::TIMEOUT;

#[derive(Clone, Debug)]
pub struct Collective {
    id: Id,
    pub fields: BTreeMap<&'static str, String>,
    finished: bool,
    /// How many of the same unit were unfinished when this began.
    pub overtook: usize,
}

static SEEN: Mutex<Vec<Collective>> = Mutex::new(Vec::new());
static CHANGED: Condvar = Condvar::new();

struct Recorder;

impl Layer<Registry> for Recorder {
    fn on_new_span(&self, span: &Attributes<'_>, id: &Id, _: Context<'_, Registry>) {
        let mut fields = BTreeMap::new();
        span.record(&mut |field: &Field, value: &dyn Debug| {
            fields.insert(field.name(), format!("{value:?}").replace('"', ""));
        });
        if span.metadata().name() == "collective" && !fields["unit"].is_empty() {
            let mut seen = SEEN.lock().unwrap();
            let overtook =
                seen.iter().filter(|c| !c.finished && c.fields["unit"] == fields["unit"]).count();
            seen.push(Collective { id: id.clone(), fields, finished: false, overtook });
        }
    }

    fn on_close(&self, id: Id, _: Context<'_, Registry>) {
        SEEN.lock().unwrap().iter_mut().filter(|c| c.id == id).for_each(|c| c.finished = true);
        CHANGED.notify_all();
    }
}

pub fn start_recording() {
    tracing::subscriber::set_global_default(Registry::default().with(Recorder)).unwrap();
}

/// In the order in which they began.
pub fn seen() -> Vec<Collective> {
    SEEN.lock().unwrap().clone()
}

fn is(collective: &Collective, kind: &str, unit: &str) -> bool {
    collective.fields["kind"] == kind && collective.fields["unit"] == unit
}

pub fn count(kind: &str, unit: &str) -> usize {
    seen().iter().filter(|collective| is(collective, kind, unit)).count()
}

/// Blocks this rank's computation until so many such collectives have finished.
pub fn hold_until(times: usize, kind: &str, unit: &str) -> Result<()> {
    let open = |seen: &mut Vec<Collective>| {
        seen.iter().filter(|c| c.finished && is(c, kind, unit)).count() < times
    };
    let (seen, wait) = CHANGED.wait_timeout_while(SEEN.lock().unwrap(), TIMEOUT, open).unwrap();
    assert!(!wait.timed_out(), "{kind} of {unit} did not overlap: {seen:?}");
    Ok(())
}

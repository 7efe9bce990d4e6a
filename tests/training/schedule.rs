//! What is communicated, and when, as the `tracing` spans record it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Condvar, Mutex};

use devicemesh::hsdp::AfterForward;
use devicemesh::model::{GradientSync, Init, UnitId, Units};
use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Result};
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

use crate::common::{Outcome, TIMEOUT, device, on_processes};
use crate::support::descend;

/// Of each unit, which 4 shards divide evenly.
const BYTES: usize = 4 * 40_000;

#[derive(Clone, Debug)]
struct Collective {
    id: Id,
    fields: BTreeMap<&'static str, String>,
    finished: bool,
    /// How many of the same unit were unfinished when this began.
    overtook: usize,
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

fn is(collective: &Collective, kind: &str, unit: &str) -> bool {
    collective.fields["kind"] == kind && collective.fields["unit"] == unit
}

fn count(kind: &str, unit: &str) -> usize {
    SEEN.lock().unwrap().iter().filter(|collective| is(collective, kind, unit)).count()
}

/// Blocks this rank's computation until so many such collectives have finished.
fn hold_until(times: usize, kind: &str, unit: &str) -> Result<()> {
    let open = |seen: &mut Vec<Collective>| {
        seen.iter().filter(|c| c.finished && is(c, kind, unit)).count() < times
    };
    let (seen, wait) = CHANGED.wait_timeout_while(SEEN.lock().unwrap(), TIMEOUT, open).unwrap();
    assert!(!wait.timed_out(), "{kind} of {unit} did not overlap: {seen:?}");
    Ok(())
}

/// Runs `main` on a recorded 2x4 mesh, with a model of units `a`, `b` and `c`.
fn recorded(config: HsdpConfig, main: impl FnOnce(&Hsdp, [UnitId; 3]) -> Outcome) -> Result<()> {
    on_processes(8, |_| {
        tracing::subscriber::set_global_default(Registry::default().with(Recorder))?;
        let mut units = Units::new();
        let ids = ["a", "b", "c"].map(|name| {
            let unit = units.add_unit(name);
            units.add_param(unit, name, [BYTES / 4], Init::Constant(0.0));
            unit
        });
        let mesh = DeviceMesh::new(device(), [2, 4], ["replicate", "shard"])?;
        main(&Hsdp::new(&mesh, units, config)?, ids)
    })
}

fn forward_and_backward(model: &Hsdp, units: &[UnitId]) -> Result<()> {
    units.iter().try_for_each(|unit| model.forward(unit, |_| Ok(())))?;
    units.iter().rev().try_for_each(|unit| model.backward(unit, |_, _| Ok(())))
}

#[test]
fn a_gradient_is_reduce_scattered_and_then_its_slice_is_all_reduced() -> Result<()> {
    recorded(HsdpConfig::default(), |model, units| {
        forward_and_backward(model, &units)?;
        descend(model)?;
        for unit in ["a", "b", "c"] {
            let mut seen = SEEN.lock().unwrap().clone();
            seen.retain(|c| c.fields["unit"] == unit && c.fields["kind"] != "all_gather");
            let told = seen
                .iter()
                .map(|c| ["kind", "group", "bytes"].map(|key| &*c.fields[key]).join(" "));
            let expected = [
                format!("reduce_scatter shard {BYTES}"),
                format!("all_reduce replicate {}", BYTES / 4),
            ];
            assert_eq!(Vec::from_iter(told), expected);
            assert_eq!(seen[1].overtook, 0);
        }
        Ok(())
    })
}

#[test]
fn communication_finishes_while_a_closure_holds_the_computation() -> Result<()> {
    recorded(HsdpConfig::default(), |model, [a, b, c]| {
        model.forward(a, |_| hold_until(1, "all_gather", "b"))?;
        assert_eq!(count("all_gather", "c"), 0);
        model.forward(b, |_| hold_until(1, "all_gather", "c"))?;
        model.forward(c, |_| Ok(()))?;
        model.backward(c, |_, _| hold_until(2, "all_gather", "b"))?;
        model.backward(b, |_, _| {
            hold_until(2, "all_gather", "a").and(hold_until(1, "all_reduce", "c"))
        })?;
        model.backward(a, |_, _| hold_until(1, "all_reduce", "b"))?;
        Ok(descend(model)?)
    })
}

#[test]
fn kept_units_are_gathered_once_a_step() -> Result<()> {
    // The last unit of forward is still whole for the first of backward in any case.
    for (after, expected) in [(AfterForward::Reshard, [2, 2, 1]), (AfterForward::Keep, [1, 1, 1])] {
        recorded(HsdpConfig::default().after_forward(after), |model, units| {
            forward_and_backward(model, &units)?;
            descend(model)?;
            assert_eq!(["a", "b", "c"].map(|unit| count("all_gather", unit)), expected);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn each_level_of_accumulation_spares_its_collectives() -> Result<()> {
    use GradientSync::{Full, None, WithinShard};
    for (sync, expected) in [(Full, [3, 3]), (WithinShard, [3, 1]), (None, [1, 1])] {
        recorded(HsdpConfig::default(), |model, [a, b, _]| {
            model.set_gradient_sync(sync);
            // `a` is tied: used twice, and reduced once.
            (0..3).try_for_each(|_| forward_and_backward(model, &[a, b, a]))?;
            descend(model)?;
            for unit in ["a", "b"] {
                assert_eq!(
                    ["reduce_scatter", "all_reduce"].map(|kind| count(kind, unit)),
                    expected
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}

//! The signals that stop or suspend a job, which become events for as long as it runs.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::{env, fs, io};

use once_cell::sync::Lazy;
use parking_lot::Mutex;
use rustix::process::{Signal, getpid};
use signal_hook::flag::{register_conditional_default, register_conditional_shutdown};
use signal_hook::iterator::{Handle, Signals};

use super::end::signal_name;
use super::event::Event;
use super::stop::Stop;
use super::threads::spawn_source;
use crate::{Error, Result};

/// The variable in which torchrun, and our launcher, tell ranks which signals they pass on.
pub(super) const SIGNALS_TO_HANDLE: &str = "TORCHELASTIC_SIGNALS_TO_HANDLE";

/// The signals that torchrun handles by default.
pub(super) const USUAL: [Signal; 4] = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT];
/// The others that schedulers warn with.
const FURTHER: [Signal; 5] = [Signal::USR1, Signal::USR2, Signal::XCPU, Signal::ALARM, Signal::URG];

/// The signal that has a name such as `SIGUSR1`, if it can stop a job.
pub(super) fn by_name(name: &str) -> Result<Signal, String> {
    let all = [&USUAL[..], &FURTHER].concat();
    let found = all.iter().find(|signal| signal_name(signal.as_raw()) == name.trim());
    found.copied().ok_or_else(|| format!("{name:?} is none of {}", names(&all)))
}

pub(super) fn names(signals: &[Signal]) -> String {
    Vec::from_iter(signals.iter().map(|signal| signal_name(signal.as_raw()))).join(",")
}

/// Whether ranks that watch for pre-emption save on this signal. Ctrl-C is meant to end them now.
pub(super) fn means_preemption(signal: Signal) -> bool {
    signal != Signal::INT
}

/// The signals on which this rank should save.
pub(crate) fn preemption_signals() -> Vec<Signal> {
    let passed_on = env::var(SIGNALS_TO_HANDLE).unwrap_or_default();
    let others = passed_on.split(',').flat_map(by_name).filter(|&signal| signal != Signal::TERM);
    others.filter(|&signal| means_preemption(signal)).chain([Signal::TERM]).collect()
}

/// Takes SIGHUP out of `signals` under `nohup`, where a job is meant to outlive its terminal.
pub(super) fn spare_hangup(signals: &mut Vec<Signal>) {
    signals.retain(|&signal| signal != Signal::HUP || !INHERITED.ignores(signal));
}

/// Has `signals` end this process while no trap is set. That matters to the first process of a
/// container, for which the kernel ignores a signal that has no handler.
pub(super) fn prepare(signals: &[Signal]) -> Result<()> {
    count_traps(signals, 0)
}

/// Stops this process, as Ctrl-Z would have, and returns when it is continued.
pub(super) fn suspend() {
    let _ = signal_hook::low_level::raise(Signal::STOP.as_raw());
}

/// Catches the signals until it is dropped.
pub(super) struct SignalTrap {
    handle: Handle,
    signals: Vec<Signal>,
}

impl SignalTrap {
    pub fn set(stopping: &[Signal], events: Sender<Event>) -> Result<Self> {
        let mut signals = stopping.to_vec();
        signals.extend(INHERITED.has_default_action(Signal::TSTP).then_some(Signal::TSTP));
        let mut caught = Signals::new(signals.iter().map(|it| it.as_raw())).map_err(refused)?;
        count_traps(&signals, 1)?;
        let trap = Self { handle: caught.handle(), signals };
        spawn_source("signals", move || {
            for signal in caught.forever().filter_map(Signal::from_named_raw) {
                let _ = events.send(match signal {
                    Signal::TSTP => Event::Suspend,
                    _ => Event::Stop(Stop::Signal(signal, None)),
                });
            }
        })?;
        Ok(trap)
    }
}

impl Drop for SignalTrap {
    fn drop(&mut self) {
        // The handlers are there already, so this cannot fail.
        let _ = count_traps(&self.signals, -1);
        self.handle.close();
    }
}

/// signal-hook never removes a handler, which would leave a program deaf to Ctrl-C after its first
/// job. So while no trap is set, this handler does what the default action would have done.
struct Fallback {
    traps: isize,
    active: Arc<AtomicBool>,
}

impl Fallback {
    fn install(signal: Signal) -> io::Result<Self> {
        let (active, raw) = (Arc::new(AtomicBool::new(false)), signal.as_raw());
        let ends_process = !matches!(signal, Signal::TSTP | Signal::URG);
        if INHERITED.has_default_action(signal) {
            if ends_process && getpid().is_init() {
                register_conditional_shutdown(raw, 128 + raw, Arc::clone(&active))?;
            } else {
                register_conditional_default(raw, Arc::clone(&active))?;
            }
        }
        Ok(Self { traps: 0, active })
    }
}

fn count_traps(signals: &[Signal], change: isize) -> Result<()> {
    static FALLBACKS: Lazy<Mutex<BTreeMap<i32, Fallback>>> = Lazy::new(Mutex::default);
    let mut fallbacks = FALLBACKS.lock();
    for &signal in signals {
        let fallback = match fallbacks.entry(signal.as_raw()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Fallback::install(signal).map_err(refused)?),
        };
        fallback.traps += change;
        fallback.active.store(fallback.traps == 0, Ordering::SeqCst);
    }
    Ok(())
}

fn refused(cause: io::Error) -> Error {
    Error::system("catch signals", cause)
}

/// What this process did with each signal before its first job.
static INHERITED: Lazy<Dispositions> =
    Lazy::new(|| Dispositions(fs::read_to_string("/proc/self/status").unwrap_or_default()));

/// The text of `/proc/self/status`.
struct Dispositions(String);

impl Dispositions {
    fn ignores(&self, signal: Signal) -> bool {
        self.in_mask("SigIgn:", signal)
    }

    fn has_default_action(&self, signal: Signal) -> bool {
        !self.ignores(signal) && !self.in_mask("SigCgt:", signal)
    }

    fn in_mask(&self, field: &str, signal: Signal) -> bool {
        (self.0.lines().find_map(|line| line.strip_prefix(field)))
            .and_then(|hex| u128::from_str_radix(hex.trim(), 16).ok())
            .is_some_and(|mask| mask & (1 << (signal.as_raw() - 1)) != 0)
    }
}

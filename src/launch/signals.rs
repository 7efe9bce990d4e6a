//! Turns Ctrl-C, SIGTERM and SIGHUP into events, for as long as a job runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::{fs, io};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::{Handle, Signals};

use super::event::Event;
use super::stop::Stop;
use super::threads::spawn_source;
use crate::{Error, Result};

/// Catches the signals until it is dropped.
pub(super) struct SignalTrap {
    handle: Handle,
    handlers: &'static Handlers,
}

impl SignalTrap {
    pub fn set(events: Sender<Event>) -> Result<Self> {
        static HANDLERS: OnceCell<Handlers> = OnceCell::new();
        let refused = |cause| Error::system("catch signals", cause);
        let handlers = HANDLERS.get_or_try_init(Handlers::install).map_err(refused)?;
        let mut signals = Signals::new(&handlers.signals).map_err(refused)?;
        handlers.count_traps(1);
        let trap = Self { handle: signals.handle(), handlers };
        spawn_source("signals", move || {
            for signal in signals.forever().filter_map(Signal::from_named_raw) {
                let _ = events.send(Event::Stop(Stop::Signal(signal, None)));
            }
        })?;
        Ok(trap)
    }
}

impl Drop for SignalTrap {
    fn drop(&mut self) {
        self.handlers.count_traps(-1);
        self.handle.close();
    }
}

/// signal-hook never removes a handler, which would leave a program deaf to Ctrl-C after its first
/// job. So while no trap is set, the handlers do what the default action would have done.
struct Handlers {
    signals: Vec<i32>,
    traps: Mutex<isize>,
    idle: Arc<AtomicBool>,
}

impl Handlers {
    fn install() -> io::Result<Self> {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored = |signal| in_mask(&status, "SigIgn:", signal);
        let handled = |signal| in_mask(&status, "SigCgt:", signal);

        let mut signals = vec![SIGINT, SIGTERM];
        // A job under `nohup` is meant to outlive its terminal.
        signals.extend((!ignored(SIGHUP)).then_some(SIGHUP));
        let idle = Arc::new(AtomicBool::new(true));
        for &signal in signals.iter().filter(|&&signal| !ignored(signal) && !handled(signal)) {
            signal_hook::flag::register_conditional_default(signal, Arc::clone(&idle))?;
        }
        Ok(Self { signals, traps: Mutex::new(0), idle })
    }

    fn count_traps(&self, change: isize) {
        let mut traps = self.traps.lock();
        *traps += change;
        self.idle.store(*traps == 0, Ordering::SeqCst);
    }
}

fn in_mask(proc_status: &str, field: &str, signal: i32) -> bool {
    (proc_status.lines().find_map(|line| line.strip_prefix(field)))
        .and_then(|hex| u128::from_str_radix(hex.trim(), 16).ok())
        .is_some_and(|mask| mask & (1 << (signal - 1)) != 0)
}

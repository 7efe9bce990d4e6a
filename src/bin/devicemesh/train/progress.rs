//! Showing how far the tokenising of files has come.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use devicemesh::launch;
use devicemesh::train::Progress;

/// A status line on a terminal, and elsewhere a line now and then. Quick work shows nothing.
pub struct Tokenising {
    on_terminal: bool,
    last_shown: Instant,
}

impl Tokenising {
    pub fn new() -> Self {
        Self { on_terminal: launch::stderr_is_terminal(), last_shown: Instant::now() }
    }

    pub fn show(&mut self, Progress { path, done, .. }: Progress<'_>) {
        let (pause, end) = match self.on_terminal {
            true => (Duration::from_millis(200), "\x1b[K\r"),
            false => (Duration::from_secs(10), "\n"),
        };
        if self.last_shown.elapsed() >= pause {
            self.last_shown = Instant::now();
            let state = done.map_or("waiting for another process".into(), |done| {
                format!("{:.0}%", 100.0 * done)
            });
            let _ = io::stderr().write_all(format!("tokenising {path:?}: {state}{end}").as_bytes());
        }
    }
}

impl Drop for Tokenising {
    fn drop(&mut self) {
        if self.on_terminal {
            let _ = io::stderr().write_all(b"\x1b[K\r");
        }
    }
}

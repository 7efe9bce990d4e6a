//! The lines that tell who has left a run, why, and who has come back.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{fmt, thread};

use parking_lot::Mutex;

use crate::error::{Error, Result};

/// How many lines a rank gets when it joins, and keeps for `devicemesh doctor`.
const RECENT: usize = 8;

pub(super) struct News {
    pub recent: VecDeque<String>,
    /// The lines that the ranks have yet to be sent.
    pub unsent: Vec<String>,
    hook: Box<dyn Fn(&str) + Send>,
}

impl News {
    pub fn new(hook: impl Fn(&str) + Send + 'static) -> Self {
        Self { recent: VecDeque::new(), unsent: Vec::new(), hook: Box::new(hook) }
    }

    pub fn tell(&mut self, line: fmt::Arguments<'_>) {
        let line = line.to_string();
        tracing::info!("{line}");
        (self.hook)(&line);
        self.unsent.push(line.clone());
        remember(&mut self.recent, line);
    }
}

pub(crate) fn remember(recent: &mut VecDeque<String>, line: String) {
    recent.push_back(line);
    recent.drain(..recent.len().saturating_sub(RECENT));
}

/// Calls the program's hook on a thread of its own, so that a reader of stderr who pauses holds up no run.
pub(crate) struct Herald {
    lines: Option<Sender<String>>,
    has_ended: Mutex<Receiver<()>>,
}

impl Herald {
    pub fn start(hook: impl Fn(&str) + Send + 'static) -> Result<Self> {
        let ((lines, queue), (running, has_ended)) = (mpsc::channel::<String>(), mpsc::channel());
        let thread = thread::Builder::new().name("devicemesh-news".into()).spawn(move || {
            queue.iter().for_each(|line| hook(&line));
            drop(running);
        });
        thread.map_err(|cause| Error::system("start a thread for the run's news", cause))?;
        Ok(Self { lines: Some(lines), has_ended: Mutex::new(has_ended) })
    }

    pub fn tell(&self, line: &str) {
        self.lines.iter().for_each(|lines| _ = lines.send(line.into()));
    }
}

/// The last lines get a second.
impl Drop for Herald {
    fn drop(&mut self) {
        self.lines = None;
        let _ = self.has_ended.get_mut().recv_timeout(Duration::from_secs(1));
    }
}

//! The lines that tell who has left a run, why, and who has come back.

use std::collections::VecDeque;
use std::fmt;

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

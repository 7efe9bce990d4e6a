//! The launcher's threads, each of which blocks on one source of events.

use std::thread;

use crate::{Error, Result};

pub(super) fn spawn_source(name: &str, source: impl FnOnce() + Send + 'static) -> Result<()> {
    match thread::Builder::new().name(name.into()).spawn(source) {
        Ok(_detached) => Ok(()),
        Err(cause) => Err(Error::system(format_args!("start the launcher's {name} thread"), cause)),
    }
}

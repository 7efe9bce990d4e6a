//! What a rank tells our own launcher, through that launcher's store.

use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;

use super::client::Client;
use crate::error::{Error, Result};
use crate::net::Token;
use crate::world::env::{self, Launcher, SUPERVISED};
use crate::world::wire;

/// The key under which ranks leave the first cause of the job's failure.
pub(crate) const FIRST_CAUSE: &str = "devicemesh/first-cause";

/// The key that ranks set if they need time to save after SIGTERM.
pub(crate) const SAVES_ON_SIGTERM: &str = "devicemesh/saves-on-sigterm";

/// What a rank leaves for the launcher to read at the end, and that does not fail the job.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Notice {
    /// The run was pre-empted, and the ranks end with a status that says so.
    Unfinished,
    Warning,
    /// This replica has made steps of an elastic run.
    TookPart,
    /// It has come to that run's end.
    Finished,
    /// The run has ended badly, so starting this replica again would not help.
    RunFailed,
}

impl Notice {
    pub fn key(self) -> &'static str {
        match self {
            Self::Unfinished => "devicemesh/unfinished",
            Self::Warning => "devicemesh/warning",
            Self::TookPart => "devicemesh/took-part",
            Self::Finished => "devicemesh/finished",
            Self::RunFailed => "devicemesh/run-failed",
        }
    }

    /// Leaves a notice that needs no words.
    pub fn mark(self) {
        self.leave(&Error::other(self.key()));
    }

    /// Returns whether a launcher of ours has it. That keeps the first notice of each kind.
    pub fn leave(self, text: &Error) -> bool {
        let Ok(Some(store)) = LauncherStore::connect() else { return false };
        wire::encode(text).and_then(|it| store.0.lock().compare_set(self.key(), b"", &it)).is_ok()
    }
}

pub(crate) struct LauncherStore(Mutex<Client>);

impl LauncherStore {
    /// `None` unless our launcher started this process. Its store is up before any rank is.
    pub fn connect() -> Result<Option<Self>> {
        let address = env::setting(SUPERVISED).and_then(|text| text.parse::<SocketAddr>().ok());
        let (Some(address), Some(Launcher::Ours)) = (address, Launcher::find()) else {
            return Ok(None);
        };
        let (host, token) = (address.ip().to_string(), env::token().as_deref().map(Token::of));
        let client = Client::connect(&host, address.port(), token, Duration::ZERO)?;
        Ok(Some(Self(Mutex::new(client))))
    }

    /// The launcher keeps only the first cause that any of its ranks reports.
    pub fn report_cause(&self, cause: &Error) -> Result<()> {
        self.0.lock().compare_set(FIRST_CAUSE, b"", &wire::encode(cause)?).map(drop)
    }

    /// Asks the launcher to allow time for a save after SIGTERM.
    pub fn expect_preemption(&self) -> Result<()> {
        self.0.lock().set(SAVES_ON_SIGTERM, b"yes")
    }
}

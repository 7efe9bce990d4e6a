//! A failed job's first cause. It has two sources: the ranks report why the job failed, and the
//! kernel tells how each process ended.

use std::collections::HashMap;
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::end::End;
use super::event::Event;
use super::threads::spawn_source;
use crate::error::error;
use crate::net::Token;
use crate::world::store::{Client, FIRST_CAUSE, LauncherStore, Notice, Server};
use crate::{Error, Result};

/// The first sign that a job has failed.
#[derive(Clone)]
pub(super) enum FirstSign {
    Reported(Error),
    /// A process ended badly while no rank had reported anything.
    Ended {
        rank: usize,
        end: End,
        /// The host's name, in a job on several hosts.
        host: Option<String>,
    },
}

impl FirstSign {
    pub fn reported(store: &Server) -> Option<Self> {
        report(store).map(Self::Reported)
    }

    /// The error for the user. `ends` has an entry for each rank that the launcher did not end
    /// itself.
    pub fn explain(self, store: &Server, ends: &HashMap<usize, End>) -> Error {
        let report = match self {
            Self::Reported(report) => report,
            // A later report about any other rank is a consequence, not the cause.
            Self::Ended { rank, end, host } => match report(store) {
                Some(late) if late.rank() == Some(rank) => late,
                _ => {
                    let host = host.map_or(String::new(), |host| format!(" (host {host})"));
                    return error!(RankFailed, "rank {rank}{host} {end}").blaming(rank);
                }
            },
        };
        match report.rank().and_then(|culprit| Some((culprit, *ends.get(&culprit)?))) {
            // An error from `main` gives 1 and a panic 101, which add nothing to a report.
            None | Some((_, End::Status(1 | 101))) => report,
            Some((culprit, end)) => {
                let name = format!("rank {culprit} ");
                let who = if report.to_string().starts_with(&name) { "it " } else { &name };
                Error::new(report.kind(), format_args!("{report}; {who}{end}")).blaming(culprit)
            }
        }
    }
}

pub(super) fn report(store: &Server) -> Option<Error> {
    postcard::from_bytes(&store.get(FIRST_CAUSE)?).ok()
}

pub(super) fn notice(store: &Server, notice: Notice) -> Option<Error> {
    postcard::from_bytes(&store.get(notice.key())?).ok()
}

/// Sends an event when a rank first reports a failure, since a failed job may be stuck with no rank
/// ending.
pub(super) fn watch(store: &Server, token: Option<Token>, events: Sender<Event>) -> Result<()> {
    let address = store.address();
    let mut client =
        Client::connect(&address.ip().to_string(), address.port(), token, Duration::ZERO)?;
    spawn_source("reports", move || {
        // This wait ends with the store at the latest.
        if client.get(FIRST_CAUSE, Duration::MAX).is_ok() {
            let _ = events.send(Event::Reported);
        }
    })
}

/// Reports the error of a rank that could not join its job. `None` if no launcher of ours heard it.
pub(super) fn tell_launcher(error: &Error) -> Option<()> {
    LauncherStore::connect().ok()??.report_cause(error).ok()
}

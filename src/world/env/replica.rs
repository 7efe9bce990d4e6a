//! The variables that make a job one replica of an elastic run.

use std::time::Duration;

use super::inherited::own_variable;
use super::variables::number;
use crate::error::{Result, error};

/// The `HOST:PORT` of the run's coordinator.
pub(crate) const COORDINATOR: &str = "DEVICEMESH_COORDINATOR";
/// The replica's number in messages and traces.
pub(crate) const REPLICA: &str = "DEVICEMESH_REPLICA";

/// Set by our launcher for a replica that it starts again after that has made steps.
pub(crate) const REJOINS: &str = "DEVICEMESH_REJOINS";

pub(crate) fn coordinator_address() -> Option<String> {
    own_variable(COORDINATOR).filter(|address| !address.is_empty())
}

pub(crate) fn replica_number() -> Result<u16> {
    Ok(number(REPLICA, 0..=u16::MAX.into())?.unwrap_or(0) as u16)
}

/// How long a replica may be silent before the others go on without it.
pub(crate) fn replica_timeout() -> Result<Duration> {
    const NAME: &str = "DEVICEMESH_REPLICA_TIMEOUT";
    const SHORTEST: Duration = Duration::from_millis(500);

    match super::seconds(NAME)?.unwrap_or(Duration::from_secs(3)) {
        timeout if timeout >= SHORTEST => Ok(timeout),
        timeout => {
            Err(error!(Environment, "{NAME} is {timeout:?}, but it must be at least {SHORTEST:?}"))
        }
    }
}

/// An IPv6 address is in brackets.
pub(crate) fn host_and_port(address: &str) -> Result<(String, u16)> {
    let parts = address.trim().rsplit_once(':').filter(|(host, _)| !host.is_empty());
    let parts = parts
        .and_then(|(host, port)| Some((host.trim_matches(['[', ']']).into(), port.parse().ok()?)));
    parts.ok_or_else(|| {
        error!(Environment, "the coordinator's address is {address:?}, but it must be HOST:PORT")
    })
}

//! Choosing the address to listen on.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;
use std::{fs, io};

use rustix::io::Errno;

use super::connect::{is_served, resolve_within};
use crate::error::{Error, Result, error};

/// Who must be able to connect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    ThisHost,
    AnyHost,
}

impl Reach {
    /// The address to listen on, for peers that connect to the name `host`, which resolves to `ip`
    /// here. Debian maps a host's own name to loopback. Then only the peers know by which address
    /// they reach this host, so it listens on all.
    pub fn widen(self, host: &str, ip: IpAddr) -> IpAddr {
        let means_loopback =
            host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
        if self == Self::ThisHost || means_loopback || !ip.is_loopback() {
            return ip;
        }
        everywhere(ip.is_ipv6())
    }
}

/// Whether a socket for IPv6 takes IPv4 too.
fn ipv6_takes_both() -> bool {
    fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|it| it == b"0\n")
}

/// The address that stands for all of this host's, in both families where it can.
fn everywhere(needs_ipv6: bool) -> IpAddr {
    if needs_ipv6 || ipv6_takes_both() {
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        Ipv4Addr::UNSPECIFIED.into()
    }
}

/// IPv4 comes first, so that listeners and callers try them in the same order.
pub(super) fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::from_iter((host, port).to_socket_addrs()?);
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}

fn unknown(host: &str, cause: io::Error) -> Error {
    Error::system(format_args!("resolve the host {host:?}"), cause)
}

/// What a job on one host uses in place of `host`: `host` itself if that is loopback, and otherwise
/// 127.0.0.1.
pub fn on_loopback(host: &str) -> &str {
    let stays = resolve(host, 0).is_ok_and(|all| all.iter().all(|one| one.ip().is_loopback()));
    if stays { host } else { "127.0.0.1" }
}

/// Listens for peers that connect to `host`, which is taken to mean this host. Port 0 picks a free one.
///
/// Other hosts may reach this one by a name that does not resolve here yet, or by an address that it
/// does not have, as behind NAT or a Kubernetes service. It then listens on all addresses, as torchrun
/// does, and reaches itself by [`route_to_own`]. A loopback address never leads to that.
pub fn listen(host: &str, port: u16, reach: Reach) -> Result<TcpListener> {
    let addresses = match resolve(host, port) {
        Err(cause) if reach == Reach::ThisHost => return Err(unknown(host, cause)),
        resolved => resolved.unwrap_or_default(),
    };
    let own = addresses.iter().map(|address| reach.widen(host, address.ip()));
    if let Some(listener) = bind(host, own, port)? {
        return Ok(listener);
    }
    if port != 0 && addresses.iter().copied().any(is_served) {
        return Err(error!(
            Environment,
            "{host} is another host, where a job listens on port {port} already; hosts other than the \
             first need their --node-rank or RANK"
        ));
    }
    let all = everywhere(addresses.first().is_some_and(SocketAddr::is_ipv6));
    let is_loopback = addresses.iter().any(|address| address.ip().is_loopback());
    let listener = bind(host, (reach == Reach::AnyHost && !is_loopback).then_some(all), port)?;
    let listener = listener.ok_or_else(|| cannot_listen(host, port, Errno::ADDRNOTAVAIL.into()))?;
    tracing::info!(host, port, "listening on all addresses, as the name has none of this host's");
    Ok(listener)
}

/// Listens if `host` has an address of this host, and the port is free. So of all who call this, one
/// comes to listen. The name may take `timeout` to resolve.
pub fn listen_if_own(host: &str, port: u16, timeout: Duration) -> Result<Option<TcpListener>> {
    let addresses = resolve_within(host, port, timeout).map_err(|cause| {
        error!(Timeout, "cannot resolve the host {host:?} within {timeout:?}: {cause}")
    })?;
    let own = addresses.iter().map(|address| Reach::AnyHost.widen(host, address.ip()));
    Ok(bind(host, own, port).unwrap_or_default())
}

/// Listens on the first of `ips` that this host has.
fn bind(
    host: &str,
    ips: impl IntoIterator<Item = IpAddr>,
    port: u16,
) -> Result<Option<TcpListener>> {
    for ip in ips {
        let cause = match TcpListener::bind((ip, port)) {
            Ok(listener) => return Ok(Some(listener)),
            Err(cause) => cause,
        };
        match Errno::from_io_error(&cause) {
            Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT) => {}
            // Moving on to the next address would leave our clients talking to the port's owner.
            Some(Errno::ADDRINUSE) => {
                return Err(error!(
                    System,
                    "port {port} on {host} is already in use; end the job that holds it, or choose \
                     another with --master-port, --rdzv-endpoint or MASTER_PORT"
                ));
            }
            _ => return Err(cannot_listen(host, port, cause)),
        }
    }
    Ok(None)
}

fn cannot_listen(host: &str, port: u16, cause: io::Error) -> Error {
    Error::system(format_args!("listen on {host} port {port}"), cause)
}

/// What to dial in place of `host`, to reach this process's own listener at `address`.
pub fn route_to_own(host: &str, address: SocketAddr) -> &str {
    match address.ip() {
        ip if !ip.is_unspecified() => host,
        ip if ip.is_ipv6() && !ipv6_takes_both() => "::1",
        _ => "127.0.0.1",
    }
}

/// The addresses by which other hosts might reach this one, with IPv4 first.
pub fn own_addresses() -> Result<Vec<IpAddr>> {
    let mut all = Vec::from_iter(interfaces()?.iter().map(if_addrs::Interface::ip));
    all.retain(|ip| !ip.is_loopback());
    all.sort_by_key(IpAddr::is_ipv6);
    Ok(all)
}

fn interfaces() -> Result<Vec<if_addrs::Interface>> {
    let mut all = if_addrs::get_if_addrs()
        .map_err(|cause| Error::system("list the network interfaces", cause))?;
    // A link-local IPv6 address means nothing without a scope, which differs between hosts.
    all.retain(|one| !(one.ip().is_ipv6() && one.is_link_local()));
    Ok(all)
}

/// The address of the interface that has this name or address, in the family of `like` if it has one.
pub fn interface(wanted: &str, like: IpAddr) -> Result<IpAddr> {
    let all = interfaces()?;
    let named = all.iter().filter(|one| one.name == wanted || wanted.parse() == Ok(one.ip()));
    named.map(|one| one.ip()).min_by_key(|ip| ip.is_ipv6() != like.is_ipv6()).ok_or_else(|| {
        let known = Vec::from_iter(all.iter().map(|one| format!("{} ({})", one.name, one.ip())));
        error!(
            Environment,
            "DEVICEMESH_INTERFACE is {wanted:?}, but this host has {}",
            known.join(", ")
        )
    })
}

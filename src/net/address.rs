//! Choosing the address to listen on, and connecting to a host.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use crate::error::{Error, Result, error};

/// How long one address may take to accept.
const ACCEPT: Duration = Duration::from_secs(4);
const MAX_BACKOFF: Duration = Duration::from_millis(100);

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
        // Where this is 0, a socket for IPv6 takes IPv4 too.
        let takes_both = fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|it| it == b"0\n");
        if takes_both || ip.is_ipv6() {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        }
    }
}

/// IPv4 comes first, so that listeners and callers try them in the same order.
fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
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

/// Port 0 picks a free one.
pub fn listen(host: &str, port: u16, reach: Reach) -> Result<TcpListener> {
    let mut refusal = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for address in resolve(host, port).map_err(|cause| unknown(host, cause))? {
        match TcpListener::bind((reach.widen(host, address.ip()), port)) {
            Ok(listener) => return Ok(listener),
            // Moving on to the next address would leave our clients talking to the port's owner.
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                return Err(error!(
                    System,
                    "port {port} on {host} is already in use; end the job that holds it, or choose \
                     another with --master-port, --rdzv-endpoint or MASTER_PORT"
                ));
            }
            Err(cause) => refusal = cause,
        }
    }
    Err(error!(
        System,
        "cannot listen on {host} port {port}: {refusal}; the job's first host needs an address of its \
         own and a port that it may use, and other hosts need their --node-rank or RANK"
    ))
}

/// Connects, and keeps trying for `timeout`. The other host may start later, and its name may
/// resolve only then.
pub fn dial(host: &str, port: u16, timeout: Duration) -> io::Result<TcpStream> {
    let (start, mut backoff) = (Instant::now(), Duration::from_millis(1));
    let once = |address: SocketAddr| {
        let left = timeout.saturating_sub(start.elapsed());
        let stream = TcpStream::connect_timeout(&address, left.clamp(MAX_BACKOFF, ACCEPT))?;
        // Redialling a local port where nobody listens yet can pick that very port as the source,
        // and TCP then connects the socket to itself.
        if stream.local_addr()? == address {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(stream)
    };
    loop {
        let dialled = resolve(host, port).and_then(|addresses| {
            let none = Err(io::ErrorKind::AddrNotAvailable.into());
            addresses.into_iter().fold(none, |so_far, address| so_far.or_else(|_| once(address)))
        });
        match timeout.checked_sub(start.elapsed()) {
            Some(left) if dialled.is_err() => thread::sleep(backoff.min(left)),
            _ => return dialled,
        }
        backoff = MAX_BACKOFF.min(backoff * 2);
    }
}

/// The address of the interface that has this name or address, in the family of `like` if it has one.
pub fn interface(wanted: &str, like: IpAddr) -> Result<IpAddr> {
    let mut all = if_addrs::get_if_addrs()
        .map_err(|cause| Error::system("list the network interfaces", cause))?;
    // A link-local IPv6 address means nothing without a scope, which differs between hosts.
    all.retain(|one| !(one.ip().is_ipv6() && one.is_link_local()));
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

//! How `devicemesh doctor` asks a running job where its ranks are.
//!
//! Each rank listens on an abstract Unix socket, which leaves no file and which `/proc` lists. The
//! kernel says which user connects, so no token is needed.

use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;
use std::thread;

use rustix::net::{Shutdown, shutdown, sockopt};
use rustix::process::geteuid;

use super::client::CoordinatorClient;

/// A socket's name is this prefix, the user, the job and the process, with slashes between.
const PREFIX: &str = "devicemesh";

pub(super) struct DebugSocket(Arc<UnixListener>);

impl DebugSocket {
    pub fn open(job: u64, client: Arc<CoordinatorClient>) -> io::Result<Self> {
        let name = format!("{PREFIX}/{}/{job:016x}/{}", geteuid().as_raw(), std::process::id());
        let listener = Arc::new(UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?);
        let debug_socket = Self(Arc::clone(&listener));
        thread::Builder::new().name("devicemesh-debug".into()).spawn(move || {
            for mut caller in listener.incoming().map_while(Result::ok) {
                let user = sockopt::socket_peercred(&caller).map(|caller| caller.uid);
                if user.is_ok_and(|user| user == geteuid() || user.is_root()) {
                    let _ = caller.write_all(client.request_stall_report().as_bytes());
                }
            }
        })?;
        Ok(debug_socket)
    }
}

impl Drop for DebugSocket {
    fn drop(&mut self) {
        // Wakes the thread that is blocked in `accept`.
        let _ = shutdown(&self.0, Shutdown::Both);
    }
}

/// For each of this user's jobs on this host, the process ids of its ranks here, each with the name
/// of its debug socket.
pub(crate) fn running_jobs() -> io::Result<Vec<Vec<(u32, String)>>> {
    use std::collections::{BTreeMap, BTreeSet};

    let (mut jobs, me) = (BTreeMap::<_, BTreeSet<_>>::new(), geteuid());
    let sockets = std::fs::read("/proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    for name in sockets.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1)) {
        if let [PREFIX, user, job, pid] = Vec::from_iter(name.split('/'))[..]
            && let Ok(pid) = pid.parse()
            && (me.is_root() || user.parse() == Ok(me.as_raw()))
        {
            jobs.entry(job).or_default().insert((pid, name.to_owned()));
        }
    }
    Ok(jobs.into_values().map(Vec::from_iter).collect())
}

pub(crate) fn call(name: &str) -> io::Result<String> {
    use std::io::Read;

    let rank =
        std::os::unix::net::UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    rank.set_read_timeout(Some(super::client::STALL_REPORT_TIME))?;
    io::read_to_string(rank.take(1 << 20))
}

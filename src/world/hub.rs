//! The server in rank 0 to which every rank keeps one connection.
//!
//! A store cannot tell that a client has died, and a closed connection can. So ranks use the store
//! only to find the hub, which then spreads the first cause of a failure and arranges meetings.

use std::io::{self, BufReader};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::rand::{GetRandomFlags, getrandom};

use super::roster::Roster;
use super::wire::{self, Hello, Invitation, MAX_HELLO, MAX_MESSAGE};
use crate::error::{Error, Ranks, Result, error};

/// How long a connection may take to say hello, or to accept a message.
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Hub {
    shared: Arc<Shared>,
    invitation: Invitation,
}

struct Shared {
    listener: TcpListener,
    token: [u8; 16],
    roster: Mutex<Roster>,
    changed: Condvar,
}

impl Hub {
    pub fn start(ip: IpAddr, size: usize) -> Result<Self> {
        Self::listen(ip, size)
            .map_err(|cause| Error::system(format!("listen for ranks on {ip}"), cause))
    }

    fn listen(ip: IpAddr, size: usize) -> io::Result<Self> {
        let mut token = [0; 16];
        getrandom(&mut token, GetRandomFlags::empty())?;
        let listener = TcpListener::bind((ip, 0))?;
        let invitation = Invitation { address: listener.local_addr()?, token };
        let roster = Mutex::new(Roster::new(size));
        let shared = Arc::new(Shared { listener, token, roster, changed: Condvar::new() });
        let acceptor = Arc::clone(&shared);
        thread::Builder::new().name("devicemesh-hub".into()).spawn(move || acceptor.accept())?;
        Ok(Self { shared, invitation })
    }

    pub fn invitation(&self) -> Invitation {
        self.invitation
    }

    /// The error for ranks that have not arrived in time.
    pub fn no_show(&self, waited: Duration) -> Error {
        let absent = self.shared.roster.lock().absent();
        let cause =
            error!(Timeout, "rank 0 waited {waited:?} for {} to join the job", Ranks(&absent));
        cause.blaming(absent.first().copied().unwrap_or(0))
    }

    /// Waits until `done` holds or the job has failed. Returns false if the deadline comes first.
    pub fn wait(&self, done: fn(&Roster) -> bool, deadline: Instant) -> bool {
        let mut roster = self.shared.roster.lock();
        let open = |roster: &mut Roster| !done(roster) && !roster.has_failed();
        !self.shared.changed.wait_while_until(&mut roster, open, deadline).timed_out()
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        // Wakes the thread that is blocked in `accept`.
        let _ = rustix::net::shutdown(&self.shared.listener, rustix::net::Shutdown::Both);
        self.shared.roster.lock().disconnect_all();
    }
}

impl Shared {
    fn accept(self: Arc<Self>) {
        while let Ok((stream, _)) = self.listener.accept() {
            let shared = Arc::clone(&self);
            // With no thread to be had the connection closes, and its rank reports that.
            let _ = thread::Builder::new()
                .name("devicemesh-hub".into())
                .spawn(move || shared.serve(stream));
        }
    }

    fn serve(&self, stream: TcpStream) -> io::Result<()> {
        let stream = Arc::new(stream);
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut reader = BufReader::new(&*stream);
        let hello: Hello = wire::receive(&mut reader, MAX_HELLO)?;
        stream.set_read_timeout(None)?;
        if hello.token == self.token
            && self.update(|roster| roster.admit(&hello, Arc::clone(&stream)))
        {
            while let Ok(message) = wire::receive(&mut reader, MAX_MESSAGE) {
                self.update(|roster| roster.hear(hello.rank, message));
            }
            self.update(|roster| roster.lose(hello.rank));
        }
        Ok(())
    }

    fn update<T>(&self, change: impl FnOnce(&mut Roster) -> T) -> T {
        let result = change(&mut self.roster.lock());
        self.changed.notify_all();
        result
    }
}

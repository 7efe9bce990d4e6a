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

use super::host::Whereabouts;
use super::roster::{Inquiry, Roster};
use super::timeline::TraceFile;
use super::wire::{Hello, Invitation};
use crate::error::{Error, Ranks, Result, error};
use crate::net::{self, Door, Token, frame};

/// How long a connection may take to accept a message.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long ranks have to answer a roll call.
pub(super) const ROLL_CALL: Duration = Duration::from_secs(1);

pub(super) struct Hub {
    shared: Arc<Shared>,
    door: Door,
    job: u64,
}

struct Shared {
    roster: Mutex<Roster>,
    changed: Condvar,
    /// Held during a roll call.
    floor: Mutex<()>,
    timeout: Duration,
}

impl Hub {
    pub fn start(ip: IpAddr, size: usize, token: Token, timeout: Duration) -> Result<Self> {
        let roster = Mutex::new(Roster::new(size));
        let shared =
            Arc::new(Shared { roster, changed: Condvar::new(), floor: Mutex::new(()), timeout });
        let server = Arc::clone(&shared);
        // With no thread to be had the connection closes, and its rank reports that.
        let admit = move |stream, _| server.spawn(|shared| _ = shared.serve(stream));
        let door = (TcpListener::bind((ip, 0)).and_then(|it| Door::open(it, Some(token), admit)))
            .map_err(|cause| Error::system(format!("listen for ranks on {ip}"), cause))?;
        Ok(Self { shared, door, job: token.derive(&Token::draw()?) as u64 })
    }

    pub fn invitation(&self) -> Invitation {
        let first_rank = Whereabouts::here();
        Invitation { address: self.door.address(), token: None, job: self.job, first_rank }
    }

    pub fn keep_trace(&self, file: TraceFile) {
        self.shared.roster.lock().trace = Some(file);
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
        self.shared.roster.lock().disconnect_all();
    }
}

impl Shared {
    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let shared = Arc::clone(self);
        let _ = thread::Builder::new().name("devicemesh-hub".into()).spawn(move || work(&shared));
    }

    fn serve(self: &Arc<Self>, stream: TcpStream) -> io::Result<()> {
        let stream = Arc::new(stream);
        stream.set_write_timeout(Some(PATIENCE))?;
        net::keep_watch(&stream, self.timeout)?;
        let mut reader = BufReader::new(&*stream);
        let hello: Hello = frame::receive(&mut reader)?;
        let rank = hello.rank;
        if !self.update(|roster| roster.admit(hello, Arc::clone(&stream))) {
            return Ok(());
        }
        let end = loop {
            match frame::receive(&mut reader).map(|said| self.update(|it| it.hear(rank, said))) {
                // This thread must stay free for its own rank's answer.
                Ok(Some(inquiry)) => self.spawn(move |shared| shared.inquire(rank, inquiry)),
                Ok(None) => {}
                Err(end) => break end,
            }
        };
        self.update(|roster| roster.lose(rank, &end));
        Ok(())
    }

    fn inquire(&self, rank: usize, inquiry: Inquiry) {
        let (_floor, mut roster) = (self.floor.lock(), self.roster.lock());
        roster.call_roll();
        self.changed.wait_while_for(&mut roster, |roster| !roster.all_answered(), ROLL_CALL);
        roster.conclude(rank, inquiry);
        self.changed.notify_all();
    }

    fn update<T>(&self, change: impl FnOnce(&mut Roster) -> T) -> T {
        let result = change(&mut self.roster.lock());
        self.changed.notify_all();
        result
    }
}

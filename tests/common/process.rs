//! Processes that run beside a test.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::net::{self, AddressFamily, SocketType, sockopt};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::command::Ended;

/// A process whose output can be read at any time, and which a failing test does not leave behind.
pub struct Background {
    child: Child,
    output: [NamedTempFile; 2],
}

impl Background {
    pub fn start(command: &mut Command) -> Self {
        let output = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let [stdout, stderr] = output.each_ref().map(|file| file.reopen().unwrap());
        Self { child: command.stdout(stdout).stderr(stderr).spawn().unwrap(), output }
    }

    pub fn so_far(&self) -> Ended {
        let [stdout, stderr] = self.output.each_ref().map(|file| fs::read_to_string(file).unwrap());
        Ended { status: None, stdout, stderr }
    }

    /// Waits until it has printed `words` so many times.
    #[track_caller]
    pub fn await_words(&self, words: &str, times: usize) {
        let all = |Ended { stdout, stderr, .. }| stdout + &stderr;
        let said = within_a_minute(|| all(self.so_far()).matches(words).count() >= times);
        assert!(said, "{words:?} did not come {times} times: {:?}", self.so_far());
    }

    pub fn children(&self) -> Vec<Pid> {
        let id = self.child.id();
        let list = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
        list.split_whitespace().flat_map(|pid| Pid::from_raw(pid.parse().unwrap())).collect()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn finish(mut self) -> Ended {
        assert!(within_a_minute(|| self.has_ended()), "it hangs: {:?}", self.so_far());
        Ended { status: self.child.wait().unwrap().code(), ..self.so_far() }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn within_a_minute(mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > Duration::from_secs(60) {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    assert!(within_a_minute(holds), "gave up waiting until {what}");
}

#[track_caller]
pub fn assert_gone(pids: &str, count: usize) {
    assert_eq!(pids.split_whitespace().count(), count, "{pids}");
    for pid in pids.split_whitespace() {
        let stat = || fs::read_to_string(format!("/proc/{pid}/stat"));
        eventually("no process is left", || stat().map_or(true, |stat| stat.contains(") Z ")));
    }
}

/// This test once more, in a process that has `part` for its [`part`].
pub fn this_test_as(part: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env("DEVICEMESH_TEST_PART", part);
    command
}

/// What this process is to do, if [`this_test_as`] has started it.
pub fn part() -> Option<String> {
    env::var("DEVICEMESH_TEST_PART").ok()
}

/// Whether this test must be skipped, which it may not be if `DEVICEMESH_TEST_NAMESPACES` is set.
pub fn lacks_user_namespaces() -> bool {
    let trial = || Command::new("unshare").args(["-Urm", "true"]).status();
    if super::is_a_rank() || trial().is_ok_and(|status| status.success()) {
        return false;
    }
    assert!(env::var_os("DEVICEMESH_TEST_NAMESPACES").is_none(), "cannot make namespaces");
    // The test runner would hide `eprintln!`.
    let _ = writeln!(io::stderr(), "skipped {:?}: no user namespaces", thread::current().name());
    true
}

/// A port that a job can listen on, and that the system gives to nobody else meanwhile.
pub fn reserve_port() -> (OwnedFd, u16) {
    let flags = net::SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let port = SocketAddr::try_from(net::getsockname(&socket).unwrap()).unwrap().port();
    (socket, port)
}

//! The namespaces of `scripts/hosts`, and running things on them.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::{env, fs, thread};

use crate::cluster::BINARY;
use crate::common::TIMEOUT;
use crate::common::command::{Ended, run};
use crate::common::process::Background;

pub struct Hosts {
    keeper: Child,
    pub switch: String,
    hosts: Vec<String>,
}

pub fn name(host: usize) -> char {
    char::from(b'a' + host as u8)
}

impl Hosts {
    /// `None` where namespaces cannot be made, unless `DEVICEMESH_TEST_NAMESPACES` says that they can.
    pub fn new(count: usize) -> Option<Self> {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/hosts"));
        let script = script.arg(count.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut keeper, mut line) = (script.spawn().unwrap(), String::new());
        BufReader::new(keeper.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let mut pids = line.split_whitespace().map(String::from);
        let hosts = Self { keeper, switch: pids.next().unwrap_or_default(), hosts: pids.collect() };
        if hosts.hosts.len() == count {
            return Some(hosts);
        }
        assert!(env::var_os("DEVICEMESH_TEST_NAMESPACES").is_none(), "cannot make namespaces");
        // The test runner would hide `eprintln!`.
        let test = thread::current().name().unwrap_or("a trial").to_owned();
        let _ = writeln!(io::stderr(), "skipped {test}: network namespaces cannot be made here");
        None
    }

    /// It becomes the program that its arguments name.
    pub fn on(&self, host: usize) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.hosts[host], "--net", "--uts", "--mount"]);
        if !rustix::process::geteuid().is_root() {
            command.args(["--user", "--preserve-credentials"]);
        }
        command.arg(format!("--wd={}", env::current_dir().unwrap().display())).arg("--");
        command.env("DEVICEMESH_TIMEOUT", TIMEOUT.as_secs().to_string());
        command
    }

    /// Starts `devicemesh run` on each host, under the usual limit on open files. The launchers get the
    /// variables of `program`.
    pub fn launch(&self, flags: &str, program: &Command) -> Vec<Background> {
        let nodes = self.hosts.len();
        let start = |node| {
            let flags = format!("--nnodes {nodes} --node-rank {node} --master-addr a {flags}");
            let mut command = self.on(node);
            command
                .args(["prlimit", "--nofile=1024", BINARY, "run"])
                .args(flags.split_whitespace());
            Background::start(followed_by(&mut command, program))
        };
        (0..nodes).map(start).collect()
    }

    /// Starts a rank on each of `hosts`, with no launcher.
    pub fn by_hand(&self, hosts: &[usize], program: &Command) -> Vec<Background> {
        let start = |(rank, &host): (usize, _)| {
            let mut command = self.on(host);
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", hosts.len().to_string());
            command.env("MASTER_ADDR", "a").env("MASTER_PORT", "29500");
            Background::start(followed_by(&mut command, program))
        };
        hosts.iter().enumerate().map(start).collect()
    }

    /// The bytes that a host has sent from an interface.
    pub fn sent(&self, host: usize, interface: &str) -> f64 {
        let table = fs::read_to_string(format!("/proc/{}/net/dev", self.hosts[host])).unwrap();
        let row = table.split_once(&format!("{interface}:")).unwrap().1;
        row.split_whitespace().nth(8).unwrap().parse().unwrap()
    }

    /// The addresses on which a host listens.
    pub fn listeners(&self, host: usize) -> Vec<String> {
        let ended =
            run(self.on(host).args(["ss", "--no-header", "--tcp", "--listening", "--numeric"]));
        ended.lines().iter().map(|row| row.split_whitespace().nth(3).unwrap().into()).collect()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.keeper.wait();
    }
}

pub fn followed_by<'a>(command: &'a mut Command, program: &Command) -> &'a mut Command {
    let variables = program.get_envs().filter_map(|(name, value)| Some((name, value?)));
    command.envs(variables).arg(program.get_program()).args(program.get_args())
}

pub fn command(words: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
    let mut words = words.into_iter();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// The output of all, which must succeed.
#[track_caller]
pub fn succeed(processes: Vec<Background>) -> Ended {
    let ends = Vec::from_iter(processes.into_iter().map(Background::finish));
    assert!(ends.iter().all(|end| end.status == Some(0)), "{ends:#?}");
    let (stdout, stderr) = ends.into_iter().map(|end| (end.stdout, end.stderr)).collect();
    Ended { status: Some(0), stdout, stderr }
}

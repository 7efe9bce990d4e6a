//! The limits of this process. The kernel reports most of them by an error that does not say which.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::cgroup;

/// An error of the system in words, with the limits that may be behind it.
pub fn explain(cause: &io::Error) -> String {
    let limits = match Errno::from_io_error(cause) {
        Some(Errno::MFILE) => vec![ulimit(Resource::Nofile, 0, "open files", 'n')],
        Some(Errno::NFILE) => vec![Some("the host's open files (`sysctl fs.file-max`)".into())],
        Some(Errno::FBIG) => vec![ulimit(Resource::Fsize, 10, "KiB in a file", 'f')],
        Some(Errno::NOMEM) => Vec::from_iter(address_space()),
        // This is how a new thread or process is refused, even if it is its stack that has no room.
        Some(Errno::AGAIN) => {
            let tasks = ulimit(Resource::Nproc, 0, "processes and threads of this user", 'u');
            Vec::from_iter([tasks, cgroup::task_limit()].into_iter().chain(address_space()))
        }
        _ => Vec::new(),
    };
    match &Vec::from_iter(limits.into_iter().flatten())[..] {
        [] => cause.to_string(),
        [limit] => format!("{cause}; raise the limit of {limit}"),
        limits => format!("{cause}; raise the limit of {}", limits.join(", or that of ")),
    }
}

/// Whether this process, or its host, has run out of something. No peer is at fault then.
pub fn is_exhaustion(cause: &io::Error) -> bool {
    matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}

/// The most bytes that a file may have, even one in memory. The kernel kills a process that asks for more.
pub fn largest_file() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Fails for a size above [`largest_file`].
pub fn expect_file_size(len: u64) -> io::Result<()> {
    if len > largest_file() { Err(Errno::FBIG.into()) } else { Ok(()) }
}

/// As `File::set_len`, but a size above [`largest_file`] is an error.
pub fn set_len(file: &File, len: u64) -> io::Result<()> {
    expect_file_size(len).and_then(|()| file.set_len(len))
}

/// A limit that is set, in units of 2 to the power of `shift`.
fn ulimit(resource: Resource, shift: u32, what: &str, flag: char) -> Option<String> {
    Some(format!("{} {what} (`ulimit -{flag}`)", getrlimit(resource).current? >> shift))
}

fn address_space() -> [Option<String>; 3] {
    [
        ulimit(Resource::As, 10, "KiB of address space", 'v'),
        ulimit(Resource::Data, 10, "KiB of data", 'd'),
        mappings_if_all_used(),
    ]
}

fn mappings_if_all_used() -> Option<String> {
    let limit: usize =
        fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()?;
    let maps = BufReader::new(File::open("/proc/self/maps").ok()?);
    (maps.split(b'\n').map_while(Result::ok).count() >= limit)
        .then(|| format!("{limit} memory mappings (`sysctl vm.max_map_count`)"))
}

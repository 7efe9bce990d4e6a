//! The limits of this process's cgroup, in either version. Containers and Slurm set them.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";

/// The cgroups that allow this process less memory than the host has.
pub struct MemoryLimits {
    folders: Vec<PathBuf>,
    /// The host's swap, in bytes.
    swap: u64,
}

impl MemoryLimits {
    /// `memory` and `swap` are the host's, in bytes.
    pub fn find(memory: u64, swap: u64) -> Self {
        Self::among(own_folders("memory"), memory, swap)
    }

    fn among(mut folders: Vec<PathBuf>, memory: u64, swap: u64) -> Self {
        folders.retain(|folder| memory_limit(folder, swap).is_some_and(|it| it.0 < memory + swap));
        Self { folders, swap }
    }

    /// The lowest of the limits, in bytes.
    pub fn lowest(&self) -> Option<u64> {
        self.folders.iter().filter_map(|folder| Some(memory_limit(folder, self.swap)?.0)).min()
    }

    /// Why so many more `bytes` do not fit, if they do not. The kernel would not refuse them, but kill
    /// a process. Cached files do not count, since it drops those first.
    pub fn refusal(&self, bytes: u64) -> Option<String> {
        self.folders.iter().find_map(|folder| {
            let ((limit, file), held) = (memory_limit(folder, self.swap)?, held(folder)?);
            (held + bytes > limit).then(|| {
                format!(
                    "the processes of its cgroup hold {} MiB, and may hold {} MiB ({}); raise the memory \
                     limit of the container or the job",
                    held >> 20,
                    limit >> 20,
                    file.display()
                )
            })
        })
    }
}

/// The lowest limit on processes and threads, in words.
pub(super) fn task_limit() -> Option<String> {
    let files = own_folders("pids").into_iter().map(|folder| folder.join("pids.max"));
    let (limit, file) = files.filter_map(|file| Some((number(&file)?, file))).min()?;
    Some(format!("{limit} processes and threads in the cgroup ({})", file.display()))
}

fn own_folders(controller: &str) -> Vec<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    folders(Path::new(ROOT), &membership, controller)
}

/// The folders of a process's cgroup and of those above it, given its `/proc/PID/cgroup`. A container
/// may see its own cgroup as the root, and the other folders then do not exist.
fn folders(root: &Path, membership: &str, controller: &str) -> Vec<PathBuf> {
    let of_line = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let is_version_2 = controllers.is_empty();
        (is_version_2 || controllers.split(',').any(|it| it == controller)).then(|| {
            Vec::from_iter(Path::new(path).ancestors().map(|it| root.join(controllers).join(it)))
        })
    };
    membership.lines().filter_map(of_line).flatten().collect()
}

/// The bytes that a cgroup may have in memory and in `swap` together, and the file that limits the first.
fn memory_limit(folder: &Path, swap: u64) -> Option<(u64, PathBuf)> {
    let read = |name| number(&folder.join(name));
    if let Some(memory) = read("memory.max") {
        let swap = swap.min(read("memory.swap.max").unwrap_or(u64::MAX));
        return Some((memory.saturating_add(swap), folder.join("memory.max")));
    }
    let both = read("memory.limit_in_bytes")?.saturating_add(swap);
    let both = both.min(read("memory.memsw.limit_in_bytes").unwrap_or(u64::MAX));
    Some((both, folder.join("memory.limit_in_bytes")))
}

/// The bytes of private and shared memory that a cgroup and those below it hold.
fn held(folder: &Path) -> Option<u64> {
    let statistics = fs::read_to_string(folder.join("memory.stat")).ok()?;
    let value = |name: &str| {
        let mut rows = statistics.lines().filter_map(|row| row.split_once(' '));
        rows.find(|row| row.0 == name)?.1.parse::<u64>().ok()
    };
    // In version 1, only the totals count the cgroups below.
    let total = |name| value(&format!("total_{name}")).or(value(name));
    Some(total("active_anon")? + total("inactive_anon")?)
}

/// `None` for a file that is missing or says `max`.
fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// The refusal of so many MiB, on a host with 1 GiB of memory and 50 MiB of swap.
    fn refusal(membership: &str, files: &[(&str, String)], mib: u64) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        let folders = folders(root.path(), membership, "memory");
        MemoryLimits::among(folders, 1024 * MIB, 50 * MIB).refusal(mib * MIB)
    }

    #[test]
    fn the_limit_of_a_cgroup_above_counts_with_its_swap_and_without_cached_files() {
        let held = format!("active_anon {0}\ninactive_anon {0}\nfile {1}\n", 15 * MIB, 60 * MIB);
        let files = [
            ("job/step/memory.max", "max\n".into()),
            ("job/memory.max", format!("{}\n", 100 * MIB)),
            ("job/memory.swap.max", format!("{}\n", 10 * MIB)),
            ("job/memory.stat", held),
        ];
        assert_eq!(refusal("0::/job/step\n", &files, 80), None);
        let why = refusal("0::/job/step\n", &files, 81).unwrap();
        assert!(why.contains("hold 30 MiB, and may hold 110 MiB"), "{why}");
        assert!(why.contains("/job/memory.max"), "{why}");
        assert_eq!(refusal("0::/other\n", &files, 81), None);
    }

    #[test]
    fn a_container_of_version_1_finds_its_limit_at_the_root() {
        let membership = "5:cpu,cpuacct:/other\n4:memory:/docker/7f3a\n0::/\n";
        let held = format!("active_anon 0\ntotal_active_anon {0}\ntotal_inactive_anon {0}\n", MIB);
        let files = [
            ("memory/memory.limit_in_bytes", format!("{}\n", 100 * MIB)),
            ("memory/memory.stat", held),
        ];
        assert_eq!(refusal(membership, &files, 148), None);
        let why = refusal(membership, &files, 149).unwrap();
        assert!(why.contains("hold 2 MiB, and may hold 150 MiB"), "{why}");
    }
}

//! A folder that appears whole or not at all, and the removal of such folders.
//!
//! Nothing is removed that a list does not name: a checkpoint's manifest, or the list that a staging
//! folder gets before any other file.

use std::any::Any;
use std::cell::Cell;
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::claim::Guard;
use super::files::{self, attempt, stays_inside};
use super::manifest::{self, Manifest};
use crate::error::{Error, Result, error};
use crate::os::process::Process;

/// The suffix of a staging folder. Saves remove such folders, so it is one that nobody would give their own.
pub(super) const PARTIAL: &str = ".being-written";
/// The suffix of a folder that is being removed.
pub(super) const OLD: &str = ".being-removed";
pub(super) const LIST: &str = "being-written.json";

/// It is removed when it is dropped, unless all its files have been written.
pub(super) struct Staging {
    target: PathBuf,
    folder: PathBuf,
    list: String,
    is_finished: Cell<bool>,
    _lock: Box<dyn Any>,
    pub guard: Option<Guard>,
}

pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    OsString::from_iter([path.as_os_str(), suffix.as_ref()]).into()
}

pub(super) struct Lock(File, Process);

impl Drop for Lock {
    fn drop(&mut self) {
        // A forked child shares the lock. So closing the file would not release it, and the child must not.
        if self.1.is_current() {
            let _ = self.0.unlock();
        }
    }
}

/// Makes a folder if need be, and keeps other jobs from saving in it for as long as the result lives.
pub(super) fn lock(folder: &Path) -> Result<Lock> {
    lock_by(folder, File::try_lock)
}

/// As [`lock`], but lets in others who call this.
pub(super) fn lock_with_others(folder: &Path) -> Result<Lock> {
    lock_by(folder, File::try_lock_shared)
}

fn lock_by(folder: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> Result<Lock> {
    files::create_folders(folder)?;
    let lock = attempt("open", folder, File::open(folder))?;
    match try_lock(&lock) {
        Err(TryLockError::WouldBlock) => Err(busy(folder)),
        // Some network file systems have no locks.
        _ => Ok(Lock(lock, Process::current())),
    }
}

pub(super) fn busy(folder: &Path) -> Error {
    error!(Invalid, "another job or mesh is saving in {folder:?}; give each its own folder")
}

impl Staging {
    /// `names` are all files that it will get. The `lock` keeps others away.
    pub fn begin(target: PathBuf, names: &[&str], lock: impl Any) -> Result<Self> {
        let folder = with_suffix(&target, PARTIAL);
        attempt("make the folder", &folder, fs::create_dir_all(&folder))?;
        let list = serde_json::json!(names).to_string();
        let staging = Self {
            target,
            folder,
            list,
            is_finished: false.into(),
            _lock: Box::new(lock),
            guard: None,
        };
        files::create(&staging.folder.join(LIST), staging.list.as_bytes())?;
        files::sync_folder(&staging.folder).map(|()| staging)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// All its files have been synced.
    pub fn publish(&self) -> Result<()> {
        let folder = &self.folder;
        self.guard.iter().try_for_each(|guard| guard())?;
        self.is_finished.set(true);
        let rename = || attempt("rename", folder, fs::rename(folder, &self.target));
        files::sync_folder(folder).and_then(|()| rename()).map_err(|cause| {
            // With no list, no later save takes it for a leftover.
            let _ = remove_file(&folder.join(LIST));
            cause.reworded(format_args!("{cause}; its files are complete, and stay there"))
        })?;
        self.target.parent().map_or(Ok(()), files::sync_folder)?;
        remove_file(&self.target.join(LIST))
    }

    /// Finds out whether it could be published, and removes it.
    pub fn discard_by_renaming(self) -> Result<()> {
        let old = with_suffix(&self.target, OLD);
        attempt("rename", &self.folder, fs::rename(&self.folder, &old)).map_err(|cause| {
            cause.reworded(format_args!(
                "{cause}; saving needs a file system that can rename folders"
            ))
        })?;
        remove(&old)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !self.is_finished.get() {
            let _ = remove(&self.folder);
            // In a job that has failed, another rank may have begun a file meanwhile. The next save removes that.
            if self.folder.exists() {
                let _ = files::create(&self.folder.join(LIST), self.list.as_bytes());
            }
        }
    }
}

/// Whether a staging folder has files and no list of them, as after a save that could not be published.
pub(super) fn has_finished_files(folder: &Path) -> bool {
    !folder.join(LIST).exists()
        && fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some())
}

/// Removes what we wrote in a folder, and the folder too unless it holds anything else.
pub(super) fn remove(folder: &Path) -> Result<()> {
    clear(folder)?;
    let _ = fs::remove_dir(folder);
    Ok(())
}

/// Removes the files that a folder's list or manifest names, except for attached files that have been edited.
pub(super) fn clear(folder: &Path) -> Result<()> {
    let listed = files::read_text(&folder.join(LIST))
        .ok()
        .and_then(|text| serde_json::from_str::<Vec<String>>(&text).ok());
    let mut names = listed.unwrap_or_default();
    if let Ok((manifest, _)) = Manifest::read(folder) {
        names.retain(|name| !manifest.attached.contains_key(name) && name != manifest::NAME);
        // One that has been edited is the user's work.
        let unchanged = |(name, crc): &(&String, &u32)| {
            let path = folder.join(name);
            files::open(&path).is_ok()
                && fs::read(path).is_ok_and(|bytes| crc32fast::hash(&bytes) == **crc)
        };
        names.extend(manifest.attached.iter().filter(unchanged).map(|(name, _)| name.clone()));
        names.extend(manifest.own_files().chain([manifest::NAME]).map(String::from));
    }
    // The lists go last, so that a removal that is cut short can be taken up again.
    for name in names.iter().map(|name| &**name).filter(|name| stays_inside(name)).chain([LIST]) {
        remove_file(&folder.join(name))?;
        // Its subfolders go too, once they are empty.
        for (end, _) in name.rmatch_indices('/') {
            let _ = fs::remove_dir(folder.join(&name[..end]));
        }
    }
    Ok(())
}

fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => attempt("remove", path, removed),
    }
}

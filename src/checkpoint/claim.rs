//! Keeping two runs from saving in one folder.
//!
//! A model *claims* a folder by a lock, which it holds until it is dropped or its process ends. Within a process, a model
//! that has loaded one of the folder's checkpoints belongs to the same run, and shares the claim.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use once_cell::sync::Lazy;
use parking_lot::Mutex;

use super::files::{self, attempt};
use super::staging::{self, Lock};
use crate::error::{Result, error};

/// A model remembers only so many folders, since each claim is an open file.
const MOST_FOLDERS: usize = 16;

/// The claims of this process.
static CLAIMS: Lazy<Mutex<HashMap<FolderId, Weak<Claim>>>> = Lazy::new(Mutex::default);

/// The same under any of the folder's names.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FolderId {
    device: u64,
    inode: u64,
}

/// The folders that a model has claimed or loaded from, oldest first. Only its first rank has any.
#[derive(Default)]
pub(super) struct Claims(VecDeque<(FolderId, Option<Arc<Claim>>)>);

struct Claim {
    _lock: Lock,
    has_permit_out: AtomicBool,
}

/// The right to make one save in a folder. Of the models that share a claim, one at a time has it.
pub(super) struct Permit(Arc<Claim>);

impl Claims {
    /// Claims a folder, which is made if need be. Its path is absolute.
    pub fn claim(&mut self, folder: &Path) -> Result<Permit> {
        files::create_folders(folder)?;
        let (id, mut claims) = (FolderId::of(folder)?, CLAIMS.lock());
        claims.retain(|_, claim| claim.strong_count() > 0);
        let claim = match claims.get(&id).and_then(Weak::upgrade) {
            Some(claim) if self.0.iter().any(|(known, _)| *known == id) => claim,
            Some(_) => {
                return Err(error!(
                    Invalid,
                    "another model of this program saves in {folder:?}; give each its own folder"
                ));
            }
            None => Arc::new(Claim { _lock: staging::lock(folder)?, has_permit_out: false.into() }),
        };
        claims.insert(id, Arc::downgrade(&claim));
        self.remember(id, Some(Arc::clone(&claim)));
        match claim.has_permit_out.swap(true, Ordering::Acquire) {
            false => Ok(Permit(claim)),
            true => Err(staging::busy(folder)),
        }
    }

    /// Notes that the model has loaded this checkpoint.
    pub fn note_loaded(&mut self, checkpoint: &Path) {
        let series =
            std::path::absolute(checkpoint).ok().and_then(|path| FolderId::of(path.parent()?).ok());
        if let Some(id) = series.filter(|id| self.0.iter().all(|(known, _)| known != id)) {
            self.remember(id, None);
        }
    }

    fn remember(&mut self, id: FolderId, claim: Option<Arc<Claim>>) {
        self.0.retain(|(known, _)| *known != id);
        self.0.push_back((id, claim));
        if self.0.len() > MOST_FOLDERS {
            self.0.pop_front();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.has_permit_out.store(false, Ordering::Release);
    }
}

/// Fails if another process has claimed the folder.
pub(super) fn expect_no_other_job(folder: &Path) -> Result<()> {
    let (id, claims) = (FolderId::of(folder)?, CLAIMS.lock());
    if claims.get(&id).is_some_and(|claim| claim.strong_count() > 0) {
        return Ok(());
    }
    let file = attempt("open", folder, File::open(folder))?;
    if let Err(TryLockError::WouldBlock) = file.try_lock_shared() {
        return Err(error!(
            Invalid,
            "another job is saving in {folder:?}; give each its own folder. To start from that job's state, pass one of \
             its checkpoints to `checkpoint::load`"
        ));
    }
    let _ = file.unlock();
    Ok(())
}

impl FolderId {
    fn of(folder: &Path) -> Result<Self> {
        let found = attempt("find", folder, fs::metadata(folder))?;
        Ok(Self { device: found.dev(), inode: found.ino() })
    }
}

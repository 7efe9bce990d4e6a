//! Keeping two runs from saving in one folder.
//!
//! A model *claims* a folder by a lock, which it holds until it is dropped or its process ends. Another model of the
//! process takes the claim over by loading one of the folder's checkpoints, and then saving before the first does.
//!
//! The replicas of an elastic run share their lock, since one that is frozen never lets go. A *guard* keeps all but
//! their leader from saving.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use once_cell::sync::Lazy;
use parking_lot::Mutex;

use super::access::Kept;
use super::files::{self, attempt};
use super::staging::{self, Lock};
use crate::error::{Result, ensure, error};
use crate::model::Engine;
use crate::world::World;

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

struct Claim {
    _lock: Lock,
    permits_given: AtomicU64,
    has_permit_out: AtomicBool,
}

/// The folders that a model has claimed or loaded from, oldest first. Only its first rank has any.
#[derive(Default)]
pub(super) struct Claims {
    known: VecDeque<Known>,
    guard: Option<Guard>,
}

/// Fails unless this replica leads its run.
pub(super) type Guard = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// From now on, the model's checkpoints are begun and published only if `guard` succeeds on its first rank.
pub(crate) fn set_guard(engine: &Engine, guard: impl Fn() -> Result<()> + Send + Sync + 'static) {
    engine.attachment::<Mutex<Kept>>().lock().claims.guard = Some(Arc::new(guard));
}

struct Known {
    folder: FolderId,
    claim: Option<Arc<Claim>>,
    /// The claim's count when this model last saved or loaded there.
    permits_seen: u64,
    /// The run of the checkpoint that the model has last loaded from there.
    run: Option<u128>,
}

/// The right to make one save in a folder.
pub(super) struct Permit {
    claim: Arc<Claim>,
    /// The run that the save belongs to, if the model has loaded from this folder.
    pub run: Option<u128>,
    pub guard: Option<Guard>,
}

impl Claims {
    /// Claims a folder, which is made if need be. Its path is absolute.
    pub fn claim(&mut self, path: &Path, world: &World) -> Result<Permit> {
        files::create_folders(path)?;
        let (folder, mut claims) = (FolderId::of(path)?, CLAIMS.lock());
        claims.retain(|_, claim| claim.strong_count() > 0);
        let known = self.known.iter().find(|known| known.folder == folder);
        let claim = match claims.get(&folder).and_then(Weak::upgrade) {
            Some(claim) => {
                let given = claim.permits_given.load(Ordering::Relaxed);
                ensure!(
                    known.is_some_and(|known| known.permits_seen == given),
                    "another model of this program saves in {path:?}; give each its own folder"
                );
                claim
            }
            None => Arc::new(Claim {
                _lock: if world.is_replica() {
                    staging::lock_with_others(path)?
                } else {
                    staging::lock(path)?
                },
                permits_given: 0.into(),
                has_permit_out: false.into(),
            }),
        };
        if claim.has_permit_out.swap(true, Ordering::Acquire) {
            return Err(staging::busy(path));
        }
        claims.insert(folder, Arc::downgrade(&claim));
        let permits_seen = claim.permits_given.fetch_add(1, Ordering::Relaxed) + 1;
        let run = known.and_then(|known| known.run);
        self.remember(Known { folder, claim: Some(Arc::clone(&claim)), permits_seen, run });
        Ok(Permit { claim, run, guard: self.guard.clone() })
    }

    /// Notes that the model has loaded this checkpoint of a `run`.
    pub fn note_loaded(&mut self, checkpoint: &Path, run: u128) {
        let parent = path::absolute(checkpoint).ok().and_then(|it| FolderId::of(it.parent()?).ok());
        let Some(folder) = parent else { return };
        let live = CLAIMS.lock().get(&folder).and_then(Weak::upgrade);
        let permits_seen = live.map_or(0, |claim| claim.permits_given.load(Ordering::Relaxed));
        let own = self.known.iter().find(|known| known.folder == folder);
        let claim = own.and_then(|known| known.claim.clone());
        self.remember(Known { folder, claim, permits_seen, run: Some(run) });
    }

    fn remember(&mut self, latest: Known) {
        self.known.retain(|known| known.folder != latest.folder);
        self.known.push_back(latest);
        if self.known.len() > MOST_FOLDERS {
            self.known.pop_front();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.claim.has_permit_out.store(false, Ordering::Release);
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

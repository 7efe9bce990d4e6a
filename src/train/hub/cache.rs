//! One model's folder in the cache, laid out as `huggingface_hub` does it.
//!
//! | Path | Holds |
//! |---|---|
//! | `blobs/ETAG` | A file's contents |
//! | `snapshots/COMMIT/NAME` | A link to its blob |
//! | `refs/main` | The commit of the main branch |
//! | `.no_exist/COMMIT/NAME` | Nothing; the commit has no such file |
//! | `trees/COMMIT.json` | Python's list of the commit's files |
//! | `listings/COMMIT.json` | Our own. With a tree, Python would refuse a snapshot that lacks the README. |

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{about, is_name};

pub struct Cache {
    root: PathBuf,
    model: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        Self { root: root.into(), model: root.join(format!("models--{}", id.replace('/', "--"))) }
    }

    /// Makes other processes wait until the result is dropped, so that a host fetches a file once.
    pub fn lock(&self) -> io::Result<File> {
        let folder = fs::create_dir_all(&self.root).and_then(|()| File::open(&self.root));
        let folder = folder.map_err(about(format!("cannot open the cache {:?}", self.root)))?;
        // Some network file systems have no locks. Files appear whole, so that only costs time.
        let _ = folder.lock();
        Ok(folder)
    }

    pub fn main(&self) -> Option<String> {
        let commit = fs::read_to_string(self.model.join("refs/main")).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_name(commit))
    }

    pub fn set_main(&self, commit: &str) -> io::Result<()> {
        create(&self.model.join("refs/main"), |file| file.write_all(commit.as_bytes()))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.model.join("snapshots").join(commit)
    }

    pub fn has(&self, commit: &str, name: &str) -> bool {
        self.snapshot(commit).join(name).is_file()
    }

    pub fn has_blob(&self, etag: &str, size: Option<u64>) -> bool {
        self.blob(etag).metadata().is_ok_and(|blob| size.is_none_or(|size| blob.len() == size))
    }

    /// The blob appears only if `fill` succeeds.
    pub fn add_blob(
        &self,
        etag: &str,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        create(&self.blob(etag), fill)
    }

    /// Gives a blob its name in a snapshot.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<()> {
        let link = self.snapshot(commit).join(name);
        make_parent(&link)?;
        if link.is_symlink() && !link.exists() {
            let _ = fs::remove_file(&link);
        }
        let target = format!("{}blobs/{etag}", "../".repeat(name.split('/').count() + 1));
        match symlink(target, &link) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            // On a file system with no links, Python too keeps the file itself in the snapshot.
            Err(_) => fs::rename(self.blob(etag), &link).map_err(cannot_write(&link)),
            Ok(()) => Ok(()),
        }
    }

    pub fn is_marked_absent(&self, commit: &str, name: &str) -> bool {
        self.absence_mark(commit, name).is_file()
    }

    /// A cache that cannot be written only means that the hub is asked again.
    pub fn mark_absent(&self, commit: &str, name: &str) {
        let _ = create(&self.absence_mark(commit, name), |_| Ok(()));
    }

    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        #[derive(Deserialize)]
        struct Tree {
            files: BTreeMap<String, IgnoredAny>,
        }

        read_json(&self.model.join(format!("listings/{commit}.json"))).or_else(|| {
            let tree: Tree = read_json(&self.model.join(format!("trees/{commit}.json")))?;
            Some(tree.files.into_keys().collect())
        })
    }

    /// A cache that cannot be written only means that the hub is asked again.
    pub fn set_listing(&self, commit: &str, names: &[String]) {
        let path = self.model.join(format!("listings/{commit}.json"));
        let _ = create(&path, |file| file.write_all(&serde_json::to_vec(names)?));
    }

    fn blob(&self, etag: &str) -> PathBuf {
        self.model.join("blobs").join(etag)
    }

    fn absence_mark(&self, commit: &str, name: &str) -> PathBuf {
        self.model.join(".no_exist").join(commit).join(name)
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// Makes a file that appears whole or not at all.
fn create(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let mut partial = tempfile::Builder::new()
        .suffix(".incomplete")
        // The umask decides who may read it, as users may share a cache.
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(make_parent(path)?)
        .map_err(cannot_write(path))?;
    fill(partial.as_file_mut())?;
    partial.as_file().sync_all().map_err(cannot_write(path))?;
    partial.persist(path).map(drop).map_err(|failed| cannot_write(path)(failed.error))
}

fn make_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map(|()| parent).map_err(cannot_write(path))
}

fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    about(format!("cannot write {path:?}"))
}

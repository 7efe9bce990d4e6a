//! File operations whose errors name the file, and whose writes are durable.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use crate::error::{Error, Result, ensure, error};
use crate::os::limits::expect_file_size;

/// The most bytes in a header, an index or a manifest. It is the limit of safetensors for the first.
pub(super) const MAX_JSON: u64 = 100_000_000;

/// Refuses to write a header or an index that could not be read again.
pub(super) fn expect_readable_size(what: &str, bytes: usize) -> Result<()> {
    ensure!(
        bytes as u64 <= MAX_JSON,
        "{what} would have {bytes} bytes, and the limit is {MAX_JSON}; use shorter names or fewer tensors"
    );
    Ok(())
}

/// `action` completes "cannot ... the file".
pub(super) fn attempt<T>(action: &str, path: &Path, result: io::Result<T>) -> Result<T> {
    result.map_err(|cause| Error::system(format_args!("{action} {path:?}"), cause))
}

/// `fault` completes "the file ...".
pub(super) fn bad(path: &Path, fault: impl fmt::Display) -> Error {
    error!(BadFile, "{path:?} {fault}")
}

/// As Hugging Face names the files of a model. `number` counts from 1.
pub(super) fn numbered_name(stem: &str, number: usize, count: usize, extension: &str) -> String {
    format!("{stem}-{number:05}-of-{count:05}.{extension}")
}

/// A regular file, and its size. Opening anything else could wait for ever.
pub(super) fn open(path: &Path) -> Result<(File, u64)> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => Ok((attempt("open", path, File::open(path))?, found.len())),
        Ok(_) => Err(bad(path, "is not a regular file")),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(bad(path, "is missing")),
        Err(cause) => attempt("open", path, Err(cause)),
    }
}

/// A JSON file as text, without any byte-order mark.
pub(super) fn read_text(path: &Path) -> Result<String> {
    let (file, size) = open(path)?;
    if size > MAX_JSON {
        return Err(bad(path, format_args!("has {size} bytes, and the limit is {MAX_JSON}")));
    }
    let text = io::read_to_string(file)
        .map_err(|cause| bad(path, format_args!("cannot be read: {cause}")))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Writes a file that does not exist yet.
pub(super) fn create(path: &Path, contents: &[u8]) -> Result<()> {
    attempt("write", path, expect_file_size(contents.len() as u64))?;
    let write = |mut file: File| file.write_all(contents).and_then(|()| file.sync_all());
    attempt("write", path, File::create_new(path).and_then(write))
}

/// Writes a new file in `folder`, or in subfolders of it, which are made and synced.
pub(super) fn create_inside(folder: &Path, name: &str, contents: &[u8]) -> Result<()> {
    let path = folder.join(name);
    let Some(subfolder) = path.parent().filter(|parent| *parent != folder) else {
        return create(&path, contents);
    };
    create_folders(subfolder)?;
    create(&path, contents)?;
    sync_folder(subfolder)
}

/// Makes a folder's list of names durable.
pub(super) fn sync_folder(path: &Path) -> Result<()> {
    match File::open(path).and_then(|folder| folder.sync_all()) {
        // Some network and FUSE file systems cannot sync a folder, and then there is nothing more to be done.
        Err(cause)
            if matches!(cause.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) =>
        {
            Ok(())
        }
        synced => attempt("sync", path, synced),
    }
}

/// Fails if the path leads through a link whose target is gone, as when a disk is not mounted.
pub(super) fn expect_no_dangling_link(path: &Path) -> Result<()> {
    // Through its components, since a slash at the end would follow the link.
    let path = PathBuf::from_iter(path);
    let is_dangling = |path: &&Path| path.is_symlink() && !path.exists();
    let Some(link) = path.ancestors().find(is_dangling) else { return Ok(()) };
    let target = attempt("read the link", link, fs::read_link(link))?;
    Err(bad(link, format_args!("is a link to {target:?}, which does not exist")))
}

/// Makes a folder and its parents, unless they exist. The path is absolute.
pub(super) fn create_folders(path: &Path) -> Result<()> {
    expect_no_dangling_link(path)?;
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    attempt("make the folder", path, fs::create_dir_all(path))?;
    path.ancestors().skip(1).take(missing).try_for_each(sync_folder)
}

/// Whether a name that a file gives stays inside that file's folder.
pub(super) fn stays_inside(name: &str) -> bool {
    Path::new(name)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

#[test]
fn a_folder_that_cannot_be_synced_is_no_error() {
    let refusal = File::open("/proc").unwrap().sync_all().unwrap_err();
    assert_eq!(refusal.raw_os_error(), Some(rustix::io::Errno::INVAL.raw_os_error()));
    assert_eq!(sync_folder("/proc".as_ref()), Ok(()));
}

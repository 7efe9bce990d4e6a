//! The one pass over a file of records that checks and tokenises them all.
//!
//! Processes that share a cache share the scan: the first takes a lock and uses all cores, and the others find its result.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io, thread};

use once_cell::unsync::OnceCell;

use super::format::{self, RecordFormat};
use super::scanned::{Origin, ScanWriter, Scanned, StoredRecord};
use super::{Progress, parallel, unknown_token, unusable};
use crate::error::{Error, Result, error};
use crate::hash::{random, stable_hash};
use crate::train::records::{Located, Record};
use crate::train::tokenizer::TokenizerFiles;
use crate::train::{ModelFolder, Tokenizer};

/// It goes up with any change to the cached files' format, or to the tokens that a record gives.
const VERSION: u64 = 2;

pub(super) struct Scanner<'a> {
    cache: PathBuf,
    files: TokenizerFiles<'a>,
    /// It is only built if there is something to scan.
    tokenizer: OnceCell<Tokenizer>,
    vocabulary: usize,
    /// Of all but the file that decides a scan's result.
    hash: u64,
}

impl<'a> Scanner<'a> {
    pub fn new(folder: &'a ModelFolder, cache: Option<&Path>) -> Result<Self> {
        let usual = || {
            let caches =
                env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
            Some(caches.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("devicemesh"))
        };
        let cache = cache.map(PathBuf::from).or_else(usual).ok_or_else(|| {
            error!(Environment, "this user has no home folder for the cache; set XDG_CACHE_HOME")
        })?;
        let (files, vocabulary) =
            (folder.tokenizer_files()?, folder.config().architecture().vocabulary);
        let hash = random(random(files.hash(), vocabulary as u64), VERSION);
        Ok(Self { cache, files, tokenizer: OnceCell::new(), vocabulary, hash })
    }

    /// The file's scan from the cache, which is made first if need be. It takes the place of that of the file's earlier
    /// contents.
    pub fn scan(
        &self,
        path: &Path,
        format: RecordFormat,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Scanned> {
        let (file, stamp) = format::open(path)?;
        let origin = Origin { file: stamp, date: self.files.date() };
        let absolute = fs::canonicalize(path).map_err(|cause| unusable(path, cause))?;
        let name = random(self.hash, stable_hash(absolute.as_os_str().as_bytes()));
        let named = |suffix: &str| self.cache.join(format!("{name:016x}.{suffix}"));
        let result = named("scan");
        if let Some(scanned) = Scanned::open(&result, &origin) {
            return Ok(scanned);
        }

        let failed = |cause| self.unwritable(cause);
        let lock = fs::create_dir_all(&self.cache)
            .and_then(|()| File::create(named("lock")))
            .map_err(failed)?;
        let partial = loop {
            match lock.try_lock() {
                Ok(()) => break named("partial"),
                Err(TryLockError::WouldBlock) => progress(Progress { path, done: None }),
                // Some network file systems have no locks. Each process then scans for itself.
                Err(TryLockError::Error(_)) => {
                    break named(&format!("{:x}.partial", RandomState::new().hash_one(())));
                }
            }
            thread::sleep(Duration::from_millis(50));
        };
        if let Some(scanned) = Scanned::open(&result, &origin) {
            return Ok(scanned);
        }
        let target =
            File::options().read(true).write(true).create(true).truncate(true).open(&partial);
        let spare = tempfile::tempfile_in(&self.cache).map_err(failed)?;
        let mut writer = ScanWriter::new(target.map_err(failed)?, spare, origin);
        let scanned =
            self.write(path, format.read(path, file), &mut writer, progress).and_then(|()| {
                if format::open(path)?.1 != stamp {
                    return Err(unusable(path, "it changed while it was being read"));
                }
                writer
                    .finish()
                    .and_then(|scanned| fs::rename(&partial, &result).map(|()| scanned))
                    .map_err(failed)
            });
        scanned.inspect_err(|_| _ = fs::remove_file(&partial))
    }

    fn write(
        &self,
        path: &Path,
        records: Result<impl Iterator<Item = Located>>,
        writer: &mut ScanWriter,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<()> {
        let (records, vocabulary) = (records?, self.vocabulary);
        let tokenizer = self.tokenizer.get_or_try_init(|| self.files.build())?;
        let encode = |record: &Record| {
            let sequences = tokenizer.sequences(record)?;
            if let Some(fault) =
                sequences.iter().find_map(|it| unknown_token(&it.tokens, vocabulary))
            {
                return Err(error!(BadFile, "{fault}"));
            }
            let hash = stable_hash(&record.to_json());
            Ok(StoredRecord::new(&sequences, matches!(record, Record::Chat(_)), hash))
        };
        tokenise_records(path, records, encode, progress, |stored| {
            writer.add(stored).map_err(|cause| self.unwritable(cause))
        })?;
        if writer.footer.records == 0 {
            return Err(unusable(path, "it has no records"));
        }
        Ok(())
    }

    fn unwritable(&self, cause: io::Error) -> Error {
        let cache = &self.cache;
        let cause =
            Error::system(format_args!("write the tokenised data to the cache {cache:?}"), cause);
        cause.reworded(format_args!("{cause}; XDG_CACHE_HOME chooses another"))
    }
}

/// Gives what `encode` makes of each record to `store`, in order. An error names the first bad record's place.
pub(super) fn tokenise_records<T: Send>(
    path: &Path,
    records: impl Iterator<Item = Located>,
    encode: impl Fn(&Record) -> Result<T> + Sync,
    progress: &mut dyn FnMut(Progress<'_>),
    mut store: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    parallel::map_in_order(
        records,
        |located| located.record.as_ref().map_or(0, |record| record.to_json().len()),
        |located| located.record.as_ref().map_err(Clone::clone).and_then(&encode),
        |located, encoded| {
            let position = located.position;
            store(encoded.map_err(|cause| {
                error!(BadFile, "cannot train on {path:?}, {position}: {cause}")
            })?)?;
            progress(Progress { path, done: Some(located.progress) });
            Ok(())
        },
    )
}

//! What kind of data a file has, and opening it.

use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::unusable;
use crate::error::Result;
use crate::train::records::{JsonRecords, Located, ParquetRecords};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Records(RecordFormat),
    Text,
    Tokens,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RecordFormat {
    Json,
    Parquet,
}

impl Format {
    /// By the file's extension. With one that says nothing, by how the file starts: training on JSON as if it were prose
    /// would go wrong in silence.
    pub fn of(path: &Path) -> Result<Self> {
        let mut start = Vec::new();
        open(path)?.0.take(256).read_to_end(&mut start).map_err(|cause| unusable(path, cause))?;
        if start.starts_with(b"version https://git-lfs") {
            return Err(unusable(path, "it is a Git LFS pointer; run `git lfs pull`"));
        }
        let visible =
            String::from_utf8_lossy(&start).replace(['\u{feff}', ' ', '\t', '\r', '\n'], "");
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        Ok(match &*extension {
            "jsonl" | "ndjson" | "json" => Self::Records(RecordFormat::Json),
            "parquet" => Self::Records(RecordFormat::Parquet),
            "bin" => Self::Tokens,
            "gz" | "zst" | "xz" | "bz2" | "zip" => {
                return Err(unusable(path, "it is compressed; unpack it"));
            }
            "csv" | "tsv" | "xlsx" | "arrow" | "npy" => {
                let fault =
                    format!(".{extension} files are not read; convert it to JSON Lines or Parquet");
                return Err(unusable(path, fault));
            }
            _ if start.starts_with(b"PAR1") => Self::Records(RecordFormat::Parquet),
            _ if visible.trim_start_matches('[').starts_with("{\"") => {
                Self::Records(RecordFormat::Json)
            }
            _ => Self::Text,
        })
    }
}

impl RecordFormat {
    pub fn read(self, path: &Path, file: File) -> Result<Box<dyn Iterator<Item = Located>>> {
        Ok(match self {
            Self::Json => Box::new(JsonRecords::new(file).map_err(|cause| unusable(path, cause))?),
            Self::Parquet => {
                Box::new(ParquetRecords::new(file).map_err(|cause| unusable(path, cause))?)
            }
        })
    }
}

/// What changes when a file is written to or replaced.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub bytes: u64,
    modified: [i64; 2],
    inode: u64,
}

impl From<Metadata> for Stamp {
    fn from(file: Metadata) -> Self {
        Self { bytes: file.len(), modified: [file.mtime(), file.mtime_nsec()], inode: file.ino() }
    }
}

/// A regular file. Opening anything else could wait for ever.
pub(super) fn open(path: &Path) -> Result<(File, Stamp)> {
    let unreadable = |cause| unusable(path, cause);
    if path.is_dir() {
        return Err(unusable(path, "it is a folder; name its files, as with FOLDER/*"));
    }
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err(unusable(path, "it is not a regular file, which every rank could read"));
    }
    let file = File::open(path).map_err(unreadable)?;
    let stamp = file.metadata().map_err(unreadable)?.into();
    Ok((file, stamp))
}

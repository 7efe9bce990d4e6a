//! The tensors that are on disk, from the headers of their files.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::files::{self, MAX_JSON, attempt, bad};
use super::manifest::{Checksums, Files};
use super::memory::Section;
use super::rearranged::Rearranged;
use crate::device::DType;
use crate::error::{Error, Result, error};

/// The types that weights may have on disk.
pub(super) const TYPES: [(DType, Dtype); 3] =
    [(DType::F32, Dtype::F32), (DType::BF16, Dtype::BF16), (DType::F16, Dtype::F16)];

/// How many tensors an error lists for each kind of fault.
const LISTED: usize = 20;

pub(super) const MAX_DIMS: usize = 64;

#[derive(Default)]
pub(super) struct Catalog(pub BTreeMap<String, Stored>);

#[derive(Clone)]
pub(super) struct Stored {
    pub path: Arc<Path>,
    pub offset: u64,
    /// An error is a type that cannot be loaded.
    pub dtype: Result<DType, Dtype>,
    pub shape: Vec<usize>,
    pub crc: Option<u32>,
    /// If the tensor is made of others, `path` and `offset` are those of the first.
    pub rearranged: Option<Arc<Rearranged>>,
}

/// The faults that [`Catalog::fit`] lets pass.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tolerated {
    pub missing: bool,
    pub extra: bool,
}

impl Catalog {
    /// All tensors of a file.
    pub fn of_file(path: &Path, checksums: Option<&Checksums>) -> Result<Self> {
        let (file, size) = files::open(path)?;
        let mut prefix = [0; 8];
        if size < 8 {
            return Err(bad(path, format_args!("is truncated: it has {size} bytes")));
        }
        attempt("read", path, file.read_exact_at(&mut prefix, 0))?;
        let len = u64::from_le_bytes(prefix);
        if len > MAX_JSON.min(size - 8) {
            let fault = match &prefix {
                b"version " => "is a Git LFS pointer; run `git lfs pull`".into(),
                _ => format!(
                    "is damaged, or is no safetensors file: it has {size} bytes, and claims a header of {len}"
                ),
            };
            return Err(bad(path, fault));
        }
        let mut header = vec![0; len as usize];
        attempt("read", path, file.read_exact_at(&mut header, 8))?;
        if checksums.is_some_and(|checksums| checksums.header != crc32fast::hash(&header)) {
            return Err(bad(path, "is damaged: the checksum of its header is wrong"));
        }
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|cause| bad(path, format_args!("has a damaged header: {cause}")))?;

        let (path, data, mut catalog) = (Arc::<Path>::from(path), size - 8 - len, Self::default());
        for name in header.offset_keys() {
            let info = header.info(&name).expect("the header lists it");
            let (start, end) = (info.data_offsets.0 as u64, info.data_offsets.1 as u64);
            if end > data {
                return Err(bad(
                    &path,
                    format_args!("is truncated: it ends after {size} bytes, in tensor {name:?}"),
                ));
            }
            if info.shape.len() > MAX_DIMS {
                let fault = format!("gives tensor {name:?} more than {MAX_DIMS} dimensions");
                return Err(bad(&path, fault));
            }
            let stored = Stored {
                path: Arc::clone(&path),
                offset: 8 + len + start,
                dtype: TYPES
                    .iter()
                    .find(|known| known.1 == info.dtype)
                    .map(|known| known.0)
                    .ok_or(info.dtype),
                shape: info.shape.clone(),
                crc: checksums.and_then(|checksums| checksums.tensors.get(&name).copied()),
                rearranged: None,
            };
            catalog.0.insert(name, stored);
        }
        match data - header.data_len() as u64 {
            0 => Ok(catalog),
            surplus => Err(bad(
                &path,
                format_args!("is damaged: it has {surplus} bytes after its last tensor"),
            )),
        }
    }

    /// The files that a manifest lists.
    pub fn of_checked(folder: &Path, files: &Files) -> Result<Self> {
        let mut catalog = Self::default();
        for (name, checksums) in files {
            catalog.add(
                &folder.join(name),
                &Vec::from_iter(checksums.tensors.keys().cloned()),
                Some(checksums),
            )?;
        }
        Ok(catalog)
    }

    /// Adds the tensors that a file is said to have.
    pub fn add(
        &mut self,
        path: &Path,
        names: &[String],
        checksums: Option<&Checksums>,
    ) -> Result<()> {
        let mut found = Self::of_file(path, checksums).map_err(|cause| {
            Error::new(
                cause.kind(),
                format_args!(
                    "{cause}; it should hold {}",
                    list(names.iter().map(|name| format!("{name:?}")), 3)
                ),
            )
        })?;
        for name in names {
            let entry = found.0.remove_entry(name);
            self.0.extend([entry.ok_or_else(|| {
                bad(path, format_args!("should hold tensor {name:?}, and does not"))
            })?]);
        }
        Ok(())
    }

    /// A checksum of each tensor's name, shape and first bytes, which tells two trainings of a model apart.
    pub fn fingerprint(&self) -> Result<u32> {
        let mut crc = crc32fast::Hasher::new();
        let mut tensors = Vec::from_iter(&self.0);
        while let Some((name, Stored { path, offset, dtype, shape, rearranged, .. })) =
            tensors.pop()
        {
            crc.update(format!("{name}{shape:?}").as_bytes());
            if let Some(how) = rearranged {
                tensors.extend(how.sources().iter().map(|source| (name, source)));
                continue;
            }
            let len = dtype.map_or(0, |dtype| dtype.size() * shape.iter().product::<usize>());
            let mut sample = vec![0; len.min(256)];
            attempt("read", path, files::open(path)?.0.read_exact_at(&mut sample, *offset))?;
            crc.update(&sample);
        }
        Ok(crc.finalize())
    }

    /// Lists all that keeps these tensors, which are from `source`, from loading into `sections`.
    pub fn fit<'a>(
        &self,
        source: &Path,
        sections: impl IntoIterator<Item = &'a Section>,
        tolerated: Tolerated,
    ) -> Result<()> {
        let (mut missing, mut misshapen, mut mistyped) = (Vec::new(), Vec::new(), Vec::new());
        let mut extra = BTreeSet::from_iter(self.0.keys());
        for tensor in sections.into_iter().flat_map(|section| &section.tensors) {
            let (name, shape) = (&tensor.name, tensor.part.global_shape());
            extra.remove(name);
            match self.0.get(name) {
                None if !tolerated.missing => missing.push(format!("{name:?}")),
                Some(stored) if stored.shape != shape => {
                    misshapen.push(format!("{name:?} is {:?} and not {shape:?}", stored.shape))
                }
                Some(Stored { dtype: Err(dtype), .. }) => {
                    mistyped.push(format!("{name:?} is {dtype}"))
                }
                _ => {}
            }
        }
        let extra =
            extra.iter().filter(|_| !tolerated.extra).map(|name| format!("{name:?}")).collect();
        let faults = [
            ("missing", missing),
            ("extra", extra),
            ("misshapen", misshapen),
            ("not f32, bf16 or f16", mistyped),
        ];
        let faults = faults.into_iter().filter(|(_, tensors)| !tensors.is_empty());
        let faults = Vec::from_iter(
            faults
                .map(|(fault, tensors)| format!("{fault}: {}", list(tensors.into_iter(), LISTED))),
        );
        if faults.is_empty() {
            Ok(())
        } else {
            Err(error!(BadFile, "{source:?} does not fit the model; {}", faults.join("; ")))
        }
    }
}

fn list(items: impl ExactSizeIterator<Item = String>, most: usize) -> String {
    let rest = items.len().saturating_sub(most);
    let shown = Vec::from_iter(items.take(most)).join(", ");
    if rest == 0 { shown } else { format!("{shown} and {rest} more") }
}

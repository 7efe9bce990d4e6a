//! The `.distcp` layout, whose pickled `.metadata` says where each chunk lies.

use std::collections::{HashMap, HashSet, btree_map};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::element::Element;
use super::pickle::{Parsed, Pickle, Value};
use super::source::{Chunk, Entries, Entry, Extent, ListedTensor};
use crate::checkpoint::catalog::MAX_DIMS;
use crate::checkpoint::files::{self, attempt, bad, stays_inside};
use crate::error::Result;

pub(super) const METADATA: &str = ".metadata";
const MAX_BYTES: u64 = 1 << 30;

/// A save with `use_collectives=False` has a list for each rank, and each repeats what the ranks have in common.
pub(super) fn read(lists: &[PathBuf]) -> Result<Entries> {
    let mut all = Entries::new();
    for path in lists {
        let (mut file, size) = files::open(path)?;
        if size > MAX_BYTES {
            return Err(bad(path, format_args!("has {size} bytes, and the limit is {MAX_BYTES}")));
        }
        let mut bytes = Vec::new();
        attempt("read", path, file.read_to_end(&mut bytes))?;
        let entries = parse(&bytes, path.parent().unwrap_or(path))
            .map_err(|fault| bad(path, format_args!("cannot be imported: {fault}")))?;
        for (key, entry) in entries {
            match (all.entry(key), entry) {
                (btree_map::Entry::Vacant(place), entry) => _ = place.insert(entry),
                (btree_map::Entry::Occupied(mut known), Entry::Tensor(more)) => {
                    let Entry::Tensor(tensor) = known.get_mut() else { continue };
                    if (&tensor.element, &tensor.shape) != (&more.element, &more.shape) {
                        let fault = format!("describes {:?} unlike the other ranks", known.key());
                        return Err(bad(path, fault));
                    }
                    tensor.chunks.extend(more.chunks);
                }
                (_, Entry::Object(_)) => {}
            }
        }
    }
    for entry in all.values_mut() {
        if let Entry::Tensor(ListedTensor { chunks, .. }) = entry {
            let mut seen = HashSet::new();
            chunks.retain(|chunk| seen.insert((chunk.offsets.clone(), chunk.sizes.clone())));
        }
    }
    Ok(all)
}

/// Where each object lies, and each chunk of a tensor, by the key and the chunk's offsets.
type Extents<'a> = HashMap<(&'a str, Option<Vec<usize>>), Extent>;

pub(super) fn parse(bytes: &[u8], folder: &Path) -> Parsed<Entries> {
    let pickle = Pickle::parse(bytes)?;
    let dict = |name| pickle.root().field(name).and_then(Value::pairs);
    let (Some(listed), Some(stored)) = (dict("state_dict_metadata"), dict("storage_data")) else {
        return Err("it is not the `Metadata` of `torch.distributed.checkpoint`".into());
    };
    let extents = extents(stored, folder)?;
    // Tensors could share one long list of chunks, at no cost in bytes.
    let (mut entries, mut most_chunks) = (Entries::new(), bytes.len() / 8);
    for (key, description) in listed {
        let key = key.text().ok_or("it has a key that is not a short text")?;
        let entry = match description.call() {
            Some(("BytesStorageMetadata", _)) => {
                extents.get(&(key, None)).cloned().map(Entry::Object)
            }
            _ => tensor(key, description, &extents, &mut most_chunks).map(Entry::Tensor),
        };
        let entry = entry.ok_or_else(|| format!("its description of {key:?} is damaged"))?;
        if entries.insert(key.into(), entry).is_some() {
            return Err(format!("it lists {key:?} twice"));
        }
    }
    Ok(entries)
}

fn extents<'a>(
    stored: impl Iterator<Item = (Value<'a>, Value<'a>)>,
    folder: &Path,
) -> Parsed<Extents<'a>> {
    let (mut extents, mut paths) = (Extents::new(), HashMap::<_, Arc<Path>>::new());
    for (index, info) in stored {
        let damaged = "its `storage_data` is damaged";
        let key = index.field("fqn").and_then(Value::text).ok_or(damaged)?;
        let offsets = index.field("offset").filter(|offsets| !offsets.is_none());
        let offsets = offsets.map(|offsets| shape(offsets).ok_or(damaged)).transpose()?;
        let name = info.field("relative_path").and_then(Value::text).ok_or(damaged)?;
        let count = |field| info.field(field).and_then(Value::count).ok_or(damaged);
        let (start, len) = (count("offset")? as u64, count("length")? as u64);
        if !stays_inside(name) {
            return Err(format!("it puts {key:?} in {name:?}, which is outside its folder"));
        }
        if let Some(transform) = info.field("transform_descriptors").and_then(|all| all.item(0)) {
            let transform = transform.text().unwrap_or_default();
            return Err(format!(
                "{key:?} is stored through the extension {transform:?}; save it without `_extensions`"
            ));
        }
        let path = Arc::clone(paths.entry(name).or_insert_with(|| folder.join(name).into()));
        extents.insert((key, offsets), Extent { path, start, len });
    }
    Ok(extents)
}

fn tensor(
    key: &str,
    description: Value<'_>,
    extents: &Extents<'_>,
    most_chunks: &mut usize,
) -> Option<ListedTensor> {
    // Early releases pickle the properties by name, and later ones as a tuple.
    let properties = description.field("properties")?;
    let dtype = properties.field("dtype").or(properties.state()?.item(0))?;
    let (listed, mut chunks) = (description.field("chunks")?.items()?, Vec::new());
    *most_chunks = most_chunks.checked_sub(listed.len())?;
    for chunk in listed {
        let (offsets, sizes) = (shape(chunk.field("offsets")?)?, shape(chunk.field("sizes")?)?);
        if !sizes.contains(&0) {
            let extent = extents.get(&(key, Some(offsets.clone())))?.clone();
            chunks.push(Chunk { offsets, sizes, extent });
        }
    }
    let element = Element::named(dtype.torch_name()?);
    Some(ListedTensor { element, shape: shape(description.field("size")?)?, chunks })
}

/// A `torch.Size`, or a tuple or list of counts.
pub(super) fn shape(value: Value<'_>) -> Option<Vec<usize>> {
    let counts = match value.call() {
        Some(("Size", arguments)) => arguments.item(0)?,
        _ => value,
    };
    counts.items().filter(|counts| counts.len() <= MAX_DIMS)?.map(Value::count).collect()
}

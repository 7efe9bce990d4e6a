//! The sharded safetensors layout, in which each rank's file says where its chunks begin.
//!
//! Nothing there gives a tensor's shape, so that is the smallest box around its chunks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::element::Element;
use super::pickle::Parsed;
use super::source::{Chunk, Entries, Entry, Extent, ListedTensor};
use crate::checkpoint::files::{self, MAX_JSON, bad};
use crate::error::Result;

const SHARDING: &str = "DCP_SHARDING_INFO";

pub(super) type Tensors = BTreeMap<String, ListedTensor>;

pub(super) fn read(paths: &[PathBuf]) -> Result<Entries> {
    let mut tensors = Tensors::new();
    for path in paths {
        let (file, size) = files::open(path)?;
        add(&mut tensors, path, BufReader::new(file), size).map_err(|fault| bad(path, fault))?;
    }
    expect_each_number(paths)?;
    Ok(tensors.into_iter().map(|(key, tensor)| (key, Entry::Tensor(tensor))).collect())
}

/// Adds the chunks of one file. An error completes "the file ...".
pub(super) fn add(tensors: &mut Tensors, path: &Path, file: impl BufRead, size: u64) -> Parsed<()> {
    #[derive(Deserialize)]
    struct Place {
        saved_offsets: Vec<usize>,
    }

    let damaged = |cause| format!("has a damaged header: {cause}");
    let (path, (header, data_start)) = (Arc::<Path>::from(path), read_header(file, size)?);
    let header: Metadata = serde_json::from_slice(&header).map_err(damaged)?;
    let (found, listed) = (size - data_start, header.data_len() as u64);
    if found != listed {
        let fault = if found < listed { "truncated" } else { "damaged" };
        return Err(format!("is {fault}: it has {found} bytes of tensors, and lists {listed}"));
    }
    let places = header.metadata().as_ref().and_then(|notes| notes.get(SHARDING));
    let places = places.map(|json| serde_json::from_str::<HashMap<String, Place>>(json));
    let mut places = places.transpose().map_err(damaged)?;
    for (key, info) in BTreeMap::from_iter(header.tensors()) {
        let offsets = match &mut places {
            Some(places) => places.remove(&key).map(|place| place.saved_offsets),
            None => Some(vec![0; info.shape.len()]),
        };
        let offsets = offsets.filter(|offsets| offsets.len() == info.shape.len());
        let offsets = offsets.ok_or_else(|| format!("does not say where {key:?} begins"))?;
        let element = Element::of_safetensors(info.dtype);
        let tensor = tensors.entry(key.clone()).or_insert_with(|| ListedTensor {
            element: element.clone(),
            shape: vec![0; offsets.len()],
            chunks: Vec::new(),
        });
        if tensor.element != element || tensor.shape.len() != offsets.len() {
            return Err(format!("gives {key:?} another type or rank than an earlier file does"));
        }
        for (size, (offset, len)) in tensor.shape.iter_mut().zip(offsets.iter().zip(&info.shape)) {
            *size = offset.saturating_add(*len).max(*size);
        }
        if !info.shape.contains(&0) {
            let (start, end) = (info.data_offsets.0 as u64, info.data_offsets.1 as u64);
            let extent = Extent { path: path.clone(), start: data_start + start, len: end - start };
            tensor.chunks.push(Chunk { offsets, sizes: info.shape.clone(), extent });
        }
    }
    Ok(())
}

/// The JSON header, and where the tensors begin.
///
/// PyTorch puts the archives of a rank's Python objects, such as parameter groups, before the header. Nothing says
/// which objects they are, so they are passed over.
fn read_header(mut file: impl BufRead, size: u64) -> Parsed<(Vec<u8>, u64)> {
    /// A ZIP ends with 22 bytes that begin so.
    const END: &[u8] = b"PK\x05\x06";

    let (mut head, neither) = (Vec::new(), "is damaged, or is no safetensors file");
    let failed = |cause| format!("cannot be read: {cause}");
    file.by_ref().take(9).read_to_end(&mut head).map_err(failed)?;
    // A header is its length in 8 bytes, and then a brace.
    let is_at_header = |head: &[u8]| match head.split_last() {
        Some((b'{', before)) if before.len() >= 30 => before[before.len() - 30..].starts_with(END),
        Some((b'{', before)) => before.len() == 8,
        _ => false,
    };
    while !is_at_header(&head) {
        let mut rest = file.by_ref().take(MAX_JSON - head.len() as u64);
        if !head.starts_with(b"PK") || rest.read_until(b'{', &mut head).map_err(failed)? == 0 {
            return Err(neither.into());
        }
    }
    let start = head.len() - 1;
    let len: u64 = u64::from_le(bytemuck::pod_read_unaligned(&head[start - 8..start]));
    if len == 0 || len > MAX_JSON.min(size.saturating_sub(start as u64)) {
        return Err(format!("{neither}: it has {size} bytes, and claims a header of {len}"));
    }
    let mut header = vec![b'{'];
    file.take(len - 1).read_to_end(&mut header).map_err(failed)?;
    Ok((header, start as u64 + len))
}

/// Names end in `-00002-of-00003.safetensors`. Were all files of a number lost, no chunk would miss them.
fn expect_each_number(paths: &[PathBuf]) -> Result<()> {
    let numbers = |path: &PathBuf| {
        let (start, count) = path.file_stem()?.to_str()?.rsplit_once("-of-")?;
        Some((start.rsplit_once('-')?.1.parse::<u32>().ok()?, count.parse::<u32>().ok()?))
    };
    let found = BTreeSet::from_iter(paths.iter().filter_map(numbers));
    let Some(&(_, count)) = found.first() else { return Ok(()) };
    let Some(number) = (1..=count).find(|&number| !found.contains(&(number, count))) else {
        return Ok(());
    };
    let path = paths[0].with_file_name(format!("*-{number:05}-of-{count:05}.safetensors"));
    Err(bad(&path, "is missing"))
}

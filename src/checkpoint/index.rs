//! Hugging Face's index, which says which file has which tensor.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use super::files::{bad, stays_inside};
use super::memory::TensorFile;
use crate::device::DType;
use crate::error::Result;

pub(super) const NAME: &str = "model.safetensors.index.json";

pub(super) fn of<'a>(
    weights: impl Iterator<Item = &'a TensorFile>,
    dtype: Option<DType>,
) -> String {
    let (mut map, mut bytes) = (BTreeMap::new(), 0);
    for file in weights {
        map.extend(file.tensors().map(|tensor| (&tensor.name, &file.name)));
        bytes += file.bytes(dtype);
    }
    format!("{:#}\n", json!({ "metadata": { "total_size": bytes }, "weight_map": map }))
}

/// The tensors of each file.
pub(super) fn parse(path: &Path, text: &str) -> Result<BTreeMap<String, Vec<String>>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let index: Index = serde_json::from_str(text)
        .map_err(|cause| bad(path, format_args!("is no index of weights: {cause}")))?;
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for (tensor, file) in index.weight_map {
        if !stays_inside(&file) {
            return Err(bad(
                path,
                format_args!("puts tensor {tensor:?} in {file:?}, which is outside its folder"),
            ));
        }
        files.entry(file).or_default().push(tensor);
    }
    Ok(files)
}

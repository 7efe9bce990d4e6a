//! Writing a plan as the files of a checkpoint, one tensor at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::Progress;
use super::adamw::{RULE, SLOTS};
use super::plan::Plan;
use super::selection::Selection;
use super::target::Target;
use crate::checkpoint::files::{self, attempt};
use crate::checkpoint::index;
use crate::checkpoint::manifest::{self, Checksums, Files, Manifest};
use crate::checkpoint::memory::{Home, Section, Tensor, TensorFile};
use crate::checkpoint::write::{Encoding, header};
use crate::error::Result;
use crate::mesh::{Placement, TensorPart};
use crate::model::Slice;

/// A file ends before the tensor that would take it past this.
const FILE_BYTES: usize = 4 << 30;

struct OutputFile<'a> {
    layout: TensorFile,
    header: Vec<u8>,
    tensors: Vec<(&'a str, &'a Selection)>,
}

/// Returns the checkpoint's folder.
pub(super) fn write(
    plan: &Plan,
    target: &Target,
    mut show: impl FnMut(Progress),
) -> Result<PathBuf> {
    let weights = into_files(plan.weights.iter(), "model", "safetensors")?;
    let slot = |slot: usize| {
        let moments = plan.states.iter().map(|(name, state)| (name, &state.moments[slot]));
        into_files(moments, &format!("optimizer-{}", SLOTS[slot]), "state")
    };
    let slots = [slot(0)?, slot(1)?];
    let all = || weights.iter().chain(slots.iter().flatten());
    let names =
        Vec::from_iter(all().map(|file| &*file.layout.name).chain([index::NAME, manifest::NAME]));
    let mut progress = Progress { done: 0, total: all().map(OutputFile::bytes).sum() };

    target.fill(plan.step, &names, progress.total, |folder| {
        let mut write_all = |files: &[OutputFile<'_>]| {
            let mut wrote = |bytes| {
                progress.done += bytes;
                show(progress);
            };
            let written = files
                .iter()
                .map(|file| Ok((file.layout.name.clone(), file.write(folder, &mut wrote)?)));
            written.collect::<Result<Files>>()
        };
        let mut manifest =
            Manifest { step: plan.step, weights: write_all(&weights)?, ..Manifest::default() };
        if let Some(lr) = plan.lr() {
            let slots =
                SLOTS.iter().zip(&slots).map(|(&slot, files)| Ok((slot.into(), write_all(files)?)));
            let steps =
                plan.states.iter().map(|(name, state)| (name.clone(), state.steps)).collect();
            let slots = slots.collect::<Result<_>>()?;
            manifest.optimizers.push(manifest::Optimizer { rule: RULE.into(), lr, steps, slots });
        }
        manifest.values.insert("imported".into(), record(plan));

        let index = index::of(weights.iter().map(|file| &file.layout), None);
        manifest.index_crc32 = manifest::text_crc(&index);
        files::create(&folder.join(index::NAME), index.as_bytes())?;
        files::create(&folder.join(manifest::NAME), manifest.encode()?.as_bytes())
    })
}

/// What a program needs to go on as PyTorch would, and what a checkpoint has no other place for.
fn record(plan: &Plan) -> Value {
    let group = |(settings, params)| {
        let mut group = json!(settings);
        group["params"] = json!(params);
        group
    };
    json!({ "groups": Vec::from_iter(plan.groups().into_iter().map(group)), "heads": plan.heads })
}

fn into_files<'a>(
    tensors: impl Iterator<Item = (&'a String, &'a Selection)>,
    stem: &str,
    extension: &str,
) -> Result<Vec<OutputFile<'a>>> {
    let (mut files, mut bytes) = (Vec::<Vec<_>>::new(), 0);
    // Wide types come first, so that every tensor is aligned for loaders that map the file.
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size()));
    for (name, tensor) in tensors {
        bytes += tensor.bytes();
        match files.last_mut() {
            Some(file) if bytes <= FILE_BYTES => file.push((&**name, tensor)),
            _ => {
                files.push(vec![(&**name, tensor)]);
                bytes = tensor.bytes();
            }
        }
    }
    let count = files.len();
    let file = |(tensors, number): (Vec<_>, _)| {
        let layout = layout(files::numbered_name(stem, number, count, extension), &tensors);
        Ok(OutputFile { header: header(&layout, Encoding::Checkpoint)?, layout, tensors })
    };
    files.into_iter().zip(1..).map(file).collect()
}

/// Each tensor is a section of its own, which one rank has whole.
fn layout(name: String, tensors: &[(&str, &Selection)]) -> TensorFile {
    let section = |&(name, tensor): &(&str, &Selection)| {
        let part = TensorPart::whole(&tensor.shape);
        let range = 0..part.len();
        Section {
            home: Home::Buffers,
            dtype: tensor.dtype(),
            len: range.len(),
            slice: Slice { group: None, range: range.clone() },
            owner: 0,
            tensors: vec![Tensor {
                name: name.into(),
                placement: Placement::Whole,
                part,
                range,
                is_trained: false,
            }],
        }
    };
    TensorFile { name, sections: tensors.iter().map(section).collect() }
}

impl OutputFile<'_> {
    fn bytes(&self) -> u64 {
        self.layout.bytes(None) as u64
    }

    fn write(&self, folder: &Path, wrote: &mut impl FnMut(u64)) -> Result<Checksums> {
        let path = folder.join(&self.layout.name);
        let mut out =
            BufWriter::with_capacity(1 << 18, attempt("write", &path, File::create_new(&path))?);
        let mut put = |bytes: &[u8]| attempt("write", &path, out.write_all(bytes));
        put(&(self.header.len() as u64).to_le_bytes())?;
        put(&self.header)?;
        let mut tensors = BTreeMap::new();
        for &(name, tensor) in &self.tensors {
            let crc = tensor.read(|piece| put(piece).map(|()| wrote(piece.len() as u64)))?;
            tensors.insert(name.into(), crc);
        }
        attempt("write", &path, out.flush().and_then(|()| out.get_ref().sync_all()))?;
        Ok(Checksums { header: crc32fast::hash(&self.header), tensors })
    }
}

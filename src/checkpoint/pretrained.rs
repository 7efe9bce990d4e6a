//! Loading weights that others have saved.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use super::blocks::{Block, Memory};
use super::catalog::{Catalog, Stored, Tolerated};
use super::files::{self, bad};
use super::read::{Reader, Source};
use super::{all_succeed, index};
use crate::error::{Result, error};
use crate::model::DataParallel;

const SINGLE: &str = "model.safetensors";

/// Weights in safetensors files, as `f32`, `bf16` or `f16`. Each rank reads its shards and no more.
///
/// ```no_run
/// use devicemesh::checkpoint::Pretrained;
///
/// # fn load(model: &devicemesh::Hsdp) -> devicemesh::Result<()> {
/// Pretrained::new("SmolLM2-135M")
///     .rename(|name| Some(name.trim_start_matches("model.").into()))
///     .tie("lm_head.weight", "embed_tokens.weight")
///     .load(model)
/// # }
/// ```
pub struct Pretrained<'a> {
    path: PathBuf,
    rename: Box<Rename<'a>>,
    /// The parameter for which each further name stands.
    ties: BTreeMap<String, String>,
    tolerated: Tolerated,
}

type Rename<'a> = dyn Fn(&str) -> Option<String> + 'a;

impl<'a> Pretrained<'a> {
    /// `path` is a safetensors file, an index of several, or a model's folder with either.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            path: path.as_ref().into(),
            rename: Box::new(|name| Some(name.into())),
            ties: BTreeMap::new(),
            tolerated: Tolerated::default(),
        }
    }

    /// Maps the name of each stored tensor to the model's name for it, or to `None` to leave it out.
    #[must_use]
    pub fn rename(self, rename: impl Fn(&str) -> Option<String> + 'a) -> Self {
        Self { rename: Box::new(rename), ..self }
    }

    /// Says that `alias`, after renaming, is the same weight as the parameter `name`. The files may have
    /// either or both; two that differ are an error.
    #[must_use]
    pub fn tie(mut self, alias: impl Into<String>, name: impl Into<String>) -> Self {
        self.ties.insert(alias.into(), name.into());
        self
    }

    /// Lets parameters that are not stored keep their values, as a new head does.
    #[must_use]
    pub fn allow_missing(mut self) -> Self {
        self.tolerated.missing = true;
        self
    }

    /// Leaves out tensors that the model does not have.
    #[must_use]
    pub fn allow_extra(mut self) -> Self {
        self.tolerated.extra = true;
        self
    }

    /// Sets the model's weights and buffers. If tensors are missing, extra or misshapen, one error lists
    /// them, and the model stays as it was.
    pub fn load(&self, model: &dyn DataParallel) -> Result<()> {
        let (mut memory, mut reader) = (Memory { model, optimizer: None }, Reader::new());
        let blocks = memory.weights();
        let catalog = memory.expect_none_lent().and_then(|()| self.catalog(&blocks, &mut reader));
        let catalog = all_succeed(model.mesh(), "load pretrained weights", catalog)?;
        let sources =
            Vec::from_iter(blocks.into_iter().map(|block| Source { block, catalog: &catalog }));
        reader.fill(&mut memory, &sources, None)
    }

    /// The stored tensors under the model's names, if they fit it.
    fn catalog(&self, blocks: &[Block], reader: &mut Reader) -> Result<Catalog> {
        let (mut catalog, mut origins) = (Catalog::default(), BTreeMap::new());
        for (origin, stored) in self.stored()?.0 {
            let Some(name) = (self.rename)(&origin) else { continue };
            if let Some(other) = origins.insert(name.clone(), origin.clone()) {
                return Err(error!(
                    Invalid,
                    "tensors {other:?} and {origin:?} are both renamed to {name:?}; if they are one weight, tie them"
                ));
            }
            catalog.0.insert(name, stored);
        }
        let mut twice = Vec::new();
        for (alias, name) in &self.ties {
            let Some(stored) = catalog.0.remove(alias) else { continue };
            catalog
                .0
                .entry(name.clone())
                .and_modify(|_| twice.push((alias, name, stored.clone())))
                .or_insert(stored);
        }
        catalog.fit(&self.path, blocks, self.tolerated)?;

        for block in blocks {
            for tensor in &block.tensors {
                for (alias, name, second) in
                    twice.iter().filter(|(_, name, _)| **name == tensor.name)
                {
                    let first = &catalog.0[*name];
                    let mut crc = |stored: &Stored| reader.read(block, tensor, stored, None);
                    if (first.dtype, &first.shape) != (second.dtype, &second.shape)
                        || crc(first)? != crc(second)?
                    {
                        return Err(bad(
                            &self.path,
                            format_args!("does not tie {alias:?} to {name:?}: they differ"),
                        ));
                    }
                }
            }
        }
        Ok(catalog)
    }

    fn stored(&self) -> Result<Catalog> {
        let mut path = self.path.clone();
        if path.is_dir() {
            // A link that leads nowhere is found too, and then named.
            let found = [SINGLE, index::NAME]
                .map(|name| path.join(name))
                .into_iter()
                .find(|file| file.symlink_metadata().is_ok());
            path = found.ok_or_else(|| {
                bad(&path, format_args!("has neither {SINGLE} nor {}", index::NAME))
            })?;
        }
        if path.extension().is_none_or(|extension| extension != "json") {
            return Catalog::of_file(&path, None);
        }
        let mut catalog = Catalog::default();
        for (file, names) in index::parse(&path, &files::read_text(&path)?)? {
            catalog.add(&path.with_file_name(file), &names, None)?;
        }
        Ok(catalog)
    }
}

impl fmt::Debug for Pretrained<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pretrained")
            .field("path", &self.path)
            .field("ties", &self.ties)
            .finish_non_exhaustive()
    }
}

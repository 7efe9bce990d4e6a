//! Loading weights that others have saved.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use super::access::Access;
use super::catalog::{Catalog, Stored, Tolerated};
use super::files::{self, bad};
use super::index;
use super::memory::{Home, Memory, Section, sections};
use super::read::{Reader, Source};
use crate::error::{Result, error};
use crate::model::DataParallel;

const SINGLE: &str = "model.safetensors";

/// The file by which a model folder is read. A link that leads nowhere is found too, and then named.
pub(super) fn entry_of(folder: &Path) -> Option<PathBuf> {
    let files = [SINGLE, index::NAME].map(|name| folder.join(name));
    files.into_iter().find(|file| file.symlink_metadata().is_ok())
}

/// Weights in safetensors files, as `f32`, `bf16` or `f16`. Each rank reads its shards, and rounds those
/// that are [frozen as](crate::model::Units::freeze_as) `BF16`. A buffer can also be stored as integers.
///
/// Tensors are renamed first, then transposed, split, joined and tied. A rank reads all of a tensor that it
/// transposes, splits or joins.
///
/// Such files have no checksums. For a checkpoint, [`load`](super::load) checks the manifest's.
///
/// ```
/// use devicemesh::checkpoint::Pretrained;
/// # use devicemesh::model::{Init, Units};
/// # use devicemesh::{DeviceMesh, Hsdp, HsdpConfig};
/// # let (mesh, mut units) = (DeviceMesh::new("cpu", [1], ["shard"])?, Units::new());
/// # let (unit, folder) = (units.add_unit("all"), "tests/reference/llama/tied");
/// # let width = Pretrained::new(folder).shapes()?["model.norm.weight"][0];
///
/// units.add_param(unit, "norm.weight", [width], Init::Constant(0.0));
/// units.add_param(unit, "new_head.weight", [2, width], Init::Constant(0.0));
/// let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
/// let weights = Pretrained::new(folder).rename(|name| name.strip_prefix("model.").map(String::from));
/// let unmatched = weights.allow_missing().allow_extra().load(&model)?;
/// assert_eq!(unmatched.missing, ["new_head.weight"]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
pub struct Pretrained<'a> {
    path: PathBuf,
    rename: Box<Rename<'a>>,
    transpose: Box<dyn Fn(&str) -> bool + 'a>,
    splits: Vec<Parts>,
    joins: Vec<Parts>,
    /// The parameter for which each further name stands.
    ties: BTreeMap<String, String>,
    tolerated: Tolerated,
}

/// The names of a tensor, and of its parts along an axis.
struct Parts {
    whole: String,
    axis: usize,
    parts: Vec<String>,
}

impl Parts {
    fn new(
        whole: impl Into<String>,
        axis: usize,
        parts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self { whole: whole.into(), axis, parts: parts.into_iter().map(Into::into).collect() }
    }
}

#[cfg(feature = "train")]
type TypeAndShape = (Option<crate::DType>, Vec<usize>);

type Rename<'a> = dyn Fn(&str) -> Option<String> + 'a;

/// What [`Pretrained::load`] was allowed to pass over, under the model's names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unmatched {
    /// Parameters and buffers that have kept their values.
    pub missing: Vec<String>,
    /// Stored tensors that the model does not have.
    pub extra: Vec<String>,
}

impl<'a> Pretrained<'a> {
    /// `path` is a safetensors file, an index of several, or a model's folder with either.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            path: path.as_ref().into(),
            rename: Box::new(|name| Some(name.into())),
            transpose: Box::new(|_| false),
            splits: Vec::new(),
            joins: Vec::new(),
            ties: BTreeMap::new(),
            tolerated: Tolerated::default(),
        }
    }

    /// Maps the name of each stored tensor to the model's name for it, or to `None` to leave it out.
    #[must_use]
    pub fn rename(self, rename: impl Fn(&str) -> Option<String> + 'a) -> Self {
        Self { rename: Box::new(rename), ..self }
    }

    /// Transposes the matrices whose names it chooses, as GPT-2's need.
    #[must_use]
    pub fn transpose(self, choose: impl Fn(&str) -> bool + 'a) -> Self {
        Self { transpose: Box::new(choose), ..self }
    }

    /// Cuts the stored tensor `whole` along an `axis` into the model's `parts`, whose shapes say where.
    #[must_use]
    pub fn split(
        mut self,
        whole: impl Into<String>,
        axis: usize,
        parts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.splits.push(Parts::new(whole, axis, parts));
        self
    }

    /// Joins the stored `parts` along an `axis` into the model's tensor `whole`.
    #[must_use]
    pub fn join(
        mut self,
        parts: impl IntoIterator<Item = impl Into<String>>,
        axis: usize,
        whole: impl Into<String>,
    ) -> Self {
        self.joins.push(Parts::new(whole, axis, parts));
        self
    }

    /// Says that `alias`, after renaming, is the same weight as the parameter `name`. The files may have
    /// either or both; two that differ are an error. If the model has both, both get that weight.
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
    pub fn load(&self, model: &dyn DataParallel) -> Result<Unmatched> {
        let (mut memory, mut reader) = (Memory { model, optimizers: Vec::new() }, Reader::new());
        let (access, sections) = (Access::new(model, "(load)")?, sections(memory.weights()));
        let mut open = || {
            memory.expect_none_lent()?;
            let catalog = self.catalog(&sections, &mut reader)?;
            Ok((self.unmatched(&catalog, &sections)?, catalog.fingerprint()?, catalog))
        };
        let (peers, purpose) = (&access.peers, "load pretrained weights");
        let (unmatched, fingerprint, catalog) = peers.all_succeed(purpose, open())?;
        peers.expect_same_files(purpose, fingerprint)?;
        let sources = sections.into_iter().map(|section| Source { section, catalog: &catalog });
        reader.fill(&mut memory, &Vec::from_iter(sources), None).map(|()| unmatched)
    }

    /// The shape of each stored tensor, under its stored name. It reads only headers, and needs no job.
    pub fn shapes(&self) -> Result<BTreeMap<String, Vec<usize>>> {
        Ok(self.stored()?.0.into_iter().map(|(name, stored)| (name, stored.shape)).collect())
    }

    /// The type and the shape of each stored tensor, after renaming and tying. A type that cannot be loaded is `None`.
    #[cfg(feature = "train")]
    pub(crate) fn describe(&self) -> Result<BTreeMap<String, TypeAndShape>> {
        let described = self.stored()?.0.into_iter().filter_map(|(name, stored)| {
            let name = (self.rename)(&name)?;
            Some((self.ties.get(&name).cloned().unwrap_or(name), (stored.dtype.ok(), stored.shape)))
        });
        Ok(described.collect())
    }

    fn unmatched(&self, catalog: &Catalog, sections: &[Section]) -> Result<Unmatched> {
        let (ours, stored) = (names(sections), BTreeSet::from_iter(catalog.0.keys()));
        if ours.is_disjoint(&stored) {
            let firsts = [&stored, &ours].map(|names| Vec::from_iter(names.iter().take(2)));
            let [stored, ours] = firsts;
            let fault = format!("has no tensor of the model: it has {stored:?}, and not {ours:?}");
            return Err(bad(&self.path, fault));
        }
        let only = |one: &BTreeSet<&String>, other| {
            one.difference(other).map(|&name| name.clone()).collect()
        };
        Ok(Unmatched { missing: only(&ours, &stored), extra: only(&stored, &ours) })
    }

    /// The stored tensors under the model's names, if they fit it.
    fn catalog(&self, sections: &[Section], reader: &mut Reader) -> Result<Catalog> {
        let (mut catalog, mut origins) = (Catalog::default(), BTreeMap::new());
        for (origin, stored) in self.stored()?.0 {
            let Some(name) = (self.rename)(&origin) else { continue };
            if let Some(other) = origins.insert(name.clone(), origin.clone()) {
                return Err(error!(
                    Invalid,
                    "tensors {other:?} and {origin:?} are both renamed to {name:?}; if they are one weight, tie them"
                ));
            }
            let stored = if (self.transpose)(&name) { stored.transposed(&name)? } else { stored };
            catalog.0.insert(name, stored);
        }
        self.split_and_join(&mut catalog, sections)?;
        // Integers in a parameter are quantised weights, which must not pass for their values.
        for tensor in
            sections.iter().filter(|it| it.home == Home::Buffers).flat_map(|it| &it.tensors)
        {
            catalog
                .0
                .get_mut(&tensor.name)
                .map_or(Ok(()), |stored| stored.widen_counts(&tensor.name))?;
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
        let ours = names(sections);
        for (alias, name) in self.ties.iter().filter(|(alias, _)| ours.contains(alias)) {
            catalog.0.extend(catalog.0.get(name).map(|stored| (alias.clone(), stored.clone())));
        }
        catalog.fit(&self.path, sections, self.tolerated)?;

        for section in sections {
            for tensor in &section.tensors {
                for (alias, name, second) in
                    twice.iter().filter(|(_, name, _)| **name == tensor.name)
                {
                    let first = &catalog.0[*name];
                    let mut crc = |stored: &Stored| reader.read(section, tensor, stored, None);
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

    fn split_and_join(&self, catalog: &mut Catalog, sections: &[Section]) -> Result<()> {
        let tensors = sections.iter().flat_map(|section| &section.tensors);
        let shapes =
            BTreeMap::from_iter(tensors.map(|tensor| (&tensor.name, tensor.part.global_shape())));
        let take = |catalog: &mut Catalog, name: &String, action: &str| {
            let lacking = || bad(&self.path, format_args!("has no tensor {name:?} to {action}"));
            catalog.0.remove(name).ok_or_else(lacking)
        };
        let put = |catalog: &mut Catalog, name: &String, stored| match catalog
            .0
            .insert(name.clone(), stored)
        {
            None => Ok(()),
            Some(_) => {
                Err(error!(Invalid, "a split or a join makes {name:?}, which is there already"))
            }
        };
        for Parts { whole, axis, parts } in &self.splits {
            let len = |part: &String| {
                let len = shapes.get(part).and_then(|shape| shape.get(*axis)).copied();
                len.ok_or_else(|| {
                    error!(
                        Invalid,
                        "cannot split {whole:?}: the model has no {part:?} with an axis {axis}"
                    )
                })
            };
            let lens = parts.iter().map(len).collect::<Result<Vec<_>>>()?;
            for (name, stored) in
                parts.iter().zip(take(catalog, whole, "split")?.split(whole, *axis, &lens)?)
            {
                put(catalog, name, stored)?;
            }
        }
        for Parts { whole, axis, parts } in &self.joins {
            let parts =
                parts.iter().map(|part| take(catalog, part, "join")).collect::<Result<_>>()?;
            put(catalog, whole, Stored::join(parts, whole, *axis)?)?;
        }
        Ok(())
    }

    fn stored(&self) -> Result<Catalog> {
        let mut path = self.path.clone();
        if path.is_dir() {
            path = entry_of(&path).ok_or_else(|| {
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

fn names(sections: &[Section]) -> BTreeSet<&String> {
    sections.iter().flat_map(|section| &section.tensors).map(|tensor| &tensor.name).collect()
}

impl fmt::Debug for Pretrained<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pretrained")
            .field("path", &self.path)
            .field("ties", &self.ties)
            .finish_non_exhaustive()
    }
}

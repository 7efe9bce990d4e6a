//! Which rank sits where, as pure arithmetic.
//!
//! The *root* is the list of ranks that a layout was first built from, and a *position* is an index
//! into it. Slicing, flattening and concatenating share the root and only rearrange strides over
//! it, so they are exact for any order of ranks, and every rank works out the same answer alone.

mod display;
mod factor;
mod reshape;

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

use ndarray::{ArrayD, ArrayRef, Dimension};

use self::factor::Factors;
use super::dim::{Dim, Selector};
use super::shape::rank_count;
use crate::Result;
use crate::error::{ensure, error};

/// An n-dimensional arrangement of ranks, with optional names for its dimensions.
///
/// It is a plain value that talks to no process, so a mesh of any size can be planned on a laptop.
/// Layouts are equal when their shapes, names and ranks are, however they were made.
///
/// ```
/// use devicemesh::mesh::Layout;
///
/// let layout = Layout::new([2, 4])?.named(["replicate", "shard"])?;
/// assert_eq!(layout.coordinate(5), Some(vec![1, 1]));
/// assert_eq!(layout.group("replicate", 5)?, [1, 5]);
/// assert_eq!(layout.group("shard", 5)?, [4, 5, 6, 7]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone)]
pub struct Layout {
    /// The rank at each position.
    root: Arc<[usize]>,
    /// The position of coordinate `[0, 0, ..]`.
    base: usize,
    axes: Vec<Axis>,
    // Both follow from `axes`, and are kept so that they can be lent as slices.
    shape: Vec<usize>,
    names: Option<Vec<String>>,
}

/// One dimension of a layout.
#[derive(Clone)]
struct Axis {
    name: Option<String>,
    factors: Factors,
}

impl Layout {
    /// The most ranks in one layout. It turns a mistyped size into an error, not a huge allocation.
    pub const MAX_RANKS: usize = 1 << 20;

    /// Ranks `0..n` in row-major order: neighbours along the last dimension are consecutive.
    pub fn new(shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        Self::over((0..rank_count(shape)?).collect(), shape)
    }

    /// Exactly these ranks, in the array's logical order. They may be any subset of the world.
    ///
    /// ```
    /// # use devicemesh::mesh::Layout;
    /// let layout = Layout::from_ranks(&ndarray::array![[7, 5], [3, 1]])?;
    /// assert_eq!(layout.group(0, 1)?, [5, 1]);
    /// assert!(!layout.contains(0));
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn from_ranks<D: Dimension>(ranks: &ArrayRef<usize, D>) -> Result<Self> {
        rank_count(ranks.shape())?;
        if let Some(rank) = first_repeat(ranks.iter()) {
            return Err(error!(
                Invalid,
                "rank {rank} is repeated in the mesh; list each rank once"
            ));
        }
        Self::over(ranks.iter().copied().collect(), ranks.shape())
    }

    /// Names the dimensions, each differently, replacing any names that they had.
    pub fn named(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Result<Self> {
        for (axis, name) in self.axes.iter_mut().zip(names_for(&self.shape, names)?) {
            axis.name = Some(name);
        }
        Self::assemble(self.root, self.base, self.axes)
    }

    /// The number of dimensions.
    pub fn ndim(&self) -> usize {
        self.axes.len()
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// The names of the dimensions, if every one has a name.
    pub fn names(&self) -> Option<&[String]> {
        self.names.as_deref()
    }

    /// The number of ranks along `dim`.
    pub fn dim_size(&self, dim: impl Dim) -> Result<usize> {
        Ok(self.shape[self.dim_index(dim)?])
    }

    /// Where `dim` comes among the dimensions.
    pub fn dim_index(&self, dim: impl Dim) -> Result<usize> {
        match dim.selector() {
            Selector::Index(index) if index < self.ndim() => Ok(index),
            Selector::Index(index) => Err(error!(
                Invalid,
                "mesh {} has no dimension {index}; use an index below {}",
                self.summary(),
                self.ndim()
            )),
            Selector::Name(name) => {
                let found = self.axes.iter().position(|axis| axis.name.as_deref() == Some(name));
                found.ok_or_else(|| {
                    let advice = match self.names {
                        Some(_) => "use one of those names",
                        None => "use an index, or name the dimensions first",
                    };
                    error!(Invalid, "mesh {} has no dimension {name:?}; {advice}", self.summary())
                })
            }
        }
    }

    /// The rank at every coordinate.
    pub fn ranks(&self) -> ArrayD<usize> {
        ArrayD::from_shape_vec(self.shape(), self.rank_list())
            .expect("the shape is the sizes of the axes that list the ranks")
    }

    /// Whether `rank` has a place here.
    pub fn contains(&self, rank: usize) -> bool {
        self.position(rank).is_some()
    }

    /// The index of `rank` along each dimension, or `None` if it has no place here.
    pub fn coordinate(&self, rank: usize) -> Option<Vec<usize>> {
        let position = self.position(rank)?;
        Some(self.axes.iter().map(|axis| axis.factors.index(position)).collect())
    }

    /// The ranks along `dim` through `rank`. They are in the mesh's order, never sorted, so a
    /// rank's place in its group is its coordinate.
    pub fn group(&self, dim: impl Dim, rank: usize) -> Result<Vec<usize>> {
        let along = &self.axes[self.dim_index(dim)?].factors;
        Ok(self.line(along, along.origin(self.locate(rank)?)))
    }

    /// Every group along `dim`, in row-major order of the other dimensions.
    ///
    /// ```
    /// # use devicemesh::mesh::Layout;
    /// assert_eq!(Layout::new([2, 3])?.groups(0)?, [[0, 3], [1, 4], [2, 5]]);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn groups(&self, dim: impl Dim) -> Result<Vec<Vec<usize>>> {
        let mut others = self.axes.clone();
        let along = others.remove(self.dim_index(dim)?).factors;
        Ok(joined(&others).offsets().map(|offset| self.line(&along, self.base + offset)).collect())
    }

    /// What messages call a dimension: its name, or its index if it has none.
    pub(crate) fn label(&self, index: usize) -> String {
        self.axes[index].name.clone().unwrap_or_else(|| index.to_string())
    }

    /// An unnamed layout of a whole root.
    fn over(root: Arc<[usize]>, shape: &[usize]) -> Result<Self> {
        let axes = Factors::row_major(shape).map(|factors| Axis { name: None, factors });
        Self::assemble(root, 0, axes.collect())
    }

    /// Every layout is made here, so no operation can leave a name empty or repeated.
    fn assemble(root: Arc<[usize]>, base: usize, axes: Vec<Axis>) -> Result<Self> {
        let given: Vec<_> = axes.iter().filter_map(|axis| axis.name.as_deref()).collect();
        ensure!(!given.contains(&""), "a name is empty in {given:?}; give each dimension a name");
        if let Some(name) = first_repeat(&given) {
            return Err(error!(
                Invalid,
                "the name {name:?} is repeated in {given:?}; give each dimension its own"
            ));
        }
        let shape = axes.iter().map(|axis| axis.factors.size()).collect();
        let names = axes.iter().map(|axis| axis.name.clone()).collect();
        Ok(Self { root, base, axes, shape, names })
    }

    fn position(&self, rank: usize) -> Option<usize> {
        let position = self.root.iter().position(|&candidate| candidate == rank)?;
        // The root also holds the ranks of parallel slices, which lead back to another base.
        (joined(&self.axes).origin(position) == self.base).then_some(position)
    }

    /// The position of a rank that has to be here.
    fn locate(&self, rank: usize) -> Result<usize> {
        self.position(rank).ok_or_else(|| {
            let mesh = self.summary();
            error!(Invalid, "rank {rank} is not in mesh {mesh}; check with `contains` first")
        })
    }

    fn line(&self, along: &Factors, origin: usize) -> Vec<usize> {
        along.offsets().map(|offset| self.root[origin + offset]).collect()
    }

    /// All ranks, in row-major order.
    fn rank_list(&self) -> Vec<usize> {
        self.line(&joined(&self.axes), self.base)
    }
}

impl PartialEq for Layout {
    fn eq(&self, other: &Self) -> bool {
        self.shape == other.shape
            && self.axes.iter().zip(&other.axes).all(|(ours, theirs)| ours.name == theirs.name)
            && self.rank_list() == other.rank_list()
    }
}

impl Eq for Layout {}

/// The axes taken as one, in row-major order.
fn joined(axes: &[Axis]) -> Factors {
    Factors::join(axes.iter().map(|axis| &axis.factors))
}

/// Collects one name for each of `sizes`.
fn names_for(sizes: &[usize], names: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<String>> {
    let names: Vec<_> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
    ensure!(
        names.len() == sizes.len(),
        "the names {names:?} do not match the sizes {sizes:?}; give one name for each dimension"
    );
    Ok(names)
}

fn first_repeat<T: Copy + Eq + Hash>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut seen = HashSet::new();
    items.into_iter().find(|&item| !seen.insert(item))
}

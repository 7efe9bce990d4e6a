//! Layouts made from other layouts: slice and concatenate, flatten and unflatten.

use super::factor::Factors;
use super::{Axis, Layout, first_repeat, joined, names_for};
use crate::Result;
use crate::error::{ensure, error};
use crate::mesh::Dim;
use crate::mesh::shape::checked_product;

impl Layout {
    /// The part of this layout that spans `dims`, in the order asked, and passes through `rank`.
    ///
    /// ```
    /// # use devicemesh::mesh::Layout;
    /// let layout = Layout::new([2, 2, 2])?.named(["replicate", "shard", "tp"])?;
    /// let hsdp = layout.slice(["replicate", "shard"], 5)?;
    /// assert_eq!(hsdp.ranks(), ndarray::array![[1, 3], [5, 7]].into_dyn());
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn slice(&self, dims: impl IntoIterator<Item: Dim>, rank: usize) -> Result<Self> {
        let axes = self.select("slice", dims)?.into_iter().map(|index| self.axes[index].clone());
        self.through(rank, axes.collect())
    }

    /// The dimensions of `parts` side by side. Each part is a slice through `rank` of the same
    /// layout, which may have been flattened or unflattened on the way, and no two may overlap.
    ///
    /// ```
    /// # use devicemesh::mesh::Layout;
    /// let layout = Layout::new([2, 2, 2])?.named(["replicate", "shard", "tp"])?;
    /// let (tp, shard) = (layout.slice(["tp"], 5)?, layout.slice(["shard"], 5)?);
    /// assert_eq!(Layout::concatenate([&tp, &shard], 5)?, layout.slice(["tp", "shard"], 5)?);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn concatenate<'a>(parts: impl IntoIterator<Item = &'a Self>, rank: usize) -> Result<Self> {
        let parts: Vec<_> = parts.into_iter().collect();
        ensure!(!parts.is_empty(), "there are no meshes to concatenate; give at least one");
        for (index, part) in parts.iter().enumerate() {
            part.locate(rank)?;
            parts[..index].iter().try_for_each(|earlier| earlier.check_fits_beside(part))?;
        }
        parts[0].through(rank, parts.iter().flat_map(|part| &part.axes).cloned().collect())
    }

    /// Merges `dims` into one dimension, in which the last one asked runs fastest. It takes the
    /// place of the earliest of them, and their names joined with `_` if they all have one.
    ///
    /// ```
    /// # use devicemesh::mesh::Layout;
    /// let layout = Layout::new([2, 2, 2])?.named(["a", "b", "c"])?.flatten(["c", "a"])?;
    /// assert_eq!(layout.shape(), [4, 2]);
    /// assert_eq!(layout.group("c_a", 0)?, [0, 4, 1, 5]);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn flatten(&self, dims: impl IntoIterator<Item: Dim>) -> Result<Self> {
        let indices = self.select("flatten", dims)?;
        let names: Option<Vec<_>> =
            indices.iter().map(|&index| self.axes[index].name.as_deref()).collect();
        self.merge(&indices, names.map(|names| names.join("_")))
    }

    /// Like [`flatten`](Self::flatten), with a name of your own for the new dimension.
    pub fn flatten_as(&self, dims: impl IntoIterator<Item: Dim>, name: &str) -> Result<Self> {
        self.merge(&self.select("flatten", dims)?, Some(name.to_owned()))
    }

    /// Splits `dim`, in place, into dimensions whose `sizes` multiply to its own.
    ///
    /// Any such sizes work. But if they cut across dimensions that were flattened out of order or
    /// from far apart, the result starts afresh from its own ranks, and its slices can be
    /// [concatenated](Self::concatenate) only with each other.
    ///
    /// ```
    /// # use devicemesh::mesh::Layout;
    /// let layout = Layout::new([8])?.unflatten(0, [2, 4], ["replicate", "shard"])?;
    /// assert_eq!(layout, Layout::new([2, 4])?.named(["replicate", "shard"])?);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn unflatten(
        &self,
        dim: impl Dim,
        sizes: impl AsRef<[usize]>,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self> {
        let (index, sizes) = (self.dim_index(dim)?, sizes.as_ref());
        ensure!(
            !sizes.is_empty() && checked_product(sizes) == Some(self.shape[index]),
            "cannot unflatten dimension {} of mesh {} into {sizes:?}; give sizes that multiply to {}",
            self.label(index),
            self.summary(),
            self.shape[index]
        );
        let names = names_for(sizes, names)?;
        let Some(parts) = self.axes[index].factors.split(sizes) else {
            // In a fresh root each dimension is a single factor, and that always splits.
            return self.rerooted()?.unflatten(index, sizes, names);
        };
        let parts = names.into_iter().zip(parts);
        let mut axes = self.axes.clone();
        axes.splice(index..=index, parts.map(|(name, factors)| Axis { name: Some(name), factors }));
        Self::assemble(self.root.clone(), self.base, axes)
    }

    /// The indices of `dims`: at least one, and none twice.
    fn select(&self, verb: &str, dims: impl IntoIterator<Item: Dim>) -> Result<Vec<usize>> {
        let indices: Vec<_> =
            dims.into_iter().map(|dim| self.dim_index(dim)).collect::<Result<_>>()?;
        ensure!(
            !indices.is_empty(),
            "cannot {verb} mesh {} by no dimensions; give at least one",
            self.summary()
        );
        match first_repeat(&indices) {
            None => Ok(indices),
            Some(&index) => Err(error!(
                Invalid,
                "cannot {verb} mesh {}: dimension {} is repeated; give each one once",
                self.summary(),
                self.label(index)
            )),
        }
    }

    /// The layout in this root that spans `axes` and passes through `rank`.
    fn through(&self, rank: usize, axes: Vec<Axis>) -> Result<Self> {
        let base = joined(&axes).origin(self.locate(rank)?);
        Self::assemble(self.root.clone(), base, axes)
    }

    fn check_fits_beside(&self, other: &Self) -> Result<()> {
        let fault = if self.root != other.root {
            "they come from different meshes; slice both from the same one"
        } else if !joined(&self.axes).is_independent_of(&joined(&other.axes)) {
            "their dimensions overlap; use each dimension of their parent once"
        } else {
            return Ok(());
        };
        let (ours, theirs) = (self.summary(), other.summary());
        Err(error!(Invalid, "cannot concatenate mesh {ours} and mesh {theirs}: {fault}"))
    }

    fn merge(&self, indices: &[usize], name: Option<String>) -> Result<Self> {
        let factors = Factors::join(indices.iter().map(|&index| &self.axes[index].factors));
        // The earliest of the merged dimensions takes this, and leaves nothing for the later ones.
        let mut merged = Some(Axis { name, factors });
        let axes = self.axes.iter().enumerate().filter_map(|(index, axis)| {
            if indices.contains(&index) { merged.take() } else { Some(axis.clone()) }
        });
        Self::assemble(self.root.clone(), self.base, axes.collect())
    }

    /// An equal layout whose root is its own ranks.
    fn rerooted(&self) -> Result<Self> {
        let axes = self.axes.iter().zip(Factors::row_major(&self.shape));
        let axes = axes.map(|(axis, factors)| Axis { name: axis.name.clone(), factors });
        Self::assemble(self.rank_list().into(), 0, axes.collect())
    }
}

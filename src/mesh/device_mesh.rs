//! A layout of ranks with a group for each dimension.

use std::fmt;

use ndarray::Array2;

use super::{CP, Dim, Layout, PP, TP};
use crate::comm::{Group, Origin};
use crate::device::Device;
use crate::error::{Ranks, Result, ensure, error};
use crate::world::World;

/// An n-dimensional arrangement of ranks, with one [`Group`] for each dimension.
///
/// Building one is collective: its members compare shapes, names and devices, and a difference is
/// an error on all of them. Clones and [slices](Self::slice) share their parent's groups.
///
/// ```
/// use devicemesh::{DeviceMesh, World, mesh::Layout};
///
/// // A launched program says `DeviceMesh::new("cpu", [2, 4], ["replicate", "shard"])` instead.
/// let groups = World::on_threads(8, |world| {
///     let layout = Layout::new([2, 4])?.named(["replicate", "shard"])?;
///     let mesh = DeviceMesh::from_layout(&world, "cpu", layout)?;
///     mesh.group("replicate").map(|group| group.ranks().to_vec())
/// })?;
/// assert_eq!(groups[5], Ok(vec![1, 5]));
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone)]
pub struct DeviceMesh {
    layout: Layout,
    /// One for each dimension, or none on a rank that is not in the mesh.
    groups: Vec<Group>,
    device: Device,
    world: World,
}

impl DeviceMesh {
    /// Arranges all ranks of this process's job, row-major, on `"cpu"` or `"cuda"`.
    ///
    /// ```
    /// // With no launcher, a program is a world of one.
    /// let mesh = devicemesh::DeviceMesh::new("cpu", [1, 1], ["replicate", "shard"])?;
    /// assert_eq!(mesh.group("shard")?.ranks(), [0]);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn new(
        device: impl AsRef<str>,
        shape: impl AsRef<[usize]>,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self> {
        let layout = Layout::new(shape)?.named(names)?;
        Self::from_layout(&World::global()?, device, layout)
    }

    /// Arranges all ranks of this process's job with a row for each host, wherever the launcher has put
    /// them. The second dimension then stays inside a host, where links are fast.
    ///
    /// ```
    /// let mesh = devicemesh::DeviceMesh::over_hosts("cpu", ["replicate", "shard"])?;
    /// assert_eq!(mesh.shape(), [1, 1]);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn over_hosts(device: impl AsRef<str>, names: [&str; 2]) -> Result<Self> {
        let world = World::global()?;
        Self::from_layout(&world, device, by_host(world.hosts())?.named(names)?)
    }

    /// Arranges all ranks of a job as `layout` says: without names, or in any order.
    pub fn from_layout(world: &World, device: impl AsRef<str>, layout: Layout) -> Result<Self> {
        let device = Device::open(device.as_ref().parse()?, world.local_rank())?;
        let (shape, needed, found) = (layout.shape(), layout.size(), world.size());
        ensure!(
            needed == found,
            "mesh {shape:?} needs {needed} rank{}, but this job has {found}; start it with \
             `devicemesh run --nproc-per-node {needed} <program>`",
            if needed == 1 { "" } else { "s" }
        );
        Self::build(world, device, layout)
    }

    /// Arranges some ranks of a job. The others need not call this; if they do, they get a mesh
    /// that says they are [no member](Self::is_member), and has no groups.
    pub fn subset(world: &World, device: impl AsRef<str>, layout: Layout) -> Result<Self> {
        Self::build(world, Device::open(device.as_ref().parse()?, world.local_rank())?, layout)
    }

    /// A mesh of existing groups, one for each dimension of `layout`. It does not communicate.
    pub fn from_groups(layout: Layout, groups: impl IntoIterator<Item = Group>) -> Result<Self> {
        let groups = Vec::from_iter(groups);
        let (needed, found) = (layout.ndim(), groups.len());
        ensure!(
            needed == found,
            "mesh {} needs {needed} groups, but got {found}",
            layout.summary()
        );
        let (world, device) = (groups[0].world().clone(), groups[0].device().clone());
        for (index, group) in groups.iter().enumerate() {
            let (label, line) = (layout.label(index), layout.group(index, world.rank())?);
            ensure!(
                group.ranks() == line,
                "dimension {label:?} needs a group of ranks {line:?}, but got {group:?}"
            );
            ensure!(
                group.world().is_same_job(&world) && *group.device() == device,
                "a mesh's groups share one job and one device, but {group:?} and {:?} do not",
                groups[0]
            );
        }
        Ok(Self { layout, groups, device, world })
    }

    fn build(world: &World, device: Device, layout: Layout) -> Result<Self> {
        crate::device::threads::share_cores(world.local_size())?;
        if let Some(rank) = layout.ranks().iter().find(|&&rank| rank >= world.size()) {
            let (mesh, size) = (layout.summary(), world.size());
            return Err(error!(
                Invalid,
                "mesh {mesh} has rank {rank}, but this job's ranks are 0 to {}",
                size - 1
            ));
        }
        let mut mesh = Self { layout, groups: Vec::new(), device, world: world.clone() };
        if mesh.layout.contains(world.rank()) {
            mesh.groups = mesh.open_groups(0..mesh.ndim())?;
        }
        Ok(mesh)
    }

    /// Makes the groups of some dimensions, once all members have agreed on the layout.
    fn open_groups(&self, dims: impl Iterator<Item = usize>) -> Result<Vec<Group>> {
        let Self { layout, device, world, .. } = self;
        let mesh = format!("the {} mesh {}", device.kind(), layout.summary());
        world.meet(&self.members(), format_args!("build {mesh}"), &())?;
        let origin = if layout.size() == world.size() { Origin::World } else { Origin::Members };
        let open = |index| {
            let (name, ranks) = (layout.label(index), layout.group(index, world.rank())?);
            let purpose = format!("make group {name:?} of {mesh}");
            Group::open(world, device, name, ranks, &purpose, origin)
        };
        dims.map(open).collect()
    }

    /// All ranks of the mesh, row-major.
    pub(crate) fn members(&self) -> Vec<usize> {
        self.layout.ranks().into_iter().collect()
    }

    /// This rank's place among the [members](Self::members).
    pub(crate) fn place(&self) -> usize {
        self.groups.iter().fold(0, |place, group| place * group.size() + group.rank())
    }

    /// The group of the dimension called `name`, if there is one and it has several ranks.
    pub(crate) fn working_group(&self, name: &str) -> Option<&Group> {
        let dim = self.names()?.iter().position(|known| known == name)?;
        self.groups.get(dim).filter(|group| group.size() > 1)
    }

    /// Which of the mesh's data-parallel ranks this is, and how many there are. Ranks that differ
    /// only along `"pp"`, `"cp"` and `"tp"` work on the same samples, and so count as one.
    pub fn data_rank(&self) -> (usize, usize) {
        let shares_samples = |dim: usize| {
            self.names().is_some_and(|names| [PP, CP, TP].contains(&names[dim].as_str()))
        };
        let groups = self.groups.iter().enumerate().filter(|&(dim, _)| !shares_samples(dim));
        groups.fold((0, 1), |(rank, count), (_, group)| {
            (rank * group.size() + group.rank(), count * group.size())
        })
    }

    /// Which rank sits where.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The number of dimensions.
    pub fn ndim(&self) -> usize {
        self.layout.ndim()
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.layout.size()
    }

    /// The size of one dimension.
    pub fn dim_size(&self, dim: impl Dim) -> Result<usize> {
        self.layout.dim_size(dim)
    }

    /// The dimensions' names, if all have one.
    pub fn names(&self) -> Option<&[String]> {
        self.layout.names()
    }

    /// The world rank at each position.
    pub fn ranks(&self) -> ndarray::ArrayD<usize> {
        self.layout.ranks()
    }

    /// This rank's number in the job, on a slice too. For its place there, see [`dim_rank`](Self::dim_rank).
    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// Whether this rank is in the mesh. Only a [subset](Self::subset) can leave it out.
    pub fn is_member(&self) -> bool {
        !self.groups.is_empty()
    }

    /// This rank's position, if it is a member.
    pub fn coordinate(&self) -> Option<Vec<usize>> {
        self.is_member().then(|| self.groups.iter().map(Group::rank).collect())
    }

    /// This rank's position along one dimension, which is also its place in that dimension's group.
    pub fn dim_rank(&self, dim: impl Dim) -> Result<usize> {
        self.group(dim).map(Group::rank)
    }

    /// This rank's group along one dimension.
    pub fn group(&self, dim: impl Dim) -> Result<&Group> {
        Ok(&self.groups()?[self.layout.dim_index(dim)?])
    }

    /// This rank's group along each dimension.
    pub fn groups(&self) -> Result<&[Group]> {
        let (rank, layout) = (self.rank(), &self.layout);
        ensure!(
            self.is_member(),
            "rank {rank} is not in mesh {}, so it has no groups there",
            layout.summary()
        );
        Ok(&self.groups)
    }

    /// One group of all the mesh's ranks, row-major. All members call it.
    ///
    /// Where several dimensions have more than one rank, each call makes a new group, so keep it.
    pub fn whole_group(&self) -> Result<Group> {
        match self.groups()?.iter().find(|group| group.size() == self.size()) {
            Some(group) => Ok(group.clone()),
            None => self.flatten(0..self.ndim())?.group(0).cloned(),
        }
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The job that the mesh is part of.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// The sub-mesh through this rank along `dims`, in that order. It does not communicate.
    pub fn slice(&self, dims: impl IntoIterator<Item: Dim>) -> Result<Self> {
        let (dims, groups) = (self.indices(dims)?, self.groups()?);
        let layout = self.layout.slice(&dims, self.rank())?;
        Ok(self.derive(layout, dims.iter().map(|&dim| groups[dim].clone()).collect()))
    }

    /// As [`slice`](Self::slice), but with no `dims` it is a mesh of this rank alone.
    pub(crate) fn slice_or_alone(&self, dims: &[usize]) -> Result<Self> {
        if dims.iter().copied().eq(0..self.ndim()) {
            return Ok(self.clone());
        }
        match dims {
            [] => Self::build(
                &self.world,
                self.device.clone(),
                Layout::from_ranks(&ndarray::array![self.rank()])?,
            ),
            _ => self.slice(dims.iter().copied()),
        }
    }

    /// Merges `dims` into one dimension, as [`Layout::flatten`] does. All members call it.
    pub fn flatten(&self, dims: impl IntoIterator<Item: Dim>) -> Result<Self> {
        let dims = self.indices(dims)?;
        self.replace(&dims, self.layout.flatten(&dims)?)
    }

    /// As [`flatten`](Self::flatten), with a name for the new dimension.
    pub fn flatten_as(&self, dims: impl IntoIterator<Item: Dim>, name: &str) -> Result<Self> {
        let dims = self.indices(dims)?;
        self.replace(&dims, self.layout.flatten_as(&dims, name)?)
    }

    /// Splits one dimension into several, as [`Layout::unflatten`] does. All members call it.
    pub fn unflatten(
        &self,
        dim: impl Dim,
        sizes: impl AsRef<[usize]>,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self> {
        let dim = self.layout.dim_index(dim)?;
        self.replace(&[dim], self.layout.unflatten(dim, sizes, names)?)
    }

    /// Puts the dimensions of several slices of one mesh side by side. It does not communicate.
    pub fn concatenate<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        let parts = Vec::from_iter(parts);
        let groups = parts.iter().map(|part| part.groups()).collect::<Result<Vec<_>>>()?.concat();
        let rank = parts.first().map_or(0, |part| part.rank());
        Self::from_groups(Layout::concatenate(parts.iter().map(|part| &part.layout), rank)?, groups)
    }

    fn indices(&self, dims: impl IntoIterator<Item: Dim>) -> Result<Vec<usize>> {
        dims.into_iter().map(|dim| self.layout.dim_index(dim)).collect()
    }

    fn derive(&self, layout: Layout, groups: Vec<Group>) -> Self {
        Self { layout, groups, device: self.device.clone(), world: self.world.clone() }
    }

    /// The mesh of a layout in which new dimensions stand where the earliest of `old` stood.
    fn replace(&self, old: &[usize], layout: Layout) -> Result<Self> {
        let kept = self.groups()?.iter().enumerate().filter(|(dim, _)| !old.contains(dim));
        let mut mesh = self.derive(layout, kept.map(|(_, group)| group.clone()).collect());
        let at = old.iter().copied().min().unwrap_or(0);
        let new = mesh.open_groups(at..at + mesh.ndim() - mesh.groups.len())?;
        mesh.groups.splice(at..at, new);
        Ok(mesh)
    }
}

/// A row for each host, given the number of each rank's.
fn by_host(hosts: &[usize]) -> Result<Layout> {
    let mut ranks = Vec::from_iter(0..hosts.len());
    ranks.sort_by_key(|&rank| hosts[rank]);
    let rows = Vec::from_iter(ranks.chunk_by(|&a, &b| hosts[a] == hosts[b]));
    if let Some(odd) = rows.iter().find(|row| row.len() != rows[0].len()) {
        let [first, odd] = [rows[0], odd].map(Ranks);
        return Err(error!(
            Invalid,
            "a mesh over hosts needs as many ranks on each, but one has {first}, and another {odd}"
        ));
    }
    Layout::from_ranks(&Array2::from_shape_fn([rows.len(), rows[0].len()], |(row, at)| {
        rows[row][at]
    }))
}

/// Draws the grid of ranks.
impl fmt::Display for DeviceMesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.fmt(f)
    }
}

impl fmt::Debug for DeviceMesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Ranks compare this text, so it leaves out which GPU each has.
        write!(f, "DeviceMesh({} on {})", self.layout.summary(), self.device.kind())
    }
}

//! Picking a dimension by name or by index.

/// One dimension of a mesh: its name (`&str`, `String`), its index (`usize`), or a reference to
/// either.
///
/// ```
/// # use devicemesh::mesh::Layout;
/// let layout = Layout::new([2, 4])?.named(["replicate", "shard"])?;
/// assert_eq!(layout.dim_size("shard")?, layout.dim_size(1)?);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[diagnostic::on_unimplemented(note = "a dimension is a name (`&str`) or an index (`usize`)")]
pub trait Dim: Sealed {}

impl Dim for str {}
impl Dim for String {}
impl Dim for usize {}
impl<T: Dim + ?Sized> Dim for &T {}

/// What a [`Dim`] asks for.
pub enum Selector<'a> {
    Name(&'a str),
    Index(usize),
}

/// Cannot be named outside this crate, which keeps the set of [`Dim`] types closed.
pub trait Sealed {
    fn selector(&self) -> Selector<'_>;
}

impl Sealed for str {
    fn selector(&self) -> Selector<'_> {
        Selector::Name(self)
    }
}

impl Sealed for String {
    fn selector(&self) -> Selector<'_> {
        Selector::Name(self)
    }
}

impl Sealed for usize {
    fn selector(&self) -> Selector<'_> {
        Selector::Index(*self)
    }
}

impl<T: Sealed + ?Sized> Sealed for &T {
    fn selector(&self) -> Selector<'_> {
        T::selector(self)
    }
}

//! What `torch.save` writes: an uncompressed ZIP with a pickle, and the *storage* that a tensor is a view of.

use std::io::{Read, Seek};
use std::ops::Range;

use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use super::distcp::shape;
use super::element::Element;
use super::pickle::{Parsed, Pickle, Value};

/// The list of a parameter group's names is the largest that an import reads.
const MAX_PICKLE: u64 = 16 << 20;

pub(super) struct Archive<R> {
    zip: ZipArchive<R>,
    /// The folder that holds all members.
    root: String,
    /// After `torch.serialization.set_crc32_options(False)`, all checksums are 0.
    has_checksums: bool,
    pickle: Vec<u8>,
}

/// Where a tensor's elements lie.
pub(super) struct Storage {
    /// In the archive.
    pub bytes: Range<u64>,
    pub crc: Option<u32>,
    /// Of the first element. This and the strides count elements.
    pub offset: usize,
    pub strides: Vec<usize>,
}

impl<R: Read + Seek> Archive<R> {
    pub fn open(reader: R) -> Parsed<Self> {
        let config = Config { archive_offset: ArchiveOffset::Known(0) };
        let zip = ZipArchive::with_config(config, reader).map_err(|cause| cause.to_string())?;
        let root =
            zip.file_names().find_map(|name| Some(name.ok()?.strip_suffix("/data.pkl")?.into()));
        let root = root.ok_or("its archive has no data.pkl")?;
        let mut archive = Self { zip, root, has_checksums: true, pickle: Vec::new() };
        archive.has_checksums = archive.locate("data.pkl")?.1 != Some(0);
        archive.pickle = archive.read("data.pkl")?;
        let has_order = archive.zip.index_for_name(&archive.path("byteorder")).is_some();
        if has_order && archive.read("byteorder")? != b"little" {
            return Err("it was saved on a big-endian machine".into());
        }
        Ok(archive)
    }

    pub fn pickle(&self) -> Parsed<Pickle<'_>> {
        Pickle::parse(&self.pickle)
    }

    /// The storage of the archive's tensor, which must have this type and shape.
    pub fn storage(&mut self, element: Element, sizes: &[usize]) -> Parsed<Storage> {
        let view = View::of(self.pickle()?.root()).ok_or("its archive holds no plain tensor")?;
        if view.element != element || view.sizes != sizes {
            let (found, listed) = (view.element.name, element.name);
            return Err(format!(
                "its archive holds {:?} of {found}, and the metadata lists {sizes:?} of {listed}",
                view.sizes
            ));
        }
        let (bytes, crc) = self.locate(&format!("data/{}", view.storage))?;
        let storage = Storage { bytes, crc, offset: view.offset, strides: view.strides };
        let held = (storage.bytes.end - storage.bytes.start) / element.size() as u64;
        if storage.end(sizes).is_none_or(|end| end as u64 > held) {
            return Err(format!("it reaches past the {held} elements of its storage"));
        }
        Ok(storage)
    }

    fn path(&self, member: &str) -> String {
        format!("{}/{member}", self.root)
    }

    /// A member's bytes, and their checksum.
    fn locate(&mut self, member: &str) -> Parsed<(Range<u64>, Option<u32>)> {
        let index = self.zip.index_for_name(&self.path(member));
        let index = index.ok_or_else(|| format!("its archive has no {member}"))?;
        let file = self.zip.by_index_raw(index).map_err(|cause| cause.to_string())?;
        let is_plain = file.compression() == CompressionMethod::Stored && !file.encrypted();
        let bytes =
            file.data_start().and_then(|start| Some(start..start.checked_add(file.size())?));
        let bytes = bytes
            .filter(|_| is_plain)
            .ok_or_else(|| format!("its {member} is not stored plainly"))?;
        Ok((bytes, self.has_checksums.then(|| file.crc32())))
    }

    /// A small member.
    fn read(&mut self, member: &str) -> Parsed<Vec<u8>> {
        let (bytes, crc) = self.locate(member)?;
        let len = bytes.end - bytes.start;
        if len > MAX_PICKLE {
            return Err(format!("its {member} has {len} bytes, and the limit is {MAX_PICKLE}"));
        }
        let (index, mut contents) = (self.zip.index_for_name(&self.path(member)), Vec::new());
        let file = self.zip.by_index_raw(index.expect("it was located"));
        let read =
            file.map_err(Into::into).and_then(|file| file.take(len).read_to_end(&mut contents));
        read.map_err(|cause| cause.to_string())?;
        if crc.is_some_and(|crc| crc != crc32fast::hash(&contents)) {
            return Err(format!("the checksum of its {member} is wrong"));
        }
        Ok(contents)
    }
}

impl Storage {
    /// One past the last element that a view with these sizes, none of them 0, has.
    pub fn end(&self, sizes: &[usize]) -> Option<usize> {
        let mut dims = sizes.iter().zip(&self.strides);
        dims.try_fold(self.offset.checked_add(1)?, |end, (size, stride)| {
            end.checked_add(size.checked_sub(1)?.checked_mul(*stride)?)
        })
    }
}

/// The arguments from which PyTorch would rebuild a tensor.
struct View {
    element: Element,
    storage: String,
    offset: usize,
    sizes: Vec<usize>,
    strides: Vec<usize>,
}

impl View {
    fn of(value: Value<'_>) -> Option<Self> {
        let (function, arguments) = match value.call()? {
            ("_rebuild_parameter", arguments) => arguments.item(0)?.call()?,
            call => call,
        };
        // ("storage", its class, its key, its device, its length)
        let storage = arguments.item(0)?.persistent_id()?;
        let (element, count) = match function {
            "_rebuild_tensor_v2" => (Element::of_storage(storage.item(1)?.torch_name()?), 6),
            "_rebuild_tensor_v3" => (Element::named(arguments.item(6)?.torch_name()?), 7),
            _ => return None,
        };
        let (sizes, strides) = (shape(arguments.item(2)?)?, shape(arguments.item(3)?)?);
        // One more argument would say that the values are to be negated or conjugated.
        if arguments.item(count).is_some() || sizes.len() != strides.len() {
            return None;
        }
        let (storage, offset) = (storage.item(2)?.text()?.into(), arguments.item(1)?.count()?);
        Some(Self { element: element.ok()?, storage, offset, sizes, strides })
    }
}

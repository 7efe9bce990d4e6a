//! Where gradients are grouped into buckets, and where backward is cut. It is pure arithmetic.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::device::DType;
use crate::model::Units;

/// The buckets in which gradients are reduced, and the segments of backward that fill them.
///
/// There is one rule. Walk the layers in the order in which backward ends them, and add each to the
/// open bucket of its type. Once a bucket has reached its cap, close it, and cut there. The first
/// bucket of a type has a cap of its own, which counts for no more than the other.
///
/// ```
/// use devicemesh::ddp::BucketPlan;
///
/// let plan = BucketPlan::from_bytes(&[40, 70, 300, 200, 10], 100, 500);
/// assert_eq!(Vec::from_iter(plan.buckets().iter().map(|bucket| bucket.bytes())), [110, 500, 10]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BucketPlan {
    buckets: Vec<Bucket>,
    segments: Vec<Segment>,
}

/// Gradients of one type that are reduced together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    number: usize,
    dtype: DType,
    bytes: usize,
    indices: Vec<usize>,
    params: Vec<String>,
    segment: usize,
}

/// Neighbouring layers that backward runs with no reduction starting in between.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    indices: Range<usize>,
    bytes: usize,
}

/// A parameter or a layer, as the rule sees it.
struct Item {
    index: usize,
    /// `None` if it has nothing to train.
    gradient: Option<(DType, usize)>,
    names: Vec<String>,
}

impl BucketPlan {
    /// The default cap of the first bucket, which is small so that communication starts early.
    pub const FIRST_BUCKET_CAP: usize = 1 << 20;
    /// The default cap of the others.
    pub const BUCKET_CAP: usize = 25 << 20;

    /// The plan for `f32` parameters of these sizes. A cap of zero gives each a bucket of its own.
    pub fn from_bytes(
        sizes_in_ready_order: &[usize],
        first_bucket_cap: usize,
        bucket_cap: usize,
    ) -> Self {
        let typed = Vec::from_iter(sizes_in_ready_order.iter().map(|&bytes| (DType::F32, bytes)));
        Self::from_typed_bytes(&typed, first_bucket_cap, bucket_cap)
    }

    /// As [`from_bytes`](Self::from_bytes), with separate buckets for each type.
    pub fn from_typed_bytes(
        sizes_in_ready_order: &[(DType, usize)],
        first_bucket_cap: usize,
        bucket_cap: usize,
    ) -> Self {
        let item = |(index, &size)| Item { index, gradient: Some(size), names: Vec::new() };
        Self::of(sizes_in_ready_order.iter().enumerate().map(item), first_bucket_cap, bucket_cap)
    }

    /// The plan for layers with so many bytes of trainable `f32` parameters, which may be none.
    pub fn from_layers(
        sizes_in_forward_order: &[usize],
        first_bucket_cap: usize,
        bucket_cap: usize,
    ) -> Self {
        let item = |(index, &bytes): (usize, &usize)| Item {
            index,
            gradient: (bytes > 0).then_some((DType::F32, bytes)),
            names: Vec::new(),
        };
        Self::of(
            sizes_in_forward_order.iter().enumerate().rev().map(item),
            first_bucket_cap,
            bucket_cap,
        )
    }

    /// The plan for a model, whose units are its layers.
    pub(super) fn from_units(units: &Units, first_bucket_cap: usize, bucket_cap: usize) -> Self {
        let item = |index| {
            let trained = units.trainable_of(index).filter(|_| units.holds(index));
            let names = Vec::from_iter(trained.map(|param| param.name().to_owned()));
            let bytes = units.trainable_len(index) * DType::F32.size();
            Item { index, gradient: (!names.is_empty()).then_some((DType::F32, bytes)), names }
        };
        Self::of((0..units.units().len()).rev().map(item), first_bucket_cap, bucket_cap)
    }

    fn of(items: impl Iterator<Item = Item>, first_cap: usize, cap: usize) -> Self {
        let mut plan = Self::default();
        // For each type that has been seen, its current cap and its open bucket.
        let mut types = BTreeMap::<u8, (usize, Option<Bucket>)>::new();
        let mut rest = None;
        for Item { index, gradient, names } in items {
            let bytes = gradient.map_or(0, |(_, bytes)| bytes);
            rest = Some(Segment { indices: index..index + 1, bytes }.joined(rest));
            let Some((dtype, _)) = gradient else { continue };
            let (limit, open) = types.entry(dtype as u8).or_insert((first_cap.min(cap), None));
            let bucket = open.get_or_insert_with(|| Bucket::empty(dtype));
            bucket.bytes = bucket.bytes.saturating_add(bytes);
            bucket.indices.push(index);
            bucket.params.extend(names);
            if bucket.bytes >= *limit {
                *limit = cap;
                plan.cut(open.take(), rest.take());
            }
        }
        let open = Vec::from_iter(types.into_values().filter_map(|(_, open)| open));
        // The model's first layers may have nothing to train, and then join their neighbour.
        let neighbour = if open.is_empty() { plan.segments.pop() } else { None };
        plan.cut(open, rest.into_iter().chain(neighbour).reduce(|a, b| a.joined(Some(b))));
        plan
    }

    fn cut(&mut self, buckets: impl IntoIterator<Item = Bucket>, ended: Option<Segment>) {
        let segment = self.segments.len();
        for bucket in buckets {
            self.buckets.push(Bucket { number: self.buckets.len(), segment, ..bucket });
        }
        self.segments.extend(ended);
    }

    /// The same buckets, with backward in one piece.
    #[must_use]
    pub fn uncut(self) -> Self {
        let mut plan = Self::default();
        plan.cut(self.buckets, self.segments.into_iter().reduce(|a, b| a.joined(Some(b))));
        plan
    }

    /// The buckets, in the order in which they are launched.
    pub fn buckets(&self) -> &[Bucket] {
        &self.buckets
    }

    /// The segments, in the order in which backward runs them.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }
}

impl Bucket {
    fn empty(dtype: DType) -> Self {
        Self { number: 0, dtype, bytes: 0, indices: Vec::new(), params: Vec::new(), segment: 0 }
    }

    /// Its place among the [buckets](BucketPlan::buckets).
    pub fn number(&self) -> usize {
        self.number
    }

    /// The size of its gradients, without the padding that aligns them.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The type of its gradients.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// What it holds, in ready order, as places among the sizes or units that the plan was made from.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }

    /// The names of its parameters as they lie in it, if the plan is a model's.
    pub fn params(&self) -> &[String] {
        &self.params
    }

    /// The segment at whose end it is launched.
    pub fn segment(&self) -> usize {
        self.segment
    }
}

impl Segment {
    fn joined(self, neighbour: Option<Self>) -> Self {
        let Some(Self { indices, bytes }) = neighbour else { return self };
        Self {
            indices: indices.start.min(self.indices.start)..indices.end.max(self.indices.end),
            bytes: bytes.saturating_add(self.bytes),
        }
    }

    /// Its places among the sizes or units that the plan was made from.
    pub fn indices(&self) -> Range<usize> {
        self.indices.clone()
    }

    /// The size of its gradients.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// A table with a row for each bucket.
impl fmt::Display for BucketPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bucket  segment        size  parameters")?;
        for Bucket { number, bytes, indices, params, segment, .. } in &self.buckets {
            let size = match *bytes {
                ..1024 => format!("{bytes} B"),
                1024..1_048_576 => format!("{:.1} KiB", *bytes as f64 / 1024.0),
                _ => format!("{:.1} MiB", *bytes as f64 / 1_048_576.0),
            };
            // Escaped, so that a name cannot break its row.
            let names = match params.is_empty() {
                true => Vec::from_iter(indices.iter().map(|index| format!("#{index}"))),
                false => Vec::from_iter(params.iter().map(|name| name.escape_debug().to_string())),
            };
            write!(f, "\n{number:6}  {segment:7}  {size:>10}  {}", names.join(", "))?;
        }
        Ok(())
    }
}

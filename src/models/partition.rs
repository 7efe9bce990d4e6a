//! How a decoder is cut over a mesh, and what that leaves to each rank. It is pure arithmetic.

use std::ops::Range;

use super::Architecture;
use crate::device::{DType, DeviceKind};
use crate::error::{Result, ensure};
use crate::mesh::Parallelism;
use crate::model::MAX_UNIT_LEN;
use crate::nn::most_scored_rows;
use crate::pipeline::{Schedule, balance};

/// How a decoder's layers become the stages of a pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Staging {
    /// The stages on each rank of `"pp"`. The default is 1.
    pub interleave: usize,
    /// The usual length of a sequence, which sets what a layer costs beside the head. The default is 1,024.
    pub length: usize,
}

impl Default for Staging {
    fn default() -> Self {
        Self { interleave: 1, length: 1024 }
    }
}

/// A decoder on a mesh of some sizes. Making one needs no process, and refuses a mesh that does not fit the model.
///
/// Its figures are for one rank of `pp`, and there for the rank of `cp` and `tp` that has the most.
#[derive(Clone, Debug)]
pub struct Partition {
    model: Architecture,
    mesh: Parallelism,
    staging: Staging,
    /// The layers of each stage. The first stage also has the embedding, and the last the head.
    pub(super) stages: Vec<Range<usize>>,
}

/// The columns that the first tensor-parallel rank has.
struct Widths {
    queries: usize,
    keys: usize,
    /// The outputs of the layer for keys, which stays whole if there are few key heads.
    key_outputs: usize,
    mlp: usize,
    vocabulary: usize,
}

impl Partition {
    /// The stages are as even in cost as whole layers allow.
    pub fn new(model: &Architecture, mesh: Parallelism, mut staging: Staging) -> Result<Self> {
        mesh.layout()?;
        Schedule::new(mesh.pp, staging.interleave, 1)?;
        let limits = [
            (model.heads, "heads"),
            (model.mlp_width, "MLP columns"),
            (model.vocabulary, "tokens"),
        ];
        let (most, scarcest) =
            limits.into_iter().min_by_key(|&(count, _)| count).unwrap_or(limits[0]);
        ensure!(
            mesh.tp <= most,
            "tp={} does not fit this model: each rank needs one of its {most} {scarcest}, so tp can be from 1 to {most}",
            mesh.tp
        );
        if mesh.pp == 1 {
            staging.interleave = 1;
        }
        let (layers, pp, interleave) = (model.layers.len(), mesh.pp, staging.interleave);
        ensure!(
            pp <= layers,
            "pp={pp} does not fit this model: each rank needs one of its {layers} layers, so pp can be from 1 to {layers}"
        );
        ensure!(
            pp * interleave <= layers,
            "{interleave} stages on each of {pp} ranks do not fit this model's {layers} layers; with pp={pp}, the \
             interleave can be from 1 to {}",
            layers / pp
        );
        let mut partition = Self { model: model.clone(), mesh, staging, stages: Vec::new() };
        let size = partition.layer_size();
        ensure!(
            size <= MAX_UNIT_LEN,
            "a rank's part of one of this model's layers is past 2^40 elements"
        );
        let costs = [vec![partition.layer_cost(); layers], vec![partition.head_cost()]].concat();
        partition.stages = balance(&costs, pp * interleave)?;
        partition.stages[pp * interleave - 1].end = layers;
        Ok(partition)
    }

    /// A rank's units, each with its elements before they are sharded, but for biases. The embedding is unit 0, the layers
    /// follow, and the head is the last.
    pub fn units(&self, rank: usize) -> Vec<(usize, usize)> {
        let (Architecture { width, tied, .. }, is_last) = (&self.model, self.is_last(rank));
        let table = self.widths().vocabulary * width;
        let embedding = (rank == 0 || is_last && *tied).then_some((0, table));
        let layers =
            self.stages_of(rank).cloned().flatten().map(|index| (1 + index, self.layer_size()));
        let head =
            is_last.then_some((1 + self.model.layers.len(), width + if *tied { 0 } else { table }));
        embedding.into_iter().chain(layers).chain(head).collect()
    }

    /// The floating-point operations of a rank in forward and backward of one sequence of the usual length.
    #[doc(hidden)]
    pub fn operations(&self, rank: usize) -> f64 {
        let head = if self.is_last(rank) { self.head_cost() } else { 0 };
        let cost = self.layers(rank) as f64 * self.layer_cost() as f64 + head as f64;
        6.0 * cost * self.staging.length.div_ceil(self.mesh.cp) as f64
    }

    /// The elements that a rank sends over `tp` and over `cp`, in forward and backward of one such sequence.
    #[doc(hidden)]
    pub fn traffic(&self, rank: usize) -> [f64; 2] {
        let (Parallelism { cp, tp, .. }, length) = (self.mesh, self.staging.length as f64);
        let to_others =
            |ranks: usize| self.layers(rank) as f64 * length * (ranks - 1) as f64 / ranks as f64;
        // A layer gathers twice and scatters twice in each pass, and backward gathers its inputs again.
        let residuals = 10.0 * to_others(tp) * self.model.width as f64 / cp as f64;
        // Keys and values are gathered in each pass, and their gradients are scattered.
        [residuals, 6.0 * to_others(cp) * self.widths().keys as f64]
    }

    /// About the most bytes that a rank needs for activations, in a step of so many `microbatches` of so many `tokens`.
    /// The model's first `recomputed` layers keep only their input.
    #[doc(hidden)]
    pub fn activation_bytes(
        &self,
        rank: usize,
        [microbatches, tokens]: [usize; 2],
        recomputed: usize,
        dtype: DType,
        device: DeviceKind,
    ) -> usize {
        let (Widths { queries, keys, mlp, vocabulary, .. }, width) =
            (self.widths(), self.model.width);
        let Parallelism { pp, cp, tp, .. } = self.mesh;
        let (own, between_layers) =
            (tokens.div_ceil(cp) as f64, tokens.div_ceil(cp).div_ceil(tp) as f64);
        let heads = (2 + usize::from(self.model.qk_norm)) * (queries + keys);
        let input = between_layers * width as f64;
        let layer = 2.0 * input + own * (heads + 2 * mlp) as f64;

        let layers = self.stages_of(rank).cloned().flatten();
        let kept: f64 = layers.map(|index| if index < recomputed { input } else { layer }).sum();
        let interleave = self.staging.interleave;
        let in_flight = Schedule::new(pp, interleave, microbatches)
            .map_or(2 * pp * interleave, |it| it.most_in_flight(rank));
        // One layer's backward takes about twice what a layer keeps, and what it gathers.
        let mut working = 2.0 * layer;
        working += if tp > 1 { 3.0 * own * width as f64 } else { 0.0 };
        working += if cp > 1 { 5.0 * tokens as f64 * keys as f64 } else { 0.0 };
        let scores = if self.is_last(rank) {
            own.min(most_scored_rows(device) as f64) * vocabulary as f64
        } else {
            0.0
        };
        let values = kept * in_flight as f64 / interleave as f64 + working;
        (values * dtype.size() as f64 + scores * size_of::<f32>() as f64) as usize
    }

    fn layers(&self, rank: usize) -> usize {
        self.stages_of(rank).map(Range::len).sum()
    }

    fn stages_of(&self, rank: usize) -> impl Iterator<Item = &Range<usize>> {
        self.stages.iter().skip(rank).step_by(self.mesh.pp)
    }

    fn is_last(&self, rank: usize) -> bool {
        rank == self.mesh.pp - 1
    }

    fn widths(&self) -> Widths {
        let (Architecture { heads, key_heads, head_width, mlp_width, vocabulary, .. }, tp) =
            (&self.model, self.mesh.tp);
        let (sharing, splits_keys) = (heads / key_heads, *key_heads >= tp);
        let own_heads =
            if splits_keys { key_heads.div_ceil(tp) * sharing } else { heads.div_ceil(tp) };
        let keys = own_heads.div_ceil(sharing) * head_width;
        Widths {
            queries: own_heads * head_width,
            keys,
            key_outputs: if splits_keys { keys } else { key_heads * head_width },
            mlp: mlp_width.div_ceil(tp),
            vocabulary: vocabulary.div_ceil(tp),
        }
    }

    fn layer_size(&self) -> usize {
        let Widths { queries, key_outputs, mlp, .. } = self.widths();
        (2 * (queries + key_outputs + 1) + 3 * mlp).saturating_mul(self.model.width)
    }

    /// The multiplications in the forward of one token. It sees half of its sequence, in two products.
    fn layer_cost(&self) -> u64 {
        self.layer_size().saturating_add(self.staging.length.saturating_mul(self.widths().queries))
            as u64
    }

    fn head_cost(&self) -> u64 {
        (self.widths().vocabulary * self.model.width) as u64
    }
}

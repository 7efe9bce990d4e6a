//! torchtitan's Llama, under the names of `transformers` and in its order of rows.
//!
//! The rotary embedding turns pairs of a head's rows. torchtitan pairs adjacent rows, and `transformers` pairs
//! each row of a head's first half with that of its second. So the rows of q and k are reordered.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::selection::Selection;
use super::tensor::Tensor;

const EMBEDDING: &str = "tok_embeddings.weight";
/// A table of rotations that early releases saved with the weights.
pub(super) const ROTATIONS: &str = "freqs_cis";

/// Where the rows of a tensor of `transformers` lie in one of torchtitan.
#[derive(Clone, Copy)]
enum Rows {
    All,
    /// All, with each head's pairs taken apart.
    Rotary,
    /// Those of q, k or v in `wqkv`, which has, for each key head, its query heads, itself and its value head.
    Query,
    Key,
    Value,
    /// Those of the gate (0) or of the other projection (1) in `w13`, where they alternate or are stacked.
    Half(usize),
}

type Parts = &'static [(&'static str, Rows)];

const Q: &str = "self_attn.q_proj";
const K: &str = "self_attn.k_proj";
const V: &str = "self_attn.v_proj";

/// The prefix of `transformers` for a weight, and the modules that it becomes.
fn parts(name: &str) -> Option<(String, Parts)> {
    // The fused SwiGLU has a parameter `w13`, and no module of that name.
    let name = if name.ends_with(".w13") { name } else { name.strip_suffix(".weight")? };
    let Some(name) = name.strip_prefix("layers.") else {
        let parts: Parts = match name {
            "tok_embeddings" => &[("model.embed_tokens", Rows::All)],
            "norm" => &[("model.norm", Rows::All)],
            "output" | "lm_head" => &[("lm_head", Rows::All)],
            _ => return None,
        };
        return Some((String::new(), parts));
    };
    let (layer, name) = name.split_once('.')?;
    let parts: Parts = match &*name.replace("qkv_linear.", "") {
        "attention.wq" => &[(Q, Rows::Rotary)],
        "attention.wk" => &[(K, Rows::Rotary)],
        "attention.wv" => &[(V, Rows::All)],
        "attention.wqkv" => &[(Q, Rows::Query), (K, Rows::Key), (V, Rows::Value)],
        "attention.wo" => &[("self_attn.o_proj", Rows::All)],
        "feed_forward.w1" => &[("mlp.gate_proj", Rows::All)],
        "feed_forward.w3" => &[("mlp.up_proj", Rows::All)],
        "feed_forward.w13" => &[("mlp.gate_proj", Rows::Half(0)), ("mlp.up_proj", Rows::Half(1))],
        "feed_forward.w2" => &[("mlp.down_proj", Rows::All)],
        "attention_norm" => &[("input_layernorm", Rows::All)],
        "ffn_norm" => &[("post_attention_layernorm", Rows::All)],
        _ => return None,
    };
    Some((format!("model.layers.{}.", layer.parse::<u32>().ok()?), parts))
}

/// Whether these are the names of one of torchtitan's models.
pub(super) fn is_its_model(names: &[String]) -> bool {
    names.iter().any(|name| name == EMBEDDING)
        && names.iter().any(|name| name.ends_with(".attention.wo.weight"))
}

/// Errors here complete "the checkpoint ...".
pub(super) struct Llama {
    heads: usize,
    head_width: usize,
}

impl Llama {
    pub fn new(
        weights: &BTreeMap<String, Rc<Tensor>>,
        heads: Option<usize>,
    ) -> Result<Self, String> {
        if let Some(name) = weights.keys().find(|name| parts(name).is_none()) {
            return Err(format!(
                "has torchtitan's names, but its Llama has no {name:?}; use --keep-names, or --leave-out"
            ));
        }
        let heads = heads.ok_or(
            "is of torchtitan's Llama, whose rows are reordered head by head; give --heads, the \
             `num_attention_heads` of its config.json, or else --keep-names",
        )?;
        let output = weights.iter().find(|(name, _)| name.ends_with(".attention.wo.weight"));
        let width = output.and_then(|(_, weight)| weight.shape.get(1).copied()).unwrap_or(0);
        match width.checked_div(heads) {
            Some(head_width @ 2..) if head_width * heads == width && head_width % 2 == 0 => {
                Ok(Self { heads, head_width })
            }
            _ => Err(format!(
                "has {width} rows of q, which are not {heads} heads of pairs; check --heads"
            )),
        }
    }

    /// What a weight becomes, or one of its moments.
    pub fn convert(
        &self,
        name: &str,
        source: &Rc<Tensor>,
    ) -> Result<Vec<(String, Selection)>, String> {
        let key = &source.key;
        let (prefix, parts) =
            parts(name).ok_or_else(|| format!("has {key:?}, which is not of a Llama"))?;
        let convert = |&(module, rows): &(&str, Rows)| {
            let selection = self.select(source, rows).ok_or_else(|| {
                let (shape, Self { heads, head_width }) = (&source.shape, self);
                format!("has {key:?} as {shape:?}, which fits no Llama with {heads} heads of {head_width} rows; check --heads")
            })?;
            Ok((format!("{prefix}{module}.weight"), selection))
        };
        parts.iter().map(convert).collect()
    }

    fn select(&self, source: &Rc<Tensor>, rows: Rows) -> Option<Selection> {
        let Self { heads, head_width } = *self;
        let rotary = move |head: usize| {
            let half = move |first: usize| (first..head_width).step_by(2);
            half(0).chain(half(1)).map(move |row| head * head_width + row)
        };
        let rows: Vec<usize> = match (rows, &source.shape[..]) {
            (Rows::All, _) => return Some(Selection::whole(Rc::clone(source))),
            (_, shape) if shape.contains(&0) => return None,
            (Rows::Half(half), &[len, 2, _]) => (half..2 * len).step_by(2).collect(),
            (Rows::Half(half), &[2, len, _]) => (half * len..(half + 1) * len).collect(),
            (Rows::Half(half), &[len, _]) if len % 2 == 0 => (half..len).step_by(2).collect(),
            (Rows::Rotary, &[len, _])
                if len % head_width == 0 && heads % (len / head_width) == 0 =>
            {
                (0..len / head_width).flat_map(rotary).collect()
            }
            (Rows::Query | Rows::Key | Rows::Value, &[len, _]) if len % head_width == 0 => {
                let key_heads = (len / head_width).checked_sub(heads)? / 2;
                let queries = heads.checked_div(key_heads)?;
                if (queries + 2) * key_heads * head_width != len || queries * key_heads != heads {
                    return None;
                }
                let firsts = (0..key_heads).map(|group| group * (queries + 2));
                let plain = |head: usize| head * head_width..(head + 1) * head_width;
                match rows {
                    Rows::Query => {
                        firsts.flat_map(|first| first..first + queries).flat_map(rotary).collect()
                    }
                    Rows::Key => firsts.flat_map(|first| rotary(first + queries)).collect(),
                    _ => firsts.flat_map(|first| plain(first + queries + 1)).collect(),
                }
            }
            _ => return None,
        };
        let shape = vec![rows.len(), *source.shape.last()?];
        Some(Selection { source: Rc::clone(source), shape, rows: Some(rows) })
    }
}

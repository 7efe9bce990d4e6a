//! Finding the model and the optimizer among a checkpoint's keys, whose first parts the saving program has chosen.

use std::collections::{BTreeMap, BTreeSet};

use super::Import;
use super::source::{Entry, Source};
use crate::checkpoint::files::bad;
use crate::error::Result;

/// What `torch.compile`, activation checkpointing and the first FSDP put into names, at any depth.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
/// What DDP puts before all names. Elsewhere it may be a name of the model's own.
const DDP: &str = "module.";
/// Where programs put their weights, if they use a prefix.
const USUAL: [&str; 6] =
    ["model.", "app.model.", "state.model.", "model_state_dict.", "model_state.", "state_dict."];
/// What lies beside weights that have no prefix, as torchtitan's have not.
const NOT_WEIGHTS: [&str; 6] =
    ["optimizer.", "optim.", "lr_scheduler.", "dataloader.", "train_state.", "scheduler."];

pub(super) struct Prefixes {
    pub weights: String,
    /// What comes before `state.` and `param_groups.`, if an optimizer is to be imported.
    pub optimizer: Option<String>,
    /// What comes before each of that optimizer's names for its parameters.
    pub wrapper: String,
    /// Keys that begin with one of these are no weights, though they may begin with `weights` too.
    others: Vec<String>,
}

pub(super) fn unwrapped(key: &str) -> String {
    Vec::from_iter(key.split('.').filter(|part| !WRAPPERS.contains(part))).join(".")
}

/// A prefix as a user types it, with or without its last dot.
pub(super) fn dotted(prefix: &str) -> String {
    let prefix = unwrapped(prefix.trim_end_matches('.'));
    if prefix.is_empty() { prefix } else { prefix + "." }
}

impl Prefixes {
    pub fn find(source: &Source, import: &Import) -> Result<Self> {
        let mut optimizers = optimizers(source);
        let chosen = match (&import.optimizer, Vec::from_iter(&optimizers).as_slice()) {
            (Some(given), _) => Some(dotted(given)),
            (None, [only]) => Some((*only).clone()),
            (None, several @ [_, _, ..]) if !import.weights_only => {
                let fault =
                    format!("has optimizers under {several:?}; choose one with --optimizer");
                return Err(bad(&source.listing, fault));
            }
            (None, _) => None,
        };
        let names = chosen.as_ref().map(|prefix| names_with_moments(source, prefix));
        let names = names.unwrap_or_default();
        if let Some(prefix) = chosen.as_ref().filter(|_| names.is_empty()) {
            let fault = format!("has no \"{prefix}state.NAME.exp_avg\"; {}", outline(source));
            return Err(bad(&source.listing, fault));
        }
        let wrapper = ddp_wrappers(names.iter().map(|name| &**name));
        let names = BTreeSet::from_iter(names.iter().map(|name| &name[wrapper.len()..]));

        optimizers.extend(chosen.clone());
        optimizers.extend(
            source
                .entries
                .keys()
                .filter_map(|key| before(key, "param_groups.").next())
                .map(String::from),
        );
        let others = optimizers
            .iter()
            .flat_map(|prefix| ["state.", "param_groups."].map(|part| prefix.clone() + part));
        let mut found = Self {
            weights: String::new(),
            optimizer: chosen.filter(|_| !import.weights_only),
            wrapper,
            others: others.collect(),
        };
        match &import.weights {
            Some(given) => found.weights = dotted(given),
            None => found.find_weights(source, &names)?,
        }
        if found.weights.is_empty() {
            let is_a_module = |prefix: &str| names.iter().any(|name| name.starts_with(prefix));
            let beside = NOT_WEIGHTS.into_iter().filter(|prefix| !is_a_module(prefix));
            found.others.extend(beside.map(String::from));
        }
        let wrappers = ddp_wrappers(found.weight_names(source));
        found.weights += &wrappers;
        if found.weight_names(source).next().is_none() {
            let fault = format!("has no weights under {:?}; {}", found.weights, outline(source));
            return Err(bad(&source.listing, fault));
        }
        Ok(found)
    }

    /// Without their prefix.
    pub fn weight_names<'a>(&'a self, source: &'a Source) -> impl Iterator<Item = &'a str> {
        let others =
            Vec::from_iter(self.others.iter().filter_map(|it| it.strip_prefix(&self.weights)));
        let tensors =
            source.under(&self.weights).filter(|(_, entry)| matches!(entry, Entry::Tensor(_)));
        tensors
            .map(|(name, _)| name)
            .filter(move |name| !others.iter().any(|other| name.starts_with(other)))
    }

    /// The weights are under the prefix that has the most of the optimizer's `names`.
    fn find_weights(&mut self, source: &Source, names: &BTreeSet<&str>) -> Result<()> {
        let keys = Vec::from_iter(self.weight_names(source).map(String::from));
        let mut counts = BTreeMap::<&str, usize>::new();
        for key in &keys {
            for prefix in before(key, "").filter(|prefix| names.contains(&key[prefix.len()..])) {
                *counts.entry(prefix).or_default() += 1;
            }
        }
        let most = counts.values().max();
        let best =
            counts.iter().filter(|(_, count)| Some(*count) == most).map(|(prefix, _)| *prefix);
        let best = Vec::from_iter(best);
        let is_usual = |prefix: &&&str| {
            let prefix = prefix.trim_end_matches(DDP);
            prefix.is_empty() || USUAL.contains(&prefix)
        };
        self.weights = match (&best[..], &Vec::from_iter(best.iter().filter(is_usual))[..]) {
            ([], _) => usual_prefix(&keys).into(),
            ([only], _) | (_, &[only]) => (*only).into(),
            _ => {
                let fault =
                    format!("has copies of the weights under {best:?}; choose one with --weights");
                return Err(bad(&source.listing, fault));
            }
        };
        // Such as an average of the weights.
        self.others.extend(best.into_iter().filter(|&copy| copy != self.weights).map(String::from));
        Ok(())
    }
}

/// The prefixes of the optimizers that have Adam's moments.
fn optimizers(source: &Source) -> BTreeSet<String> {
    let has_groups =
        |prefix: &&str| source.under(&format!("{prefix}param_groups.")).next().is_some();
    let prefix_of = |key| {
        let candidates = || before(key, "state.");
        let by_name = candidates().find(|prefix| prefix.contains("opt"));
        candidates().find(has_groups).or(by_name).or(candidates().next())
    };
    let moments = source.entries.keys().filter(|key| key.ends_with(".exp_avg"));
    moments.filter_map(|key| prefix_of(key)).map(String::from).collect()
}

/// The parameters for which an optimizer has either of Adam's moments.
pub(super) fn names_with_moments(source: &Source, optimizer: &str) -> BTreeSet<String> {
    let prefix = format!("{optimizer}state.");
    let name =
        |key: &str| Some(key.strip_suffix(".exp_avg").or(key.strip_suffix(".exp_avg_sq"))?.into());
    source.under(&prefix).filter_map(|(key, _)| name(key)).collect()
}

/// With no optimizer to tell, a usual prefix counts only if it loses no weight.
fn usual_prefix(keys: &[String]) -> &'static str {
    // In `transformers`, `model.` is a part of the names, and a tied head need not be stored.
    if keys.iter().any(|key| key == "model.embed_tokens.weight") {
        return "";
    }
    let holds_all = |prefix: &&str| {
        let is_inside = |key: &String| key.starts_with(prefix);
        keys.iter().any(is_inside)
            && keys.iter().all(|key| is_inside(key) || !key.ends_with(".weight"))
    };
    USUAL.into_iter().find(holds_all).unwrap_or("")
}

/// Each run of whole parts at the start of `key` after which comes `next`.
fn before<'a>(key: &'a str, next: &'a str) -> impl Iterator<Item = &'a str> {
    let starts = [0].into_iter().chain(key.match_indices('.').map(|(at, _)| at + 1));
    starts.filter(move |&at| key[at..].starts_with(next)).map(|at| &key[..at])
}

/// As many of DDP's prefixes as all `names` have.
fn ddp_wrappers<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let depth = |name: &str| (name.len() - name.trim_start_matches(DDP).len()) / DDP.len();
    DDP.repeat(names.map(depth).min().unwrap_or(0))
}

/// For a user who must name a prefix.
fn outline(source: &Source) -> String {
    let start = |key: &String| {
        before(key, "").take(3).last().filter(|it| !it.is_empty()).unwrap_or(key).to_owned()
    };
    let starts = BTreeSet::from_iter(source.entries.keys().map(start));
    let rest = if starts.len() > 12 { " and more" } else { "" };
    format!("its keys begin with {:?}{rest}", Vec::from_iter(starts.iter().take(12)))
}

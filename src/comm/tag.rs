//! What the ranks that train a model must agree on, and the words for where they do not.

use serde::{Deserialize, Serialize};

use crate::hash::random;

/// The state of a model on one rank. Each collective of the model carries it, and all members must
/// carry the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ModelTag {
    /// Models are numbered from 1, in the order in which they were built.
    pub model: u32,
    /// The optimizer steps applied so far.
    pub steps: u64,
    /// The reductions of gradients since the last step or `zero_grad`.
    pub reductions: u32,
    /// The `f32` bits of the latest clipping limit.
    pub max_norm: Option<u32>,
    /// The `f32` bits of the learning rates of the latest step's optimizers.
    pub rates: [Option<u32>; 3],
    /// A running hash of all else: the optimizers' rules, configs and parameters, DDP's hook, an
    /// average of the weights, and updates that failed.
    pub settings: u32,
}

/// The most bytes that an `Option<ModelTag>` takes in postcard's encoding.
pub(super) const MAX_ENCODED: usize = 50;

/// Puts one field of a tag into words.
type Phrase = fn(&ModelTag) -> String;

impl ModelTag {
    /// A running hash, continued over all fields.
    pub fn mix_into(&self, hash: u64) -> u64 {
        let Self { model, steps, reductions, max_norm, rates, settings } = *self;
        let optional = [max_norm].into_iter().chain(rates).map(|it| it.map_or(u64::MAX, u64::from));
        let words = [model.into(), steps, reductions.into(), settings.into()];
        words.into_iter().chain(optional).fold(hash, random)
    }

    fn describe_model(&self) -> String {
        format!("of model {}", self.model)
    }

    fn describe_steps(&self) -> String {
        format!("after {} step{}", self.steps, plural(self.steps))
    }

    fn describe_reductions(&self) -> String {
        let (count, s) = (self.reductions, plural(self.reductions.into()));
        format!("with {count} earlier reduction{s} since the last step or zero_grad")
    }

    fn describe_rates(&self) -> String {
        let count = self.rates.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let rate = |bits: &Option<u32>| bits.map_or("none".into(), describe_float);
        let rates = Vec::from_iter(self.rates[..count].iter().map(rate)).join(" and ");
        match count {
            0 => "with no learning rate yet".into(),
            _ => format!("with learning rate{} {rates}", plural(count as u64)),
        }
    }

    fn describe_clipping(&self) -> String {
        match self.max_norm {
            Some(bits) => format!("clipping at {}", describe_float(bits)),
            None => "with no clipping".into(),
        }
    }

    fn describe_settings(&self) -> String {
        format!(
            "with other optimizer settings, hook or average, or after a failed update (hash {:08x})",
            self.settings
        )
    }
}

fn plural(count: u64) -> &'static str {
    if count == 1 { "" } else { "s" }
}

fn describe_float(bits: u32) -> String {
    f32::from_bits(bits).to_string()
}

/// Takes each member's description of a collective, with its tag, and adds to each description those
/// fields of the tag that differ between the members.
pub(super) fn describe_differences(calls: &[(String, Option<ModelTag>)]) -> Vec<String> {
    let differs = |phrase: &Phrase| {
        let mut phrases = calls.iter().filter_map(|(_, tag)| tag.as_ref()).map(phrase);
        phrases.next().is_some_and(|first| phrases.any(|other| other != first))
    };
    let fields: [Phrase; 5] = [
        ModelTag::describe_model,
        ModelTag::describe_steps,
        ModelTag::describe_reductions,
        ModelTag::describe_rates,
        ModelTag::describe_clipping,
    ];
    let mut shown = Vec::from_iter(fields.into_iter().filter(differs));
    // A hash tells the user little, so it is the last resort.
    if shown.is_empty() && differs(&(ModelTag::describe_settings as Phrase)) {
        shown.push(ModelTag::describe_settings);
    }
    // A model's call may look just like a call that the program made on the same group.
    let untagged = calls.iter().filter(|(_, tag)| tag.is_none()).map(|(call, _)| call);
    let untagged = std::collections::HashSet::<_>::from_iter(untagged);
    if shown.is_empty() && calls.iter().any(|(call, tag)| tag.is_some() && untagged.contains(call))
    {
        shown.push(ModelTag::describe_model);
    }
    let describe = |(call, tag): &(String, Option<ModelTag>)| {
        let phrases = tag.iter().flat_map(|tag| shown.iter().map(move |phrase| phrase(tag)));
        phrases.fold(call.clone(), |text, phrase| format!("{text} {phrase}"))
    };
    calls.iter().map(describe).collect()
}

#[cfg(test)]
impl ModelTag {
    pub(super) const LONGEST: Self = Self {
        model: u32::MAX,
        steps: u64::MAX,
        reductions: u32::MAX,
        max_norm: Some(u32::MAX),
        rates: [Some(u32::MAX); 3],
        settings: u32::MAX,
    };
}

#[test]
fn the_longest_tag_fits() {
    assert_eq!(postcard::to_stdvec(&Some(ModelTag::LONGEST)).unwrap().len(), MAX_ENCODED);
}

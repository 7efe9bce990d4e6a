//! The state of Adam or AdamW, as `get_state_dict` and torchtitan save it, and the small values that go with it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::archive::Archive;
use super::pickle::Value;
use super::prefixes::{names_with_moments, unwrapped};
use super::source::{Entry, Source};
use crate::checkpoint::files::bad;
use crate::error::Result;

pub(super) const RULE: &str = "AdamW";
pub(super) const SLOTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];
const MAX_STEPS: f64 = (1_u64 << 40) as f64;

/// What a parameter group sets. The safetensors layout has none of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Settings {
    /// The learning rate.
    pub lr: Option<f64>,
    /// The decays of the moments.
    pub betas: Option<[f64; 2]>,
    /// What is added to the denominator.
    pub eps: Option<f64>,
    /// The weight decay.
    pub weight_decay: Option<f64>,
}

/// An optimizer of the source.
pub(super) struct Saved {
    prefix: String,
    /// The parameters that have moments, and the settings of each one's group.
    pub params: BTreeMap<String, Settings>,
    /// Options in use that our AdamW does not have.
    pub foreign: Vec<&'static str>,
}

impl Saved {
    /// A rate that is `given` takes the place of those of the groups.
    pub fn take(source: &mut Source, prefix: &str, given: Option<f64>) -> Result<Self> {
        let names = names_with_moments(source, prefix).into_iter();
        let params = names.map(|name| (name, Settings { lr: given, ..Settings::default() }));
        let mut saved =
            Self { prefix: prefix.into(), params: params.collect(), foreign: Vec::new() };

        // A group is numbered and lists its parameters, or else each parameter has a copy of it.
        let groups = format!("{prefix}param_groups.");
        let ids = source.under(&groups).filter_map(|(key, _)| key.strip_suffix(".lr"));
        for id in Vec::from_iter(ids.map(String::from)) {
            let group = format!("{groups}{id}.");
            let members =
                take_object(source, &format!("{group}params"), "a list of names", |list| {
                    let name = |item: Value<'_>| {
                        item.text().map(unwrapped).or(item.count().map(|it| it.to_string()))
                    };
                    // A pickle can repeat a long name millions of times at almost no cost.
                    let is_wanted = |name: &Option<String>| {
                        name.as_ref().is_none_or(|it| saved.params.contains_key(it))
                    };
                    list.items()?.map(name).filter(is_wanted).collect::<Option<BTreeSet<_>>>()
                })?;
            let mut members = members.unwrap_or([id].into());
            members.retain(|name| saved.params.contains_key(name));
            if !members.is_empty() {
                let settings = saved.take_group(source, &group, given)?;
                saved.params.extend(members.into_iter().map(|name| (name, settings)));
            }
        }
        Ok(saved)
    }

    fn take_group(
        &mut self,
        source: &mut Source,
        group: &str,
        given: Option<f64>,
    ) -> Result<Settings> {
        let pair = |betas: Value<'_>| {
            let beta = |index| betas.item(index)?.number().filter(|beta| (0.0..1.0).contains(beta));
            Some([beta(0)?, beta(1)?])
        };
        let betas = take_object(source, &format!("{group}betas"), "two numbers below 1", pair)?;
        let mut number = |name| take_number(source, &format!("{group}{name}"));
        let settings = Settings {
            lr: if given.is_some() { given } else { number("lr")? },
            betas,
            eps: number("eps")?,
            weight_decay: number("weight_decay")?,
        };
        let decays = settings.weight_decay.is_some_and(|decay| decay > 0.0);
        let options = [
            ("amsgrad", number("amsgrad")? == Some(1.0)),
            ("maximize", number("maximize")? == Some(1.0)),
            (
                "Adam's coupled weight decay",
                number("decoupled_weight_decay")? == Some(0.0) && decays,
            ),
        ];
        for (option, is_used) in options {
            if is_used && !self.foreign.contains(&option) {
                self.foreign.push(option);
            }
        }
        Ok(settings)
    }

    /// The key of a parameter's moment or count of steps.
    pub fn key(&self, param: &str, part: &str) -> String {
        format!("{}state.{param}.{part}", self.prefix)
    }
}

/// A count of steps, if there is such an entry.
pub(super) fn take_steps(source: &mut Source, key: &str) -> Result<Option<u64>> {
    match take_number(source, key)? {
        Some(steps) if steps.fract() != 0.0 || steps > MAX_STEPS => Err(bad(
            &source.listing,
            format_args!("has {key:?} as {steps}, which is no count of steps"),
        )),
        steps => Ok(steps.map(|steps| steps as u64)),
    }
}

/// A number that is finite and not negative, whether it was saved as Python's or as a tensor.
fn take_number(source: &mut Source, key: &str) -> Result<Option<f64>> {
    let number = match source.entries.get(key) {
        Some(Entry::Tensor(listed)) if listed.shape.iter().all(|&size| size == 1) => {
            let tensor = source.take_tensor(key)?;
            Some(tensor.element.value(&tensor.read()?))
        }
        _ => take_object(source, key, "a plain number", |value| value.number())?,
    };
    match number {
        Some(number) if !(0.0..f64::INFINITY).contains(&number) => {
            Err(bad(&source.listing, format_args!("has {key:?} as {number}")))
        }
        _ => Ok(number),
    }
}

/// What `convert` makes of a Python object, if there is such an entry. `what` completes "it is not ...".
fn take_object<T>(
    source: &mut Source,
    key: &str,
    what: &str,
    convert: impl FnOnce(Value<'_>) -> Option<T>,
) -> Result<Option<T>> {
    let extent = match source.entries.remove(key) {
        None => return Ok(None),
        Some(Entry::Object(extent)) => extent,
        Some(Entry::Tensor(_)) => {
            return Err(bad(&source.listing, format_args!("has a bad {key:?}: it is not {what}")));
        }
    };
    let converted = Archive::open(extent.open(key)?).and_then(|archive| {
        convert(archive.pickle()?.root()).ok_or_else(|| format!("it is not {what}"))
    });
    converted
        .map(Some)
        .map_err(|fault| bad(&extent.path, format_args!("has a bad {key:?}: {fault}")))
}

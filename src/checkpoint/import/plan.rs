//! What an import will write, under which names. Making a plan reads no large tensor, except to compare tied ones.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use super::adamw::{self, SLOTS, Saved, Settings};
use super::prefixes::{Prefixes, dotted};
use super::selection::Selection;
use super::source::Source;
use super::tensor::Tensor;
use super::torchtitan::{self, Llama};
use super::{Import, Names};
use crate::checkpoint::files::bad;
use crate::error::{Error, Result, ensure};

/// The weights that `transformers` ties.
const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "model.embed_tokens.weight";

pub(super) struct Plan {
    pub step: u64,
    pub weights: BTreeMap<String, Selection>,
    /// Of the weights that the optimizer has stepped.
    pub states: BTreeMap<String, ParamState>,
    /// Each weight that was left out as a second name, and the weight that stands for it.
    pub ties: Vec<(String, String)>,
    /// If torchtitan's Llama was converted, its number of heads.
    pub heads: Option<usize>,
    /// The optimizer's options that our AdamW does not have.
    pub foreign: Vec<&'static str>,
}

pub(super) struct ParamState {
    pub moments: [Selection; 2],
    pub steps: u64,
    pub settings: Settings,
}

/// Takes from the source all that goes into the plan.
struct Planner<'a> {
    source: &'a mut Source,
    import: &'a Import,
    prefixes: &'a Prefixes,
    llama: Option<Llama>,
}

impl Plan {
    /// What stays in the `source` is left out.
    pub fn new(source: &mut Source, prefixes: &Prefixes, import: &Import) -> Result<Self> {
        let mut planner = Planner { source, import, prefixes, llama: None };
        let mut plan = Self {
            step: 0,
            weights: planner.weights()?,
            states: BTreeMap::new(),
            ties: Vec::new(),
            heads: import.heads(),
            foreign: Vec::new(),
        };
        if let Some(prefix) = &prefixes.optimizer {
            let saved = Saved::take(planner.source, prefix, import.lr)?;
            plan.states = planner.states(&saved, &plan.weights)?;
            plan.foreign = saved.foreign;
        }
        plan.step = match import.step {
            Some(step) => step,
            None => adamw::take_steps(source, "train_state.step")?
                .or(plan.states.values().map(|state| state.steps).max())
                .unwrap_or(0),
        };
        for (alias, name) in &import.ties {
            for name in [alias, name] {
                ensure!(
                    plan.weights.contains_key(name),
                    "--tie names {name:?}, which is not among the weights"
                );
            }
            if alias == name || !plan.are_equal(alias, name)? {
                return Err(bad(
                    &source.listing,
                    format_args!(
                        "does not tie {alias:?} to {name:?}: they are not two names of equal values"
                    ),
                ));
            }
            plan.tie(alias, name);
        }
        // An optimizer has a tied weight once.
        let are_two = [HEAD, EMBEDDING].iter().all(|name| plan.states.contains_key(*name));
        if !import.untied && !are_two && plan.are_equal(HEAD, EMBEDDING)? {
            plan.tie(HEAD, EMBEDDING);
        }
        Ok(plan)
    }

    /// The highest of the groups' rates.
    pub fn lr(&self) -> Option<f64> {
        self.states.values().filter_map(|state| state.settings.lr).reduce(f64::max)
    }

    /// The parameters that have each of the settings.
    pub fn groups(&self) -> Vec<(Settings, Vec<&str>)> {
        let mut groups = Vec::<(Settings, Vec<&str>)>::new();
        for (name, ParamState { settings, .. }) in &self.states {
            match groups.iter_mut().find(|(known, _)| known == settings) {
                Some((_, names)) => names.push(name),
                None => groups.push((*settings, vec![name])),
            }
        }
        groups
    }

    fn are_equal(&self, one: &str, other: &str) -> Result<bool> {
        let (Some(one), Some(other)) = (self.weights.get(one), self.weights.get(other)) else {
            return Ok(false);
        };
        let is_alike = (one.dtype(), &one.shape) == (other.dtype(), &other.shape);
        Ok(is_alike && one.read(|_| Ok(()))? == other.read(|_| Ok(()))?)
    }

    fn tie(&mut self, alias: &str, name: &str) {
        self.weights.remove(alias);
        if let Some(state) = self.states.remove(alias) {
            self.states.entry(name.into()).or_insert(state);
        }
        self.ties.push((alias.into(), name.into()));
    }
}

impl Planner<'_> {
    fn weights(&mut self) -> Result<BTreeMap<String, Selection>> {
        let mut names = Vec::from_iter(self.prefixes.weight_names(self.source).map(String::from));
        for part in &self.import.left_out {
            ensure!(
                names.iter().any(|name| is_in(name, part)),
                "--leave-out names {part:?}, but no weight under {:?} has that name or begins with it",
                self.prefixes.weights
            );
        }
        names.retain(|name| !self.is_left_out(name));
        ensure!(!names.is_empty(), "--leave-out leaves no weight");
        let is_torchtitan = torchtitan::is_its_model(&names);
        ensure!(
            is_torchtitan || self.import.heads().is_none(),
            "--heads is only for torchtitan's Llama, and these weights have other names, such as {:?}",
            names[0]
        );
        names.retain(|name| !is_torchtitan || name != torchtitan::ROTATIONS);

        let mut tensors = BTreeMap::new();
        for name in names {
            let tensor = self.source.take_tensor(&format!("{}{name}", self.prefixes.weights))?;
            tensors.insert(name, Rc::new(tensor));
        }
        if is_torchtitan && self.import.names != Names::Kept {
            self.llama =
                Some(Llama::new(&tensors, self.import.heads()).map_err(|fault| self.bad(fault))?);
        }
        let mut weights = BTreeMap::new();
        for (name, tensor) in tensors {
            for (name, selection) in self.convert(&name, tensor)? {
                if weights.insert(name.clone(), selection).is_some() {
                    return Err(self.bad(format_args!("has two weights that would be {name:?}")));
                }
            }
        }
        Ok(weights)
    }

    fn states(
        &mut self,
        saved: &Saved,
        weights: &BTreeMap<String, Selection>,
    ) -> Result<BTreeMap<String, ParamState>> {
        let mut states = BTreeMap::new();
        for (param, &settings) in &saved.params {
            let name = &param[self.prefixes.wrapper.len()..];
            if self.is_left_out(name) {
                continue;
            }
            let mut take = |slot| {
                let key = saved.key(param, slot);
                if !self.source.entries.contains_key(&key) {
                    return Err(self.bad(format_args!(
                        "has no {key:?}, so it is incomplete or not of Adam; see --weights-only"
                    )));
                }
                let tensor = Rc::new(self.source.take_tensor(&key)?);
                self.convert(name, tensor)
            };
            let (means, squares) = (take(SLOTS[0])?, take(SLOTS[1])?);
            let key = saved.key(param, "step");
            let steps = adamw::take_steps(self.source, &key)?;
            let steps =
                steps.ok_or_else(|| self.bad(format_args!("is incomplete: it has no {key:?}")))?;
            for ((name, mean), (_, square)) in means.into_iter().zip(squares) {
                let moments = [mean, square];
                self.expect_weight(&name, &moments, weights)?;
                if settings.lr.is_none() {
                    return Err(self.bad(format_args!(
                        "has no learning rate for {param:?}; give one with --lr"
                    )));
                }
                states.insert(name, ParamState { moments, steps, settings });
            }
        }
        Ok(states)
    }

    fn expect_weight(
        &self,
        name: &str,
        moments: &[Selection],
        weights: &BTreeMap<String, Selection>,
    ) -> Result<()> {
        let (key, prefix) = (&moments[0].source.key, &self.prefixes.weights);
        let Some(weight) = weights.get(name) else {
            return Err(self.bad(match name.parse::<usize>() {
                Ok(_) => format!("numbers its parameters, as in {key:?}; save the optimizer with `get_state_dict`, or use --weights-only"),
                Err(_) => format!("has {key:?}, but no such weight under {prefix:?}; see --weights and --weights-only"),
            }));
        };
        let Some(odd) = moments.iter().find(|moment| moment.shape != weight.shape) else {
            return Ok(());
        };
        let (key, found, expected) = (&odd.source.key, &odd.shape, &weight.shape);
        Err(self.bad(format_args!("has {key:?} as {found:?}, and its weight as {expected:?}")))
    }

    fn convert(&self, name: &str, tensor: Rc<Tensor>) -> Result<Vec<(String, Selection)>> {
        match &self.llama {
            Some(llama) => llama.convert(name, &tensor).map_err(|fault| self.bad(fault)),
            None => Ok(vec![(name.into(), Selection::whole(tensor))]),
        }
    }

    fn is_left_out(&self, name: &str) -> bool {
        self.import.left_out.iter().any(|part| is_in(name, part))
    }

    fn bad(&self, fault: impl fmt::Display) -> Error {
        bad(&self.source.listing, fault)
    }
}

/// Whether `part` is the name of this weight, or of a module that has it.
fn is_in(name: &str, part: &str) -> bool {
    format!("{name}.").starts_with(&dotted(part))
}

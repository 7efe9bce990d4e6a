//! What an import tells its user that it did.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use super::adamw::Settings;
use super::plan::Plan;
use super::prefixes::Prefixes;
use super::source::{Layout, Source};

/// Displays as the lines that the command prints.
pub struct Report {
    pub(super) folder: PathBuf,
    pub(super) plan: Plan,
    pub(super) prefixes: Prefixes,
    /// With only the entries that were left out.
    pub(super) rest: Source,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { folder, plan, prefixes, rest } = self;
        let values: usize =
            plan.weights.values().map(|it| it.shape.iter().product::<usize>()).sum();
        writeln!(
            f,
            "weights: {} tensors of {values} values, from {}",
            plan.weights.len(),
            keys_under(&prefixes.weights)
        )?;
        if let Some(heads) = plan.heads {
            writeln!(
                f,
                "  torchtitan's Llama of {heads} heads, now with the names and rows of transformers"
            )?;
        }
        for (alias, name) in &plan.ties {
            writeln!(f, "  {alias} is tied to {name}, and is not stored again")?;
        }
        let widened = plan.weights.values().map(|it| &it.source).filter(|it| !it.element.is_kept());
        for (pattern, count) in
            patterns(widened.map(|it| format!("{} ({})", it.key, it.element.name)))
        {
            writeln!(f, "  now f32: {}", counted(&pattern, count))?;
        }

        match prefixes.optimizer.as_ref().filter(|_| !plan.states.is_empty()) {
            Some(prefix) => {
                let (count, keys) = (plan.states.len(), keys_under(&format!("{prefix}state.")));
                writeln!(f, "AdamW: the moments and step counts of {count} tensors, from {keys}")?;
            }
            None => writeln!(f, "AdamW: no state")?,
        }
        for (settings, params) in plan.groups() {
            writeln!(f, "  {} with {settings}", params.len())?;
        }
        for option in &plan.foreign {
            writeln!(f, "warning: it was trained with {option}, which this AdamW does not have")?;
        }
        if let Layout::Safetensors { files } = rest.layout {
            writeln!(
                f,
                "note: this layout has no checksums, no whole shapes and no named Python objects; its {files} files are taken as complete"
            )?;
        }

        if !rest.entries.is_empty() {
            writeln!(f, "left out:")?;
        }
        for (pattern, count) in patterns(rest.entries.keys().cloned()) {
            writeln!(f, "  {}", counted(&pattern, count))?;
        }
        writeln!(f, "step {} is in {folder:?}", plan.step)
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = [
            self.lr.map(|lr| format!("rate {lr:?}")),
            self.betas.map(|[first, second]| format!("betas {first:?} and {second:?}")),
            self.eps.map(|eps| format!("eps {eps:?}")),
            self.weight_decay.map(|decay| format!("weight decay {decay:?}")),
        ];
        f.write_str(&Vec::from_iter(known.into_iter().flatten()).join(", "))
    }
}

fn keys_under(prefix: &str) -> String {
    if prefix.is_empty() {
        "keys with no prefix".into()
    } else {
        format!("{}*", prefix.escape_debug())
    }
}

fn counted(pattern: &str, count: usize) -> String {
    let pattern = pattern.escape_debug();
    if count == 1 { pattern.to_string() } else { format!("{pattern} ({count} entries)") }
}

/// Keys that differ only in their numbers, or in their parameter group, are one pattern. A key alone stays whole.
fn patterns(keys: impl Iterator<Item = String>) -> Vec<(String, usize)> {
    let mut alike = BTreeMap::<String, (String, usize)>::new();
    for key in keys {
        let in_group = key.split_once("param_groups.").and_then(|(start, rest)| {
            Some(format!("{start}param_groups.*.{}", rest.rsplit_once('.')?.1))
        });
        let pattern = in_group.unwrap_or_else(|| {
            let part = |part: &str| match part.trim_end_matches(|it: char| it.is_ascii_digit()) {
                stem if stem != part && (stem.is_empty() || stem.ends_with('_')) => {
                    format!("{stem}*")
                }
                _ => part.into(),
            };
            Vec::from_iter(key.split('.').map(part)).join(".")
        });
        alike.entry(pattern).or_insert((key, 0)).1 += 1;
    }
    let shown = |(pattern, (key, count))| (if count == 1 { key } else { pattern }, count);
    alike.into_iter().map(shown).collect()
}

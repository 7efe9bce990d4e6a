//! What `devicemesh import` records of a run of PyTorch. Later checkpoints keep it, so the settings last.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use devicemesh::DataParallel;
use devicemesh::optim::{AdamW, AdamWConfig};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Outcome;

/// Among a checkpoint's values.
pub const NAME: &str = "imported";

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Imported {
    groups: Vec<Group>,
    /// With which the rows of torchtitan's Llama were reordered.
    heads: Option<usize>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Group {
    params: Vec<String>,
    lr: f64,
    betas: Option<[f64; 2]>,
    eps: Option<f64>,
    weight_decay: Option<f64>,
}

impl Imported {
    /// The record of a checkpoint that the import itself has written. Loading finds any damage.
    pub fn if_fresh(checkpoint: &Path) -> Option<Self> {
        let manifest = fs::read_to_string(checkpoint.join("manifest.json")).ok()?;
        let manifest: Value = serde_json::from_str(manifest.trim_start_matches('\u{feff}')).ok()?;
        let saved = &manifest["checkpoint"];
        Self::deserialize(&saved["values"][NAME]).ok().filter(|_| saved["sampler"].is_null())
    }

    pub fn has_optimizer(&self) -> bool {
        !self.groups.is_empty()
    }

    /// The highest of the groups' rates.
    pub fn lr(&self) -> Option<f64> {
        self.groups.iter().map(|group| group.lr).reduce(f64::max)
    }

    pub fn expect_heads(&self, ours: usize) -> Outcome {
        match self.heads {
            Some(heads) if heads != ours => Err(format!(
                "the checkpoint was imported with --heads {heads}, and --model has {ours}; import it again"
            ))?,
            _ => Ok(()),
        }
    }

    /// Gives each parameter the settings of its group, and its share of the highest rate. A parameter that the imported
    /// optimizer has never stepped was frozen or another's, so it gets the rate 0. Returns the names of those.
    pub fn configure(
        &self,
        model: &impl DataParallel,
        optimizer: &mut AdamW,
    ) -> Outcome<Vec<String>> {
        let mut configs = HashMap::new();
        for Group { params, lr, betas, eps, weight_decay } in &self.groups {
            let highest = self.lr().filter(|&highest| highest > 0.0);
            let config =
                AdamWConfig::default().lr_scale(highest.map_or(1.0, |highest| lr / highest));
            let config = betas.map_or(config, |[first, second]| config.betas(first, second));
            let config = eps.map_or(config, |eps| config.eps(eps));
            let config = weight_decay.map_or(config, |decay| config.weight_decay(decay));
            configs.extend(params.iter().map(|name| (&**name, config)));
        }
        let mut held_still = Vec::new();
        for param in model.units().params().iter().filter(|_| self.has_optimizer()) {
            let config = configs.get(param.name()).copied().unwrap_or_else(|| {
                held_still.push(param.name().into());
                AdamWConfig::default().lr_scale(0.0)
            });
            optimizer.set_config(param.id(), config)?;
        }
        Ok(held_still)
    }
}

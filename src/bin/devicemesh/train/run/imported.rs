//! What `devicemesh import` records of a run of PyTorch. Later checkpoints keep it, so the settings last.

use devicemesh::model::Param;
use devicemesh::optim::AdamWConfig;
use serde::{Deserialize, Serialize};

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

    /// The settings of a parameter's group, with its share of the highest rate. A parameter that the imported optimizer has
    /// never stepped was frozen or another's, so it gets the rate 0.
    pub fn config_of(&self, param: &Param) -> AdamWConfig {
        let config = AdamWConfig::default();
        let Some(Group { lr, betas, eps, weight_decay, .. }) = self.group_of(param) else {
            return if self.has_optimizer() { config.lr_scale(0.0) } else { config };
        };
        let highest = self.lr().filter(|&highest| highest > 0.0);
        let config = config.lr_scale(highest.map_or(1.0, |highest| lr / highest));
        let config = betas.map_or(config, |[first, second]| config.betas(first, second));
        let config = eps.map_or(config, |eps| config.eps(eps));
        weight_decay.map_or(config, |decay| config.weight_decay(decay))
    }

    /// Whether a parameter gets the rate 0.
    pub fn holds_still(&self, param: &Param) -> bool {
        self.has_optimizer() && self.group_of(param).is_none()
    }

    fn group_of(&self, param: &Param) -> Option<&Group> {
        self.groups.iter().find(|group| group.params.iter().any(|name| name == param.name()))
    }
}

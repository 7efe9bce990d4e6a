//! A run's optimizers: AdamW, or Muon with AdamW for the parameters that it leaves.

use devicemesh::checkpoint::State;
use devicemesh::model::Param;
use devicemesh::optim::{AdamW, AdamWConfig, AdjustLr, Muon, MuonConfig};
use devicemesh::{DataParallel, Optimizer, Result};

use super::Tuning;
use super::tuning::OptimizerKind;

/// AdamW's default, which Muon gets too.
const WEIGHT_DECAY: f64 = 0.01;

pub struct Optimizers<'a> {
    tuning: &'a Tuning,
    muon: Option<Muon>,
    /// Under LoRA, Muon leaves nothing.
    adamw: Option<AdamW>,
}

impl<'a> Optimizers<'a> {
    /// Their rate is set before each step.
    pub fn new(model: &impl DataParallel, tuning: &'a Tuning) -> Result<Self> {
        let config = AdamWConfig::default();
        let (muon, adamw) = match tuning.optimizer {
            OptimizerKind::Adamw => (None, Some(AdamW::new(model, 0.0, config)?)),
            OptimizerKind::Muon => {
                let matrices =
                    model.units().params().iter().filter(|param| suits_muon(param)).map(Param::id);
                let rule = MuonConfig::default()
                    .adjust_lr(AdjustLr::MatchRmsAdamW)
                    .weight_decay(tuning.weight_decay.unwrap_or(WEIGHT_DECAY));
                let muon = Muon::new(model, matrices, 0.0, rule)?;
                let rest = Some(muon.other_params()).filter(|rest| !rest.is_empty());
                (
                    Some(muon),
                    rest.map(|rest| AdamW::for_params(model, rest, 0.0, config)).transpose()?,
                )
            }
        };
        Ok(Self { tuning, muon, adamw })
    }

    pub fn name(&self) -> &'static str {
        if self.muon.is_some() { "Muon" } else { "AdamW" }
    }

    pub fn gives_adamw(&self, param: &Param) -> bool {
        param.is_trainable() && !(self.muon.is_some() && suits_muon(param))
    }

    /// Gives each of AdamW's parameters its `usual` settings, but for those that the flags set.
    pub fn configure(
        &mut self,
        model: &impl DataParallel,
        usual: impl Fn(&Param) -> AdamWConfig,
    ) -> Result<()> {
        let tuning = self.tuning;
        for param in
            Vec::from_iter(model.units().params().iter().filter(|param| self.gives_adamw(param)))
        {
            let is_spared = tuning.decay_matrices_only && param.shape().len() < 2;
            let decay = if is_spared { Some(0.0) } else { tuning.weight_decay };
            let config = decay.into_iter().fold(usual(param), AdamWConfig::weight_decay);
            let config = tuning.betas.map_or(config, |[first, second]| config.betas(first, second));
            self.adamw.iter_mut().try_for_each(|adamw| adamw.set_config(param.id(), config))?;
        }
        Ok(())
    }

    pub fn step(&mut self, model: &impl DataParallel, lr: f64) -> Result<()> {
        if let Some(muon) = &mut self.muon {
            muon.set_lr(lr).and_then(|()| muon.step(model))?;
        }
        self.adamw
            .iter_mut()
            .try_for_each(|adamw| adamw.set_lr(lr).and_then(|()| adamw.step(model)))
    }

    pub fn add_to<'s>(&'s mut self, state: State<'s>) -> State<'s> {
        let state = self.muon.iter_mut().fold(state, |state, muon| state.optimizer(muon));
        self.adamw.iter_mut().fold(state, |state, adamw| state.optimizer(adamw))
    }
}

fn suits_muon(param: &Param) -> bool {
    param.is_trainable() && param.shape().len() == 2 && param.name().starts_with("model.layers.")
}

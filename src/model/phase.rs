//! Where a model's gradients are between one step and the next.

use crate::error::{Error, Result, error};

#[derive(Clone)]
pub(crate) enum Phase {
    /// No gradient since the last step.
    Clear,
    Accumulating,
    /// Gradients are fully reduced. The step's statistics have their scale.
    Reduced,
    /// Some optimizers have stepped. No optimizer has stepped the parameter of this name yet.
    Stepping(String),
    /// Gradients are fully reduced, and are not fit to be applied.
    Refused(Error),
    /// A backward or a step failed halfway.
    Spoiled,
}

impl Phase {
    pub fn accumulate(&mut self) -> Result<()> {
        self.expect_accumulating().map(|()| *self = Self::Accumulating)
    }

    /// Fails unless more can be added to the gradients.
    pub(super) fn expect_accumulating(&self) -> Result<()> {
        match self {
            Self::Clear | Self::Accumulating => Ok(()),
            Self::Reduced => Err(error!(
                Invalid,
                "the gradients have been clipped; step, or call zero_grad, before the next backward"
            )),
            Self::Stepping(param) => Err(half_stepped(param)),
            Self::Refused(cause) => Err(cause.clone()),
            Self::Spoiled => Err(spoiled()),
        }
    }

    /// Fails unless there are gradients to clip or apply. Returns whether their reduction is complete.
    pub(super) fn is_reduced(&self) -> Result<bool> {
        match self {
            Self::Clear => Err(error!(
                Invalid,
                "there are no gradients: no backward has run since the last step or zero_grad"
            )),
            Self::Accumulating => Ok(false),
            Self::Reduced | Self::Stepping(_) => Ok(true),
            Self::Refused(cause) => Err(cause.clone()),
            Self::Spoiled => Err(spoiled()),
        }
    }

    /// Fails if only some of a step's optimizers have stepped.
    pub(super) fn expect_not_stepping(&self) -> Result<()> {
        if let Self::Stepping(param) = self { Err(half_stepped(param)) } else { Ok(()) }
    }
}

fn half_stepped(param: &str) -> Error {
    error!(
        Invalid,
        "the step is unfinished: no optimizer has stepped parameter {param:?}; step its optimizer, freeze it, \
         or call zero_grad to leave it as it is"
    )
}

fn spoiled() -> Error {
    error!(Invalid, "a backward or a step failed halfway; call zero_grad to discard its gradients")
}

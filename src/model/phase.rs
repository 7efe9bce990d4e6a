//! Where a model's gradients are between one step and the next, under any strategy.

use crate::error::{Error, Result, ensure, error};

#[derive(Clone)]
pub(crate) enum Phase {
    /// No gradient since the last step.
    Clear,
    Accumulating,
    /// Gradients are fully reduced. Their true value, and `norm`'s, is `scale` times what is stored.
    Reduced {
        norm: f64,
        scale: f64,
    },
    /// Gradients are fully reduced, and are not fit to be applied.
    Refused(Error),
    /// A backward or a step failed halfway.
    Spoiled,
}

impl Phase {
    pub fn accumulate(&mut self) -> Result<()> {
        match self {
            Self::Clear | Self::Accumulating => {
                *self = Self::Accumulating;
                Ok(())
            }
            Self::Reduced { .. } => Err(error!(
                Invalid,
                "the gradients have been clipped; step, or call zero_grad, before the next backward"
            )),
            Self::Refused(cause) => Err(cause.clone()),
            Self::Spoiled => Err(spoiled()),
        }
    }

    /// Has `complete` finish the reduction, unless that has been done.
    pub fn reduce(&mut self, complete: impl FnOnce() -> Result<Self>) -> Result<()> {
        match self {
            Self::Clear => Err(error!(
                Invalid,
                "there are no gradients: no backward has run since the last step or zero_grad"
            )),
            Self::Accumulating => {
                *self = complete()?;
                if let Self::Refused(cause) = self { Err(cause.clone()) } else { Ok(()) }
            }
            Self::Reduced { .. } => Ok(()),
            Self::Refused(cause) => Err(cause.clone()),
            Self::Spoiled => Err(spoiled()),
        }
    }

    pub fn check_max_norm(max_norm: f32) -> Result<()> {
        ensure!(max_norm >= 0.0, "cannot clip gradients to a norm of {max_norm}");
        Ok(())
    }

    /// After [`reduce`](Self::reduce). Returns the norm before clipping.
    pub fn clip(&mut self, max_norm: f32) -> f32 {
        let Self::Reduced { norm, scale } = self else {
            unreachable!("the gradients have been reduced")
        };
        let norm = *norm * *scale;
        if max_norm.is_finite() {
            // Unlike `min`, `clamp` passes a NaN on.
            *scale *= (f64::from(max_norm) / (norm + 1e-6)).clamp(0.0, 1.0);
        }
        norm as f32
    }

    /// After [`reduce`](Self::reduce). Returns the gradients' scale. They count as spoiled until they
    /// are cleared, since a second attempt would update some weights twice.
    pub fn begin_update(&mut self) -> f32 {
        let Self::Reduced { scale, .. } = std::mem::replace(self, Self::Spoiled) else {
            unreachable!("the gradients have been reduced")
        };
        scale as f32
    }
}

fn spoiled() -> Error {
    error!(Invalid, "a backward or a step failed halfway; call zero_grad to discard its gradients")
}

//! The settings that all strategies have.

use std::fmt;

use crate::device::DType;
use crate::error::{Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Settings {
    pub divisor: Divisor,
    pub param_dtype: DType,
    pub reduce_dtype: DType,
    pub seed: u64,
}

/// What the sum of the ranks' gradients is divided by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Divisor {
    Ranks,
    Fixed(f64),
    Count,
}

impl Settings {
    pub const DEFAULT: Self = Self {
        divisor: Divisor::Ranks,
        param_dtype: DType::F32,
        reduce_dtype: DType::F32,
        seed: 0,
    };

    pub fn check(&self) -> Result<()> {
        if let Divisor::Fixed(divisor) = self.divisor {
            ensure!(
                divisor.is_finite() && divisor > 0.0,
                "the gradient divisor must be positive and finite, not {divisor}"
            );
        }
        for (name, dtype) in
            [("param_dtype", self.param_dtype), ("reduce_dtype", self.reduce_dtype)]
        {
            ensure!(
                matches!(dtype, DType::F32 | DType::BF16),
                "{name} must be f32 or bf16, not {dtype}"
            );
        }
        Ok(())
    }
}

/// What ranks must agree on.
impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { divisor, param_dtype, reduce_dtype, seed: _ } = self;
        write!(f, "param_dtype {param_dtype}, reduce_dtype {reduce_dtype} and divisor {divisor:?}")
    }
}

/// The methods of a config for its field `shared`.
macro_rules! shared_setters {
    () => {
        /// The type in which weights are gathered and lent: `F32`, the default, or `BF16`. The
        /// optimizer and checkpoints have trainable weights in `f32` in any case.
        #[must_use]
        pub fn param_dtype(mut self, dtype: $crate::DType) -> Self {
            self.shared.param_dtype = dtype;
            self
        }

        /// The type in which gradients travel: `F32`, the default, or `BF16`. They are written and
        /// kept in `f32` in any case.
        #[must_use]
        pub fn reduce_dtype(mut self, dtype: $crate::DType) -> Self {
            self.shared.reduce_dtype = dtype;
            self
        }

        /// What the sum of the ranks' gradients is divided by. The default is the number of ranks.
        #[must_use]
        pub fn divisor(mut self, divisor: f64) -> Self {
            self.shared.divisor = $crate::model::Divisor::Fixed(divisor);
            self
        }

        /// Divides the sum of the ranks' gradients by what they [count](crate::DataParallel::count_samples)
        /// in each step, in place of a fixed divisor.
        #[must_use]
        pub fn divide_by_count(mut self) -> Self {
            self.shared.divisor = $crate::model::Divisor::Count;
            self
        }

        /// The seed of the initial weights and of dropout, by default 0. The seed of the mesh's first rank wins.
        #[must_use]
        pub fn seed(mut self, seed: u64) -> Self {
            self.shared.seed = seed;
            self
        }
    };
}

pub(crate) use shared_setters;

//! What each token should predict, and how much its loss counts.

use super::{Matrix, Tokens};
use crate::device::Device;
use crate::error::{Result, ensure};

/// The target of each row of a batch, for a [`HeadLoss`](super::HeadLoss). A row may have none, and is then ignored.
#[derive(Debug)]
pub struct Targets {
    /// The rows that have a target, in order, and those targets.
    pub(super) rows: Vec<u32>,
    pub(super) ids: Tokens,
    /// For each row, its index in `rows`. An ignored row has the index after the last.
    pub(super) places: Tokens,
    pub(super) weights: Option<Matrix>,
}

impl Targets {
    /// A target for each row, or `None` where PyTorch has its `ignore_index`.
    pub fn new(device: &Device, targets: impl IntoIterator<Item = Option<u32>>) -> Result<Self> {
        let targets = Vec::from_iter(targets);
        let count = targets.len();
        ensure!(i32::try_from(count).is_ok(), "{count} targets are too many for one batch");
        let (rows, ids): (Vec<u32>, Vec<u32>) =
            (0..).zip(targets).filter_map(|(row, target)| Some((row, target?))).unzip();
        let mut places = vec![rows.len(); count];
        rows.iter().enumerate().for_each(|(place, &row)| places[row as usize] = place);
        Ok(Self {
            rows,
            ids: Tokens::new(device, ids)?,
            places: Tokens::new(device, places)?,
            weights: None,
        })
    }

    /// The same targets, with a factor for each row's gradient. By default it is 1.
    pub fn with_weights(self, weights: &[f32]) -> Result<Self> {
        let weights = Matrix::from_slice(self.ids.device(), [self.places.len(), 1], weights)?;
        Ok(Self { weights: Some(weights), ..self })
    }

    /// The number of rows that have a target.
    pub fn count(&self) -> usize {
        self.rows.len()
    }
}

/// The loss of each row of a batch. They stay on the device until they are read.
#[derive(Debug)]
pub struct TokenLosses(pub(crate) Matrix);

impl TokenLosses {
    /// Copies them to the host. An ignored row's loss is 0.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        self.0.view().to_vec()
    }

    /// Their sum, taken in `f64` on the host.
    pub fn sum(&self) -> Result<f64> {
        Ok(self.to_vec()?.into_iter().fold(0.0, |sum, loss| sum + f64::from(loss)))
    }
}

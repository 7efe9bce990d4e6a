//! The benchmark's model: square linear layers, each with a ReLU and a unit of its own.

use std::time::Instant;

use clap::value_parser;
use devicemesh::model::{UnitId, Units};
use devicemesh::nn::Activation::Relu;
use devicemesh::nn::{Linear, Loss, Matrix};
use devicemesh::{DataParallel, Result};

/// The flags for the model and its input.
#[derive(clap::Args)]
pub struct Sizes {
    /// Linear layers, each with a ReLU
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    layers: u16,
    /// The inputs and outputs of each layer
    #[arg(long, default_value_t = 2048, value_parser = value_parser!(u16).range(1..))]
    width: u16,
    /// Samples on each rank
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u16).range(1..=8192))]
    rows: u16,
}

impl Sizes {
    pub fn describe(&self) -> (Mlp, Units) {
        Mlp::describe(self.layers.into(), self.width.into())
    }

    /// The shape of one rank's input.
    pub fn input_shape(&self) -> [usize; 2] {
        [self.rows, self.width].map(usize::from)
    }
}

pub struct Mlp {
    layers: Vec<(UnitId, Linear)>,
}

impl Mlp {
    pub fn describe(layers: usize, width: usize) -> (Self, Units) {
        let mut units = Units::new();
        let layer = |index| {
            let name = format!("layers.{index}");
            let unit = units.add_unit(&name);
            (unit, Linear::new(&mut units, unit, &name, width, width))
        };
        (Self { layers: (0..layers).map(layer).collect() }, units)
    }

    /// Also says when backward began.
    pub fn forward_and_backward(
        &self,
        model: &impl DataParallel,
        input: &Matrix,
        target: &Matrix,
    ) -> Result<(Loss, Instant)> {
        let mut outputs: Vec<Matrix> = Vec::with_capacity(self.layers.len());
        for (unit, layer) in &self.layers {
            let x = outputs.last().unwrap_or(input);
            outputs.push(model.forward(unit, |params| Relu.forward(&layer.forward(params, x)?))?);
        }
        let loss = Loss::mean_squared_error(outputs.last().unwrap_or(input), target)?;

        let (turn, mut carried) = (Instant::now(), None);
        for (unit, layer) in self.layers.iter().rev() {
            let Some(y) = outputs.pop() else { break };
            // A ReLU's output is positive just where its input is, so only the output was kept.
            let dy = Relu.backward(&y, carried.as_ref().unwrap_or(loss.gradient()))?;
            carried = model.backward(unit, |params, grads| match outputs.last() {
                Some(x) => layer.backward(params, grads, x, &dy).map(Some),
                None => layer.backward_params(grads, input, &dy).map(|()| None),
            })?;
        }
        Ok((loss, turn))
    }
}

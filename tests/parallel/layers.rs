//! The split layers by themselves.

use devicemesh::ErrorKind::Invalid;
use devicemesh::data::{Sampler, SamplerConfig};
use devicemesh::model::{Init, Units};
use devicemesh::nn::{
    Attention, ContextParallel, HeadLoss, Linear, Matrix, Targets, TensorParallel,
};
use devicemesh::{DataParallel, DeviceMesh, Result};

use super::{alone, on_sizes};
use crate::common::assert_error;
use crate::training::support::{
    assert_close, backward, descend, hsdp, noise, read, vectors, weights,
};

/// The losses, the gradient of the input, and the weights after a step.
fn head_loss(mesh: &DeviceMesh) -> Result<Vec<f32>> {
    let (tensor, mut units, device) = (TensorParallel::new(mesh), Units::new(), mesh.device());
    let unit = units.add_unit("head");
    let head = Linear::with_init(
        &mut units,
        unit,
        "head",
        [4, 7],
        Init::Normal { std: 1.0 },
        Some(Init::Constant(0.0)),
    );
    tensor.column(&mut units, head, 1);
    let model = hsdp(mesh, units)?;
    // One rank's scores are far above the others', and all of another's are masked.
    let bias = [0.0, 1.0, 2.0, f32::NEG_INFINITY, f32::NEG_INFINITY, 30.0, 29.0];
    model.write(head.bias().unwrap(), bias.as_slice().into())?;

    let x = Matrix::from_slice(device, [5, 4], &noise(20, 1))?;
    let targets = Targets::new(device, [Some(0), None, Some(6), Some(2), Some(5)])?
        .with_weights(&[1.0, 1.0, 0.5, 0.1, 2.0])?;
    let loss = HeadLoss::new(head).with_z_loss(1e-3);
    let (losses, dx) =
        model.backward(unit, |params, grads| loss.backward(params, grads, &x, &targets))?;
    let tokens = tensor.tokens(5)?;
    let dx = tokens.gather(&tokens.reduce_scatter(dx)?)?.to_array()?;
    model.write(head.bias().unwrap(), [0.0_f32; 7].as_slice().into())?;
    descend(&model)?;
    let weights = weights(&model)?;
    Ok(losses.to_vec()?.into_iter().chain(dx).chain(weights).collect())
}

#[test]
fn a_split_loss_keeps_its_weights_its_z_loss_and_scores_of_any_size() {
    on_sizes("tp=3", |mesh| {
        assert_close(&head_loss(mesh)?, &head_loss(&alone(mesh)?)?, 1e-5);
        Ok(())
    });
}

#[test]
fn a_collective_that_is_left_out_shows_in_the_shapes() {
    on_sizes("tp=2", |mesh| {
        let (tensor, device) = (TensorParallel::new(mesh), mesh.device());
        let tokens = tensor.tokens(6)?;
        assert_error(
            tokens.gather(&Matrix::zeros(device, [6, 2])?),
            Invalid,
            "must have shape [3, 2]",
        );
        assert_error(
            tokens.reduce_scatter(Matrix::zeros(device, [3, 2])?),
            Invalid,
            "must have shape [6, 2]",
        );
        assert_error(tensor.heads(Attention::causal(1, 1, 4)), Invalid, "tp can be from 1 to 1");
        Ok(())
    });
}

#[test]
fn ranks_that_share_samples_get_the_same_and_their_gradients_add_up() {
    on_sizes("shard=2,cp=2,tp=2", |mesh| {
        let (mut units, [whole]) = vectors([1]);
        let (tensor, unit) = (TensorParallel::new(mesh), units.param(whole)?.unit());
        let split = Linear::no_bias(&mut units, unit, "split", 1, 2);
        tensor.column(&mut units, split, 1);
        ContextParallel::new(mesh, &mut units);
        let model = hsdp(mesh, units)?;
        backward(&model, whole, &[1.0])?;
        descend(&model)?;
        // The sum over cp and tp, and the mean over shard.
        assert_eq!(read(&model, whole)?, [1.0 - 4.0]);

        let batch = Sampler::new(mesh, 8, 4, SamplerConfig::default().in_order())?.next().unwrap();
        assert_eq!(batch.indices, [[0, 1], [2, 3]][mesh.dim_rank("shard")?]);
        Ok(())
    });
}

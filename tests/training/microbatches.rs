//! Each microbatch counts once, in whatever order forwards, backwards and `zero_grad` come.

use devicemesh::ErrorKind::Invalid;
use devicemesh::{DType, DataParallel, Ddp};

use crate::common::assert_error;
use crate::training::support::{
    Strategy, backward, descend, fine, layers, on_mesh, read, under_each_strategy, vectors, weights,
};

fn sums_that_travel_in_bf16_accumulate_in_f32(strategy: impl Strategy) {
    on_mesh(&[2], |mesh| {
        let (units, [param]) = vectors([1]);
        let model = strategy.with_dtypes(DType::F32, DType::BF16).build(mesh, units)?;
        (0..256).try_for_each(|_| backward(&model, param, &[0.3]))?;
        descend(&model)?;
        let sum = 1.0 - read(&model, param)?[0];
        assert!((sum / 76.8 - 1.0).abs() < 0.01, "{sum}");
        Ok(())
    });
}

#[test]
fn zero_grad_may_come_between_forward_and_backward_when_ranks_differ_in_their_uses() {
    on_mesh(&[2], |mesh| {
        let (units, [(unit, param)]) = layers([1]);
        let (model, uses) = (Ddp::new(mesh, units, fine())?, 1 + mesh.rank());
        (0..uses).try_for_each(|_| model.forward(unit, |_| Ok(())))?;
        model.zero_grad()?;
        (0..uses).try_for_each(|_| backward(&model, param, &[2.0]))?;
        descend(&model)?;
        assert_eq!(read(&model, param)?, [1.0 - (2.0 + 4.0) / 2.0]);
        Ok(())
    });
}

fn a_forward_between_two_backward_passes_is_no_recomputation(strategy: impl Strategy) {
    on_mesh(&[2], |mesh| {
        let (units, both) = layers([1, 1]);
        let model = strategy.build(mesh, units)?;
        let run = |order: &str| {
            order.chars().try_for_each(|pass| match pass {
                'F' => both.iter().try_for_each(|(unit, _)| model.forward(unit, |_| Ok(()))),
                _ => both.iter().rev().try_for_each(|&(_, param)| backward(&model, param, &[1.0])),
            })
        };
        run("FFBFB")?;
        assert_error(descend(&model), Invalid, "backward has not finished");
        run("B")?;
        descend(&model)?;
        assert_eq!(weights(&model)?, [-2.0; 2]);
        Ok(())
    });
}

fn a_forward_within_a_backward_pass_is_a_recomputation(strategy: impl Strategy) {
    on_mesh(&[2], |mesh| {
        let (units, [(first, a), (second, b)]) = layers([1, 1]);
        let model = strategy.build(mesh, units)?;
        [first, second].iter().try_for_each(|unit| model.forward(unit, |_| Ok(())))?;
        backward(&model, b, &[1.0])?;
        model.forward(first, |_| Ok(()))?;
        backward(&model, a, &[2.0])?;
        descend(&model)?;
        assert_eq!(weights(&model)?, [-1.0, 0.0]);
        Ok(())
    });
}

under_each_strategy!(
    sums_that_travel_in_bf16_accumulate_in_f32,
    a_forward_between_two_backward_passes_is_no_recomputation,
    a_forward_within_a_backward_pass_is_a_recomputation,
);

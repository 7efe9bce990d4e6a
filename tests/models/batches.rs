//! Packed and masked batches, recomputation, and bad input.

use devicemesh::ErrorKind::Invalid;
use devicemesh::models::{Decoder, PackedBatch};
use devicemesh::{DataParallel, Result};

use super::{load, small, tokens};
use crate::common::assert_error;
use crate::training::support::{Strategy, assert_close, descend, fine, on_mesh, weights};

#[test]
fn packed_sequences_do_not_see_each_other_and_masked_tokens_have_no_loss() {
    on_mesh(&[1], |mesh| {
        let ((decoder, model), tokens) = (load(mesh, fine(), "qwen3")?, tokens());
        let sequences = [&tokens[..9], &[], &tokens[9..10], &tokens[10..33], &tokens[33..35]];
        let alone = sequences.iter().map(|&sequence| {
            decoder.evaluate(&model, &PackedBatch::from_iter([sequence]))?.to_vec()
        });
        let alone = alone.collect::<Result<Vec<_>>>()?.concat();
        assert_close(
            &decoder.evaluate(&model, &PackedBatch::from_iter(sequences))?.to_vec()?,
            &alone,
            1e-5,
        );

        let mut masked = PackedBatch::new();
        masked.push_masked(&tokens[..5], &[true, false, true, false, true])?;
        assert_eq!(masked.trained_tokens(), 2);
        assert_close(
            &decoder.learn(&model, &masked)?.to_vec()?,
            &[0.0, alone[1], 0.0, alone[3]],
            1e-5,
        );
        Ok(())
    });
}

#[test]
fn recomputing_changes_no_bit() {
    on_mesh(&[1], |mesh| {
        let [none, one, all] = [0, 1, usize::MAX].map(|layers| {
            let (decoder, model) = load(mesh, fine(), "qwen3")?;
            decoder
                .recompute(layers)
                .learn(&model, &PackedBatch::from_iter(tokens()[..40].chunks(25)))?;
            descend(&model).and_then(|()| weights(&model))
        });
        assert!(none.is_ok() && none == one && none == all);
        Ok(())
    });
}

#[test]
fn a_bad_batch_is_refused_and_leaves_the_step_as_it_was() {
    on_mesh(&[1], |mesh| {
        let [spoiled, clean] = [true, false].map(|with_bad_batches| {
            let (decoder, model) = load(mesh, fine(), "tied")?;
            if with_bad_batches {
                for bad in [[67, 1], [1, 67]] {
                    assert_error(
                        decoder.learn(&model, &PackedBatch::from_iter([bad])),
                        Invalid,
                        "no token 67",
                    );
                }
                assert_error(decoder.generate(&model, &[], 1, &[]), Invalid, "at least one token");
                assert_error(
                    PackedBatch::new().push_masked(&[1, 2], &[true]),
                    Invalid,
                    "needs as many marks",
                );
            }
            decoder.learn(&model, &PackedBatch::from_iter([[4, 5, 6]]))?;
            model.clip_grad_norm(1.0)
        });
        assert_eq!(spoiled?, clean?);

        let (decoder, units) = Decoder::new(mesh, &small(8)?)?;
        assert_error(
            decoder.learn(&fine().build(mesh, units)?, &PackedBatch::new()),
            Invalid,
            "divide_by_count",
        );
        Ok(())
    });
}

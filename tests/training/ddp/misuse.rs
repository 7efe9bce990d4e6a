//! Mistakes are errors that name them.

use devicemesh::ErrorKind::{Invalid, Mismatch};
use devicemesh::ddp::Compress;
use devicemesh::{DataParallel, Ddp, DdpConfig};

use crate::common::{assert_error, on_processes};
use crate::training::support::{backward, descend, fine, layers, mesh, on_mesh, weights};

#[test]
fn a_zero_cap_is_refused() {
    on_mesh(&[1], |mesh| {
        let build = |config| Ddp::new(mesh, layers([1]).0, config);
        assert_error(build(fine().bucket_cap(0)), Invalid, "the bucket cap is zero");
        assert_error(build(fine().first_bucket_cap(0)), Invalid, "the first bucket cap is zero");
        Ok(())
    });
}

#[test]
fn ranks_with_different_caps_or_shapes_are_told_both() {
    for (cap, len, words) in [
        (
            200,
            1,
            ["rank 0 has DDP with first bucket cap 1048576, bucket cap 100", "bucket cap 200"],
        ),
        (
            100,
            2,
            [
                r#"rank 0 has parameter "a" of shape [1]"#,
                r#"rank 1 has parameter "a" of shape [2]"#,
            ],
        ),
    ] {
        let result = on_processes(2, |world| {
            let (cap, len) = [(100, 1), (cap, len)][world.rank()];
            Ddp::new(&mesh(world, &[2])?, layers([len]).0, DdpConfig::default().bucket_cap(cap))?;
            Ok(())
        });
        words.into_iter().for_each(|words| assert_error(result.clone(), Mismatch, words));
    }
}

#[test]
fn ranks_with_different_hooks_are_told_the_bucket() {
    let result = on_processes(2, |world| {
        let (units, [(_, param)]) = layers([4]);
        let model = Ddp::new(&mesh(world, &[2])?, units, fine())?;
        model.set_hook([Compress::bf16, Compress::f16][world.rank()]())?;
        backward(&model, param, &[1.0; 4])?;
        model.clip_grad_norm(1.0)?;
        Ok(())
    });
    assert_error(result, Mismatch, r#"4 x bf16 for unit "bucket 0""#);
}

#[test]
fn a_backward_that_is_cut_short_or_said_twice_is_refused_and_loses_nothing() {
    on_mesh(&[2], |mesh| {
        let (units, [(a, first), (b, last)]) = layers([1, 1]);
        let model = Ddp::new(mesh, units, fine())?;
        model.forward([a, b], |_| Ok(()))?;
        backward(&model, last, &[3.0])?;
        assert_error(
            model.gradient_ready(last),
            Invalid,
            r#"the gradient of "b" was marked ready twice"#,
        );
        assert_error(model.gradient(last), Invalid, "taken after it was marked ready");
        assert_error(descend(&model), Invalid, r#"backward has not finished: unit "a""#);
        assert_error(model.clip_grad_norm(1.0), Invalid, "backward has not finished");
        assert_error(model.join(|| descend(&model)), Invalid, "step the optimizer first");
        backward(&model, first, &[2.0])?;
        descend(&model)?;
        assert_eq!(weights(&model)?, [-1.0, -2.0]);
        Ok(())
    });
}

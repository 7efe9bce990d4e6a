//! The parts of `device` that no public call shows alone, on the device that `DEVICEMESH_TEST_DEVICE` names.

use super::kernels::{self, AdamWStep, GradientStats, SgdStep};
use super::{Buffer, Device, Readback};
use crate::error::Result;

fn device() -> Result<Device> {
    let kind = std::env::var("DEVICEMESH_TEST_DEVICE");
    Device::open(kind.as_deref().unwrap_or("cpu").parse()?, 0)
}

/// Statistics with this sum of squares and a scale of 1/2, and then `slots` zeros.
fn stats(squares: f64, slots: usize) -> Result<Buffer> {
    let stats = [GradientStats { scale: 0.5, squares, ..GradientStats::default() }];
    Buffer::from_slice(&device()?, &[bytemuck::cast_slice(&stats), &vec![0.0; slots][..]].concat())
}

#[test]
fn a_clip_makes_the_scale_nan_only_if_the_norm_is_not_finite() -> Result<()> {
    for max_norm in [0.0, 100.0, f32::INFINITY] {
        for squares in [0.0, 16.0, f64::INFINITY, f64::NAN] {
            let mut stats = stats(squares, 0)?;
            kernels::clip(stats.view_mut(), max_norm)?;
            let after: GradientStats = bytemuck::cast_slice(&stats.to_vec::<f64>()?)[0];
            if squares.is_finite() {
                let scale = if max_norm == 0.0 { 0.0 } else { 0.5 };
                assert_eq!((after.norm, after.scale), (squares.sqrt() / 2.0, scale));
            } else {
                assert!(after.scale.is_nan() && !after.norm.is_finite());
            }
        }
    }
    Ok(())
}

#[test]
fn a_stored_scale_of_nan_skips_the_update() -> Result<()> {
    let device = device()?;
    let ones = || Buffer::from_slice(&device, &[1.0f32; 300]);
    let adamw = AdamWStep {
        gradient_scale: 1.0,
        decay: 0.9,
        one_minus_beta1: 0.1,
        beta2: 0.9,
        one_minus_beta2: 0.1,
        step_size: 0.1,
        correction: 1.0,
        eps: 1e-8,
    };
    let sgd = SgdStep {
        gradient_scale: 1.0,
        lr: 0.1,
        weight_decay: 0.1,
        momentum: 0.9,
        intake: 1.0,
        nesterov: false,
    };
    for scale in [3.0, f64::NAN] {
        let (stored, gradient) = (Buffer::from_slice(&device, &[scale])?, ones()?);
        let (stored, gradient) = (Some(stored.view()), gradient.view());
        let mut written = [ones()?, ones()?, ones()?, ones()?, ones()?, ones()?];
        let [first, mean, variance, second, velocity, third] =
            written.each_mut().map(Buffer::view_mut);
        kernels::adamw(first, gradient, mean, variance, adamw, stored)?;
        kernels::sgd(second, gradient, Some(velocity), sgd, stored)?;
        kernels::sgd(third, gradient, None, sgd, stored)?;
        for buffer in written {
            assert_eq!(buffer.to_vec::<f32>()? == [1.0; 300], scale.is_nan());
        }
    }
    Ok(())
}

#[test]
fn pieces_that_are_not_finite_are_marked_and_bad_triples_are_ignored() -> Result<()> {
    let mut gradient = [f32::MAX; 1000];
    (gradient[10], gradient[999]) = (f32::NAN, f32::NEG_INFINITY);
    let sound = [[0, 10, 4], [10, 11, 5], [11, 999, 6], [11, 1000, 7], [10, 10, 8], [0, 5, 5]];
    let bad_ranges = [[-1, 20, 9], [0, 1001, 9], [20, 0, 9], [0, -1, 9], [i64::MIN, i64::MAX, 9]];
    let bad_slots = [[0, 20, -1], [0, 20, 0], [0, 20, 3], [0, 20, 10], [0, 20, i64::MAX]];
    let pieces = [&sound[..], &bad_ranges, &bad_slots].concat();
    let pieces = Buffer::from_slice(&device()?, pieces.as_flattened())?;
    let gradient = Buffer::from_slice(&device()?, &gradient)?;
    for (squares, mark) in [(1.0, 0.0), (f64::INFINITY, 1.0), (f64::NAN, 1.0)] {
        let mut stats = stats(squares, 6)?;
        kernels::mark_non_finite(stats.view_mut(), gradient.view(), pieces.view())?;
        let expected = [0.0, 0.5, 0.0, squares, 0.0, mark, 0.0, mark, 0.0, 0.0];
        assert_eq!(format!("{:?}", stats.to_vec::<f64>()?), format!("{expected:?}"));
    }
    Ok(())
}

#[test]
fn a_readback_gives_the_values_as_they_were_at_its_start() -> Result<()> {
    let device = device()?;
    let (mut buffer, mut read) = (Buffer::from_slice(&device, &[0.0f64; 3])?, [0.0; 3]);
    for round in (1..=25).map(f64::from) {
        // Each takes over the memory of the last, which was dropped with a copy on its way.
        let mut readback = Readback::new(&device, 3)?;
        assert!(readback.finish(&mut read).is_err());
        buffer.copy_from(&[round; 3])?;
        readback.start(buffer.view())?;
        buffer.copy_from(&[-1.0f64; 3])?;
        readback.finish(&mut read)?;
        assert_eq!(read, [round; 3]);
        assert!(readback.start(buffer.view().slice(0..2)?).is_err());
        readback.start(buffer.view())?;
    }
    Ok(())
}

//! Schedules of the learning rate, against values worked out from the formulas of `transformers`.

use devicemesh::ErrorKind::Invalid;
use devicemesh::Result;
use devicemesh::optim::LrSchedule;

use crate::common::assert_error;

/// Checks the rates from step 0 on. The last of them must hold for good.
#[track_caller]
fn assert_rates(schedule: LrSchedule, rates: &[f64]) {
    let last = (u64::MAX, &rates[rates.len() - 1]);
    for (step, rate) in (0..).zip(rates).chain([last]) {
        let found = schedule.lr(step);
        assert!((found - rate).abs() < 1e-12, "{schedule:?} gives {found} at step {step}");
    }
}

#[test]
fn each_schedule_gives_its_rates() -> Result<()> {
    assert_rates(LrSchedule::constant(8.0)?, &[8.0]);
    assert_rates(LrSchedule::constant(8.0)?.warmup(4)?, &[0.0, 2.0, 4.0, 6.0, 8.0]);

    let linear = LrSchedule::linear(8.0, 6)?.warmup(2)?;
    assert_rates(linear, &[0.0, 4.0, 8.0, 6.0, 4.0, 2.0, 0.0, 0.0]);
    assert_rates(linear.floor(4.0)?, &[0.0, 4.0, 8.0, 7.0, 6.0, 5.0, 4.0, 4.0]);

    // The cosine of a third of the way is 1/2.
    let cosine = LrSchedule::cosine(8.0, 5)?.warmup(2)?;
    assert_rates(cosine, &[0.0, 4.0, 8.0, 6.0, 2.0, 0.0, 0.0]);
    assert_rates(cosine.floor(4.0)?, &[0.0, 4.0, 8.0, 7.0, 5.0, 4.0, 4.0]);

    let wsd = LrSchedule::warmup_stable_decay(8.0, 7, 3)?.warmup(2)?;
    assert_rates(wsd, &[0.0, 4.0, 8.0, 8.0, 8.0, 6.0, 2.0, 0.0, 0.0]);
    assert_rates(wsd.floor(4.0)?, &[4.0, 6.0, 8.0, 8.0, 8.0, 7.0, 5.0, 4.0, 4.0]);
    Ok(())
}

#[test]
fn a_phase_may_have_no_steps() -> Result<()> {
    assert_rates(LrSchedule::linear(8.0, 2)?, &[8.0, 4.0, 0.0]);
    assert_rates(LrSchedule::cosine(8.0, 2)?.warmup(2)?, &[0.0, 4.0, 0.0]);
    assert_rates(LrSchedule::warmup_stable_decay(8.0, 2, 0)?, &[8.0, 8.0, 0.0]);
    assert_rates(LrSchedule::warmup_stable_decay(8.0, 2, 2)?, &[8.0, 4.0, 0.0]);
    Ok(())
}

#[test]
fn bad_settings_are_refused_by_name() -> Result<()> {
    let (cosine, wsd) =
        (LrSchedule::cosine(1.0, 10)?, LrSchedule::warmup_stable_decay(1.0, 10, 4)?);
    for bad in [-1.0, f64::NAN, f64::INFINITY] {
        assert_error(LrSchedule::constant(bad), Invalid, "peak learning rate");
        assert_error(cosine.floor(bad), Invalid, "floor must be");
    }
    assert_error(cosine.floor(1.5), Invalid, "its peak of 1, not 1.5");
    assert_error(LrSchedule::constant(1.0)?.floor(0.5), Invalid, "has no floor");
    assert_error(LrSchedule::linear(1.0, 0), Invalid, "total_steps must be at least 1");
    assert_error(cosine.warmup(11), Invalid, "warmup of 11 steps");
    assert_error(wsd.warmup(7), Invalid, "warmup of 7 steps and 4 decay_steps");
    assert_error(LrSchedule::warmup_stable_decay(1.0, 10, 11), Invalid, "decay_steps is 11");
    Ok(())
}

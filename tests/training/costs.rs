//! Frozen weights and reads cost their own bytes, and nothing else.

use devicemesh::Optimizer;
use devicemesh::model::{Init, Units};
use devicemesh::optim::{AdamW, AdamWConfig};

use crate::common::on_processes;
use crate::training::recorder::{seen, start_recording};
use crate::training::support::{Strategy, backward, hsdp, mesh, read, under_each_strategy};

/// The bytes of this rank's collectives so far that are of a chosen kind.
fn traffic(is_counted: impl Fn(&str) -> bool) -> usize {
    let counted = seen().into_iter().filter(|collective| is_counted(&collective.fields["kind"]));
    counted.map(|collective| collective.fields["bytes"].parse::<usize>().unwrap()).sum()
}

fn a_frozen_matrix_beside_trainable_weights_has_no_state_and_no_gradient(strategy: impl Strategy) {
    let result = on_processes(2, |world| {
        start_recording();
        let (mesh, mut units) = (mesh(world, &[1, 2])?, Units::new());
        let unit = units.add_unit("block");
        let matrix = units.add_param(unit, "matrix", [4096, 4096], Init::Constant(0.0));
        let trained = units.add_param(unit, "trained", [4096], Init::Constant(0.0));
        units.freeze(matrix);
        let model = strategy.build(&mesh, units)?;
        let mut optimizer = AdamW::new(&model, 1.0, AdamWConfig::default())?;
        backward(&model, trained, &[1.0; 4096])?;
        optimizer.step(&model)?;

        let is_sharded = traffic(|kind| kind == "all_gather") > 0;
        assert_eq!(optimizer.state().unwrap().bytes(), 32_768 / if is_sharded { 2 } else { 1 });
        // With the step's statistics, and DDP's join votes.
        assert!((16_384..16_500).contains(&traffic(|kind| kind.contains("reduce"))));
        Ok(())
    });
    result.unwrap();
}

#[test]
fn reading_a_parameter_moves_only_that_parameter() {
    let result = on_processes(2, |world| {
        start_recording();
        let mut units = Units::new();
        let unit = units.add_unit("all");
        let add =
            |index| units.add_param(unit, format!("p{index}"), [24], Init::Constant(index as f32));
        let params = Vec::from_iter((0..1000).map(add));
        let model = hsdp(&mesh(world, &[2])?, units)?;
        for (index, param) in params.into_iter().enumerate() {
            assert_eq!(read(&model, param)?, [index as f32; 24]);
        }
        assert_eq!(traffic(|_| true), 1000 * 24 * 4);
        Ok(())
    });
    result.unwrap();
}

under_each_strategy!(a_frozen_matrix_beside_trainable_weights_has_no_state_and_no_gradient);

//! Which dimension of a mesh HSDP shards over.

use devicemesh::mesh::Layout;
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DeviceMesh, Hsdp, HsdpConfig, Optimizer, Result};

use crate::common::{device, job};
use crate::training::support::{backward, vectors};

/// How many slices the optimizer's state is cut into.
fn shards(build: impl FnOnce(devicemesh::model::Units) -> Result<Hsdp>) -> Result<usize> {
    let (units, [param]) = vectors([16]);
    let model = build(units)?;
    let mut optimizer = AdamW::new(&model, 1.0, AdamWConfig::default())?;
    backward(&model, param, &[1.0; 16])?;
    optimizer.step(&model)?;
    Ok(16 * 8 / optimizer.state().unwrap().bytes())
}

#[test]
fn the_roles_can_be_stated_and_a_doubtful_guess_earns_a_warning() {
    let report = job(2, |world| {
        tracing_subscriber::fmt().with_writer(std::io::stderr).try_init().ok();
        let mesh =
            |names| DeviceMesh::from_layout(world, device(), Layout::new([2, 1])?.named(names)?);
        let (doubtful, config) = (mesh(["fsdp", "ddp"])?, HsdpConfig::default());
        assert_eq!(shards(|units| Hsdp::sharded_over(&doubtful, "fsdp", units, config))?, 2);
        assert_eq!(shards(|units| Hsdp::sharded_over(&doubtful, "ddp", units, config))?, 1);
        for (names, expected) in
            [(["fsdp", "ddp"], 1), (["ddp", "fsdp"], 1), (["shard", "replicate"], 2)]
        {
            assert_eq!(shards(|units| Hsdp::new(&mesh(names)?, units, config))?, expected);
        }
        Ok(())
    });
    report.result.unwrap();
    let warnings = Vec::from_iter(
        report
            .stderr
            .concat()
            .lines()
            .filter(|line| line.contains("HSDP replicates"))
            .map(String::from),
    );
    assert!(
        matches!(&warnings[..], [only] if only.contains(r#"over "fsdp" and shards over "ddp""#)),
        "{warnings:?}"
    );
}

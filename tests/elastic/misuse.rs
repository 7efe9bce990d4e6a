//! What an elastic run refuses. With no coordinator a job is the only replica, so threads serve.

use devicemesh::ErrorKind::Invalid;
use devicemesh::checkpoint::State;
use devicemesh::data::{Sampler, SamplerConfig};
use devicemesh::elastic::Elastic;
use devicemesh::mesh::Layout;
use devicemesh::model::{Init, ParamId, UnitId, Units};
use devicemesh::optim::{Sgd, SgdConfig};
use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Optimizer, Result, World};

use crate::common::{Outcome, assert_error, on_threads};

struct Point(Hsdp, UnitId, ParamId);

impl Point {
    fn new(world: &World, layout: Layout, config: HsdpConfig) -> Outcome<Self> {
        let mut units = Units::new();
        let unit = units.add_unit("point");
        let point = units.add_param(unit, "point", [1], Init::Constant(0.0));
        Ok(Self(Hsdp::new(&DeviceMesh::subset(world, "cpu", layout)?, units, config)?, unit, point))
    }

    fn backward(&self) -> Result<()> {
        self.0.backward(self.1, |_, grads| grads.add_to(self.2)?.copy_from(&[1.0_f32]))
    }

    fn join(&self) -> Result<Elastic> {
        Elastic::join(&self.0, || Ok(0..3))
    }
}

#[test]
fn what_cannot_be_redundant_is_refused_by_name() {
    on_threads(2, |world| {
        let (config, join) = (HsdpConfig::default(), |layout, config| {
            Outcome::Ok(Point::new(world, layout, config)?.join())
        });
        assert_error(join(Layout::new([2])?, config)?, Invalid, "divide_by_count or a divisor");
        let sharded = config.divisor(2.0).shard_optimizer_over_replicas(true);
        assert_error(
            join(Layout::new([2, 1])?, sharded)?,
            Invalid,
            "shard_optimizer_over_replicas",
        );
        let alone = Layout::from_ranks(&ndarray::arr1(&[world.rank()]))?;
        assert_error(
            join(alone, config.divisor(2.0))?,
            Invalid,
            "needs all 2 ranks of its replica",
        );

        let point = Point::new(world, Layout::new([2])?, config.divisor(2.0))?;
        let mut elastic = point.join()?;
        assert_error(point.join(), Invalid, "in an elastic run already");
        assert_error(
            elastic.begin(State::of(&point.0).rank_value("line", &7)),
            Invalid,
            "the rank_value \"line\"",
        );
        Ok(elastic.finish()?)
    });
}

#[test]
fn a_step_is_applied_only_after_its_commit_and_only_once() {
    on_threads(2, |world| {
        let point = Point::new(world, Layout::new([2])?, HsdpConfig::default().divisor(2.0))?;
        let (model, mut elastic) = (&point.0, point.join()?);
        let mut sgd = Sgd::new(model, 1.0, SgdConfig::default())?;
        let mut sampler = Sampler::new(model.mesh(), 100, 4, SamplerConfig::default())?;

        // An attempt that is dropped leaves no trace.
        let attempt = elastic.begin(State::of(model).sampler(&mut sampler))?.unwrap();
        let batch = point.backward().map(|()| sampler.next_batch())?;
        assert_error(sgd.step(model), Invalid, "only after `Attempt::commit`");
        drop(attempt);
        let attempt = elastic.begin(State::of(model).sampler(&mut sampler))?.unwrap();
        assert_eq!((attempt.step(), sampler.next_batch()), (1, batch));

        point.backward()?;
        assert_eq!(attempt.commit([1.5])?, Some([3.0]));
        assert_error(point.backward(), Invalid, "the step has been committed");
        assert_error(
            elastic.begin(State::of(model)),
            Invalid,
            "gradients that have not been applied",
        );
        sgd.step(model)?;
        assert_error(elastic.begin(State::of(model)), Invalid, "lists 0 of the 1 optimizers");

        // A step may be skipped, before its backward or after it.
        for has_gradients in [false, true] {
            let attempt = elastic.begin(State::of(model).optimizer(&mut sgd))?.unwrap();
            has_gradients.then(|| point.backward()).transpose()?;
            assert_eq!(attempt.commit([])?, Some([]));
            model.zero_grad()?;
        }
        assert!(elastic.begin(State::of(model).optimizer(&mut sgd))?.is_none());
        assert_eq!(elastic.once(|| model.read(point.2))?.unwrap().sum(), -1.0);
        Ok(elastic.finish()?)
    });
}

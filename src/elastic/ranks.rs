//! How the ranks of one replica come to the same decision.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::comm::{Group, Origin, ReduceOp};
use crate::device::{AsViewMut, Device};
use crate::error::Result;
use crate::world::{World, wire};

/// All of them, on the CPU, so that deciding never waits for a GPU.
pub(super) struct Ranks(Group);

impl Ranks {
    pub fn new(world: &World) -> Result<Self> {
        let all = Vec::from_iter(0..world.size());
        Group::open(
            world,
            &Device::CPU,
            "replica".into(),
            all,
            "join an elastic run",
            Origin::Members,
        )
        .map(Self)
    }

    pub fn world(&self) -> &World {
        self.0.world()
    }

    /// What `decide` returns on rank 0, which alone calls it. Its error fails the replica.
    pub fn follow_first<T: Serialize + DeserializeOwned>(
        &self,
        decide: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let world = self.world();
        let decision =
            (world.rank() == 0).then(decide).transpose().map_err(|cause| world.fail(cause))?;
        let mut bytes = decision.iter().map(wire::encode).next().transpose()?.unwrap_or_default();
        if world.size() > 1 {
            let mut len = [bytes.len() as i64];
            self.0.broadcast(&mut len, 0)?;
            bytes.resize(len[0] as usize, 0);
            self.0.broadcast(&mut bytes, 0)?;
        }
        world.check()?;
        decision.map_or_else(|| wire::decode(&bytes), Ok)
    }

    /// For each flag, whether any rank has it.
    pub fn any<const N: usize>(&self, flags: [bool; N]) -> Result<[bool; N]> {
        let mut flags = flags.map(u8::from);
        self.reduce(&mut flags, ReduceOp::Max).map(|()| flags.map(|flag| flag > 0))
    }

    /// Returns once all ranks have come. It is the same collective as [`any`](Self::any) with one flag.
    pub fn barrier(&self) -> Result<()> {
        self.any([false]).map(drop)
    }

    pub fn sum(&self, figures: &mut Vec<f64>) -> Result<()> {
        self.reduce(figures, ReduceOp::Sum)
    }

    fn reduce(&self, values: &mut impl AsViewMut, op: ReduceOp) -> Result<()> {
        if self.0.size() == 1 { self.world().check() } else { self.0.all_reduce(values, op) }
    }
}

//! Checking, numbering and tracing a group's calls, and handing them to its transport.

use std::sync::Arc;

use super::active_call::{ActiveCall, Caller};
use super::call::Call;
use super::members::Members;
#[cfg(feature = "cuda")]
use super::pending::Outcome;
use super::transport::Transport;
use super::wire_type::with_wire_type;
use crate::device::{Device, Pool, Stamp, StampSource, View, ViewMut, kernels};
use crate::error::Result;
use crate::trace::{Span, SpanInfo, Tracer};
use crate::world::World;

/// Runs a group's calls, one at a time.
pub(crate) struct Channel {
    members: Arc<Members>,
    /// `None` in a CPU group of one.
    transport: Option<Box<dyn Transport>>,
    stamps: StampSource,
    tracer: Option<Arc<Tracer>>,
    /// It tells apart the groups of several replicas, or of several epochs, in one trace.
    job: u32,
    calls: u64,
    /// How many of those calls were collectives.
    collectives: u64,
    /// Host memory for operands in their type on the wire.
    narrowed: Pool,
    pub(super) caller: Caller,
}

impl Channel {
    pub(super) fn new(
        world: &World,
        members: &Arc<Members>,
        transport: Option<Box<dyn Transport>>,
    ) -> Self {
        Self {
            members: Arc::clone(members),
            stamps: transport.as_ref().map_or(StampSource::Host, |it| it.stamp_source()),
            transport,
            tracer: world.shared_service(),
            job: world.job() as u32,
            calls: 0,
            collectives: 0,
            narrowed: Pool::new(&Device::CPU),
            caller: Caller::Blocked,
        }
    }

    pub fn run(&mut self, mut call: Call<'_>) -> Result<()> {
        let Members { name, ranks, me, client, .. } = &*self.members;
        client.check()?;
        let signature = call.check(*me, ranks.len())?;
        self.calls += 1;
        let span = tracing::debug_span!(
            "collective",
            rank = ranks[*me],
            group = name.as_str(),
            kind = call.kind.name(),
            number = self.calls,
            unit = call.unit,
            bytes = call.bytes(),
        );
        let info = || SpanInfo {
            category: "collective",
            name: call.kind.name().into(),
            track: Some((Arc::as_ptr(&self.members).addr(), name.clone())),
            args: serde_json::json!({
                "job": self.job, "group": name, "first_rank": ranks[0], "number": self.calls, "unit": call.unit,
                "bytes": call.bytes(), "blocking": self.caller == Caller::Blocked,
            }),
        };
        let _span = Span::enter(self.tracer.as_deref(), span, || self.stamps.now(), info);

        let Some(transport) = &mut self.transport else {
            return call
                .output
                .zip(call.input)
                .map_or(Ok(()), |(to, from)| kernels::copy(to, from));
        };
        let number = self.collectives + u64::from(call.kind.is_collective());
        let mut active = ActiveCall::new(&self.members, signature, &call, number, self.caller);
        if transport.is_on_gpu() {
            transport.run(&active, call)?;
        } else {
            call.operands().try_for_each(|operand| operand.host_bytes().map(drop))?;
            active
                .recorded(|active| {
                    with_wire_type(call, &mut self.narrowed, |call| transport.run(active, call))
                })
                .map_err(|cause| client.fail(cause))?;
        }
        // A call that was refused has no number.
        self.collectives = number;
        Ok(())
    }

    /// The time at which the channel's calls so far have ended, or on a GPU will have.
    pub fn stamp(&self) -> Result<Stamp> {
        self.stamps.now()
    }

    /// Adds `term` to `sum`, in order with the channel's calls.
    pub fn add(&mut self, sum: ViewMut<'_>, term: View<'_>) -> Result<()> {
        match &mut self.transport {
            Some(transport) => transport.add(sum, term),
            None => kernels::add(sum, term),
        }
    }
}

#[cfg(feature = "cuda")]
impl Channel {
    pub(super) fn is_on_gpu(&self) -> bool {
        self.transport.as_ref().is_some_and(|transport| transport.is_on_gpu())
    }

    /// Has `work` put calls on the channel's stream, behind the `earlier` operations. `work` is
    /// skipped if one of those has failed.
    pub(super) fn launch(
        &mut self,
        earlier: &[Arc<Outcome>],
        outcome: &Outcome,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) {
        let mut fences = earlier.iter().filter_map(|earlier| earlier.fence.get());
        let result = (self.transport.as_mut().map_or(Ok(()), |it| it.begin_launch(&mut fences)))
            .and_then(|()| earlier.iter().try_for_each(|earlier| earlier.result.wait().clone()))
            .and_then(|()| work(self));
        // Work that failed may still have launched something, so it needs its fence too.
        let fenced = self.transport.as_mut().map_or(Ok(None), |it| it.end_launch());
        let fenced = fenced.map(|fence| {
            if let Some(fence) = fence {
                outcome.fence.get_or_init(|| fence);
            }
        });
        let _ = outcome.result.set(result.and(fenced));
    }
}

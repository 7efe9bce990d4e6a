//! The way from a checked call to a transport.

use std::sync::Arc;
use std::time::Duration;

use super::call::Call;
use super::cpu::Cpu;
use super::turn::Turn;
#[cfg(feature = "cuda")]
use super::{nccl::Nccl, pending::Outcome};
use crate::device::{Buffer, Device, Pool, Stamp, StampSource, View, ViewMut, kernels};
use crate::error::Result;
use crate::trace::{Label, Span, Tracer};
use crate::world::{Journal, Link, World};

/// Who is in a group, as its transport and its messages need to know.
pub(super) struct Members {
    pub name: String,
    /// World ranks, in the group's order.
    pub ranks: Vec<usize>,
    /// This rank's place in `ranks`.
    pub me: usize,
    pub timeout: Duration,
    pub link: Arc<Link>,
    pub journal: Arc<Journal>,
}

/// Who takes part in making a group.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Members,
    /// All ranks of the job, each for its own group of one dimension.
    World,
}

/// Whether the thread that runs a call has its core to itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    /// The user's thread, which has nothing else to do until the call ends.
    Blocked,
    /// The queue's thread, which takes its time from the computation that it overlaps.
    Background,
}

/// Runs a group's calls, one at a time.
pub(crate) struct Channel {
    members: Arc<Members>,
    transport: Transport,
    stamps: StampSource,
    tracer: Option<Arc<Tracer>>,
    calls: u64,
    /// Those of them that all members make.
    collectives: u64,
    /// Host memory for operands in their type on the wire.
    narrowed: Pool,
    pub(super) caller: Caller,
}

enum Transport {
    /// A group of one has nobody to talk to.
    Alone,
    Cpu(Cpu),
    #[cfg(feature = "cuda")]
    Nccl(Nccl),
}

impl Channel {
    /// Meets the other members, who must all come for the same `purpose`.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(super) fn open(
        world: &World,
        device: &Device,
        members: &Arc<Members>,
        purpose: &str,
        origin: Origin,
    ) -> Result<Self> {
        let transport = match members.ranks.len() {
            #[cfg(feature = "cuda")]
            _ if let Some(gpu) = device.gpu() => {
                Transport::Nccl(Nccl::connect(world, gpu, Arc::clone(members), purpose, origin)?)
            }
            1 => Transport::Alone,
            _ => Transport::Cpu(Cpu::connect(world, members, purpose)?),
        };
        let stamps = match &transport {
            #[cfg(feature = "cuda")]
            Transport::Nccl(nccl) => nccl.stamp_source(),
            _ => StampSource::Host,
        };
        Ok(Self {
            members: Arc::clone(members),
            stamps,
            transport,
            tracer: world.shared_service(),
            calls: 0,
            collectives: 0,
            narrowed: Pool::new(&Device::CPU),
            caller: Caller::Blocked,
        })
    }

    pub fn run(&mut self, mut call: Call<'_>) -> Result<()> {
        let Members { name, ranks, me, link, .. } = &*self.members;
        link.check()?;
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
        let label = || Label {
            category: "collective",
            name: call.kind.name().into(),
            track: Some((Arc::as_ptr(&self.members).addr(), name.clone())),
            args: serde_json::json!({
                "group": name, "first_rank": ranks[0], "number": self.calls, "unit": call.unit,
                "bytes": call.bytes(), "blocking": self.caller == Caller::Blocked,
            }),
        };
        let _span = Span::enter(self.tracer.as_deref(), span, || self.stamps.now(), label);
        match (&mut self.transport, call) {
            #[cfg(feature = "cuda")]
            (Transport::Nccl(nccl), call) => nccl.run(call, signature),
            (Transport::Cpu(cpu), call) => {
                call.operands().try_for_each(|operand| operand.host_bytes().map(drop))?;
                self.collectives += u64::from(call.kind.is_collective());
                let turn =
                    Turn::begin(&self.members, signature, &call, self.collectives, self.caller);
                on_the_wire(call, &mut self.narrowed, |call| cpu.run(&turn, call))
                    .map_err(|cause| link.fail(cause))?;
                turn.finish();
                Ok(())
            }
            (Transport::Alone, Call { input: Some(input), output: Some(output), .. }) => {
                kernels::copy(output, input)
            }
            (Transport::Alone, _) => Ok(()),
        }
    }

    /// When the channel's calls so far have ended.
    pub fn stamp(&self) -> Result<Stamp> {
        self.stamps.now()
    }

    /// Adds `term` to `sum`, in order with the channel's calls.
    pub fn add(&mut self, sum: ViewMut<'_>, term: View<'_>) -> Result<()> {
        match &mut self.transport {
            #[cfg(feature = "cuda")]
            Transport::Nccl(nccl) => nccl.add(sum, term),
            _ => kernels::add(sum, term),
        }
    }
}

/// Has `run` make a call whose operands are all of the type that it is sent as.
pub(super) fn on_the_wire(
    mut call: Call<'_>,
    pool: &mut Pool,
    run: impl FnOnce(Call<'_>) -> Result<()>,
) -> Result<()> {
    let Some(wire) = call.wire else { return run(call) };
    let given = [call.input, call.output.as_ref().map(ViewMut::view)];
    let [input, output] = given.map(|view| {
        view.filter(|view| view.dtype() != wire).map(|view| pool.take(wire, view.len()))
    });
    let mut narrow = [input.transpose()?, output.transpose()?];
    // A call with no input works in place.
    let source = usize::from(call.input.is_none());
    if let Some((narrow, given)) = narrow[source].as_mut().zip(given[source]) {
        kernels::cast(narrow.view_mut(), given, 1.0)?;
    }
    let [input, output] = &mut narrow;
    run(Call {
        input: input.as_ref().map(Buffer::view).or(call.input),
        output: output
            .as_mut()
            .map(Buffer::view_mut)
            .or(call.output.as_mut().map(ViewMut::view_mut)),
        ..call
    })?;
    if let Some((given, narrow)) = call.output.zip(output.as_ref()) {
        kernels::cast(given, narrow.view(), 1.0)?;
    }
    narrow.into_iter().flatten().for_each(|buffer| pool.give_back(buffer));
    Ok(())
}

#[cfg(feature = "cuda")]
impl Channel {
    pub(super) fn is_on_gpu(&self) -> bool {
        matches!(self.transport, Transport::Nccl(_))
    }

    /// Has `work` fill the channel's stream, behind the `earlier` operations, unless one has failed.
    pub(super) fn launch(
        &mut self,
        earlier: &[Arc<Outcome>],
        outcome: &Outcome,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) {
        let result = (self.nccl().begin(earlier.iter().filter_map(|earlier| earlier.fence.get())))
            .and_then(|()| earlier.iter().try_for_each(|earlier| earlier.result.wait().clone()))
            .and_then(|()| work(self));
        // Work that failed may still have launched something, so it needs its fence too.
        let fenced = self.nccl().end().map(|fence| _ = outcome.fence.set(fence));
        let _ = outcome.result.set(result.and(fenced));
    }

    fn nccl(&mut self) -> &mut Nccl {
        let Transport::Nccl(nccl) = &mut self.transport else {
            unreachable!("the queue has asked `is_on_gpu`")
        };
        nccl
    }
}

//! The transport between GPUs.
//!
//! The caller's thread launches each call on the group's own stream, in program order, and returns
//! without waiting. The group's stream first waits for the main stream, and the main stream later
//! waits for the call's *fence*. NCCL compares no calls and has no timeout, so each call is also
//! logged for the [check of fingerprints](super::fingerprints), and given to the *watchdog*. All
//! groups of a rank share one [`NcclContext`].

pub(crate) mod api;
mod communicators;
mod context;
mod fence;
mod gpu_claim;
mod launch_order;
mod names;
mod operation;
mod watchdog;
mod workspace;

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::CudaStream;
use once_cell::sync::OnceCell;

use self::communicators::{Comm, Task};
use self::context::NcclContext;
pub(super) use self::fence::Fence;
use self::fence::Obligations;
pub(super) use self::gpu_claim::GpuClaim;
use self::names::{CallName, Descriptions};
use self::operation::Operation;
use self::watchdog::Watched;
use self::workspace::Workspace;
use super::active_call::{ActiveCall, Caller};
use super::call::{Call, Kind, Signature};
use super::fingerprints::{Fingerprints, GroupId, Half, Halves, LogPosition, LoggedCall};
use super::members::Members;
use super::transport::Transport;
use super::{Origin, ReduceOp};
use crate::device::cuda::{Gpu, Stream};
use crate::device::{DType, StampSource, View, ViewMut};
use crate::error::Result;
use crate::world::World;

pub(super) struct Nccl {
    route: Route,
    workspace: Workspace,
    descriptions: Descriptions,
    /// The obligations of the work since [`begin_launch`](Self::begin_launch).
    obligations: Obligations,
}

/// Where a group's calls go. This is the part of [`Nccl`] that never changes.
struct Route {
    members: Arc<Members>,
    context: Arc<NcclContext>,
    comm: Comm,
    stream: Arc<CudaStream>,
    id: GroupId,
}

impl Nccl {
    pub fn connect(
        world: &World,
        gpu: &'static Gpu,
        members: Arc<Members>,
        purpose: &str,
        origin: Origin,
    ) -> Result<Self> {
        let context = NcclContext::of(world, gpu)?;
        let id = register_group(world, &context.fingerprints, &members, purpose)?;
        let comm = context.communicator(world, &members, purpose, origin)?;
        let route = Route {
            stream: context.stream_for_group()?,
            members: Arc::clone(&members),
            context,
            comm,
            id,
        };
        let mut nccl = Self {
            route,
            workspace: Workspace::default(),
            descriptions: Descriptions::default(),
            obligations: Obligations::default(),
        };
        // NCCL makes its connections during the first collective. A barrier takes that delay now,
        // rather than a call that is meant to overlap computation.
        let (barrier, signature) = (Call::bare(Kind::Barrier), Signature::of(Kind::Barrier, None));
        nccl.run(&ActiveCall::new(&members, signature, &barrier, 0, Caller::Blocked), barrier)?;
        nccl.fence()?.wait().map(|()| nccl)
    }

    /// A fence for all work on the stream so far.
    fn fence(&mut self) -> Result<Fence> {
        let (stream, fingerprints) =
            (self.route.stream(), Arc::clone(&self.route.context.fingerprints));
        let obligations = mem::take(&mut self.obligations);
        Ok(Fence {
            gpu: stream.gpu,
            event: stream.record_event()?,
            fingerprints,
            obligations,
            joined: OnceCell::new(),
        })
    }
}

impl Transport for Nccl {
    fn is_on_gpu(&self) -> bool {
        true
    }

    fn begin_launch(&mut self, earlier: &mut dyn Iterator<Item = &Fence>) -> Result<()> {
        let stream = self.route.stream();
        for fence in earlier {
            let calls = fence.obligations.calls.iter().copied();
            // A place in another job's log means nothing in ours.
            match Arc::ptr_eq(&fence.fingerprints, &self.route.context.fingerprints) {
                true => self.obligations.calls.extend(calls),
                false => calls.for_each(|call| fence.fingerprints.rely_on(call)),
            }
            self.obligations.user_streams.extend_from_slice(&fence.obligations.user_streams);
            stream.wait_event(&fence.event)?;
        }
        stream.wait_stream(stream.gpu.main_stream())
    }

    fn end_launch(&mut self) -> Result<Option<Fence>> {
        self.fence().map(Some)
    }

    fn stamp_source(&self) -> StampSource {
        StampSource::Stream(self.route.stream().gpu, Arc::clone(&self.route.stream))
    }

    fn add(&mut self, sum: ViewMut<'_>, term: View<'_>) -> Result<()> {
        self.route.stream().add(sum, term)
    }

    fn run(&mut self, active: &ActiveCall<'_>, call: Call<'_>) -> Result<()> {
        let signature = active.signature;
        let Self { route, workspace, descriptions, obligations } = self;
        let (stream, Members { ranks, me, .. }) = (route.stream(), &*route.members);
        let (given_input, given_output) = (call.input, call.output.as_ref().map(ViewMut::view));
        let averaged = call.kind.op() == Some(ReduceOp::Avg);

        // The workspace gives room for a *staged* copy of each operand in host memory, and for a
        // *cast* copy of each that travels as another type. Narrow types are widened to be averaged.
        let on_host = |view: Option<View<'_>>| {
            view.filter(|view| view.gpu_slice().is_none()).map(|view| (view.len(), view.dtype()))
        };
        let recast = |view: Option<View<'_>>| {
            let (len, dtype) = view.map(|view| (view.len(), view.dtype()))?;
            let sent = call.wire.unwrap_or(if averaged { dtype.widened() } else { dtype });
            (sent != dtype).then_some((len, sent))
        };
        // NCCL has no barrier, so that is an all-reduce of one byte.
        let token = (call.kind == Kind::Barrier).then_some((1, DType::U8));
        let wanted = [
            on_host(given_input),
            on_host(given_output),
            recast(given_input),
            recast(given_output),
            token,
        ];
        let [staged_input, staged_output, cast_input, cast_output, token] =
            workspace.carve(stream, wanted)?;
        let on_gpu = |given: Option<_>, staged| match (given, staged) {
            (Some(view), None) => {
                stream.operand(view).map(|slice| Some((slice, View::dtype(&view))))
            }
            _ => Ok(staged),
        };
        let (input, output) =
            (on_gpu(given_input, staged_input)?, on_gpu(given_output, staged_output)?);
        for user_stream in input.iter().chain(&output).filter_map(|(slice, _)| slice.user_stream())
        {
            obligations.user_streams.push(Arc::clone(user_stream.raw));
            stream.wait_stream(user_stream)?;
        }
        // A call with no input works in place.
        let (given, source, staged, cast) = match input {
            Some(_) => (given_input, input, staged_input, cast_input),
            None => (given_output, output, staged_output, cast_output),
        };
        if let Some((given, (staged, _))) = given.zip(staged) {
            stream.upload(staged, given.host_bytes()?)?;
        }
        if let Some((cast, source)) = cast.zip(source) {
            stream.cast(cast, source, 1.0)?;
        }

        let name = CallName {
            description: descriptions.get(signature, call.unit),
            number: active.collective_number(),
            group: Arc::clone(&route.members),
        };
        let kind = if token.is_some() { Kind::AllReduce(ReduceOp::Max) } else { call.kind };
        let summed = cast_output.or(output).or(token);
        // An all-gather that works in place reads this member's slice of its output.
        let own = match (kind, summed) {
            (Kind::AllGather, Some((all, dtype))) => {
                Some((all.slice(*me * signature.bytes()..(*me + 1) * signature.bytes()), dtype))
            }
            _ => None,
        };
        let operation = Operation {
            kind,
            size: ranks.len(),
            input: cast_input.or(input).or(own),
            output: summed,
        };
        let position = route.launch(operation, &call, name)?;
        obligations.calls.push(position);
        obligations.blocks_host |= token.is_some();

        let has_result = !matches!(call.kind, Kind::Reduce { root, .. } if root != *me);
        let unfinished = has_result && (averaged || cast_output.is_some());
        if unfinished && let Some((output, summed)) = output.zip(summed) {
            stream.cast(output, summed, if averaged { ranks.len() as f64 } else { 1.0 })?;
        }
        if let Some((output, (staged, _))) = call.output.zip(staged_output) {
            route.context.fingerprints.rely_on(position);
            stream.download(output.into_host_bytes()?, staged)?;
        }
        Ok(())
    }
}

impl Route {
    fn stream(&self) -> Stream<'_> {
        Stream { gpu: self.context.comms.gpu, raw: &self.stream }
    }

    fn launch(
        &self,
        operation: Operation<'_>,
        call: &Call<'_>,
        name: CallName,
    ) -> Result<LogPosition> {
        let (Members { client, recorder, timeout, .. }, context) = (&*self.members, &self.context);
        let _order = context.launching.lock();
        let since = context.watchdog.wait_for_room()?;
        let record = recorder.begin(call.kind.name(), name.number, call.unit, &name.group.name);
        // The call is logged before its launch, because a launch may wait for a peer that is making
        // another call.
        let logged = LoggedCall {
            description: Arc::clone(&name.description),
            model: call.model,
            halves: halves(call),
        };
        let position = context.fingerprints.enter(self.id, logged)?;
        let task = Task { what: &name, timeout: *timeout };
        // The peers now count on this call, so any failure from here on fails the job.
        let fail = |cause| client.fail_as_own_fault(format_args!("failed: {cause}"));
        operation.launch(&context.comms, self.comm, self.stream(), task).map_err(fail)?;
        // If no event marks the call's end, only an abort keeps the call from outliving its
        // operands.
        let end =
            self.stream().record_event().map_err(fail).inspect_err(|_| context.comms.abort())?;
        context.watchdog.watch(Watched {
            name,
            since,
            end,
            record,
            _in_flight: context.in_flight.begin(),
        });
        Ok(position)
    }
}

/// Agrees with the other members on the id under which the group's calls are checked.
fn register_group(
    world: &World,
    fingerprints: &Fingerprints,
    members: &Members,
    purpose: &str,
) -> Result<GroupId> {
    static GROUPS: AtomicU64 = AtomicU64::new(0);
    let Members { name, ranks, me, timeout, .. } = members;
    let drawn = (*me == 0).then(|| GROUPS.fetch_add(1, Ordering::Relaxed));
    drawn.inspect(|&number| fingerprints.announce_group((ranks[0], number), name, ranks));
    let id = (ranks[0], world.meet(ranks, purpose, &drawn.unwrap_or(0))?[0]);
    fingerprints.open_log(id, name, ranks.len(), *timeout);
    Ok(id)
}

fn halves(call: &Call<'_>) -> Option<Halves> {
    let Kind::Transfer { to, from } = call.kind else { return None };
    let half = |peer: Option<usize>, data: Option<View<'_>>| {
        Some(Half { peer: peer?, len: data?.len(), dtype: data?.dtype() })
    };
    let receive = half(from, call.output.as_ref().map(ViewMut::view));
    Some(Halves { send: half(to, call.input), receive })
}

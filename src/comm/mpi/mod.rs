//! The cluster's own MPI as a transport, with a communicator for each group.
//!
//! MPI compares no calls, so headers go first. It has no deadlines either, so every call is nonblocking
//! and is polled. A call that is given up cannot be cancelled, so MPI sees only copies of the operands.

mod calls;

use std::thread;
use std::time::{Duration, Instant};

use self::calls::{Communicator, Operands, Request};
use super::active_call::{ActiveCall, NAP};
use super::call::{Call, Kind};
use super::header::{Encoded, Header};
use super::members::Members;
use super::reduce::reduce;
use super::region::Target;
use super::transport::Transport;
use crate::clock::Stopwatch;
use crate::comm::ReduceOp;
use crate::device::{Buffer, DType, Device, Pool, View, ViewMut, kernels};
use crate::error::{Result, ensure};
use crate::world::World;

/// MPI moves data only while it is polled. So a wait polls without sleeping for this long, and then
/// sleeps only for [`DOZE`] between polls, unless the call is small.
const POLLING: Duration = Duration::from_millis(2);
const DOZE: Duration = Duration::from_micros(50);

pub(super) struct Mpi {
    communicator: Communicator,
    pool: Pool,
}

impl Mpi {
    pub fn connect(world: &World, members: &Members, purpose: &str) -> Result<Self> {
        // Making a communicator blocks with no deadline, so the members first learn that all are on
        // their way.
        world.meet(&members.ranks, purpose, &())?;
        Ok(Self { communicator: Communicator::new(&members.ranks)?, pool: Pool::new(&Device::CPU) })
    }

    fn swap_headers(
        &self,
        active: &ActiveCall<'_>,
        kind: Kind,
        mine: &Encoded,
        count: usize,
        awaited: &[usize],
    ) -> Result<Vec<Encoded>> {
        let operands = Operands {
            input: Some(Buffer::from_slice(&Device::CPU, mine)?),
            output: Some(Buffer::zeros(&Device::CPU, DType::U8, count * mine.len())?),
        };
        let heard =
            wait(active, self.communicator.start(kind, mine.len(), operands)?, awaited)?.output;
        heard.map_or(Ok(Vec::new()), |heard| Ok(heard.as_slice::<u8>()?.as_chunks().0.into()))
    }

    /// The send's header and data are both started at once, so that the send does not depend on the
    /// receive.
    fn transfer(
        &self,
        active: &ActiveCall<'_>,
        call: &Call<'_>,
        data: Operands,
        [to, from]: [Option<usize>; 2],
        awaited: &[usize],
    ) -> Result<Operands> {
        let [sent, wanted] = Header::halves(call);
        let (send, receive) =
            (Kind::Transfer { to, from: None }, Kind::Transfer { to: None, from });
        let header = Header::Transfer { sends: Some(sent), receives: None }.encode();
        let sending = |input| self.communicator.start(send, 0, Operands { input, output: None });
        let requests =
            [sending(Some(Buffer::from_slice(&Device::CPU, &header)?))?, sending(data.input)?];

        let mut output = data.output;
        if let Some(from) = from {
            let heard = self.swap_headers(active, receive, &header, 1, &[from])?;
            if let Header::Transfer { sends: Some(offered), .. } = Header::decode(&heard[0])? {
                active.compare_transfer([from, active.members.me], [offered, wanted])?;
            }
            output = wait(
                active,
                self.communicator.start(receive, 0, Operands { input: None, output })?,
                &[from],
            )?
            .output;
        }
        let [header, data] = requests;
        wait(active, header, awaited)?;
        Ok(Operands { input: wait(active, data, awaited)?.input, output })
    }
}

impl Transport for Mpi {
    fn run(&mut self, active: &ActiveCall<'_>, mut call: Call<'_>) -> Result<()> {
        let (me, size, kind) = (active.members.me, active.members.ranks.len(), call.kind);
        let longest = call.operands().map(|operand| operand.len()).max().unwrap_or(0);
        ensure!(
            i32::try_from(longest).is_ok(),
            "MPI takes at most {} elements, not {longest}",
            i32::MAX
        );
        let awaited = match kind {
            Kind::Transfer { to, from } => Vec::from_iter(to.into_iter().chain(from)),
            _ => Vec::from_iter((0..size).filter(|&member| member != me)),
        };
        if kind.is_collective() {
            let mine = Header::of_collective(active).encode();
            let all = self.swap_headers(active, Kind::AllGather, &mine, size, &awaited)?;
            Header::compare(active, &all)?;
        }

        // A reduction is done in a wide type, as it is in the other transports.
        let travels = |view: View<'_>| {
            if kind.op().is_some() { view.dtype().widened() } else { view.dtype() }
        };
        let mut copy_of = |view: View<'_>, filled| {
            let mut copy = self.pool.take(travels(view), view.len())?;
            if filled { convert(copy.view_mut(), view).map(|()| copy) } else { Ok(copy) }
        };
        let (given, count) = (call.output.as_ref().map(ViewMut::view), active.signature.count);
        // A call that works in place takes its input from its output.
        let input = match (call.input, given) {
            (None, Some(data)) if kind.op().is_some() => Some(data),
            (None, Some(all)) if kind == Kind::AllGather => {
                Some(all.slice(me * count..(me + 1) * count)?)
            }
            (input, _) => input,
        };
        let operands = Operands {
            input: input.map(|view| copy_of(view, true)).transpose()?,
            output: given
                .map(|view| copy_of(view, kind == Kind::Broadcast { root: me }))
                .transpose()?,
        };
        let Operands { input, mut output } = match kind {
            Kind::Transfer { to, from } => {
                self.transfer(active, &call, operands, [to, from], &awaited)?
            }
            _ => wait(active, self.communicator.start(kind, count, operands)?, &awaited)?,
        };

        let has_result = !matches!(kind, Kind::Reduce { root, .. } if root != me);
        if has_result && let Some((result, given)) = output.as_mut().zip(call.output.take()) {
            if kind.op() == Some(ReduceOp::Avg) {
                let (dtype, sum) =
                    (result.dtype(), Target::new(result.view_mut().into_host_bytes()?));
                reduce(dtype, ReduceOp::Avg, size, &[sum.source()], &[sum]);
            }
            convert(given, result.view())?;
        }
        input.into_iter().chain(output).for_each(|buffer| self.pool.give_back(buffer));
        Ok(())
    }
}

/// MPI does not say who is late, so `awaited` has every member that might be.
fn wait(active: &ActiveCall<'_>, mut request: Request, awaited: &[usize]) -> Result<Operands> {
    let (since, mut looked) = (Stopwatch::start(), Instant::now());
    loop {
        match request.test() {
            Ok(Some(operands)) => return Ok(operands),
            Ok(None) if since.elapsed() < POLLING => thread::yield_now(),
            Ok(None) => thread::sleep(if request.is_brief() {
                (since.elapsed() / 8).min(NAP)
            } else {
                DOZE
            }),
            Err(cause) => return Err(active.members.client.fail_unless_explained(cause)),
        }
        if looked.elapsed() >= NAP {
            active.keep_waiting(awaited, &since)?;
            looked = Instant::now();
        }
    }
}

/// Copies between a type and its widened form. Integers wrap.
fn convert(to: ViewMut<'_>, from: View<'_>) -> Result<()> {
    fn each<A: crate::device::Element, B: crate::device::Element>(
        to: ViewMut<'_>,
        from: View<'_>,
        cast: fn(A) -> B,
    ) -> Result<()> {
        to.into_slice::<B>()?
            .iter_mut()
            .zip(from.as_slice::<A>()?)
            .for_each(|(to, &from)| *to = cast(from));
        Ok(())
    }
    match (from.dtype(), to.dtype()) {
        (one, other) if one == other => kernels::copy(to, from),
        (DType::U8, _) => each(to, from, |value: u8| i64::from(value)),
        (DType::I32, _) => each(to, from, |value: i32| i64::from(value)),
        (_, DType::U8) => each(to, from, |value: i64| value as u8),
        (_, DType::I32) => each(to, from, |value: i64| value as i32),
        _ => kernels::cast(to, from, 1.0),
    }
}

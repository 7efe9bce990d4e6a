//! Every collective against a serial reference, bit for bit.

use std::convert::identity;
use std::iter::zip;
use std::ops::{Add, Mul, Range};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use devicemesh::ReduceOp::{self, Avg, Max, Min, Product, Sum};
use devicemesh::device::{AsView, AsViewMut, Element, View, ViewMut};
use devicemesh::half::{bf16, f16};
use devicemesh::{Buffer, DType, Group, Pending, Result, World};
use ndarray::{Array2, array, s};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

const WORLD: usize = 8;
const OPS: [ReduceOp; 5] = [Sum, Avg, Product, Min, Max];
const DTYPES: [DType; 7] =
    [DType::F32, DType::F64, DType::BF16, DType::F16, DType::I32, DType::I64, DType::U8];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    AllReduce,
    ReduceScatter,
    AllGather,
    AllGatherInPlace,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    AllToAll,
    /// From the root to the member `shift` places on. The others sit it out.
    OneToOne,
    /// From every member to the one `shift` places on.
    Ring,
    Barrier,
}
use Kind::*;

use crate::common::{Outcome, cases, device, job_with, on_processes, on_threads};

#[rustfmt::skip]
const KINDS: [Kind; 12] = [
    AllReduce, ReduceScatter, AllGather, Broadcast, Reduce, Gather, Scatter, AllToAll, OneToOne,
    Ring, Barrier, AllGatherInPlace,
];

/// What holds an operand.
#[derive(Clone, Copy, Debug)]
enum Home {
    Buffer,
    Vec,
    Array,
}

#[derive(Clone, Debug)]
struct Call {
    kind: Kind,
    dtype: DType,
    op: ReduceOp,
    /// The elements that go from one member to one other.
    len: usize,
    root: usize,
    shift: usize,
    seed: u64,
    /// Whether the transport chooses the order of a reduction, as NCCL and MPI do.
    in_any_order: bool,
    /// One for each member.
    manners: Vec<Manner>,
}

/// What the members of a call need not agree on.
#[derive(Clone, Copy, Debug)]
struct Manner {
    started: bool,
    homes: [Home; 2],
    /// The elements on either side of an operand, which misalign it and must stay as they are.
    margin: usize,
}

/// A group's world ranks, and what it does.
type Case = (Vec<usize>, Vec<Call>);

// The reference.

trait Number: Element {
    fn from_noise(noise: u64) -> Self;
    /// A number that sums and products of 8 give exactly, in any order.
    fn exact(noise: u64) -> Self;
    fn reduce(op: ReduceOp, values: &[Self]) -> Self;
}

macro_rules! floats {
    ($($type:ty as $wide:ty: $narrow:expr;)+) => {$(
        impl Number for $type {
            /// Every bit of the mantissa is in use, so a sum in another order rounds differently.
            fn from_noise(noise: u64) -> Self {
                $narrow(match noise % 256 {
                    0 => f64::NAN,
                    1 => f64::INFINITY,
                    other => noise as i64 as f64 / (1_u64 << (56 + other % 8)) as f64,
                } as $wide)
            }

            fn exact(noise: u64) -> Self {
                $narrow([0.5, 1.0, 2.0, -0.5, -1.0, -2.0][noise as usize % 6] as $wide)
            }

            fn reduce(op: ReduceOp, values: &[Self]) -> Self {
                let all = tree::<Self, $wide>(values, op);
                $narrow(if op == Avg { all / values.len() as $wide } else { all })
            }
        }
    )+};
}

floats! {
    f32 as f32: f32::from;
    f64 as f64: f64::from;
    bf16 as f32: bf16::from_f32;
    f16 as f32: f16::from_f32;
}

/// Pairing neighbours, level by level, leaves the largest power of two on the left.
fn tree<T: Copy, W>(values: &[T], op: ReduceOp) -> W
where
    W: Copy + From<T> + PartialOrd + Add<Output = W> + Mul<Output = W>,
{
    if let [only] = values {
        return W::from(*only);
    }
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    let (left, right) = (tree::<T, W>(left, op), tree(right, op));
    match (op, left.partial_cmp(&right)) {
        (Product, _) => left * right,
        (Min, Some(order)) => [right, left][usize::from(order.is_lt())],
        (Max, Some(order)) => [right, left][usize::from(order.is_gt())],
        // Values that have no order include a NaN, and so their sum is one.
        _ => left + right,
    }
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Number for $type {
            fn from_noise(noise: u64) -> Self {
                noise as Self
            }

            fn exact(noise: u64) -> Self {
                noise as Self
            }

            fn reduce(op: ReduceOp, values: &[Self]) -> Self {
                let wide = values.iter().map(|&value| i64::from(value));
                (match op {
                    Sum => wide.fold(0, i64::wrapping_add),
                    Avg => wide.fold(0, i64::wrapping_add) / values.len() as i64,
                    Product => wide.fold(1, i64::wrapping_mul),
                    Min => wide.min().unwrap(),
                    _ => wide.max().unwrap(),
                }) as Self
            }
        }
    )+};
}

integers!(i32, i64, u8);

impl Call {
    fn size(&self) -> usize {
        self.manners.len()
    }

    /// The members that `me` sends to and receives from.
    fn neighbours(&self, me: usize) -> (usize, usize) {
        ((me + self.shift) % self.size(), (me + self.size() - self.shift) % self.size())
    }

    /// An element of one of many unrelated sequences. A member's data is the one with its number.
    fn value<T: Number>(&self, sequence: usize, index: usize) -> T {
        let mix = |x: u64| (x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let noise = mix(mix(self.seed ^ (sequence << 40 | index) as u64));
        let number = if self.in_any_order { T::exact } else { T::from_noise };
        number(noise ^ noise >> 32)
    }

    /// The length of a member's input, and what its output must hold afterwards. A call that works
    /// in place has only an output.
    fn reference<T: Number>(&self, me: usize) -> (usize, Vec<T>) {
        let Self { len, root, .. } = *self;
        let (size, from) = (self.size(), self.neighbours(me).1);
        let slice = |index: usize| index * len..(index + 1) * len;
        let of = |member, part| Vec::from_iter(slice(part).map(|at| self.value(member, at)));
        let of_all = |part| (0..size).flat_map(|member| of(member, part)).collect();
        let reduced = |part| {
            let mut column = vec![T::zeroed(); size];
            Vec::from_iter(slice(part).map(|at| {
                (0..size).for_each(|member| column[member] = self.value(member, at));
                T::reduce(self.op, &column)
            }))
        };
        match self.kind {
            AllReduce => (0, reduced(0)),
            ReduceScatter => (size * len, reduced(me)),
            AllGather => (len, of_all(0)),
            AllGatherInPlace => (0, of_all(0)),
            Broadcast => (0, of(root, 0)),
            Reduce => (0, if me == root { reduced(0) } else { of(me, 0) }),
            Gather => (len, if me == root { of_all(0) } else { vec![] }),
            Scatter => (if me == root { size * len } else { 0 }, of(root, me)),
            AllToAll => (size * len, of_all(me)),
            OneToOne if from == root => (len, of(root, 0)),
            OneToOne => (len, vec![]),
            Ring => (len, of(from, 0)),
            Barrier => (0, vec![]),
        }
    }
}

// Making calls.

/// A part of any container.
struct Operand {
    memory: Box<dyn AsViewMut + Send>,
    part: Range<usize>,
}

impl AsView for Operand {
    fn as_view(&self) -> Result<View<'_>> {
        self.memory.as_view()?.slice(self.part.clone())
    }
}

impl AsViewMut for Operand {
    fn as_view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.memory.as_view_mut()?.slice(self.part.clone())
    }
}

/// An input and an output.
type Operands = (Operand, Operand);

/// The rest of a call, which may be under way.
type Rest<'a, T> = Box<dyn FnOnce() -> Result<T> + 'a>;

impl Call {
    fn block(&self, group: &Group, input: &Operand, output: &mut Operand) -> Result<()> {
        let Self { op, root, .. } = *self;
        let (me, (to, from)) = (group.rank(), self.neighbours(group.rank()));
        match self.kind {
            AllReduce => group.all_reduce(output, op),
            ReduceScatter => group.reduce_scatter(input, output, op),
            AllGather => group.all_gather(input, output),
            AllGatherInPlace => group.all_gather_in_place(output),
            Broadcast => group.broadcast(output, root),
            Reduce => group.reduce(output, op, root),
            Gather => group.gather(input, output, root),
            Scatter => group.scatter(input, output, root),
            AllToAll => group.all_to_all(input, output),
            OneToOne if me == root => group.send(input, to),
            OneToOne if from == root => group.recv(output, from),
            OneToOne => Ok(()),
            Ring => group.send_recv(input, output, to, from),
            Barrier => group.barrier(),
        }
    }

    fn start(&self, group: &Group, input: Operand, output: Operand) -> Rest<'static, Operands> {
        fn then<T: 'static>(
            pending: Pending<T>,
            operands: impl FnOnce(T) -> Operands + 'static,
        ) -> Rest<'static, Operands> {
            Box::new(|| pending.wait().map(operands))
        }
        let Self { op, root, .. } = *self;
        let (me, (to, from)) = (group.rank(), self.neighbours(group.rank()));
        match self.kind {
            AllReduce => then(group.start_all_reduce(output, op), |output| (input, output)),
            ReduceScatter => then(group.start_reduce_scatter(input, output, op), identity),
            AllGather => then(group.start_all_gather(input, output), identity),
            AllGatherInPlace => {
                then(group.start_all_gather_in_place(output), |output| (input, output))
            }
            Broadcast => then(group.start_broadcast(output, root), |output| (input, output)),
            Reduce => then(group.start_reduce(output, op, root), |output| (input, output)),
            Gather => then(group.start_gather(input, output, root), identity),
            Scatter => then(group.start_scatter(input, output, root), identity),
            AllToAll => then(group.start_all_to_all(input, output), identity),
            OneToOne if me == root => then(group.start_send(input, to), |input| (input, output)),
            OneToOne if from == root => then(group.start_recv(output, from), |got| (input, got)),
            OneToOne => Box::new(|| Ok((input, output))),
            Ring => then(group.start_send_recv(input, output, to, from), identity),
            Barrier => then(group.start_barrier(), |()| (input, output)),
        }
    }

    /// Makes the call, and returns what checks it.
    fn make<T: Number>(&self, group: &Group) -> Result<Rest<'_, ()>> {
        let me = group.rank();
        let Manner { started, homes, margin } = self.manners[me];
        let data = |sequence, len| Vec::from_iter((0..len).map(|at| self.value::<T>(sequence, at)));
        let (input_len, expected) = self.reference::<T>(me);
        let in_place = matches!(self.kind, AllReduce | Broadcast | Reduce);
        let (given, mut stale) =
            (data(me, input_len), data(if in_place { me } else { WORLD }, expected.len()));
        if self.kind == AllGatherInPlace {
            stale[me * self.len..][..self.len].copy_from_slice(&data(me, self.len));
        }

        let fence = data(WORLD + 1, margin);
        let fenced = move |values: &[T]| [&fence, values, &fence].concat();
        let house = |home, values: &[T]| {
            let all = fenced(values);
            let memory: Box<dyn AsViewMut + Send> = match home {
                Home::Buffer => Box::new(Buffer::from_slice(group.device(), &all)?),
                Home::Vec => Box::new(all),
                Home::Array => Box::new(Array2::from_shape_vec((1, all.len()), all).unwrap()),
            };
            Result::<_>::Ok(Operand { memory, part: margin..margin + values.len() })
        };
        let (input, mut output) = (house(homes[0], &given)?, house(homes[1], &stale)?);
        let operands: Rest<'_, _> = if started {
            self.start(group, input, output)
        } else {
            self.block(group, &input, &mut output)?;
            Box::new(|| Ok((input, output)))
        };

        Ok(Box::new(move || {
            let (input, output) = operands()?;
            for (name, operand, right) in [("input", input, given), ("output", output, expected)] {
                let (found, right) = (operand.memory.as_view()?.to_vec::<T>()?, fenced(&right));
                if bytemuck::cast_slice::<T, u8>(&found) == bytemuck::cast_slice::<T, u8>(&right) {
                    continue;
                }
                let wrong = zip(found, right).enumerate().find(|(_, (a, b))| !same(a, b));
                assert_eq!(wrong, None, "(at, (found, right)) in member {me}'s {name}: {self:?}");
            }
            Ok(())
        }))
    }
}

/// Whether two numbers have the same bits, or are both NaN.
fn same<T: Number>(a: &T, b: &T) -> bool {
    bytemuck::bytes_of(a) == bytemuck::bytes_of(b) || (a.ne(a) && b.ne(b))
}

/// Makes all calls before it waits for any, so that started and blocking ones share the queue.
fn run(world: &World, device: &str, (ranks, calls): &Case) -> Outcome {
    if !ranks.contains(&world.rank()) {
        return Ok(());
    }
    let group = Group::new(world, device, ranks.iter().copied())?;
    let is_foreign =
        device != "cpu" || std::env::var("DEVICEMESH_TRANSPORT").is_ok_and(|it| it == "mpi");
    let in_any_order = |kind| is_foreign && matches!(kind, AllReduce | ReduceScatter | Reduce);
    let calls = Vec::from_iter(
        calls.iter().map(|call| Call { in_any_order: in_any_order(call.kind), ..call.clone() }),
    );
    let checks = calls.iter().map(|call| match call.dtype {
        DType::F32 => call.make::<f32>(&group),
        DType::F64 => call.make::<f64>(&group),
        DType::BF16 => call.make::<bf16>(&group),
        DType::F16 => call.make::<f16>(&group),
        DType::I32 => call.make::<i32>(&group),
        DType::I64 => call.make::<i64>(&group),
        _ => call.make::<u8>(&group),
    });
    Ok(checks.collect::<Result<Vec<_>>>()?.into_iter().try_for_each(|check| check())?)
}

// Choosing calls.

/// Shared memory changes its method at 8 KiB and stages 128 KiB at a time, of a whole operand or of
/// one member's slice.
fn lengths(dtype: DType, size: usize) -> impl Strategy<Value = usize> {
    let around = move |kib: &'static [usize]| {
        (select(kib), select(vec![1, size]), 0..5_usize)
            .prop_map(move |(kib, slices, off)| (kib << 10) / dtype.size() / slices + off - 2)
    };
    prop_oneof![
        2 => 0..=1_usize,
        3 => 2..200_usize,
        4 => around(&[8]),
        4 => around(&[128, 128, 256]),
        1 => (300 << 10) / dtype.size()..(700 << 10) / dtype.size(),
    ]
}

fn call(kind: Kind, size: usize, homes: &'static [Home]) -> impl Strategy<Value = Call> + use<> {
    let manner = (any::<bool>(), [select(homes), select(homes)], select(&[0, 0, 1, 3, 37][..]))
        .prop_map(|(started, homes, margin)| Manner { started, homes, margin });
    let amount = select(&DTYPES).prop_flat_map(move |dtype| (Just(dtype), lengths(dtype, size)));
    (amount, select(&OPS), 0..size, 0..size, any::<u64>(), prop::collection::vec(manner, size))
        .prop_map(move |((dtype, len), op, root, shift, seed, manners)| {
            // Only `send_recv` can name the rank itself.
            let kind = if kind == OneToOne && shift == 0 { Ring } else { kind };
            Call { kind, dtype, op, len, root, shift, seed, in_any_order: false, manners }
        })
}

/// Any ranks in any order, which make one call of each kind in any order.
fn any_case(homes: &'static [Home]) -> impl Strategy<Value = Case> {
    subsequence(Vec::from_iter(0..WORLD), 1..=WORLD).prop_shuffle().prop_flat_map(move |ranks| {
        let calls = Vec::from(KINDS.map(|kind| call(kind, ranks.len(), homes)));
        (Just(ranks), calls.prop_shuffle())
    })
}

fn config(quick: u32) -> ProptestConfig {
    ProptestConfig {
        cases: cases(quick),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 100,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config(32))]

    #[test]
    fn plain_memory_matches_the_reference(case in any_case(&[Home::Vec, Home::Array])) {
        on_threads(WORLD, |world| run(world, "cpu", &case));
    }

    #[test]
    fn a_mix_of_buffers_and_plain_memory_matches_the_reference(
        case in any_case(&[Home::Buffer, Home::Buffer, Home::Vec, Home::Array]),
    ) {
        on_threads(WORLD, |world| run(world, "cpu", &case));
    }
}

fn run_many(world: &World, device: &str, quick: u32) -> Outcome {
    // The seed is fixed, so all ranks draw the same cases.
    let mut runner = TestRunner::new(config(quick));
    (0..runner.config().cases).try_for_each(|number| {
        let homes: &[_] =
            if number % 4 == 3 { &[Home::Buffer, Home::Vec] } else { &[Home::Buffer] };
        run(world, device, &any_case(homes).new_tree(&mut runner).unwrap().current())
    })
}

#[test]
fn buffers_in_real_processes_match_the_reference() -> Result<()> {
    on_processes(WORLD, |world| run_many(world, &device(), 48))
}

/// Random cases; then all ranks in order, where hosts add up their own parts, and with operands of
/// several windows.
fn run_across_hosts(world: &World) -> Outcome {
    run_many(world, "cpu", 8)?;
    crate::parallel::exchange::random_transfers(world, "cpu")?;
    let (ranks, mut calls) = every_type_and_operation(WORLD, Home::Buffer);
    calls.extend(KINDS.map(|kind| {
        let len = if matches!(kind, AllReduce | Broadcast) { 600_001 } else { 70_001 };
        Call { kind, len, root: 5, shift: 3, ..calls[0].clone() }
    }));
    run(world, "cpu", &(ranks, calls))
}

#[test]
fn tcp_matches_the_reference_however_ranks_are_spread_over_hosts() -> Result<()> {
    ["RANK / 4", "RANK / 6", "RANK % 3"].iter().try_for_each(|host| {
        let script = format!("DEVICEMESH_HOST=$(({host})) exec env \"$@\"");
        job_with(&["sh", "-c", &script, "sh"], WORLD, run_across_hosts).result
    })
}

#[cfg(feature = "mpi")]
#[test]
fn mpi_matches_the_reference() {
    let start = |program: &[&str]| {
        let flags = "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo --mca btl self,vader -n 8 env DEVICEMESH_TRANSPORT=mpi";
        let mut mpirun = std::process::Command::new("mpirun");
        crate::common::assert_ran(
            &crate::common::command::run(mpirun.args(flags.split(' ')).args(program))
                .lines()
                .concat(),
        );
    };
    crate::common::rerun(start, run_across_hosts);
}

fn every_type_and_operation(size: usize, home: Home) -> Case {
    let manners = vec![Manner { started: false, homes: [home; 2], margin: 1 }; size];
    let calls =
        DTYPES.into_iter().flat_map(|dtype| OPS.map(|op| (dtype, op))).map(|(dtype, op)| {
            let manners = manners.clone();
            Call {
                kind: AllReduce,
                dtype,
                op,
                len: 777,
                root: 0,
                shift: 0,
                seed: 1,
                in_any_order: false,
                manners,
            }
        });
    ((0..size).collect(), calls.collect())
}

#[test]
fn every_type_and_operation_matches_the_reference_in_every_size_of_group() {
    // Past 8, the tree has a fourth level.
    for size in (1..=WORLD).chain([13]) {
        on_threads(size, |world| run(world, "cpu", &every_type_and_operation(size, Home::Vec)));
    }
}

#[test]
fn every_type_and_operation_in_real_processes_matches_the_reference() -> Result<()> {
    on_processes(3, |world| run(world, &device(), &every_type_and_operation(3, Home::Buffer)))
}

// What the reference cannot show.

#[test]
fn slices_and_arrays_are_operands_as_they_are() {
    on_threads(2, |world| {
        let (group, rank) = (Group::new(world, "cpu", [0, 1])?, world.rank() as i32);
        let mut matrix = array![[1, 2], [3, 4], [5, 6]] * (rank + 1);
        group.all_reduce(&mut matrix.slice_mut(s![1.., ..]), Sum)?;
        assert_eq!(matrix, array![[rank + 1, 2 * rank + 2], [9, 12], [15, 18]]);

        let mut gathered = [0; 6];
        group.all_gather(&matrix.row(0), &mut gathered[1..5])?;
        assert_eq!(gathered, [0, 1, 2, 2, 4, 0]);
        Ok(())
    });
}

#[test]
fn only_the_root_s_output_is_gathered_into_and_its_input_scattered() {
    on_threads(2, |world| {
        let (group, rank) = (Group::new(world, "cpu", [0, 1])?, world.rank() as u8);
        let (mut all, mut mine) = ([9_u8; 2], [9_u8]);
        group.gather(&[rank], &mut all, 1)?;
        assert_eq!(all, [[9, 9], [0, 1]][world.rank()]);
        group.scatter(&all, &mut mine, 1)?;
        assert_eq!(mine, [rank]);
        Ok(())
    });
}

#[test]
fn the_halves_of_send_recv_are_independent() {
    on_threads(2, |world| {
        let group = Group::new(world, "cpu", [0, 1])?;
        let (long, short) = (vec![1.5_f32; 100_000], [7_u8]);
        let (mut got_long, mut got_short) = (vec![0.0_f32; long.len()], [0_u8]);
        if world.rank() == 0 {
            group.send_recv(&long, &mut got_short, 1, 1)?;
            assert_eq!(got_short, short);
        } else {
            group.send(&short, 0)?;
            group.recv(&mut got_long, 0)?;
            assert!(got_long == long);
        }
        Ok(())
    });
}

#[test]
fn nobody_passes_a_barrier_before_all_have_come() {
    let arrivals = AtomicUsize::new(0);
    on_threads(5, |world| {
        let group = Group::new(world, "cpu", 0..5)?;
        for round in 1..=200 {
            arrivals.fetch_add(1, SeqCst);
            if round % 2 == 0 { group.barrier() } else { group.start_barrier().wait() }?;
            assert!(arrivals.load(SeqCst) >= 5 * round);
        }
        Ok(())
    });
}

#[test]
fn a_waiting_group_holds_up_neither_its_caller_nor_another_group() -> Result<()> {
    on_processes(2, |world| {
        // NCCL runs the calls of all groups in one order.
        let group = || Group::new(world, "cpu", [0, 1]);
        let (slow, other) = (group()?, group()?);
        let ones = Buffer::from_slice(slow.device(), &[1.0_f32; 5])?;
        let pending = if world.rank() == 0 {
            let pending = slow.start_all_reduce(ones, Sum);
            other.barrier()?;
            assert!(!pending.is_finished());
            other.barrier()?;
            pending
        } else {
            other.barrier()?;
            other.barrier()?;
            slow.start_all_reduce(ones, Sum)
        };
        assert_eq!(pending.wait()?.to_vec::<f32>()?, [2.0; 5]);
        Ok(())
    })
}

#[test]
fn a_started_call_is_completed_by_a_rank_that_drops_it_and_ends() -> Result<()> {
    on_processes(2, |world| {
        let group = Group::new(world, device(), [0, 1])?;
        let mut ones = Buffer::from_slice(group.device(), &[1_i32; 10_000])?;
        if world.rank() == 1 {
            drop(group.start_all_reduce(ones, Sum));
            return Ok(());
        }
        // Time for the other rank to say goodbye, if it were going to.
        sleep(Duration::from_millis(200));
        group.all_reduce(&mut ones, Sum)?;
        assert!(ones.to_vec::<i32>()? == [2; 10_000]);
        Ok(())
    })
}

#[test]
fn peers_follow_a_rank_whose_memory_grows() -> Result<()> {
    on_processes(2, |world| {
        let group = Group::new(world, device(), [0, 1])?;
        let mut kept = Vec::new();
        // An arena starts at 64 MiB, so the second sum lies beyond what the peer has mapped.
        for ballast in [0, 64 << 20] {
            kept.push(Buffer::zeros(group.device(), DType::U8, ballast)?);
            let mut ones = Buffer::from_slice(group.device(), &[1_i32; 10_000])?;
            group.all_reduce(&mut ones, Sum)?;
            assert!(ones.to_vec::<i32>()? == [2; 10_000]);
            kept.push(ones);
        }
        Ok(())
    })
}

//! What every transport must do, where no public call can ask for it.
//!
//! With `DEVICEMESH_TEST_DEVICE=cuda` the groups are on GPUs, and so use NCCL.

use super::active_call::ActiveCall;
use super::connect::connect;
use super::transport::Transport;
use super::{Call, Group, Kind, ModelTag, Origin, ReduceOp};
use crate::device::{AsView, AsViewMut, Device};
use crate::error::{Error, ErrorKind, Result, error};
use crate::world::{CpuBackend, World};

const TAG: ModelTag = ModelTag {
    model: 1,
    steps: 3,
    reductions: 0,
    max_norm: None,
    rates: [Some(0.5f32.to_bits()), None, None],
    settings: 0x1a2b_3c4d,
};

fn group_of_all(world: &World) -> Result<Group> {
    let device = std::env::var("DEVICEMESH_TEST_DEVICE").unwrap_or("cpu".into());
    Group::new(world, device, 0..world.size())
}

fn sum_of_ones(group: &Group, unit: &str, tag: Option<ModelTag>) -> Result<f32> {
    let mut one = [1f32];
    let call = Call::in_place(Kind::AllReduce(ReduceOp::Sum), one.as_view_mut()?).of_unit(unit);
    group.run(tag.into_iter().fold(call, Call::of_model)).map(|()| one[0])
}

/// Rank 1 makes its second call with the tag `odd`, and the others with [`TAG`].
fn expect_difference(world: &World, unit: &str, odd: Option<ModelTag>, words: [&str; 2]) {
    let group = group_of_all(world).unwrap();
    assert_eq!(sum_of_ones(&group, unit, Some(TAG)), Ok(3.0));
    let tag = if world.rank() == 1 { odd } else { Some(TAG) };
    let cause = sum_of_ones(&group, unit, tag).unwrap_err();
    let unit = if unit.is_empty() { String::new() } else { format!(" for unit {unit:?}") };
    let [usual, odd] = words.map(|it| format!("called all_reduce (sum) of 1 x f32{unit} {it}"));
    let expected = format!("differs: ranks 0, 2 {usual}, rank 1 {odd}");
    assert_eq!(cause.kind(), ErrorKind::Mismatch, "{cause}");
    assert!(cause.to_string().ends_with(expected.trim_end()), "{cause}");
}

#[test]
fn a_difference_in_any_field_of_a_models_tag_is_named() {
    let rates = [Some(0.5f32.to_bits()), Some(0.25f32.to_bits()), None];
    let cases = [
        (ModelTag { model: 2, ..TAG }, ["of model 1", "of model 2"]),
        (ModelTag { steps: 1, settings: 0, ..TAG }, ["after 3 steps", "after 1 step"]),
        (
            ModelTag { reductions: 1, ..TAG },
            [
                "with 0 earlier reductions since the last step or zero_grad",
                "with 1 earlier reduction since the last step or zero_grad",
            ],
        ),
        (ModelTag { rates, ..TAG }, ["with learning rate 0.5", "with learning rates 0.5 and 0.25"]),
        (ModelTag { max_norm: Some(1f32.to_bits()), ..TAG }, ["with no clipping", "clipping at 1"]),
        (
            ModelTag { settings: 7, ..TAG },
            [
                "with other optimizer settings, hook or average, or after a failed update (hash 1a2b3c4d)",
                "with other optimizer settings, hook or average, or after a failed update (hash 00000007)",
            ],
        ),
    ];
    for backend in [CpuBackend::Nearest, CpuBackend::Tcp] {
        let run = |unit, odd, words| {
            World::on_threads_over(backend, 3, |world| expect_difference(&world, unit, odd, words))
                .unwrap()
        };
        for (odd, words) in cases {
            run("a", Some(odd), words);
        }
        run("", None, ["of model 1", ""]);
    }
}

#[test]
fn sends_and_receives_compare_no_tags() {
    let run = |world: World| -> Result<[f32; 1]> {
        let (group, peer) = (group_of_all(&world)?, Some(1 - world.rank()));
        let (input, mut output) = ([world.rank() as f32], [9f32]);
        let kind = Kind::Transfer { to: peer, from: peer };
        let call = Call::new(kind, input.as_view()?, output.as_view_mut()?);
        group.run(call.of_model(ModelTag { steps: world.rank() as u64, ..TAG }))?;
        Ok(output)
    };
    for backend in [CpuBackend::Nearest, CpuBackend::Tcp] {
        assert_eq!(World::on_threads_over(backend, 2, run).unwrap(), [Ok([1.0]), Ok([0.0])]);
    }
}

/// It starts itself under `mpirun`. A process can fail only one job, so this has one case.
#[cfg(feature = "mpi")]
#[test]
fn mpi_compares_a_models_tag() {
    if crate::world::launched() {
        let odd = Some(ModelTag { steps: 4, ..TAG });
        let words = ["after 3 steps", "after 4 steps"];
        expect_difference(&World::global().unwrap(), "a", odd, words);
        return println!("the difference is named");
    }
    // After a failure MPI is not finalized, which `mpirun` must be told to allow.
    let flags = "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo --mca btl self,vader \
                 --mca orte_allowed_exit_without_sync 1 -n 3 env DEVICEMESH_TRANSPORT=mpi";
    let mut mpirun = std::process::Command::new("mpirun");
    mpirun.args(flags.split(' ')).arg(std::env::current_exe().unwrap());
    let output = mpirun.args(["mpi_compares_a_models_tag", "--nocapture"]).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert_eq!(printed.matches("the difference is named").count(), 3, "{output:?}");
}

/// A real transport, which on rank 1 meets a `fault` in place of its second call.
struct Failing {
    real: Box<dyn Transport>,
    calls: usize,
    fault: fn() -> Error,
}

impl Transport for Failing {
    fn run(&mut self, active: &ActiveCall<'_>, call: Call<'_>) -> Result<()> {
        self.calls += 1;
        if (active.rank(), self.calls) == (1, 2) {
            Err((self.fault)())
        } else {
            self.real.run(active, call)
        }
    }
}

/// On each of three ranks, the error of a started call that meets the `fault`. It also checks that the
/// operands come back, and that later calls on any group repeat the error.
fn errors_after(fault: fn() -> Error) -> Vec<Error> {
    let run = |world: World| {
        let failing = |members: &_| -> Result<Option<Box<dyn Transport>>> {
            let real = connect(&world, &Device::CPU, members, "fail", Origin::Members)?.unwrap();
            Ok(Some(Box::new(Failing { real, calls: 0, fault })))
        };
        let alone = Group::new(&world, "cpu", [world.rank()]).unwrap();
        let group =
            Group::open_with(&world, &Device::CPU, "g".into(), vec![0, 1, 2], "fail", failing)
                .unwrap();
        assert_eq!(sum_of_ones(&group, "", None), Ok(3.0));
        // Without this, the fault could reach a slow rank while it is still in its first call.
        world.meet(&[0, 1, 2], "go on", &()).unwrap();

        let (operands, result) = group.start_all_reduce(vec![5, 6], ReduceOp::Sum).recover();
        assert_eq!(operands, [5, 6]);
        assert_eq!([group.barrier(), alone.barrier()], [result.clone(), result.clone()]);
        result.unwrap_err()
    };
    [CpuBackend::Nearest, CpuBackend::Tcp]
        .into_iter()
        .flat_map(|backend| World::on_threads_over(backend, 3, run).unwrap())
        .collect()
}

#[test]
fn an_error_of_one_ranks_transport_reaches_all_ranks() {
    let fault = || error!(System, "the cable is out");
    assert_eq!(errors_after(fault), vec![fault(); 6]);
}

#[test]
fn a_panic_in_one_ranks_transport_reaches_all_ranks() {
    let expected = error!(RankFailed, "rank 1 panicked in a started collective").blaming(1);
    assert_eq!(errors_after(|| panic!("a bug")), vec![expected; 6]);
}

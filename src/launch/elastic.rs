//! Runs the replicas of an elastic job that this host has, and the run's coordinator if that is here.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;

use super::attempt::DrawnToken;
use super::event::Event;
use super::keeper::{Failure, Fate, Keeper, Run};
use super::monitor::GRACE;
use super::signals::{self, SignalTrap};
use super::stop::Stop;
use super::{Exit, Job};
use crate::clock::{Deadline, LONGEST_NAP};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::net::{self, Reach, Token};
use crate::quorum::news::Herald;
use crate::quorum::wire::Terms;
use crate::quorum::{self, Coordinator, Stage};
use crate::{trace, world};

pub(super) fn supervise(job: &Job, replicas: usize) -> Result<Exit> {
    let (is_stopping, (sender, events)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    signals::prepare(&job.signals)?;
    let by_variable = world::own_variable(trace::TRACE).filter(|it| !it.is_empty()).map(Into::into);
    job.trace.clone().or(by_variable).iter().try_for_each(|file| trace::begin_trace(file))?;
    let run = meet(job, replicas, &is_stopping)?;
    let _trap = SignalTrap::set(&job.signals, sender.clone())?;
    let (fates, stop) = thread::scope(|scope| {
        let (mut inboxes, mut threads) = (Vec::new(), Vec::new());
        for index in 0..replicas {
            let ((inbox, own_events), ended) = (mpsc::channel(), sender.clone());
            let keeper =
                Keeper { job, run: &run, index, sender: inbox.clone(), events: own_events };
            let thread = thread::Builder::new().name("devicemesh-keeper".into()).spawn_scoped(
                scope,
                move || {
                    let fate = keeper.run();
                    let _ = ended.send(Event::ReplicaEnded(fate.stop.clone()));
                    fate
                },
            );
            match thread {
                Ok(thread) => threads.push(thread),
                Err(cause) => {
                    _ = sender
                        .send(Event::Stop(Stop::CannotGoOn(Error::system("start a thread", cause))))
                }
            }
            inboxes.push(inbox);
        }
        let stop = relay(job, &run, threads.len(), &events, &inboxes, &is_stopping);
        let join = |thread: thread::ScopedJoinHandle<'_, Fate>| {
            thread.join().unwrap_or_else(|it| std::panic::resume_unwind(it))
        };
        (Vec::from_iter(threads.into_iter().map(join)), stop)
    });
    Ok(conclude(&run, fates, stop))
}

/// Finds the coordinator, or starts it.
fn meet(job: &Job, replicas: usize, is_stopping: &Arc<AtomicBool>) -> Result<Run> {
    let (has_finished, drawn, hook) = (false.into(), DrawnToken::new()?, Arc::clone(&job.on_news));
    let herald = Arc::new(Herald::start(move |line| hook(line))?);
    if let Some(address) = world::coordinator_address() {
        return Ok(Run {
            address,
            token: DrawnToken(None),
            coordinator: None,
            has_finished,
            herald,
        });
    }
    ensure!(
        job.nodes == 1 || drawn.0.is_none() || job.id != Job::NO_ID,
        "any host may join an elastic job, and is sent its weights; set one DEVICEMESH_TOKEN on all hosts, or at least --rdzv-id"
    );
    let least = job.min_replicas.or(job.min_nodes.map(|nodes| nodes * replicas)).unwrap_or(1);
    let terms = Terms::new(job.nodes * replicas, least)?;
    let (host, listener, token) = match job.nodes {
        1 => {
            let host = net::on_loopback(&job.host);
            (host, Some(net::listen(host, job.port, Reach::ThisHost)?), drawn)
        }
        // Hosts come and go, so none can draw a token for all.
        _ => (
            &*job.host,
            listen_if_first(job)?,
            DrawnToken(drawn.0.map(|_| format!("the job {:?}", job.id))),
        ),
    };
    let (teller, is_stopping) = (Arc::clone(&herald), Arc::clone(is_stopping));
    let news = move |line: &str| {
        if !is_stopping.load(Ordering::Relaxed) {
            teller.tell(line);
        }
    };
    let secret = token.in_effect().unwrap_or(Token::of(""));
    let coordinator =
        listener.map(|listener| Coordinator::start(listener, secret, terms, news)).transpose()?;
    let port = coordinator.as_ref().map_or(job.port, |own| own.address().port());
    let address =
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    Ok(Run { address, token, coordinator, has_finished, herald })
}

/// Of the launchers on the host with the job's address, the first to come has the coordinator, unless
/// `devicemesh coordinator` has been started there.
fn listen_if_first(job: &Job) -> Result<Option<TcpListener>> {
    match job.may_be_first && job.node_rank.is_none_or(|node| node == 0) {
        true => net::listen_if_own(
            &job.host,
            job.port,
            job.join_timeout.map_or_else(world::timeout, Ok)?,
        ),
        false => Ok(None),
    }
}

/// Passes signals on to the keepers until all have ended, and other hosts no longer need the coordinator.
fn relay(
    job: &Job,
    run: &Run,
    mut keepers: usize,
    events: &Receiver<Event>,
    inboxes: &[Sender<Event>],
    is_stopping: &AtomicBool,
) -> Option<Stop> {
    let tell = |event: &dyn Fn() -> Event| inboxes.iter().for_each(|inbox| _ = inbox.send(event()));
    let signal_ranks = |signal| {
        let (receipt, all_done) = mpsc::channel();
        tell(&|| Event::SignalRanks(signal, receipt.clone()));
        drop(receipt);
        let _ = all_done.recv_timeout(GRACE);
    };
    let (mut first_stop, mut stragglers) = (None, None::<Deadline>);
    // After a pre-emption, the leader may be on another host, and needs the coordinator for its save.
    let mut patience = Deadline::after(Duration::MAX);
    let serves_others =
        || job.nodes > 1 && run.coordinator.as_ref().is_some_and(Coordinator::is_in_use);
    while keepers > 0 || !patience.has_passed() && serves_others() {
        let stop = match events.recv_timeout(LONGEST_NAP) {
            Ok(Event::Stop(stop)) => Some(stop),
            Ok(Event::ReplicaEnded(stop)) => {
                keepers -= 1;
                stop.filter(|_| first_stop.is_none())
            }
            Ok(Event::Suspend) => {
                signal_ranks(Signal::STOP);
                signals::suspend();
                signal_ranks(Signal::CONT);
                None
            }
            _ => None,
        };
        if let Some(stop) = stop {
            is_stopping.store(true, Ordering::Relaxed);
            let may_save =
                matches!(stop, Stop::Signal(signal, _) if signals::means_preemption(signal));
            let time = job.shutdown_timeout.or(world::timeout().ok()).filter(|_| may_save);
            patience = Deadline::after(time.unwrap_or_default());
            tell(&|| Event::Stop(stop.clone()));
            first_stop.get_or_insert(stop);
        }
        if run.has_finished()
            && stragglers.get_or_insert_with(|| Deadline::after(GRACE)).has_passed()
        {
            stragglers = Some(Deadline::after(Duration::MAX));
            tell(&|| Event::RunFinished);
        }
    }
    first_stop
}

fn conclude(run: &Run, mut fates: Vec<Fate>, stop: Option<Stop>) -> Exit {
    let warning = fates.iter_mut().find_map(|fate| fate.warning.take());
    let is_relevant = |fate: &&Fate| stop.is_none() || fate.stop.is_some();
    let failures = || fates.iter().filter(is_relevant).filter_map(|fate| fate.failure.as_ref());
    // The replica that had the state last knows best how the run ended, unless another's save has failed.
    let weight = |it: &&Failure| {
        (it.took_part, stop.is_some() && it.cause.kind() != ErrorKind::Preempted, it.time)
    };
    let failure = failures().max_by_key(weight).map(|it| it.cause.clone());
    let is_lost = run.stage() == Some(Stage::Lost);
    let exit = match (&stop, failure) {
        (Some(Stop::CannotGoOn(cause)), _) => cause.clone().into(),
        (Some(stop), failure) => stop.exit(failure),
        (None, _) if run.has_finished() => failures()
            .find(|failure| failure.is_after_run)
            .map_or(Exit::SUCCESS, |it| it.cause.clone().into()),
        (None, Some(cause))
            if is_lost && cause.kind() == ErrorKind::RankFailed && cause != quorum::lost() =>
        {
            cause.reworded(format_args!("{cause}; {}", quorum::lost())).into()
        }
        (None, failure) => failure.map_or(Exit::SUCCESS, Exit::from),
    };
    exit.with_warning(warning)
}

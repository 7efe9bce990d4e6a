//! Explores every order of messages and faults for three replicas, with the real state machines.

use std::collections::{BTreeSet, VecDeque};

use stateright::{Checker, HasDiscoveries, Model, Property};

use super::*;

const REPLICAS: usize = 3;

#[derive(Clone, Copy)]
struct Run {
    steps: usize,
    faults: u8,
    least: usize,
    bug: Option<Bug>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    /// The coordinator takes one vote for the votes of all.
    OneVoteIsEnough,
    /// A replica does not tell a new coordinator of its open vote.
    VoteIsForgotten,
    /// The coordinator takes a silent replica for a dead one.
    SilenceIsDeath,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Node {
    machine: Replica,
    /// The sum of each step that it has applied.
    applied: Vec<u64>,
    /// The epoch and the step of the last sum to which it has given its gradients.
    gave: Option<(u64, u64)>,
    source: Option<Id>,
    is_ready: bool,
    is_connected: bool,
    requests: VecDeque<Request>,
    orders: VecDeque<Order>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    coordinator: Coordinator,
    is_late: bool,
    has_restarted: bool,
    nodes: [Node; REPLICAS],
    faults: u8,
    /// The first result that any replica applied for each step, and whether one has applied another.
    results: Vec<u64>,
    has_diverged: bool,
    was_healed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Send(usize),
    Hear(usize),
    Connect(usize),
    Work(usize),
    LastCall,
    Kill(usize),
    /// A freeze and a cut link look the same from outside.
    Cut(usize),
    SumFails(usize),
    RestartCoordinator,
}

impl Node {
    fn new(id: Id) -> Self {
        let (applied, gave, source, is_ready, is_connected, requests, orders) = Default::default();
        Self {
            machine: Replica::new(id),
            applied,
            gave,
            source,
            is_ready,
            is_connected,
            requests,
            orders,
        }
    }

    fn disconnect(&mut self) {
        (self.is_connected, self.requests, self.orders) = Default::default();
    }

    fn send(&mut self, request: Option<Request>) {
        self.is_ready &= !matches!(request, Some(Request::Hello(_)));
        self.requests.extend(request.filter(|_| self.is_connected));
    }
}

impl State {
    fn handle(&mut self, event: Event) {
        for (id, order) in self.coordinator.handle(event) {
            if let Order::Serve(healer) = order {
                self.nodes
                    .iter_mut()
                    .filter(|node| node.machine.id == healer)
                    .for_each(|node| node.source = Some(id));
            } else if let Some(node) =
                self.nodes.iter_mut().find(|node| node.machine.id == id && node.is_connected)
            {
                node.orders.push_back(order);
            }
        }
    }

    fn hear(&mut self, index: usize) -> Option<()> {
        let node = &mut self.nodes[index];
        let (order, id) = (node.orders.pop_front()?, node.machine.id);
        if let Order::Commit { outcome, .. } = &order {
            // With no vote it has no sum, and applies whatever its buffers hold.
            let sum = node.machine.standing.vote.as_ref().map_or(u64::MAX, |vote| vote.sum);
            node.applied.push(sum);
            if self.results.len() < outcome.step as usize {
                self.results.push(sum);
            }
            self.has_diverged |= !self.results.starts_with(&node.applied)
                || node.applied.len() != outcome.step as usize;
        }
        let reply = node.machine.hear(order);
        node.send(reply);
        if node.machine.id != id {
            self.handle(Event::Dead(id));
        }
        Some(())
    }

    /// Does what the replica's training thread can do next.
    fn work(&mut self, index: usize, steps: usize) -> Option<()> {
        let others = self.nodes.clone();
        let with_id = |id: Id| others.iter().find(|other| other.machine.id == id);
        let node = &mut self.nodes[index];
        let request = match (&node.machine.duty, node.machine.epoch()) {
            (Duty::Load, _) => node.machine.loaded(0),
            (Duty::Heal, _) if !node.is_ready => {
                with_id(node.source?)?;
                node.is_ready = true;
                Some(Request::Ready)
            }
            (_, Some(epoch)) if (epoch.base.step as usize) < steps => {
                let (number, sum) = (epoch.number, Some((epoch.number, epoch.base.step)));
                if node.gave != sum {
                    if node.machine.standing.committed.is_none() {
                        node.applied = with_id(node.source?)?
                            .applied
                            .get(..epoch.base.step as usize)?
                            .to_vec();
                        self.was_healed |= !node.applied.is_empty();
                    }
                    self.has_diverged |= node.applied.len() != epoch.base.step as usize;
                    node.gave = sum;
                    return Some(());
                }
                // A member that has died since may have given its gradients before.
                let has_given = |&id: &Id| with_id(id).is_none_or(|other| other.gave >= sum);
                epoch.members.iter().all(has_given).then(|| node.machine.vote(number, true))?
            }
            _ => return None,
        };
        node.send(request);
        Some(())
    }

    /// Whether the run cannot go on, by the limits that the manual states: all replicas with its state are dead, or
    /// a new coordinator can never hear from a majority of some membership.
    fn is_excused(&self) -> bool {
        let living = BTreeSet::from_iter(self.nodes.iter().map(|node| node.machine.id));
        let standings = self.nodes.iter().map(|node| &node.machine.standing);
        let mut outcomes =
            standings.flat_map(|standing| standing.committed.iter().chain(&standing.vote));
        let lacks_majority = |outcome: &Outcome| {
            2 * outcome.members.iter().filter(|id| living.contains(id)).count()
                <= outcome.members.len()
        };
        self.coordinator.is_lost() || self.has_restarted && outcomes.any(lacks_majority)
    }
}

impl Run {
    fn healthy_actions() -> impl Iterator<Item = Action> {
        let of = |index| {
            [Action::Send, Action::Hear, Action::Connect, Action::Work].map(|action| action(index))
        };
        (0..REPLICAS).flat_map(of).chain([Action::LastCall])
    }

    fn explore(self) -> impl Checker<Self> {
        self.checker()
            .threads(std::thread::available_parallelism().map_or(1, usize::from))
            .spawn_dfs()
            .join()
    }
}

impl Model for Run {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        let (coordinator, nodes) =
            (Coordinator::new(REPLICAS, self.least), [100, 200, 300].map(Node::new));
        let (is_late, has_restarted, faults, results, has_diverged, was_healed) =
            Default::default();
        vec![State {
            coordinator,
            is_late,
            has_restarted,
            nodes,
            faults,
            results,
            has_diverged,
            was_healed,
        }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        actions.extend(Self::healthy_actions());
        if state.faults < self.faults {
            let of =
                |index| [Action::Kill, Action::Cut, Action::SumFails].map(|fault| fault(index));
            actions.extend((0..REPLICAS).flat_map(of).chain([Action::RestartCoordinator]));
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut next = state.clone();
        match action {
            Action::Send(index) => {
                let (id, request) =
                    (next.nodes[index].machine.id, next.nodes[index].requests.pop_front()?);
                let is_for_all = self.bug == Some(Bug::OneVoteIsEnough)
                    && matches!(request, Request::Yes { .. });
                let senders = next
                    .coordinator
                    .epoch()
                    .filter(|_| is_for_all)
                    .map_or(vec![id], |epoch| epoch.members.clone());
                senders.into_iter().for_each(|id| next.handle(Event::Request(id, request.clone())));
            }
            Action::Hear(index) => next.hear(index)?,
            Action::Connect(index) => {
                let node = Some(&mut next.nodes[index]).filter(|node| !node.is_connected)?;
                let mut hello = node.machine.hello();
                if let (Request::Hello(standing), Some(Bug::VoteIsForgotten)) =
                    (&mut hello, self.bug)
                {
                    standing.vote = None;
                }
                (node.is_connected, node.is_ready) = (true, false);
                let id = node.machine.id;
                next.handle(Event::Request(id, hello));
            }
            Action::Work(index) => next.work(index, self.steps)?,
            Action::LastCall => {
                // A new run without all replicas is the user's choice, and no part of the promise.
                let has_state =
                    |node: &Node| node.is_connected && node.machine.standing.committed.is_some();
                if next.is_late
                    || next.coordinator.committed().is_some()
                    || !next.nodes.iter().any(has_state)
                {
                    return None;
                }
                next.is_late = true;
                next.handle(Event::LastCall);
            }
            Action::Kill(index) => {
                let id = next.nodes[index].machine.id;
                next.nodes[index] = Node::new(id + 10);
                next.handle(Event::Dead(id));
            }
            Action::Cut(index) => {
                Some(&mut next.nodes[index]).filter(|node| node.is_connected)?.disconnect();
                let lose =
                    if self.bug == Some(Bug::SilenceIsDeath) { Event::Dead } else { Event::Silent };
                next.handle(lose(next.nodes[index].machine.id));
            }
            Action::SumFails(index) => {
                let node = &mut next.nodes[index];
                let vote = node.machine.vote(node.machine.epoch()?.number, false);
                node.send(vote);
            }
            Action::RestartCoordinator => {
                (next.coordinator, next.is_late, next.has_restarted) =
                    (Coordinator::new(REPLICAS, self.least), false, true);
                next.nodes.iter_mut().for_each(Node::disconnect);
            }
        }
        next.faults += u8::from(!Self::healthy_actions().any(|healthy| healthy == action));
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(
                "no two replicas apply different results for one step",
                |_, state: &State| !state.has_diverged,
            ),
            // Every action uses something up, so a run that is never stuck comes to its end.
            Property::always("progress resumes", |run: &Self, state: &State| {
                state.results.len() == run.steps
                    || Self::healthy_actions().any(|action| run.next_state(state, action).is_some())
                    || state.is_excused()
            }),
            Property::sometimes("a healed replica takes part", |run: &Self, state: &State| {
                state.was_healed || run.steps == 1
            }),
        ]
    }
}

/// `scripts/long-checks protocol` sets this, and builds with optimisation.
fn is_long() -> bool {
    std::env::var_os("DEVICEMESH_TEST_LONG").is_some()
}

#[test]
fn faults_at_any_moments_change_no_result_and_stop_no_run() {
    let cases: &[_] = if is_long() { &[(4, 1, 1), (4, 1, 2), (1, 2, 1)] } else { &[(1, 1, 1)] };
    for &(steps, faults, least) in cases {
        let checker = Run { steps, faults, least, bug: None }.explore();
        checker.assert_properties();
        println!(
            "{steps} steps, {faults} faults, at least {least} replicas: {} states",
            checker.unique_state_count()
        );
    }
}

#[test]
fn planted_bugs_are_found() {
    let bugs = [(Bug::OneVoteIsEnough, 0), (Bug::VoteIsForgotten, 2), (Bug::SilenceIsDeath, 4)];
    for (bug, faults) in bugs.into_iter().take(if is_long() { bugs.len() } else { 1 }) {
        let (run, until) =
            (Run { steps: 2, faults, least: 1, bug: Some(bug) }, HasDiscoveries::AnyFailures);
        let checker = run.checker().finish_when(until).spawn_dfs().join();
        let path =
            checker.assert_any_discovery("no two replicas apply different results for one step");
        println!("{bug:?} shows after {} actions", path.into_actions().len());
    }
}

//! The coordinator's side of the protocol.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::recovery::Progress;
use super::{Epoch, Id, Order, Outcome, Request, Standing};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Event {
    Request(Id, Request),
    /// It may come back, with all that it knows.
    Silent(Id),
    /// It will never be heard of again.
    Dead(Id),
    /// Replicas have had the time to come, so the run may start, or go on, without all.
    LastCall,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Coordinator {
    /// The replicas of a run at full strength, and the fewest that may make a step.
    replicas: usize,
    least: usize,
    present: BTreeMap<Id, Role>,
    dead: BTreeSet<Id>,
    is_late: bool,
    /// Whether any replica has known of the run. It is then never founded again, even if that replica dies.
    has_begun: bool,
    /// The replica that is loading the run's first state.
    founder: Option<Id>,
    progress: Option<Progress>,
    /// The epoch under way, and who has voted for its next step.
    epoch: Option<(Epoch, BTreeSet<Id>)>,
    highest_epoch: u64,
    orders: Vec<(Id, Order)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// The coordinator does not know yet where the run is.
    New(Standing),
    /// It has the last commit. If a vote is binding, it may have that sum too.
    Holder {
        has_binding_sum: bool,
        is_paused: bool,
    },
    Healing {
        source: Option<Id>,
        is_ready: bool,
    },
}

const HOLDER: Role = Role::Holder { has_binding_sum: false, is_paused: false };

impl Coordinator {
    pub fn new(replicas: usize, least: usize) -> Self {
        let (present, dead, founder, progress, epoch, orders) = Default::default();
        Self {
            replicas,
            least,
            present,
            dead,
            is_late: false,
            has_begun: false,
            founder,
            progress,
            epoch,
            highest_epoch: 0,
            orders,
        }
    }

    /// Returns the orders to send, in order.
    pub fn handle(&mut self, event: Event) -> Vec<(Id, Order)> {
        match event {
            Event::Request(id, Request::Hello(standing)) => {
                self.remove(id);
                self.highest_epoch = self.highest_epoch.max(standing.seen);
                self.has_begun |= standing.seen > 0 || standing.committed.is_some();
                self.founder.take_if(|founder| *founder == id);
                self.present.insert(id, Role::New(standing));
            }
            Event::Request(id, request) if self.present.contains_key(&id) => {
                self.hear(id, &request)
            }
            Event::Request(..) => {}
            Event::Silent(id) => self.remove(id),
            Event::Dead(id) => {
                self.remove(id);
                self.founder.take_if(|founder| *founder == id);
                self.dead.insert(id);
            }
            Event::LastCall => self.is_late = true,
        }
        if self.progress.is_none() && self.founder.is_none() {
            self.recover_or_found();
        }
        if self.progress.is_some() {
            self.place_new_replicas();
            self.assign_sources();
            self.begin_epoch();
        }
        mem::take(&mut self.orders)
    }

    pub fn role(&self, id: Id) -> Option<&Role> {
        self.present.get(&id)
    }

    pub fn epoch(&self) -> Option<&Epoch> {
        self.epoch.as_ref().map(|(epoch, _)| epoch)
    }

    pub fn committed(&self) -> Option<&Outcome> {
        self.progress.as_ref().map(|progress| &progress.committed)
    }

    /// The replicas that have the last commit: its members in their order, and then any others.
    pub fn holders(&self) -> Vec<Id> {
        let holders = self.present.iter().filter(|(_, role)| matches!(role, Role::Holder { .. }));
        let mut holders = Vec::from_iter(holders.map(|(&id, _)| id));
        let members = self.committed().map_or(&[][..], |outcome| &outcome.members);
        holders.sort_by_cached_key(|id| {
            members.iter().position(|member| member == id).unwrap_or(usize::MAX)
        });
        holders
    }

    /// Whether all replicas that had the run's state are dead.
    pub fn is_lost(&self) -> bool {
        let are_dead =
            |outcome: &Outcome| outcome.members.iter().all(|member| self.dead.contains(member));
        let is_blank = |role: &&Role| matches!(role, Role::New(Standing { committed: None, .. }));
        let are_all_blank = self.present.values().filter(is_blank).count() >= self.replicas;
        self.committed().map_or(self.has_begun && are_all_blank, are_dead)
            && self.holders().is_empty()
    }

    fn hear(&mut self, id: Id, request: &Request) {
        let current = self.epoch.as_mut().filter(|(epoch, _)| epoch.members.contains(&id));
        match (request, current) {
            (&Request::Loaded(step), _) if self.founder == Some(id) => {
                self.progress =
                    Some(Progress::after(Outcome { step, sum: 0, epoch: 0, members: vec![id] }));
                self.founder = None;
                self.present.insert(id, HOLDER);
            }
            (Request::Ready, _) => {
                if let Some(Role::Healing { source: Some(_), is_ready }) = self.present.get_mut(&id)
                {
                    *is_ready = true;
                }
            }
            (&Request::Yes { epoch: number }, Some((epoch, votes))) if epoch.number == number => {
                votes.insert(id);
                if votes.len() == epoch.members.len() {
                    self.commit();
                }
            }
            (&Request::No { epoch: number }, Some((epoch, _))) if epoch.number == number => {
                self.abort()
            }
            _ => {}
        }
    }

    fn commit(&mut self) {
        let Some((mut epoch, _)) = self.epoch.take() else { return };
        let (step, sum) = (epoch.base.step + 1, epoch.kept_sum.unwrap_or(epoch.number));
        let outcome = Outcome { step, sum, epoch: epoch.number, members: epoch.members.clone() };
        for left_out in self.holders().into_iter().filter(|id| !epoch.members.contains(id)) {
            self.dismiss(left_out, Order::Recall);
        }
        self.present.extend(epoch.members.iter().map(|&member| (member, HOLDER)));
        let ends_epoch = epoch.kept_sum.is_some() || self.ready_healers().next().is_some();
        let order = Order::Commit { outcome: outcome.clone(), ends_epoch };
        self.orders.extend(epoch.members.iter().map(|&member| (member, order.clone())));
        self.dead.clear();
        epoch.base = outcome.clone();
        (self.progress, self.epoch) =
            (Some(Progress::after(outcome)), (!ends_epoch).then(|| (epoch, BTreeSet::new())));
    }

    fn abort(&mut self) {
        let Some((epoch, _)) = self.epoch.take() else { return };
        // A sum that may have been committed is never given up.
        if epoch.kept_sum.is_some() {
            return;
        }
        for member in epoch.members {
            let Some(role) = self.present.get(&member) else { continue };
            self.orders.push((member, Order::Abort));
            // Only a new member itself knows whether it had caught up.
            if matches!(role, Role::Healing { .. }) {
                self.dismiss(member, Order::Recall);
            }
        }
    }

    fn remove(&mut self, id: Id) {
        self.present.remove(&id);
        if self.epoch().is_some_and(|epoch| epoch.members.contains(&id)) {
            self.abort();
        }
        let is_orphan =
            |role: &Role| matches!(role, Role::Healing { source, .. } if *source == Some(id));
        for orphan in Vec::from_iter(
            self.present.iter().filter(|(_, role)| is_orphan(role)).map(|(&id, _)| id),
        ) {
            self.dismiss(orphan, Order::Recall);
        }
    }

    /// Leaves a replica out until it has said hello again.
    fn dismiss(&mut self, id: Id, order: Order) {
        self.orders.push((id, order));
        self.remove(id);
    }

    fn recover_or_found(&mut self) {
        let standings =
            BTreeMap::from_iter(self.present.iter().filter_map(|(&id, role)| match role {
                Role::New(standing) => Some((id, standing)),
                _ => None,
            }));
        if self.has_begun {
            self.progress = Progress::recover(&standings, self.is_late);
        } else if standings.len() >= if self.is_late { self.least } else { self.replicas } {
            self.founder = standings.keys().next().copied();
            self.orders.extend(self.founder.map(|founder| (founder, Order::Found)));
        }
    }

    fn place_new_replicas(&mut self) {
        let Some(Progress { committed, binding, .. }) = self.progress.clone() else { return };
        let new = self.present.iter().filter_map(|(&id, role)| match role {
            Role::New(standing) => Some((id, standing.clone())),
            _ => None,
        });
        for (id, Standing { committed: own, vote, .. }) in Vec::from_iter(new) {
            let voted_for = |outcome: &Outcome| {
                vote.as_ref()
                    .is_some_and(|vote| (vote.step, vote.sum) == (outcome.step, outcome.sum))
            };
            let has_binding_sum = binding.as_ref().is_some_and(voted_for);
            let order = match own {
                None => {
                    self.present.insert(id, Role::Healing { source: None, is_ready: false });
                    continue;
                }
                Some(_) if voted_for(&committed) => {
                    Some(Order::Commit { outcome: committed.clone(), ends_epoch: true })
                }
                Some(own) if own.step == committed.step => {
                    (vote.is_some() && !has_binding_sum).then_some(Order::Abort)
                }
                Some(_) => {
                    self.dismiss(id, Order::Stale);
                    continue;
                }
            };
            self.orders.extend(order.map(|order| (id, order)));
            self.present.insert(id, Role::Holder { has_binding_sum, is_paused: false });
            // A part of a step costs less than healing this replica would.
            if binding.is_none() {
                self.abort();
            }
        }
    }

    /// The oldest member comes last, since as a rule it has the saving to do.
    fn assign_sources(&mut self) {
        if self.progress.as_ref().is_some_and(|progress| progress.binding.is_some()) {
            return;
        }
        let mut sources = self.holders().into_iter().rev().cycle();
        for (&id, role) in &mut self.present {
            if let Role::Healing { source: source @ None, .. } = role {
                *source = sources.next();
                self.orders.extend(
                    source
                        .iter()
                        .flat_map(|&source| [(id, Order::Heal), (source, Order::Serve(id))]),
                );
            }
        }
    }

    fn ready_healers(&self) -> impl Iterator<Item = Id> {
        let ready = self
            .present
            .iter()
            .filter(|(_, role)| matches!(role, Role::Healing { is_ready: true, .. }));
        ready.map(|(&id, _)| id)
    }

    fn begin_epoch(&mut self) {
        let (Some(progress), None) = (&self.progress, &self.epoch) else { return };
        let mut members = self.holders();
        if progress.binding.is_some() {
            members.retain(|id| {
                matches!(self.present[id], Role::Holder { has_binding_sum: true, .. })
            });
        }
        let is_left_behind = |id: &&Id| !members.contains(id) && !self.dead.contains(id);
        let leaves_no_majority =
            |old: &Vec<Id>| 2 * old.iter().filter(is_left_behind).count() <= old.len();
        // The members of a binding vote have passed that test before.
        let is_same_vote = progress
            .binding
            .as_ref()
            .is_some_and(|vote| vote.members.iter().all(|id| members.contains(id)));
        let is_safe = !members.is_empty()
            && (is_same_vote || progress.memberships.iter().all(leaves_no_majority));
        if progress.binding.is_none() {
            let is_healing = |role: &Role| matches!(role, Role::Healing { is_ready: false, .. });
            // The first step waits for all replicas that were there at the start.
            if self.highest_epoch == 0 && self.present.values().any(is_healing) {
                return;
            }
            members.extend(self.ready_healers());
            if !is_safe || members.len() < self.least {
                return self.pause();
            }
        }
        if is_safe {
            self.highest_epoch += 1;
            let (base, kept_sum) =
                (progress.committed.clone(), progress.binding.as_ref().map(|vote| vote.sum));
            let epoch = Epoch { number: self.highest_epoch, members, base, kept_sum };
            for &member in &epoch.members {
                self.orders.push((member, Order::Begin(epoch.clone())));
                if let Some(Role::Holder { is_paused, .. }) = self.present.get_mut(&member) {
                    *is_paused = false;
                }
            }
            self.epoch = Some((epoch, BTreeSet::new()));
        }
    }

    fn pause(&mut self) {
        for id in self.holders() {
            if let Some(Role::Holder { is_paused, .. }) = self.present.get_mut(&id)
                && !mem::replace(is_paused, true)
            {
                self.orders.push((id, Order::Pause));
            }
        }
    }
}

//! Between two steps: healing, being healed, saving, and making the link of a new epoch.

use std::sync::atomic::Ordering;

use super::attempt::{Membership, Rewind};
use super::healing::Healing;
use super::serving::{self, MOST_BEHIND, Serving};
use super::session::{Briefing, Task};
use super::{Attempt, Elastic, Held};
use crate::checkpoint::{Preemption, State};
use crate::clock::{Deadline, LONGEST_NAP};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::model::Link;
use crate::quorum;
use crate::quorum::protocol::{Epoch, Id};
use crate::quorum::wire::{Key, Place};
use crate::world::store::Notice;

impl Elastic {
    /// Waits until this replica can attempt the next step, and returns `None` once the run has made its last.
    ///
    /// `state` is all that a replica needs to go on: every optimizer, the sampler, and any [values](State::value) of your
    /// own. It is sent to replicas that come back, and on those it is overwritten. If the last attempt was not
    /// committed, its gradients are dropped, and the sampler and the model's buffers go back to where they were.
    ///
    /// It fails if too few replicas are there for the job's [timeout](crate::World::timeout).
    pub fn begin(&mut self, mut state: State<'_>) -> Result<Option<Attempt<'_>>> {
        ensure!(
            state.is_of(&self.engine),
            "this `State` is of another model than the one that has joined the run"
        );
        self.excuse_failed_chore();
        self.rewind(&mut state)?;
        state.expect_fit_to_copy()?;
        let deadline = Deadline::after(self.ranks.world().timeout());
        let mut has_tried_to_save = false;
        let membership = loop {
            if !matches!(self.state, Held::Nothing) && self.steps.is_empty() {
                return Ok(None);
            }
            self.leave_if_preempted(&mut state)?;
            let Briefing { id, task, healers } = self.briefing(&deadline)?;
            if matches!(self.state, Held::Current(own) if own != id) {
                self.state = Held::Nothing;
            }
            self.serve(&state, healers)?;
            match (task, &self.state) {
                (Task::End, _) => return Ok(None),
                (Task::Wait | Task::Pause { saves: false }, _) => {}
                (Task::Pause { saves: true }, _) => {
                    // The state is still in memory, so a save that fails is no reason to give up.
                    if !std::mem::replace(&mut has_tried_to_save, true)
                        && let Err(cause) = self.rescue(&mut state)
                    {
                        tracing::warn!("the run waits for replicas, and cannot save: {cause}");
                    }
                }
                (Task::Load, Held::Current(_)) => self.session.loaded(self.steps.start),
                (Task::Load, _) => return Err(quorum::lost()),
                (Task::Heal(key), Held::Copy(healing)) if healing.key == key => {
                    if self.has_step_to_catch_up()? {
                        break None;
                    }
                }
                (Task::Heal(key), _) => self.take_snapshot(key, &mut state)?,
                (Task::Train(_, epoch), Held::Copy(_)) if self.steps.start < epoch.base.step => {
                    break None;
                }
                (Task::Train(_, epoch), Held::Nothing) => {
                    self.session.vote_against(epoch.number, None)
                }
                (Task::Train(key, epoch), _) => {
                    if let membership @ Some(_) = self.enter(id, key, epoch, &state)? {
                        self.state = Held::Current(id);
                        break membership;
                    }
                }
            }
        };
        self.rewind = Some(Rewind::new(&self.engine, &mut state, membership.as_ref())?);
        self.engine.set_link(self.links.link().filter(|_| membership.is_some()).cloned())?;
        Ok(Some(Attempt::new(self, membership)))
    }

    /// The coordinator's orders, as rank 0 has them within a nap.
    pub(super) fn briefing(&self, deadline: &Deadline) -> Result<Briefing> {
        self.ranks.follow_first(|| match self.session.brief() {
            Briefing { task: Task::Wait | Task::Pause { .. }, .. } if deadline.has_passed() => {
                Notice::RunFailed.mark();
                Err(self
                    .session
                    .shared
                    .timed_out(format_args!("for enough replicas"), self.ranks.world().timeout()))
            }
            briefing => Ok(briefing),
        })
    }

    fn leave_if_preempted(&mut self, state: &mut State<'_>) -> Result<()> {
        let Some(rescue) = &self.rescue else { return Ok(()) };
        if self.ranks.any([rescue.is_preempted.load(Ordering::Relaxed)])? == [false] {
            return Ok(());
        }
        // With no coordinator to ask, the save waits for one.
        let place = || self.session.shared.wait(self.session.terms.deadline, |known| known.place());
        if matches!(self.state, Held::Current(_))
            && self.ranks.follow_first(place)?.is_none_or(|it| it == Place::Leader)
        {
            self.rescue(state)?;
        }
        Err(Preemption::unfinished(self.steps.start))
    }

    fn rescue(&mut self, state: &mut State<'_>) -> Result<()> {
        let step = self.steps.start;
        match &mut self.rescue {
            Some(rescue) if rescue.saved != Some(step) => {
                rescue.checkpoints.save(step, state.reborrow()).map(|_| rescue.saved = Some(step))
            }
            _ => Ok(()),
        }
    }

    /// Begins to heal the `healers`, and stops sending to those that need no more.
    fn serve(&mut self, state: &State<'_>, mut healers: Vec<(Id, Key)>) -> Result<()> {
        let (shared, has_state) = (&self.session.shared, matches!(self.state, Held::Current(_)));
        healers.retain(|&(_, key)| has_state && shared.is_open(key));
        // One rank may skip what another does, so the copy must not communicate.
        if !healers.is_empty() {
            let new = healers.into_iter().map(|healer| Serving::start(&self.session, healer));
            let new = new.collect::<Result<Vec<_>>>()?;
            self.engine
                .sharding()
                .waits
                .count_as("serve", || serving::send_snapshot(&new, state, &self.steps))?;
            self.serving.extend(new);
        }
        self.serving.retain(|serving| has_state && shared.is_open(serving.key));
        Ok(())
    }

    fn take_snapshot(&mut self, key: Key, state: &mut State<'_>) -> Result<()> {
        self.state = Held::Nothing;
        self.links.dissolve();
        let (healing, snapshot) = self.engine.sharding().waits.count_as("heal", || {
            let mut healing = Healing::accept(&self.session, key, self.ranks.world().timeout())?;
            healing.read_snapshot(state).map(|snapshot| (healing, snapshot))
        })?;
        match (self.ranks.any([snapshot.is_none()])?, snapshot) {
            ([false], Some((steps, outline))) => {
                (self.state, self.steps, self.values) = (Held::Copy(healing), steps, outline.values)
            }
            _ => self.session.give_up(key),
        }
        Ok(())
    }

    /// Whether the source has sent the gradients of another step. The replica asks to become a member once no step
    /// is waiting, or once it has replayed so many that it may never catch up while the others train.
    fn has_step_to_catch_up(&mut self) -> Result<bool> {
        let Held::Copy(healing) = &mut self.state else { return Ok(false) };
        let [lacks_next] = self.ranks.any([!healing.has_next()])?;
        if (lacks_next || healing.steps >= MOST_BEHIND)
            && !std::mem::replace(&mut healing.is_ready, true)
        {
            self.session.ready(healing.key);
        }
        Ok(!lacks_next)
    }

    /// Makes the epoch's link, unless this replica has it. Returns `None` if that fails.
    fn enter(
        &mut self,
        id: Id,
        key: Key,
        epoch: Epoch,
        state: &State<'_>,
    ) -> Result<Option<Membership>> {
        let (made, due) = (self.steps.start, epoch.base.step);
        let place = epoch.members.iter().position(|&member| member == id).filter(|_| made == due);
        let place = place.ok_or_else(|| {
            error!(Mismatch, "this replica has made {made} steps, and its run {due}")
        })?;
        let membership = Membership { id, place, epoch };
        if self.links.key() == Some(key) {
            return Ok(Some(membership));
        }
        let (epoch, sharding) = (&membership.epoch, self.engine.sharding());
        let hash = epoch
            .members
            .iter()
            .any(|member| !epoch.base.members.contains(member))
            .then(|| state.hash())
            .transpose()?;
        let first_hash = sharding.waits.count_as("regroup", || {
            self.links.connect(&self.session, &sharding.mesh, key, [place, epoch.members.len()])?;
            match (self.links.link(), hash) {
                (Some(Link(group)), Some(own)) => {
                    Ok(Some(group.world().meet(group.ranks(), "compare states", &own)?[0]))
                }
                _ => Ok(hash),
            }
        });
        if first_hash.as_ref().is_ok_and(|theirs| *theirs != hash) {
            return Err(self.ranks.world().fail(error!(
                Mismatch,
                "after step {made}, this replica's state differs from that of the others; the `State` must have all that an \
                 update depends on, and all replicas must run one program with the same settings"
            )));
        }
        if self.is_sound(&membership, first_hash.err(), &mut Vec::new())? {
            return Ok(Some(membership));
        }
        // If a member has died, the coordinator is about to say so.
        self.session.shared.wait(LONGEST_NAP, |known| known.has_closed(key).then_some(()))?;
        Ok(None)
    }

    /// Sums `figures` over this replica's ranks. If the link of any has a `failure`, it votes against the step.
    pub(super) fn is_sound(
        &mut self,
        membership: &Membership,
        failure: Option<Error>,
        figures: &mut Vec<f64>,
    ) -> Result<bool> {
        let Membership { place, epoch, .. } = membership;
        if let Some(cause) = &failure {
            tracing::debug!(%cause, "the link between replicas has failed");
            // One of the two sides must go, and the newest member has the least to lose.
            let is_lasting = matches!(cause.kind(), ErrorKind::Mismatch | ErrorKind::Unavailable);
            if is_lasting && place + 1 == epoch.members.len() {
                let kind = cause.kind();
                let cause = format_args!(
                    "this replica does not fit the others, among which it is rank {place}: {cause}"
                );
                return Err(self.ranks.world().fail(Error::new(kind, cause)));
            }
        }
        figures.push(failure.is_some().into());
        self.ranks.sum(figures)?;
        if figures.pop() == Some(0.0) {
            return Ok(true);
        }
        self.links.dissolve();
        let suspect = failure.and_then(|cause| epoch.members.get(cause.rank()?).copied());
        self.session.vote_against(epoch.number, suspect);
        Ok(false)
    }
}

//! The loop of `--elastic`, in which this job is one replica of the run.

use std::time::Instant;

use devicemesh::DataParallel;
use devicemesh::elastic::{Attempt, Elastic};
use serde::{Deserialize, Serialize};

use super::Trainee;
use super::run::report::OwnStep;
use super::run::training::Equipment;
use super::run::{Network, Outcome, Report, Training, imported, pipeline_ranks};

/// The name of a [`DataState`] among the values that a replica is healed with.
const DATA_STATE: &str = "data_state";

#[derive(PartialEq, Serialize, Deserialize)]
struct DataState {
    token_hash: String,
    /// How many samples each file has given, if the files are mixed by weight.
    drawn: Option<Vec<u64>>,
}

impl<Model: DataParallel> Trainee<'_, Model> {
    /// Trains and exports, and returns the run for its last chores.
    pub fn run_elastic(
        &mut self,
        training: &Training<'_>,
        report: &mut Report,
    ) -> Outcome<Elastic> {
        let (model, flags) = (self.model, training.flags);
        let mut own = training.equip(model)?;
        let mut last = 0;
        let mut elastic = Elastic::join(model, || {
            self.export.iter().try_for_each(|export| export.check(model))?;
            training
                .start(model, self, &mut own, report)
                .inspect(|steps| last = steps.start.max(steps.end))
        })?;
        own.checkpoints.iter().try_for_each(|checkpoints| elastic.save_to(checkpoints))?;
        // Every replica deals the whole batch, into the microbatches of all replicas.
        let microbatches = flags.microbatches(pipeline_ranks(training.mesh));
        own.loader = own.loader.microbatches(elastic.replicas() * microbatches);

        let (token_hash, mut clock) =
            (format!("{:016x}", training.data.token_hash()), (Instant::now(), model.waited()));
        loop {
            let data = DataState { token_hash: token_hash.clone(), drawn: own.loader.drawn() };
            let Some(attempt) =
                elastic.begin(training.state(model, &mut own).value(DATA_STATE, &data))?
            else {
                break;
            };
            inherit(&attempt, model, &mut own, &token_hash)?;
            let (step, before, share) =
                (attempt.step(), own.loader.sampler().clone(), own.loader.next_share()?);
            last = attempt.last_step();
            let mut figures = OwnStep {
                number: step,
                lr: training.schedule(&own, last)?.lr(step - 1),
                ..OwnStep::default()
            };
            for part in
                attempt.microbatches(&share.microbatches).filter(|_| share.has_trained_tokens)
            {
                figures.loss +=
                    if part.is_empty() { self.learn(&[Vec::new()])? } else { self.learn(part)? };
            }
            let Some([loss]) = attempt.commit([figures.loss])? else {
                // The next state's values are worked out from the sampler before `begin` rewinds it.
                *own.loader.sampler() = before;
                continue;
            };
            if share.has_trained_tokens {
                figures.count(&share.microbatches);
                figures.grad_norm =
                    training.update(model, &mut own.optimizers, step, figures.lr)?;
            }

            // The report adds up the losses of this replica's ranks.
            figures.loss = loss / training.mesh.size() as f64;
            (figures.time, figures.waited) = (clock.0.elapsed(), model.waited() - clock.1);
            self.as_leader(&mut elastic, step - 1, |this| {
                this.record(&report.step(figures, last)?)
            })?;
            let is_due =
                step == last || flags.save_every.is_some_and(|every| step.is_multiple_of(every));
            if let Some(checkpoints) = own.checkpoints.clone().filter(|_| is_due) {
                let saved =
                    elastic.once(|| checkpoints.save(step, training.state(model, &mut own)))?;
                saved.inspect(|folder| report.note(format_args!("saved {folder:?}")));
            }
            if step < last
                && self.job.args.validate_every.is_some_and(|every| step.is_multiple_of(every))
            {
                self.as_leader(&mut elastic, step, |this| this.after_step(step, false, report))?;
            }
            clock = (Instant::now(), model.waited());
        }
        elastic.once(|| self.export(report))?;
        self.as_leader(&mut elastic, last, |this| this.after_step(last, true, report))?;
        Ok(elastic)
    }

    /// Runs a chore that writes metrics, which have so many `steps` by then.
    fn as_leader(
        &mut self,
        elastic: &mut Elastic,
        steps: u64,
        chore: impl FnOnce(&mut Self) -> Outcome,
    ) -> Outcome {
        if elastic.once(|| self.watch.take_over(steps).and_then(|()| chore(self)))?.is_none() {
            self.watch.hand_over();
        }
        Ok(())
    }
}

/// Takes what a replica that has just been healed needs beside its state.
fn inherit(
    attempt: &Attempt<'_>,
    model: &impl DataParallel,
    own: &mut Equipment<'_>,
    token_hash: &str,
) -> Outcome {
    let Some(data) = attempt.value::<DataState>(DATA_STATE)? else { return Ok(()) };
    if data.token_hash != token_hash {
        Err("this replica's --data has other tokens than the run's")?;
    }
    data.drawn.iter().try_for_each(|drawn| own.loader.resume_mix(drawn))?;
    own.inherit(model, attempt.value(imported::NAME)?)
}

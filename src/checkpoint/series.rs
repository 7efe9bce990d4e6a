//! The checkpoints of one run: saving them, at once or in the background, and resuming the latest.

use std::path::{self, Path, PathBuf};

use super::access::Access;
use super::claim::{self, Permit};
use super::files::attempt;
use super::folder::{Folder, warn_of};
use super::load::{Lineage, load_with};
use super::manifest::{Manifest, Run};
use super::peers::Peers;
use super::save::{self, Form, Save};
use super::slices::{Live, Slices, Snapshot};
use super::staging::Staging;
use super::{Loaded, Saving, State, pretrained};
use crate::error::{Error, Result, ensure};
use crate::model::{DataParallel, RunIdentity};

/// A folder of checkpoints, each in a folder of its own such as `step-00000100`.
///
/// A save is atomic and durable: after a kill, a full disk or a power cut, the last complete one loads.
/// The folder belongs to the first model that saves in it, for as long as that lives, and no run removes another's checkpoints.
///
/// ```
/// use devicemesh::checkpoint::{Checkpoints, State};
/// use devicemesh::model::{Init, Units};
/// use devicemesh::{Ddp, DdpConfig, DeviceMesh};
///
/// let mut units = Units::new();
/// let unit = units.add_unit("point");
/// units.add_param(unit, "point", [2], Init::Normal { std: 1.0 });
/// let model = Ddp::new(&DeviceMesh::new("cpu", [1], ["dp"])?, units, DdpConfig::default())?;
///
/// # let folder = tempfile::tempdir().unwrap();
/// let checkpoints = Checkpoints::new(&folder).keep(2);
/// assert!(checkpoints.resume(State::of(&model))?.is_none());
/// checkpoints.save(100, State::of(&model).value("best", &0.25))?;
/// let loaded = checkpoints.resume(State::of(&model))?.unwrap();
/// assert_eq!((loaded.step(), loaded.value("best")?), (100, Some(0.25)));
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoints {
    folder: PathBuf,
    keep: usize,
    /// The name of the frozen weights, if those are left out.
    base: Option<String>,
}

/// A save that all ranks have agreed on.
struct Agreed {
    save: Save,
    step: u64,
    run: u128,
    series: Checkpoints,
    /// The series' folder, as a path that stays the same if the program changes its directory.
    absolute_path: PathBuf,
    /// Only the first rank has a permit.
    permit: Option<Permit>,
}

impl Checkpoints {
    /// The folder is made when it is first needed.
    pub fn new(folder: impl AsRef<Path>) -> Self {
        Self { folder: folder.as_ref().into(), keep: usize::MAX, base: None }
    }

    /// Has each save remove all of this run's checkpoints but the last `count`. By default all are kept. One that
    /// cannot be removed is a warning through `tracing`.
    #[must_use]
    pub fn keep(self, count: usize) -> Self {
        Self { keep: count, ..self }
    }

    /// Leaves frozen weights out, and saves only their checksums. `base` says where they come from, for messages.
    /// Load them before resuming: a checkpoint is refused over any other values. Such a save never removes a whole
    /// checkpoint, which may be that base.
    #[must_use]
    pub fn trainable_only(self, base: impl Into<String>) -> Self {
        Self { base: Some(base.into()), ..self }
    }

    /// The folder of the checkpoint with the highest step. One rank may ask alone.
    pub fn latest(&self) -> Result<Option<PathBuf>> {
        let folder = Folder(&self.folder);
        Ok(folder.latest()?.map(|name| folder.path(name)))
    }

    /// Takes the folder for this model, and finds out whether a save there would work, so that a run need not find
    /// out after its training. All ranks call it.
    pub fn claim(&self, model: &dyn DataParallel) -> Result<()> {
        self.claim_with(&mut Access::new(model, "(claim)")?)
    }

    /// [Loads](super::load) the latest checkpoint, if there is one. If that is damaged, it is an error.
    ///
    /// A state with an optimizer is about to be trained. So it is refused while another job saves in the folder, and
    /// it [claims](Self::claim) a folder that has no checkpoint.
    pub fn resume(&self, state: State<'_>) -> Result<Option<Loaded>> {
        let mut access = Access::new(state.memory.model, "(resume)")?;
        let (folder, will_train) = (&self.folder, state.is_for_training);
        let find = || {
            state.check()?;
            if !access.peers.is_first() {
                return Ok(None);
            }
            let latest = Folder(folder).latest()?;
            ensure!(
                latest.is_some() || pretrained::entry_of(folder).is_none(),
                "{folder:?} has a model's weights, and no checkpoints; load it with Pretrained, and keep checkpoints elsewhere"
            );
            if will_train && latest.is_some() {
                claim::expect_no_other_job(folder)?;
            }
            Ok(latest.map(|name| name.to_string()))
        };
        let purpose = format!("find the latest checkpoint, to load {}", state.describe());
        match access.peers.together(&purpose, find())?.swap_remove(0) {
            Some(name) => {
                load_with(&mut access, &folder.join(name), state, Lineage::SameRun).map(Some)
            }
            None if will_train => self.claim_with(&mut access).map(|()| None),
            None => Ok(None),
        }
    }

    /// Saves `state`, and returns its folder once that is durable. It takes the place of this run's checkpoint of
    /// the same step. A step before the latest is an error, because it would never be resumed.
    pub fn save(&self, step: u64, state: State<'_>) -> Result<PathBuf> {
        let mut access = Access::new(state.memory.model, "(save)")?;
        let earlier = access.kept.background.take_failure(&access.peers)?;
        let agreed = self.agree(step, &state, &mut access, "at once", |live, _, _| Ok(live));
        let saved = agreed.and_then(|(agreed, mut live)| agreed.write(&mut live, &access.peers));
        after_failure(earlier, saved, &format!("step {step} has been saved"))
    }

    /// As [`save`](Self::save), but returns once the state has been copied to host memory. Training can go on, and
    /// the checkpoint appears with no further call.
    ///
    /// The model's next save, load or export waits for it, and so do dropping the model and a
    /// [`Preemption`](super::Preemption) that is due. If it fails, [`Saving::wait`] returns the error. Unless all ranks
    /// have had it from there, the model's next save returns it, and is made all the same. With no next save, it fails
    /// the job at its end, where only [`launch::run`](crate::launch::run) can turn it into an exit status.
    ///
    /// ```
    /// # use devicemesh::checkpoint::{Checkpoints, State};
    /// # use devicemesh::model::{Init, Units};
    /// # use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig};
    /// # let (mesh, mut units) = (DeviceMesh::new("cpu", [1], ["shard"])?, Units::new());
    /// # let (unit, folder) = (units.add_unit("point"), tempfile::tempdir().unwrap());
    /// let point = units.add_param(unit, "point", [2], Init::Constant(3.0));
    /// let (model, checkpoints) = (Hsdp::new(&mesh, units, HsdpConfig::default())?, Checkpoints::new(&folder));
    /// let saving = checkpoints.start_save(7, State::of(&model))?;
    /// model.write(point, [0.0_f32; 2].as_slice().into())?;
    /// assert!(saving.wait()?.ends_with("step-00000007"));
    /// checkpoints.resume(State::of(&model))?;
    /// assert_eq!(model.read(point)?.sum(), 6.0);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn start_save(&self, step: u64, state: State<'_>) -> Result<Saving> {
        let mut access = Access::new(state.memory.model, "(save)")?;
        let earlier = access.kept.background.take_failure(&access.peers)?;
        let take_snapshot = |live, save: &Save, access: &mut Access<'_>| {
            Snapshot::take(live, &save.files, &access.peers, access.kept.background.snapshot.take())
        };
        let agreed = self.agree(step, &state, &mut access, "in the background", take_snapshot);
        let started = agreed.and_then(|(mut agreed, snapshot)| {
            let background = &mut access.kept.background;
            let peers = background.connect(state.memory.model.engine(), &mut agreed.save.files)?;
            background.start(&access.peers.world, step, snapshot, move |slices| {
                agreed.write(slices, &peers)
            })
        });
        after_failure(earlier, started, &format!("step {step} is being saved"))
    }

    /// Makes the checks that need no disk, claims the folder, and has `prepare` find this rank's slices.
    fn agree<'a, S>(
        &self,
        step: u64,
        state: &'a State<'_>,
        access: &mut Access<'_>,
        manner: &str,
        prepare: impl FnOnce(Live<'a>, &Save, &mut Access<'_>) -> Result<S>,
    ) -> Result<(Agreed, S)> {
        let (form, memory) = (Form::Checkpoint { step }, &state.memory);
        let without = if self.base.is_some() { " and no frozen weights" } else { "" };
        let purpose = format!("{}{without}, {manner}", form.purpose(state));
        let plan = |access: &mut Access<'_>| {
            let weights = memory.weights_where(|tensor| tensor.is_trained || self.base.is_none());
            let mut save = Save::new(state, form, weights)?;
            save::expect_fit(state, form)?;
            let live = Live::new(memory, &save.files)?;
            let (absolute_path, permit) = self.permit(access)?;
            let slices = prepare(live, &save, access)?;
            let own = memory.model.engine().run_identity();
            let id = permit.as_ref().and_then(|permit| permit.run).unwrap_or(own.id);
            if let Some(manifest) = &mut save.manifest {
                manifest.run =
                    Some(Run::new(RunIdentity { id, ..own }, memory.model.engine().steps()?));
            }
            Ok((
                Agreed { save, step, run: id, series: self.clone(), absolute_path, permit },
                slices,
            ))
        };
        let planned = plan(access);
        let (mut agreed, slices) = access.peers.all_succeed(&purpose, planned)?;
        state.expect_alike(&agreed.save.files, &access.peers)?;
        if let Some((source, manifest)) = self.base.as_ref().zip(agreed.save.manifest.as_mut()) {
            manifest.base = Some(access.kept.base.describe(source, memory, &access.peers)?);
        }
        Ok((agreed, slices))
    }

    fn claim_with(&self, access: &mut Access<'_>) -> Result<()> {
        const PURPOSE: &str = "claim a folder for checkpoints";

        let permit = self.permit(access);
        let (path, permit) = access.peers.all_succeed(PURPOSE, permit)?;
        let (folder, peers) = (Folder(&path), &access.peers);
        save::rehearse(peers, PURPOSE, &path, || {
            let name = folder.make_room(folder.latest()?.map_or(0, |latest| latest.step))?;
            Staging::begin(folder.path(name), &[], permit)
        })
    }

    /// With the folder's absolute path.
    fn permit(&self, access: &mut Access<'_>) -> Result<(PathBuf, Option<Permit>)> {
        ensure!(self.keep > 0, "at least one checkpoint must be kept");
        let path = attempt("find", &self.folder, path::absolute(&self.folder))?;
        let permit = access
            .peers
            .is_first()
            .then(|| access.kept.claims.claim(&path, &access.peers.world))
            .transpose()?;
        Ok((path, permit))
    }
}

impl Agreed {
    fn write(self, slices: &mut impl Slices, peers: &Peers) -> Result<PathBuf> {
        let Self { save, step, run, series, absolute_path, permit } = self;
        let folder = Folder(&absolute_path);
        let begin = |names: &[&str]| {
            let guard = permit.as_ref().and_then(|permit| permit.guard.clone());
            let name = match &guard {
                Some(guard) => guard().and_then(|()| folder.make_room_under_new_name(step))?,
                None => folder.make_room(step)?,
            };
            let mut staging = Staging::begin(folder.path(name), names, permit)?;
            staging.guard = guard;
            Ok(staging)
        };
        // A whole checkpoint may be the only copy of the base that a partial one needs.
        let may_go = |old: &Manifest| {
            old.run_id() == Some(run) && (series.base.is_none() || old.base.is_some())
        };
        let tidy = || warn_of(folder.prune(may_go, series.keep));
        Ok(series.folder.join(save.write(slices, peers, &absolute_path, begin, tidy)?))
    }
}

/// The result of a save, unless there is an `earlier` failure to report. `done` says that this save has gone well.
fn after_failure<T>(earlier: Option<Error>, result: Result<T>, done: &str) -> Result<T> {
    let Some(earlier) = earlier else { return result };
    Err(match result {
        Ok(_) => earlier.reworded(format_args!("{earlier}. But {done}")),
        Err(cause) => {
            earlier.reworded(format_args!("{earlier}. This save has failed too: {cause}"))
        }
    })
}

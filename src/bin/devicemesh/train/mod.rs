//! `devicemesh train`: the library's decoder in the training run of `run`.

mod config;
mod dry_run;
mod elastic;
mod flags;
mod memory;
mod picture;
mod progress;
mod prompt;
mod run;
mod watch;

use devicemesh::checkpoint::Export;
use devicemesh::device::gpu_count;
use devicemesh::launch::{self, Exit};
use devicemesh::model::Units;
use devicemesh::models::{Decoder, Lora, PackedBatch, Partition};
use devicemesh::nn::TokenLosses;
use devicemesh::train::{Adapter, Dataset, ModelFolder, Sample};
use devicemesh::{DataParallel, DeviceKind, DeviceMesh, World};

pub use self::config::{settings, with_config};
pub use self::flags::Args;
use self::flags::MeshChoice;
pub use self::progress::Tokenising;
use self::prompt::Prompt;
pub use self::run::DEFAULT_MODEL;
use self::run::{Network, Outcome, Program, Report, Settings, Step, Training};
use self::watch::Watch;

/// The ranks with no `--mesh`, no launcher and no GPU.
const CPU_RANKS: usize = 2;
/// The replicas of `--elastic` with no `--mesh`.
const REPLICAS: usize = 2;

impl Args {
    pub fn run(&self, settings: Settings) -> Exit {
        match self.prepare(settings) {
            Ok(job) if self.dry_run => launch::run(1, |world| job.dry_run(world)),
            Ok(job) if self.elastic => {
                let replicas = self.sizes().map_or(REPLICAS, |sizes| sizes.replicate);
                launch::run_elastic(replicas, (self.ranks() / replicas).max(1), |world| {
                    job.train(world)
                })
            }
            Ok(job) => launch::run(self.ranks(), |world| job.train(world)),
            Err(cause) => cause.into(),
        }
    }

    /// The ranks that it starts, if no launcher has.
    fn ranks(&self) -> usize {
        match (self.sizes(), self.flags.device) {
            (Some(sizes), _) => sizes.size(),
            (None, Some(DeviceKind::Cpu)) => CPU_RANKS,
            (None, _) => gpu_count().unwrap_or(CPU_RANKS),
        }
    }

    /// Does what may take long, before there are ranks that would wait for it. The largest download comes last.
    fn prepare(&self, mut settings: Settings) -> Outcome<Job<'_>> {
        self.check()?;
        let (adapter, folder) = (self.adapter()?, ModelFolder::open(&self.flags.model)?);
        Partition::new(
            folder.config().architecture(),
            self.sizes().unwrap_or_default(),
            self.staging(1),
        )?;
        let folder = self.tokenizer().into_iter().try_fold(folder, ModelFolder::with_tokenizer)?;
        let mut shown = Tokenising::new();
        let files = self.data.iter().chain(&self.validate);
        Dataset::scan(files, &folder, &self.data_config(), |progress| shown.show(progress))?;
        drop(shown);
        if !self.dry_run && !self.from_scratch {
            run::fetch_weights(&folder)?;
        }
        // Checkpoints record LoRA's settings as they take effect, also if they come from --adapter or a default.
        if let Some(Lora { rank, alpha, dropout, .. }) = adapter.as_ref().map(Adapter::lora) {
            let values =
                [("lora", *rank as f64), ("lora-alpha", *alpha), ("lora-dropout", *dropout)];
            settings.extend(values.map(|(name, value)| (name.into(), value.to_string())));
        }
        Ok(Job { args: self, settings, folder, adapter })
    }
}

struct Job<'a> {
    args: &'a Args,
    settings: Settings,
    folder: ModelFolder,
    adapter: Option<Adapter>,
}

/// All that a run reads before its weights.
struct Inputs {
    data: Dataset,
    validation: Option<Dataset>,
    prompt: Option<Prompt>,
    decoder: Decoder,
    units: Units,
}

impl Job<'_> {
    fn train(&self, world: &World) -> Outcome {
        let (args, flags) = (self.args, &self.args.flags);
        let mut mesh = run::make_mesh(world, flags, args.sizes_of_job())?;
        let mut report = Report::new(&mesh)?;
        run::fetch_auxiliary_files(&self.folder, flags, &report);
        let Inputs { data, validation, prompt, decoder, units } =
            self.read_inputs(&mesh, &report)?;
        if let Some(MeshChoice::Auto) = args.mesh {
            mesh = self.choose_mesh(&mesh, &units, &data, &report)?;
            report = Report::new(&mesh)?;
        }
        let training = self.training(&mesh, data);
        let watch = Watch::new(&mesh, args, validation)?;
        let program = Started { job: self, training, report, decoder, watch, prompt };
        run::with_strategy(&mesh, units, flags, args.tuning.seed, program)
    }

    fn training<'a>(&'a self, mesh: &'a DeviceMesh, data: Dataset) -> Training<'a> {
        let Args { flags, tuning, .. } = self.args;
        Training { mesh, flags, tuning, settings: Some(&self.settings), folder: &self.folder, data }
    }

    fn read_inputs(&self, mesh: &DeviceMesh, report: &Report) -> Outcome<Inputs> {
        let (args, folder) = (self.args, &self.folder);
        let data = Dataset::open(mesh, &args.data, folder, &args.data_config())?;
        report.describe("--data", &data)?;
        let mut validation = None;
        if !args.validate.is_empty() {
            let config = args.flags.data_config().seq_len(data.seq_len());
            report.describe(
                "--validate",
                validation.insert(Dataset::open(mesh, &args.validate, folder, &config)?),
            )?;
        }
        let prompt = args
            .prompt
            .as_ref()
            .map(|text| Prompt::new(text, folder, data.has_chats()))
            .transpose()?;

        let (decoder, mut units) =
            Decoder::staged(mesh, folder.config(), args.staging(mean_length(&data)?))?;
        let mut decoder = decoder.recompute(args.recomputed_layers());
        if let Some(adapter) = &self.adapter {
            decoder = decoder.with_lora(&mut units, adapter.lora())?;
            folder.freeze_as_stored(&mut units)?;
        }
        Ok(Inputs { data, validation, prompt, decoder, units })
    }

    fn export(&self) -> Outcome<Option<Export>> {
        let (flags, folder) = (&self.args.flags, &self.folder);
        let Some(out) = &flags.out else { return Ok(None) };
        Ok(Some(match &self.adapter {
            Some(adapter) if !self.args.merge => adapter.export(out, folder, flags.dtype())?,
            _ => folder.export(out, flags.dtype())?,
        }))
    }
}

/// A run that lacks only its model.
struct Started<'a> {
    job: &'a Job<'a>,
    training: Training<'a>,
    report: Report,
    decoder: Decoder,
    watch: Watch<'a>,
    prompt: Option<Prompt>,
}

impl Program for Started<'_> {
    fn run<Model: DataParallel + Clone + 'static>(self, model: &Model) -> Outcome {
        let Self { job, training, mut report, decoder, watch, prompt } = self;
        let (args, export) = (job.args, job.export()?);
        let mut network = Trainee { job, decoder: &decoder, model, export, watch };
        let show_result = |watch: &Watch<'_>, report: &mut Report| {
            watch.draw(report)?;
            if let Some(prompt) = &prompt {
                prompt.answer(&decoder, model, &job.folder, args.answer_tokens.into(), report)?;
            }
            Outcome::Ok(report.memory()?)
        };
        if args.elastic {
            let mut elastic = network.run_elastic(&training, &mut report)?;
            elastic.once(|| show_result(&network.watch, &mut report))?;
            return Ok(elastic.finish()?);
        }
        network.export.iter().try_for_each(|export| export.check(model))?;
        training.run(model, &mut network, &mut report)?;
        show_result(&network.watch, &mut report)
    }
}

struct Trainee<'a, Model> {
    job: &'a Job<'a>,
    decoder: &'a Decoder,
    model: &'a Model,
    export: Option<Export>,
    watch: Watch<'a>,
}

impl<Model: DataParallel> Network for Trainee<'_, Model> {
    fn load(&self) -> Outcome {
        match &self.job.adapter {
            Some(adapter) => adapter.load(self.model, &self.job.folder)?,
            None if self.job.args.from_scratch => {}
            None => _ = self.job.folder.weights().load(self.model)?,
        }
        Ok(())
    }

    fn learn(&self, microbatches: &[Vec<Sample>]) -> Outcome<f64> {
        Ok(sum(self.decoder.learn_microbatches(self.model, &pack(microbatches))?)?)
    }

    fn before_steps(&mut self, done: u64) -> Outcome {
        self.watch.start(done)?;
        // Through a link, the checkpoints or the metrics may have landed in --out.
        Ok(self.export.iter().try_for_each(|export| export.check(self.model))?)
    }

    fn record(&mut self, step: &Step) -> Outcome {
        self.watch.record(step)
    }

    fn after_step(&mut self, step: u64, is_last: bool, report: &mut Report) -> Outcome {
        let evaluate = |microbatches: &[Vec<Sample>]| {
            sum(self.decoder.evaluate_microbatches(self.model, &pack(microbatches))?)
        };
        self.watch.validate((step, is_last), evaluate, report)
    }

    fn export(&self, report: &Report) -> Outcome {
        let (args, model) = (self.job.args, self.model);
        let Some((export, out)) = self.export.as_ref().zip(args.flags.out.as_ref()) else {
            return Ok(());
        };
        if args.merge {
            export.save(&self.decoder.merge(model, args.flags.dtype())?)?;
        } else {
            export.save(model)?;
        }
        let kind =
            if self.job.adapter.is_some() && !args.merge { "adapter" } else { "tuned model" };
        report.note(format_args!("the {kind} is in {out:?}"));
        Ok(())
    }
}

fn pack(microbatches: &[Vec<Sample>]) -> Vec<PackedBatch> {
    microbatches.iter().map(|samples| Sample::pack(samples)).collect()
}

fn sum(losses: Vec<TokenLosses>) -> devicemesh::Result<f64> {
    losses.iter().map(TokenLosses::sum).sum()
}

fn mean_length(data: &Dataset) -> Outcome<usize> {
    Ok((data.summary()?.tokens as f64 / data.samples() as f64) as usize)
}

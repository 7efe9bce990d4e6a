//! Some files, as one list of samples.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::Zeroable;

use super::format::Format;
use super::mix::Mix;
use super::scan::Scanner;
use super::scanned::{Entry, Scanned};
use super::text::TextReader;
use super::token_file::TokenFile;
use super::{Progress, unusable};
use crate::DeviceMesh;
use crate::error::{Result, ensure, error, who_did_what};
use crate::hash::{random, stable_hash};
use crate::train::{ModelFolder, Sample, Sequence};

/// The default `seq_len`, if any file has records, and if none has.
const RECORD_TOKENS: usize = 2048;
const WINDOW_TOKENS: usize = 128;

/// The settings of a [`Dataset`], which must be the same on every rank.
#[derive(Clone, Debug, Default)]
pub struct DataConfig {
    seq_len: Option<usize>,
    weights: Option<Vec<f64>>,
    cache: Option<PathBuf>,
    all_text: bool,
}

impl DataConfig {
    /// The tokens in a window, and the most in a record's sequence. If any file has records, the default is 2,048 or the
    /// model's limit. Otherwise it is 128.
    #[must_use]
    pub fn seq_len(self, tokens: usize) -> Self {
        Self { seq_len: Some(tokens), ..self }
    }

    /// Has a [`Loader`](super::Loader) draw from the files in these proportions, whatever their sizes. Each file starts over
    /// when it is used up.
    #[must_use]
    pub fn weights(self, weights: impl Into<Vec<f64>>) -> Self {
        Self { weights: Some(weights.into()), ..self }
    }

    /// The folder for tokenised records. The default is `devicemesh` in `XDG_CACHE_HOME`, or else in `~/.cache`.
    #[must_use]
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    /// Reads every file as a text, whatever its name and contents.
    #[must_use]
    pub fn all_text(self) -> Self {
        Self { all_text: true, ..self }
    }

    fn formats(&self, files: &[PathBuf]) -> Result<Vec<Format>> {
        files
            .iter()
            .map(|path| if self.all_text { Ok(Format::Text) } else { Format::of(path) })
            .collect()
    }
}

/// The samples of some files: records in JSON or Parquet, and the windows of texts and token files.
/// The manual's page on data has the formats. Clones share the files.
#[derive(Clone)]
pub struct Dataset {
    sources: Arc<[Source]>,
    seq_len: usize,
    pub(super) mix: Option<Mix>,
}

struct Source {
    path: PathBuf,
    /// The indices of its samples in the data set.
    samples: Range<usize>,
    contents: Contents,
}

enum Contents {
    Records(Scanned),
    Text(Vec<u32>),
    Tokens(TokenFile),
}

/// What a [`Dataset`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataSummary {
    /// The tokens of all samples, after they are cut. For a sample of several sequences that is an upper bound.
    pub tokens: u64,
    /// The tokens of the largest sample, likewise.
    pub largest: usize,
    /// The samples that are longer than `seq_len`.
    pub cut: usize,
    /// The samples that have no trained token within `seq_len`.
    pub untrained: usize,
}

impl Dataset {
    /// Checks and tokenises the records of those files that the cache does not have yet. [`open`](Self::open) does that
    /// too. Call this before there are ranks, so that none waits for it.
    pub fn scan(
        files: impl IntoIterator<Item = impl AsRef<Path>>,
        folder: &ModelFolder,
        config: &DataConfig,
        mut progress: impl FnMut(Progress<'_>),
    ) -> Result<()> {
        let files = Vec::from_iter(files.into_iter().map(|path| path.as_ref().to_owned()));
        scan_all(&files, &config.formats(&files)?, folder, config, &mut progress).map(drop)
    }

    /// Opens the files for a model. All ranks of the mesh call it, and compare what they find.
    pub fn open(
        mesh: &DeviceMesh,
        files: impl IntoIterator<Item = impl AsRef<Path>>,
        folder: &ModelFolder,
        config: &DataConfig,
    ) -> Result<Self> {
        let files = Vec::from_iter(files.into_iter().map(|path| path.as_ref().to_owned()));
        ensure!(!files.is_empty(), "a data set needs at least one file");
        let [weights, count] = [config.weights.as_ref().map_or(files.len(), Vec::len), files.len()];
        ensure!(
            weights == count,
            "each file needs one weight, and there are {weights} for {count}"
        );
        let mix = config.weights.as_deref().map(Mix::new).transpose()?;

        let (formats, model) = (config.formats(&files)?, folder.config().architecture());
        let has_records = formats.iter().any(|format| matches!(format, Format::Records(_)));
        let (usual, most) = (
            if has_records { RECORD_TOKENS.min(model.positions) } else { WINDOW_TOKENS },
            model.positions,
        );
        let seq_len = config.seq_len.unwrap_or(usual);
        ensure!(seq_len > 1, "a sequence needs at least two tokens, not {seq_len}");
        ensure!(
            seq_len <= most,
            "a sequence of {seq_len} tokens is more than the model's max_position_embeddings, {most}"
        );

        let scans = scan_all(&files, &formats, folder, config, &mut |_| ())?;
        let (mut texts, mut sources) = (TextReader::new(mesh, folder)?, Vec::<Source>::new());
        for ((path, format), scanned) in files.into_iter().zip(formats).zip(scans) {
            let contents = match (scanned, format) {
                (Some(scanned), _) => Contents::Records(scanned),
                (_, Format::Tokens) => Contents::Tokens(TokenFile::open(&path, model.vocabulary)?),
                _ => Contents::Text(texts.read(&path)?),
            };
            let first = sources.last().map_or(0, |last| last.samples.end);
            let samples =
                first..first + contents.count(seq_len).map_err(|fault| unusable(&path, fault))?;
            sources.push(Source { path, samples, contents });
        }
        let dataset = Self { sources: sources.into(), seq_len, mix };
        dataset.expect_alike(mesh).map(|()| dataset)
    }

    fn expect_alike(&self, mesh: &DeviceMesh) -> Result<()> {
        let (members, hash) = (mesh.members(), self.token_hash());
        let mix = stable_hash(format!("{:?}", self.mix).as_bytes());
        let found = format!("has {self:?} with the hash {:08x}", random(hash, mix) as u32);
        let all = mesh.world().meet(&members, "open a data set", &found)?;
        if all.iter().all(|other| *other == found) {
            return Ok(());
        }
        let ranks = who_did_what(members.iter().copied().zip(all));
        Err(error!(Mismatch, "the ranks' data, tokenizers or weights differ: {ranks}"))
    }

    /// The number of samples, which is at least one.
    pub fn samples(&self) -> usize {
        self.sources.last().map_or(0, |last| last.samples.end)
    }

    /// The tokens in a window, and the most in a record's sequence.
    pub fn seq_len(&self) -> usize {
        self.seq_len
    }

    /// Whether any record is a chat.
    pub fn has_chats(&self) -> bool {
        let has_chats = |source: &Source| matches!(&source.contents, Contents::Records(it) if it.footer.has_chats);
        self.sources.iter().any(has_chats)
    }

    /// A hash of the files' contents, for a checkpoint to keep. Their names, their line endings and the fields that are ignored
    /// do not count. Of a token file with more than 2^23 tokens, it covers the length and 64 stretches.
    pub fn fingerprint(&self) -> u64 {
        self.sources.iter().map(|source| source.contents.hash()).fold(0, random)
    }

    /// As [`fingerprint`](Self::fingerprint), but of the tokens that records give, and not of the records.
    pub fn token_hash(&self) -> u64 {
        let hashes = self.sources.iter().map(|source| match &source.contents {
            Contents::Records(scanned) => scanned.footer.token_hash,
            other => other.hash(),
        });
        hashes.fold(0, random)
    }

    /// Counts what the data set holds. That reads 24 bytes for each record.
    pub fn summary(&self) -> Result<DataSummary> {
        let (mut summary, mut entries) = (DataSummary::default(), vec![Entry::zeroed(); 4096]);
        for Source { path, samples, contents } in &*self.sources {
            let Contents::Records(scanned) = contents else {
                summary.tokens += samples.len() as u64 * self.seq_len as u64;
                summary.largest = summary.largest.max(self.seq_len);
                continue;
            };
            for first in (0..samples.len()).step_by(entries.len()) {
                let count = entries.len().min(samples.len() - first);
                scanned
                    .read_entries(first, &mut entries[..count])
                    .map_err(|cause| unusable(path, cause))?;
                for entry in &entries[..count] {
                    let work = entry.work(self.seq_len);
                    summary.tokens += work as u64;
                    summary.largest = summary.largest.max(work);
                    summary.cut += usize::from(entry.longest as usize > self.seq_len);
                    summary.untrained += usize::from(work == 0);
                }
            }
        }
        Ok(summary)
    }

    /// Reads one sample. Its sequences are cut at `seq_len`, and end with a trained token. Those with none are left out.
    pub fn sample(&self, index: usize) -> Result<Sample> {
        let (Source { path, contents, .. }, place) = self.locate(index)?;
        let window = place * self.seq_len..(place + 1) * self.seq_len;
        let whole = |tokens: &[u32]| vec![Sequence::new(tokens.iter().map(|&token| (token, true)))];
        let mut sequences = match contents {
            Contents::Records(scanned) => {
                scanned.sequences(place).map_err(|cause| unusable(path, cause))?
            }
            Contents::Text(tokens) => whole(&tokens[window]),
            Contents::Tokens(file) => whole(&file.read(window.start as u64..window.end as u64)?),
        };
        sequences.iter_mut().for_each(|sequence| sequence.cut(self.seq_len));
        sequences.retain(|sequence| !sequence.tokens.is_empty());
        Ok(Sample { index, sequences })
    }

    /// About the tokens of a sample, and 0 if none is trained.
    pub(super) fn work(&self, index: usize) -> Result<usize> {
        match self.locate(index)? {
            (Source { path, contents: Contents::Records(scanned), .. }, place) => {
                Ok(scanned.entry(place).map_err(|cause| unusable(path, cause))?.work(self.seq_len))
            }
            _ => Ok(self.seq_len),
        }
    }

    /// The indices of the samples of one file.
    pub(super) fn samples_of(&self, source: usize) -> Range<usize> {
        self.sources[source].samples.clone()
    }

    /// A sample's file, and its index there.
    fn locate(&self, index: usize) -> Result<(&Source, usize)> {
        let source =
            self.sources.get(self.sources.partition_point(|source| source.samples.end <= index));
        let source = source.ok_or_else(|| error!(Invalid, "{self:?} has no sample {index}"))?;
        Ok((source, index - source.samples.start))
    }
}

impl Contents {
    /// What is left over at the end of a file's last window is not used.
    fn count(&self, seq_len: usize) -> Result<usize, String> {
        let tokens = match self {
            Self::Records(scanned) => return Ok(scanned.footer.records as usize),
            Self::Text(tokens) => tokens.len(),
            Self::Tokens(file) => file.tokens as usize,
        };
        let windows = Some(tokens / seq_len).filter(|&windows| windows > 0);
        windows.ok_or_else(|| {
            format!(
                "it has {tokens} tokens, and one window takes {seq_len}; lower the sequence length"
            )
        })
    }

    fn hash(&self) -> u64 {
        match self {
            Self::Records(scanned) => scanned.footer.record_hash,
            Self::Text(tokens) => stable_hash(bytemuck::cast_slice(tokens)),
            Self::Tokens(file) => file.hash,
        }
    }
}

/// The scan of each file that has records.
fn scan_all(
    files: &[PathBuf],
    formats: &[Format],
    folder: &ModelFolder,
    config: &DataConfig,
    progress: &mut dyn FnMut(Progress<'_>),
) -> Result<Vec<Option<Scanned>>> {
    let scanner = once_cell::unsync::OnceCell::new();
    let scan = |(path, format): (&PathBuf, &Format)| {
        let &Format::Records(format) = format else { return Ok(None) };
        let scanner = scanner.get_or_try_init(|| Scanner::new(folder, config.cache.as_deref()))?;
        scanner.scan(path, format, progress).map(Some)
    };
    files.iter().zip(formats).map(scan).collect()
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dataset({} samples of up to {} tokens)", self.samples(), self.seq_len)
    }
}

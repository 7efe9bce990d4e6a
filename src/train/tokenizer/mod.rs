//! A model's tokenizer and chat template, which turn records into sequences.

mod chat;
mod python_json;
mod settings;
mod template;

use std::fmt;
use std::ops::Range;
use std::path::Path;

use tokenizers::models::ModelWrapper;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{Encoding, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};

pub(super) use self::settings::{FILES, read_json};
use self::settings::{LeadingSpace, Settings, Splitting};
use self::template::Template;
use super::folder::{MAX_MIB, TOKENIZER};
use super::location::Location;
use super::records::{Chat, Record};
use super::{Sequence, download};
use crate::data::read_text;
use crate::error::{Error, Result, ensure, error};
use crate::hash::{random, stable_hash};

/// Turns text into a model's tokens and back, as `transformers` 5 does with the same folder. It takes a text whole, whatever
/// its files say about truncating and padding.
pub struct Tokenizer {
    /// It has no post-processor, which would trim the tokens' offsets.
    inner: tokenizers::Tokenizer,
    /// What the post-processor puts in front of a document.
    opening: Vec<u32>,
    /// The token that ends a document.
    end: Option<u32>,
    /// Only chats need a template, so its faults wait for them.
    template: Result<Template>,
}

/// A tokenizer's files. Reading them takes little time or memory, unlike building the tokenizer.
pub(super) struct TokenizerFiles<'a> {
    folder: &'a Path,
    json: String,
    settings: Settings,
}

impl<'a> TokenizerFiles<'a> {
    pub fn read(folder: &'a Path) -> Result<Self> {
        if !folder.join(TOKENIZER).exists() {
            return Err(error!(BadFile, "{folder:?} has no tokenizer: {TOKENIZER} is missing"));
        }
        let json = read_text(folder.join(TOKENIZER), MAX_MIB)?;
        Ok(Self { folder, json, settings: Settings::read(folder)? })
    }

    /// Equal for files that give equal tokens.
    pub fn hash(&self) -> u64 {
        let settings = serde_json::to_vec(&self.settings).unwrap_or_default();
        random(stable_hash(self.json.as_bytes()), stable_hash(&settings))
    }

    /// Today's date, if the chat template may write that into a chat.
    pub fn date(&self) -> Option<String> {
        self.settings.template.as_deref().and_then(template::date_in_use)
    }

    /// The windows of a text keep a byte-level file's own splitting, on which stored checkpoints have counted them.
    pub fn build_for_windows(mut self) -> Result<Tokenizer> {
        self.settings.splitting.take_if(|splitting| matches!(splitting, Splitting::Bytes { .. }));
        self.build()
    }

    pub fn build(&self) -> Result<Tokenizer> {
        let (path, settings) = (self.folder.join(TOKENIZER), &self.settings);
        let unusable = |cause| error!(BadFile, "cannot use {path:?}: {cause}");
        let mut inner = tokenizers::Tokenizer::from_bytes(&self.json).map_err(unusable)?;
        inner.with_padding(None).with_truncation(None).map_err(unusable)?;
        inner.set_encode_special_tokens(settings.split_special_tokens);

        let has_pieces = matches!(inner.get_model(), ModelWrapper::BPE(bpe) if bpe.byte_fallback);
        let replacement: Option<PreTokenizerWrapper> = match settings.splitting {
            Some(Splitting::SentencePiece(leading_space)) if has_pieces => {
                let scheme = match leading_space {
                    LeadingSpace::Never => PrependScheme::Never,
                    LeadingSpace::AtStart => PrependScheme::First,
                    LeadingSpace::Always => PrependScheme::Always,
                };
                Some(Metaspace::new('▁', scheme, false).into())
            }
            Some(Splitting::Bytes { leading_space }) => {
                Some(ByteLevel::new(leading_space, true, true).into())
            }
            _ => None,
        };
        if replacement.is_some() {
            inner.with_normalizer(None::<NormalizerWrapper>).map_err(unusable)?;
            inner.with_pre_tokenizer(replacement);
        }

        inner.add_tokens(settings.added.values().cloned()).map_err(unusable)?;
        for (&id, token) in &settings.added {
            if inner.token_to_id(&token.content) != Some(id) {
                let (config, text) = (self.folder.join(settings::CONFIG), &token.content);
                return Err(error!(
                    BadFile,
                    "cannot use {config:?}: added_tokens_decoder gives {text:?} the id {id}, and {TOKENIZER} has no such place for it"
                ));
            }
        }
        let known = inner.get_added_vocabulary().get_vocab().clone();
        let new = settings.special_tokens().filter(|token| !known.contains_key(&token.content));
        inner.add_tokens(new.cloned()).map_err(unusable)?;

        let document = inner.encode_fast("a", true).map_err(unusable)?;
        let marks = document.get_special_tokens_mask().iter();
        let opening = document.get_ids()[..marks.take_while(|&&mark| mark == 1).count()].to_vec();
        inner.with_post_processor(None::<PostProcessorWrapper>);
        let end = settings.named.get("eos_token").and_then(|end| inner.token_to_id(&end.content));
        Ok(Tokenizer { inner, opening, end, template: Template::new(settings) })
    }
}

impl Tokenizer {
    /// The tokenizer of a folder, or else of the model with this id on the Hugging Face Hub, whatever its architecture.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        let location = Location::open(model.as_ref())?;
        location.fetch(download::tokenizer_files)?;
        TokenizerFiles::read(&location.path)?.build()
    }

    /// The tokens of a text. No special token is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(untokenised)?.get_ids().into())
    }

    /// The tokens of a document's beginning, after any special token with which the model's documents start.
    pub fn encode_beginning(&self, text: &str) -> Result<Vec<u32>> {
        Ok([self.opening.clone(), self.encode(text)?].concat())
    }

    /// The tokens of a chat in which a user has said `text`, up to where the assistant's answer begins.
    pub fn encode_question(&self, text: &str) -> Result<Vec<u32>> {
        let chat = Chat::question(text);
        self.encode(&self.template()?.render(&chat.messages, &chat.tools, true)?)
    }

    /// The sequences of one record, which is a JSON object in any form that a [`Dataset`](super::Dataset) takes.
    pub fn encode_record(&self, json: &str) -> Result<Vec<Sequence>> {
        self.sequences(&Record::from_json(json)?)
    }

    /// The text of some tokens, with the special ones spelled out.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner
            .decode(tokens, false)
            .map_err(|cause| error!(Invalid, "cannot decode the tokens: {cause}"))
    }

    /// The `eos_token`, with which a document ends.
    pub fn end_token(&self) -> Option<u32> {
        self.end
    }

    pub(super) fn sequences(&self, record: &Record) -> Result<Vec<Sequence>> {
        let (text, start) = match record {
            Record::Chat(chat) => {
                let texts = chat::render(self.template()?, chat)?;
                let encode = |text: &chat::Rendered| self.marked(&text.text, &text.trained);
                return texts.iter().map(|text| encode(text).map(Sequence::new)).collect();
            }
            Record::Text(text) => (text.clone(), 0),
            Record::Completion { prompt, completion } => {
                ([&**prompt, completion].concat(), prompt.len())
            }
        };
        let mut tokens = Vec::from_iter(self.opening.iter().map(|&token| (token, false)));
        tokens.extend(self.marked(&text, std::slice::from_ref(&(start..text.len())))?);
        // A text may spell out its special tokens itself.
        let (opening, own) = tokens.split_at(self.opening.len());
        if own.iter().map(|token| token.0).take(opening.len()).eq(self.opening.iter().copied()) {
            tokens.drain(..self.opening.len());
        }
        let last = tokens.last().map(|&(token, _)| token);
        tokens.extend(self.end.filter(|&end| last != Some(end)).map(|end| (end, true)));
        Ok(vec![Sequence::new(tokens)])
    }

    /// The tokens of `text` that begin in this range of its bytes.
    pub(super) fn encode_within(&self, text: &str, range: Range<usize>) -> Result<Vec<u32>> {
        let encoding = self.with_offsets(text)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(tokens.filter(|(_, (start, _))| range.contains(start)).map(|(&id, _)| id).collect())
    }

    pub(super) fn opening(&self) -> &[u32] {
        &self.opening
    }

    /// The highest id, plus one.
    pub(super) fn id_limit(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }

    /// Each token of `text`, and whether it has any byte of the ascending `ranges`.
    fn marked(&self, text: &str, mut ranges: &[Range<usize>]) -> Result<Vec<(u32, bool)>> {
        let encoding = self.with_offsets(text)?;
        let mark = |(&id, &(start, end)): (&u32, &(usize, usize))| {
            ranges = &ranges[ranges.partition_point(|range| range.end <= start)..];
            (id, ranges.first().is_some_and(|range| range.start < end))
        };
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(mark).collect())
    }

    fn with_offsets(&self, text: &str) -> Result<Encoding> {
        let bytes = text.len();
        ensure!(
            bytes as u64 <= MAX_TEXT_MIB << 20,
            "a text has {bytes} bytes, and the limit is {MAX_TEXT_MIB} MiB"
        );
        self.inner.encode(text, false).map_err(untokenised)
    }

    fn template(&self) -> Result<&Template> {
        self.template.as_ref().map_err(Clone::clone)
    }
}

/// Tokenising a text whole takes about 140 times its size in memory.
pub(super) const MAX_TEXT_MIB: u64 = 64;

fn untokenised(cause: tokenizers::Error) -> Error {
    error!(Invalid, "cannot tokenise the text: {cause}")
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.inner.get_vocab_size(true))
    }
}

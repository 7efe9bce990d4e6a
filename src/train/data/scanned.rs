//! The result of a scan: a file of tokenised records, from which any one can be read.
//!
//! It has the records' tokens, an [`Entry`] for each record, a [`Footer`] in JSON, and that footer's length. Sequences are
//! stored uncut, so one scan serves any `seq_len`.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::format::Stamp;
use crate::hash::{random, stable_hash};
use crate::train::Sequence;

/// A token's word has these bits beside its id, which is below 2^24.
const TRAINED: u32 = 1 << 31;
const STARTS_SEQUENCE: u32 = 1 << 30;

const WORD: u64 = size_of::<u32>() as u64;
const ENTRY: u64 = size_of::<Entry>() as u64;
const MAX_FOOTER: u64 = 1 << 16;

/// What a batch needs to know of a record without reading its tokens.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    /// The index of its first word.
    start: u64,
    pub tokens: u32,
    sequences: u32,
    /// The tokens of its longest sequence.
    pub longest: u32,
    /// The least position of a trained token in any of its sequences.
    first_trained: u32,
}

impl Entry {
    /// About how many of its tokens a step works on. It is 0 exactly if the cut leaves no trained token.
    pub fn work(&self, seq_len: usize) -> usize {
        if self.first_trained as usize >= seq_len {
            return 0;
        }
        (self.tokens as usize).min((self.sequences as usize).saturating_mul(seq_len))
    }
}

/// What a scan was made from. Any difference calls for a new scan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Origin {
    pub file: Stamp,
    pub date: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Footer {
    origin: Option<Origin>,
    pub records: u64,
    pub tokens: u64,
    pub has_chats: bool,
    /// Of the records, however their file spells them.
    pub record_hash: u64,
    /// Of the tokens that were made of them.
    pub token_hash: u64,
}

pub(super) struct Scanned {
    file: File,
    pub footer: Footer,
}

impl Scanned {
    /// The file at `path`, if that is a whole scan of this origin.
    pub fn open(path: &Path, origin: &Origin) -> Option<Self> {
        let file = File::open(path).ok()?;
        let (end, mut len) = (file.metadata().ok()?.len().checked_sub(8)?, [0; 8]);
        file.read_exact_at(&mut len, end).ok()?;
        let len = Some(u64::from_ne_bytes(len)).filter(|&len| len <= MAX_FOOTER.min(end))?;
        let mut json = vec![0; len as usize];
        file.read_exact_at(&mut json, end - len).ok()?;
        let footer: Footer = serde_json::from_slice(&json).ok()?;
        let size =
            footer.tokens.checked_mul(WORD)?.checked_add(footer.records.checked_mul(ENTRY)?)?;
        (footer.origin.as_ref() == Some(origin) && size == end - len)
            .then_some(Self { file, footer })
    }

    /// Fills `entries` with those of the records from `first` on.
    pub fn read_entries(&self, first: usize, entries: &mut [Entry]) -> io::Result<()> {
        let offset = self.footer.tokens * WORD + first as u64 * ENTRY;
        self.file.read_exact_at(bytemuck::cast_slice_mut(entries), offset)
    }

    pub fn entry(&self, record: usize) -> io::Result<Entry> {
        let mut entry = [Entry::zeroed()];
        self.read_entries(record, &mut entry).map(|()| entry[0])
    }

    pub fn sequences(&self, record: usize) -> io::Result<Vec<Sequence>> {
        let Entry { start, tokens, .. } = self.entry(record)?;
        if start.saturating_add(tokens.into()) > self.footer.tokens {
            return Err(io::Error::other("its scan in the cache is damaged; remove that"));
        }
        let mut words = vec![0_u32; tokens as usize];
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut words), start * WORD)?;
        let token = |word: &u32| (word & !(TRAINED | STARTS_SEQUENCE), word & TRAINED != 0);
        let sequences = words.chunk_by(|_, next| next & STARTS_SEQUENCE == 0);
        Ok(sequences.map(|words| Sequence::new(words.iter().map(token))).collect())
    }
}

/// A record in the form in which it is stored.
pub(super) struct StoredRecord {
    words: Vec<u32>,
    entry: Entry,
    is_chat: bool,
    record_hash: u64,
}

impl StoredRecord {
    pub fn new(sequences: &[Sequence], is_chat: bool, record_hash: u64) -> Self {
        let mut words = Vec::new();
        let mut entry = Entry { first_trained: u32::MAX, ..Entry::zeroed() };
        for Sequence { tokens, trained } in sequences {
            for (position, (&token, &is_trained)) in (0..).zip(tokens.iter().zip(trained)) {
                let start = if position == 0 { STARTS_SEQUENCE } else { 0 };
                words.push(token | start | if is_trained { TRAINED } else { 0 });
                if is_trained {
                    entry.first_trained = entry.first_trained.min(position);
                }
            }
            entry.longest = entry.longest.max(tokens.len() as u32);
        }
        (entry.tokens, entry.sequences) = (words.len() as u32, sequences.len() as u32);
        Self { words, entry, is_chat, record_hash }
    }
}

pub(super) struct ScanWriter {
    tokens: BufWriter<File>,
    /// They wait in a file of their own until all tokens are written.
    entries: BufWriter<File>,
    pub footer: Footer,
}

impl ScanWriter {
    pub fn new(file: File, spare: File, origin: Origin) -> Self {
        let footer = Footer { origin: Some(origin), ..Footer::default() };
        Self { tokens: BufWriter::new(file), entries: BufWriter::new(spare), footer }
    }

    pub fn add(
        &mut self,
        StoredRecord { words, entry, is_chat, record_hash }: StoredRecord,
    ) -> io::Result<()> {
        let (footer, bytes) = (&mut self.footer, bytemuck::cast_slice(&words));
        self.entries.write_all(bytemuck::bytes_of(&Entry { start: footer.tokens, ..entry }))?;
        footer.records += 1;
        footer.tokens += words.len() as u64;
        footer.has_chats |= is_chat;
        footer.record_hash = random(footer.record_hash, record_hash);
        footer.token_hash = random(footer.token_hash, stable_hash(bytes));
        self.tokens.write_all(bytes)
    }

    /// The result is durable.
    pub fn finish(self) -> io::Result<Scanned> {
        let (mut file, mut entries) = (self.tokens.into_inner()?, self.entries.into_inner()?);
        entries.rewind()?;
        io::copy(&mut entries, &mut file)?;
        let json = serde_json::to_vec(&self.footer)?;
        file.write_all(&[&json[..], &(json.len() as u64).to_ne_bytes()].concat())?;
        file.sync_data().map(|()| Scanned { file, footer: self.footer })
    }
}

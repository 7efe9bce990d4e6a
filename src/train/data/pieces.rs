//! Tokenising a text in pieces, on all cores. Tokenising it whole would take about 140 times its size in memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use super::{Progress, format, parallel, unusable};
use crate::error::Result;
use crate::train::Tokenizer;

/// A text is tokenised in pieces of this size.
const PIECE_BYTES: u64 = 64 << 10;
/// Each piece is tokenised with this much of its neighbours, so that the tokens at its ends are those of the whole text.
const CONTEXT_BYTES: usize = 2 << 10;

/// Gives the tokens of a text file to `store`, in order. No special token is added.
pub(super) fn tokenise_text(
    path: &Path,
    tokenizer: &Tokenizer,
    progress: &mut dyn FnMut(Progress<'_>),
    mut store: impl FnMut(Vec<u32>) -> Result<()>,
) -> Result<()> {
    let (file, stamp) = format::open(path)?;
    parallel::map_in_order(
        pieces(path, file),
        |_| PIECE_BYTES as usize,
        |piece| piece.as_ref().map_err(Clone::clone)?.encode(tokenizer),
        |piece, tokens| {
            let read = piece.as_ref().map_or(0, |piece| piece.read);
            progress(Progress { path, done: Some(read as f64 / stamp.bytes as f64) });
            store(tokens?)
        },
    )
}

/// Some of a text, between parts of its neighbours.
struct Piece {
    before: String,
    own: String,
    after: String,
    /// The bytes of the file up to its end.
    read: u64,
}

impl Piece {
    fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let Self { before, own, after, .. } = self;
        tokenizer
            .encode_within(&format!("{before}{own}{after}"), before.len()..before.len() + own.len())
    }
}

/// The text as [`read_text`](crate::data::read_text) gives it. It ends after the first error.
fn pieces(path: &Path, file: File) -> impl Iterator<Item = Result<Piece>> {
    let (mut reader, mut read) = (Some(BufReader::new(file)), 0);
    let texts = std::iter::from_fn(move || {
        let text = next_text(reader.as_mut()?, &mut read).map_err(|cause| unusable(path, cause));
        reader.take_if(|_| text.is_err());
        text.map(|text| text.map(|text| (text, read))).transpose()
    });
    let (mut texts, mut last) = (texts.peekable(), String::new());
    std::iter::from_fn(move || {
        Some(texts.next()?.map(|(own, read)| {
            let next =
                texts.peek().and_then(|next| next.as_ref().ok()).map_or("", |(next, _)| next);
            let after = next[..next.floor_char_boundary(CONTEXT_BYTES)].into();
            let end =
                own[own.floor_char_boundary(own.len().saturating_sub(CONTEXT_BYTES))..].into();
            Piece { before: std::mem::replace(&mut last, end), own, after, read }
        }))
    })
}

/// The next bytes, up to the end of a character and of a line ending.
fn next_text(reader: &mut BufReader<File>, read: &mut u64) -> io::Result<Option<String>> {
    let (mut bytes, start) = (Vec::new(), *read);
    reader.take(PIECE_BYTES).read_to_end(&mut bytes)?;
    for _ in 0..3 {
        let continues = |byte: &u8| byte & 0xc0 == 0x80 || *byte == b'\n';
        let Some(byte) = reader.fill_buf()?.first().copied().filter(continues) else { break };
        bytes.push(byte);
        reader.consume(1);
    }
    *read += bytes.len() as u64;
    let text = String::from_utf8(bytes).map_err(|cause| {
        let at = start + cause.utf8_error().valid_up_to() as u64;
        io::Error::other(format!("its byte {at} is not valid UTF-8"))
    })?;
    let text = if start == 0 { text.trim_start_matches('\u{feff}') } else { &text };
    Ok((*read > start).then(|| text.replace("\r\n", "\n")))
}

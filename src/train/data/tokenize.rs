//! Making a token file of texts and records, in bounded memory.

use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{self, Path};

use super::format::{self, Format};
use super::scan::tokenise_records;
use super::token_file::{HEADER_BYTES, Width};
use super::{Progress, parallel, unusable};
use crate::error::{Error, Result, ensure, error};
use crate::train::Tokenizer;
use crate::train::records::Record;

/// A text is tokenised in pieces of this size.
const PIECE_BYTES: u64 = 64 << 10;
/// Each piece is tokenised with this much of its neighbours, so that the tokens at its ends are those of the whole text.
const CONTEXT_BYTES: usize = 2 << 10;

/// Writes the documents of `files` to a new token file in llm.c's format, and returns the number of tokens.
///
/// A document is a text file of any size, or a record that is not a chat. It gets the special tokens with which the
/// model's documents start, and its `eos_token`. The file appears whole or not at all.
pub fn write_token_file(
    path: impl AsRef<Path>,
    files: impl IntoIterator<Item = impl AsRef<Path>>,
    tokenizer: &Tokenizer,
    mut progress: impl FnMut(Progress<'_>),
) -> Result<u64> {
    let (path, files) = (path.as_ref(), Vec::from_iter(files));
    ensure!(
        path.extension().is_some_and(|extension| extension == "bin"),
        "the name of a token file ends in .bin, and {path:?} does not"
    );
    ensure!(
        path.symlink_metadata().is_err(),
        "{path:?} is there already; remove it, or choose another name"
    );
    let formats = files.iter().map(|file| Format::of(file.as_ref())).collect::<Result<Vec<_>>>()?;

    let failed = |cause: io::Error| Error::system(format_args!("write {path:?}"), cause);
    let absolute = path::absolute(path).map_err(failed)?;
    let partial = tempfile::Builder::new()
        .prefix(path.file_name().unwrap_or_default())
        .suffix(".partial")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(absolute.parent().unwrap_or(&absolute))
        .map_err(failed)?;
    let width = if tokenizer.id_limit() <= 1 << 16 { Width::U16 } else { Width::U32 };
    let (mut output, mut count) = (BufWriter::new(partial.as_file()), 0);
    output.write_all(&[0; HEADER_BYTES]).map_err(failed)?;
    let mut store = |tokens: Vec<u32>| {
        count += tokens.len() as u64;
        output.write_all(&width.encode(&tokens)).map_err(failed)
    };

    for (source, format) in files.iter().map(AsRef::as_ref).zip(formats) {
        let (file, stamp) = format::open(source)?;
        match format {
            Format::Records(format) => {
                let encode = |record: &Record| match record {
                    Record::Chat(_) => Err(error!(
                        Invalid,
                        "it is a chat, and a token file cannot mark its answers; train on the file itself"
                    )),
                    _ => Ok(tokenizer
                        .sequences(record)?
                        .into_iter()
                        .flat_map(|it| it.tokens)
                        .collect()),
                };
                tokenise_records(
                    source,
                    format.read(source, file)?,
                    encode,
                    &mut progress,
                    &mut store,
                )?;
            }
            Format::Text => {
                store(tokenizer.opening().into())?;
                parallel::map_in_order(
                    pieces(source, file),
                    |_| PIECE_BYTES as usize,
                    |piece| piece.as_ref().map_err(Clone::clone)?.encode(tokenizer),
                    |piece, tokens| {
                        let read = piece.as_ref().map_or(0, |piece| piece.read);
                        progress(Progress { path: source, done: read as f64 / stamp.bytes as f64 });
                        store(tokens?)
                    },
                )?;
                store(Vec::from_iter(tokenizer.end_token()))?;
            }
            Format::Tokens => return Err(unusable(source, "it is a token file already")),
        }
    }
    let file = output.into_inner().map_err(|cause| failed(cause.into()))?;
    file.write_all_at(&width.header(count), 0).and_then(|()| file.sync_data()).map_err(failed)?;
    partial.persist_noclobber(path).map_err(|cause| failed(cause.into()))?;
    Ok(count)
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

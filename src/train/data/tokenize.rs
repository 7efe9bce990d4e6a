//! Making a token file of texts and records, in bounded memory.

use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{self, Path};

use super::format::{self, Format};
use super::pieces::tokenise_text;
use super::scan::tokenise_records;
use super::token_file::{HEADER_BYTES, Width};
use super::{Progress, unusable};
use crate::error::{Error, Result, ensure, error};
use crate::train::Tokenizer;
use crate::train::records::Record;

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
                    format.read(source, format::open(source)?.0)?,
                    encode,
                    &mut progress,
                    &mut store,
                )?;
            }
            Format::Text => {
                store(tokenizer.opening().into())?;
                tokenise_text(source, tokenizer, &mut progress, &mut store)?;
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

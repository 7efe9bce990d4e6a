//! Which of a model's files are fetched from the hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fs, io};

use super::folder::{AUXILIARY_FILES, TEMPLATES, TOKENIZER, is_auxiliary};
use super::hub::{self, Snapshot};
use super::tokenizer;
use crate::error::{Result, error};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Fetches a model's config and its tokenizer if it has one.
pub(super) fn model(model: &Path) -> Result<Snapshot> {
    let id = model.to_str().filter(|id| hub::is_model_id(id));
    let id =
        id.ok_or_else(|| error!(BadFile, "{model:?} is neither a folder nor the id of a model"))?;
    let fetched =
        Snapshot::open(id).and_then(|snapshot| snapshot.fetch(TOKENIZER, || ()).map(|_| snapshot));
    fetched.map_err(|cause| error!(BadFile, "{id:?} is no folder, and cannot be fetched: {cause}"))
}

/// Fetches the other files that decide a text's tokens, of those that the model has.
pub(super) fn tokenizer_files(snapshot: &Snapshot) -> Result<()> {
    files(snapshot, &tokenizer::FILES)
}

/// Fetches those of some small files that the model has.
pub(super) fn files(snapshot: &Snapshot, names: &[&str]) -> Result<()> {
    let fetched = names.iter().try_for_each(|name| snapshot.fetch(name, || ()).map(drop));
    fetched.map_err(|cause| error!(BadFile, "cannot fetch the model's {cause}"))
}

/// `announce` gets the name of each file before its download.
pub(super) fn weights(snapshot: &Snapshot, announce: &dyn Fn(&str)) -> Result<()> {
    let fetch = || match !snapshot.has(INDEX) && snapshot.fetch(SINGLE, || announce(SINGLE))? {
        true => Ok(()),
        false => indexed_weights(snapshot, announce),
    };
    fetch().map_err(|cause| error!(BadFile, "cannot fetch the model's weights: {cause}"))
}

/// Whether all files of weights are here.
pub(super) fn has_weights(snapshot: &Snapshot) -> bool {
    let has_all = |names: BTreeSet<String>| names.iter().all(|name| snapshot.has(name));
    snapshot.has(SINGLE) || indexed_names(snapshot).is_ok_and(has_all)
}

fn indexed_weights(snapshot: &Snapshot, announce: &dyn Fn(&str)) -> io::Result<()> {
    if !snapshot.fetch(INDEX, || ())? {
        return Err(io::Error::other(format!("it has neither {SINGLE} nor {INDEX}")));
    }
    for name in indexed_names(snapshot)? {
        if !snapshot.fetch(&name, || announce(&name))? {
            return Err(io::Error::other(format!(
                "its index lists {name:?}, which it does not have"
            )));
        }
    }
    Ok(())
}

fn indexed_names(snapshot: &Snapshot) -> io::Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let index: Index = serde_json::from_slice(&fs::read(snapshot.folder().join(INDEX))?)
        .map_err(|cause| io::Error::other(format!("{INDEX}: {cause}")))?;
    Ok(index.weight_map.into_values().collect())
}

/// Fetches what only an export needs. An error names all that is missing, or may be.
pub(super) fn auxiliary_files(snapshot: &Snapshot) -> Result<()> {
    let listing = snapshot.list();
    let mut names = match &listing {
        Ok(all) => Vec::from_iter(all.iter().map(|name| &**name).filter(|name| is_auxiliary(name))),
        // Some mirrors serve files and no lists.
        Err(_) => Vec::from_iter(AUXILIARY_FILES.into_iter().filter(|name| !snapshot.lacks(name))),
    };
    names.retain(|name| !snapshot.has(name));

    let is_silence = |cause: &io::Error| cause.kind() == io::ErrorKind::TimedOut;
    let mut silent = listing.as_ref().is_err_and(is_silence);
    let (mut missing, mut first_cause) = (Vec::new(), None);
    for name in names {
        // A hub that has fallen silent is not waited for again.
        if !silent {
            match snapshot.fetch(name, || ()) {
                Ok(found) if found || listing.is_err() => continue,
                Ok(_) => _ = first_cause.get_or_insert(format!("the hub does not serve {name}")),
                Err(cause) => {
                    silent = is_silence(&cause);
                    first_cause.get_or_insert(cause.to_string());
                }
            }
        }
        missing.push(name);
    }
    match (&listing, first_cause) {
        (Ok(_), None) => Ok(()),
        (Ok(_), Some(cause)) => {
            Err(error!(BadFile, "the saved model will lack {} ({cause})", missing.join(", ")))
        }
        (Err(unlisted), cause) => {
            missing.push(TEMPLATES);
            let cause = cause.unwrap_or(unlisted.to_string());
            let missing = missing.join(", ");
            Err(error!(
                BadFile,
                "the saved model will lack {missing}, if the model has them ({cause})"
            ))
        }
    }
}

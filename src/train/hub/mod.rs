//! A blocking client of the Hugging Face Hub, which shares the cache of Python's `huggingface_hub`.
//!
//! A [`Snapshot`] is one commit of a model. A file that is in the cache needs no network, and a
//! download enters the cache only when it is whole.

mod cache;
mod client;
mod http;
mod settings;

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use self::cache::Cache;
use self::client::{Client, Lookup, Metadata};
use self::settings::Settings;

/// The file that every model has.
const CONFIG: &str = crate::models::DecoderConfig::FILE;

/// Whether this has the form `name` or `owner/name`.
pub fn is_model_id(id: &str) -> bool {
    id.matches('/').count() < 2 && id.split('/').all(is_name)
}

/// Whether this is safe as one part of a path and of a URL.
fn is_name(part: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(is_plain)
}

/// One commit of a model, so that all its files match even if the model is updated meanwhile.
pub struct Snapshot {
    client: Client,
    cache: Cache,
    commit: String,
}

impl Snapshot {
    /// The commit that the cache has for the main branch, or else the hub's. It has its [`CONFIG`].
    pub fn open(id: &str) -> io::Result<Self> {
        if !is_model_id(id) {
            return Err(io::Error::other(format!("{id:?} is not the id of a model")));
        }
        let settings = Settings::from_env()?;
        let (cache, client) = (Cache::new(&settings.cache, id), Client::new(settings, id));
        // Of ranks that start together, all but the first find the commit in the cache.
        let _lock = cache.lock()?;
        if let Some(commit) = cache.main().filter(|commit| cache.has(commit, CONFIG)) {
            return Ok(Self { client, cache, commit });
        }
        let Lookup::Found(file) = client.look_up("main", CONFIG).map_err(about(CONFIG))? else {
            return Err(io::Error::new(ErrorKind::NotFound, "there is no such model"));
        };
        let snapshot = Self { client, cache, commit: file.commit.clone() };
        snapshot.download(CONFIG, &file).map_err(about(CONFIG))?;
        snapshot.cache.set_main(&snapshot.commit)?;
        Ok(snapshot)
    }

    /// Where the files are that have been fetched.
    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// Whether the file is in the cache.
    pub fn has(&self, name: &str) -> bool {
        self.cache.has(&self.commit, name)
    }

    /// Whether the cache knows that the model has no such file.
    pub fn lacks(&self, name: &str) -> bool {
        self.cache.is_marked_absent(&self.commit, name)
    }

    /// Brings a file into [`folder`](Self::folder), and says whether the model has it.
    /// `announce` is called before a download starts.
    pub fn fetch(&self, name: &str, announce: impl FnOnce()) -> io::Result<bool> {
        if name.split('/').any(|part| ["", ".", ".."].contains(&part)) {
            return Err(io::Error::other(format!("{name:?} is not the name of a model's file")));
        }
        let _lock = self.cache.lock()?;
        if self.has(name) || self.lacks(name) {
            return Ok(self.has(name));
        }
        match self.client.look_up(&self.commit, name).map_err(about(name))? {
            Lookup::Found(file) => {
                announce();
                self.download(name, &file).map_err(about(name))?;
            }
            Lookup::Absent => self.cache.mark_absent(&self.commit, name),
            Lookup::NotServed => {}
        }
        Ok(self.has(name))
    }

    /// The names of all the model's files, fetched or not.
    pub fn list(&self) -> io::Result<Vec<String>> {
        if let Some(names) = self.cache.listing(&self.commit) {
            return Ok(names);
        }
        let names = self.client.list(&self.commit).map_err(about("the list of its files"))?;
        self.cache.set_listing(&self.commit, &names);
        Ok(names)
    }

    fn download(&self, name: &str, file: &Metadata) -> io::Result<()> {
        if !self.cache.has_blob(&file.etag, file.size) {
            self.cache.add_blob(&file.etag, |blob| self.client.download(name, file, blob))?;
        }
        self.cache.link(&self.commit, name, &file.etag)
    }
}

/// Says what an error is about.
fn about(subject: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{subject}: {cause}"))
}

//! The hub's protocol: asking about a model's files, and downloading them.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};

use once_cell::sync::OnceCell;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use ureq::http::{Method, StatusCode};

use super::http::{Call, Http, Response, Responses, explain, header, with_retries};
use super::settings::Settings;
use super::{about, is_name};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub struct Client {
    settings: Settings,
    id: String,
    /// It is made on first use, as a run from the cache needs none.
    http: OnceCell<Http>,
}

pub enum Lookup {
    Found(Metadata),
    /// The hub says that the commit has no such file.
    Absent,
    /// A bare 404, which a mirror also gives for a file that it has not copied.
    NotServed,
}

/// What the hub says about a file.
pub struct Metadata {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
    /// Known for large files, in hexadecimal.
    sha256: Option<String>,
}

impl Client {
    pub fn new(settings: Settings, id: &str) -> Self {
        Self { settings, id: id.into(), http: OnceCell::new() }
    }

    pub fn look_up(&self, revision: &str, name: &str) -> io::Result<Lookup> {
        let (url, timeout) = (&self.url(revision, name), self.settings.etag_timeout);
        let call = Call { method: Method::HEAD, url, timeout, offset: 0 };
        with_retries(|| {
            let responses = self.http()?.send(&call, describes_a_large_file)?;
            let last = &responses.last;
            if last.status() == StatusCode::NOT_FOUND {
                match header(last, "x-error-code") {
                    Some("EntryNotFound") => return Ok(Lookup::Absent),
                    None if header(last, "x-repo-commit").is_some() => return Ok(Lookup::Absent),
                    None => return Ok(Lookup::NotServed),
                    Some(_) => {}
                }
            }
            if !last.status().is_redirection() {
                check_status(last)?;
            }
            Metadata::of(&responses).map(Lookup::Found)
        })
    }

    pub fn list(&self, commit: &str) -> io::Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Info {
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let url = &format!("{}/api/models/{}/revision/{commit}", self.settings.endpoint, self.id);
        let json = with_retries(|| {
            self.get(url, 0)?.body_mut().read_to_vec().map_err(|cause| self.broken(cause))
        })?;
        let info: Info = serde_json::from_slice(&json)?;
        Ok(info.siblings.into_iter().map(|sibling| sibling.rfilename).collect())
    }

    /// Fills `blob`, which is empty, and checks it. A broken download goes on where it stopped.
    pub fn download(&self, name: &str, file: &Metadata, blob: &mut File) -> io::Result<()> {
        let (url, mut hash) = (self.url(&file.commit, name), Sha256::new());
        let mut buffer = vec![0; 1 << 17];
        with_retries(|| {
            let response = self.get(&url, blob.stream_position()?)?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                blob.set_len(0).and_then(|()| blob.rewind())?;
                hash.reset();
            }
            // One byte too many shows that a body is too long, even one with no end.
            let limit = file.size.map_or(u64::MAX, |size| size.saturating_add(1));
            let mut body = response.into_body().into_reader().take(limit);
            loop {
                let len = body.read(&mut buffer).map_err(|cause| self.broken(cause.into()))?;
                if len == 0 {
                    return Ok(());
                }
                blob.write_all(&buffer[..len]).map_err(about("cannot write to the cache"))?;
                hash.update(&buffer[..len]);
            }
        })?;

        let wrong = |fault| Err(io::Error::new(ErrorKind::InvalidData, fault));
        let received = blob.stream_position()?;
        if let Some(size) = file.size.filter(|&size| size != received) {
            return wrong(format!("the hub announced {size} bytes, and sent {received}"));
        }
        let found = String::from_iter(hash.finalize().iter().map(|byte| format!("{byte:02x}")));
        match &file.sha256 {
            Some(sha256) if *sha256 != found => {
                wrong(format!("the hub announced the SHA-256 {sha256}, and sent {found}"))
            }
            _ => Ok(()),
        }
    }

    fn get(&self, url: &str, offset: u64) -> io::Result<Response> {
        let call =
            Call { method: Method::GET, url, timeout: self.settings.download_timeout, offset };
        let response = self.http()?.send(&call, |_| false)?.last;
        check_status(&response).map(|()| response)
    }

    fn url(&self, revision: &str, name: &str) -> String {
        let name = utf8_percent_encode(name, ESCAPED);
        format!("{}/{}/resolve/{revision}/{name}", self.settings.endpoint, self.id)
    }

    fn http(&self) -> io::Result<&Http> {
        if self.settings.offline {
            return Err(io::Error::other("it is not in the cache, and HF_HUB_OFFLINE is set"));
        }
        self.http.get_or_try_init(|| Http::new(&self.settings))
    }

    fn broken(&self, cause: ureq::Error) -> io::Error {
        explain(cause, "the hub", self.settings.download_timeout)
    }
}

impl Metadata {
    fn of(responses: &Responses) -> io::Result<Self> {
        let unquoted = |etag: &str| etag.trim_start_matches("W/").trim_matches('"').to_owned();
        let linked_etag = responses.header("x-linked-etag").map(unquoted);
        let etag = linked_etag.clone().or_else(|| header(&responses.last, "etag").map(unquoted));
        let commit = responses.header("x-repo-commit").map(String::from);
        let size = responses.header("x-linked-size").or(header(&responses.last, "content-length"));
        // Both become names in the cache.
        let (Some(commit), Some(etag)) =
            (commit.filter(|c| is_name(c)), etag.filter(|e| is_name(e)))
        else {
            let fault =
                "the answer has no valid commit and ETag; is HF_ENDPOINT a Hugging Face hub?";
            return Err(io::Error::new(ErrorKind::InvalidData, fault));
        };
        let sha256 = linked_etag.filter(|etag| etag.len() == 64);
        Ok(Self { commit, etag, size: size.and_then(|size| size.parse().ok()), sha256 })
    }
}

/// A redirect to a large file's storage says all about that file, so the storage need not be asked.
fn describes_a_large_file(redirect: &Response) -> bool {
    let names = ["x-repo-commit", "x-linked-etag", "x-linked-size"];
    names.iter().all(|name| header(redirect, name).is_some())
}

fn check_status(response: &Response) -> io::Result<()> {
    let status = response.status();
    let (kind, advice) = match status.as_u16() {
        200 | 206 => return Ok(()),
        // The hub gives strangers the same answer for a private model as for none.
        401 | 403 => {
            (ErrorKind::PermissionDenied, ": there is no such model, or it needs HF_TOKEN")
        }
        404 if header(response, "x-error-code") == Some("RepoNotFound") => {
            (ErrorKind::NotFound, ": there is no such model")
        }
        408 | 429 | 500 | 502..=504 => (ErrorKind::ResourceBusy, "; try again later"),
        _ => (ErrorKind::Other, ""),
    };
    Err(io::Error::new(kind, format!("the hub answered {status}{advice}")))
}

//! A Hugging Face hub on loopback. It has the recorded models as `test/NAME`, for those who have the token.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fs, thread};

use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::{TempDir, tempdir};

use super::train;
use crate::common::llama::REFERENCE;

pub const COMMIT: &str = "0123456789012345678901234567890123456789";

/// What each model has besides its recorded files.
pub const EXTRAS: [(&str, &[u8]); 3] = [
    ("chat_template.jinja", b"{{ messages }}"),
    ("additional_chat_templates/tool use.jinja", b"{{ tools }}"),
    ("tokenizer.model", b"\xef\xbb\xbf\xff\r\n"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub has_token: bool,
    pub offset: Option<usize>,
}

impl Request {
    pub fn gets(&self, file: &str) -> bool {
        self.method == "GET" && self.path.ends_with(&format!("/{file}"))
    }
}

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
    pub delivery: Delivery,
}

#[derive(Clone, Copy)]
pub enum Delivery {
    Whole,
    /// Not even the headers.
    Silence,
    /// Half of the body, and then the connection closes.
    Cut,
    /// Half of the body, and then nothing.
    Stalled,
    /// In eight parts, with this pause before each.
    Slow(Duration),
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: BTreeMap::new(), body: body.into(), delivery: Delivery::Whole }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    /// As the hub sends a client on to the storage of a large file.
    pub fn redirected_to(self, location: String) -> Self {
        Self::new(302, "")
            .header("location", location)
            .header("x-repo-commit", COMMIT)
            .header("x-linked-etag", &self.headers["etag"])
            .header("x-linked-size", self.body.len())
    }
}

pub struct Hub {
    pub endpoint: String,
    pub home: TempDir,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Hub {
    pub fn start() -> Self {
        Self::with(|_, usual| usual)
    }

    /// `change` is given each request with its usual reply.
    pub fn with(change: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let log = Arc::clone(&requests);
        let serve = Arc::new(move |client: TcpStream| {
            let mut request = read_request(&client);
            if request.method == "CONNECT" {
                (&client).write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
                log.lock().unwrap().push(request);
                request = read_request(&client);
            }
            log.lock().unwrap().push(request.clone());
            send(&client, &request, change(&request, usual_reply(&request)))
        });
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let serve = Arc::clone(&serve);
                thread::spawn(move || serve(client));
            }
        });
        Self { endpoint, home: tempdir().unwrap(), requests }
    }

    pub fn train(&self, model: &str) -> Command {
        let mut command = train(model, "--steps 2");
        for (name, _) in env::vars() {
            let is_hub_s = name.starts_with("HF_") || name.starts_with("HUGGINGFACE_");
            if is_hub_s || name.to_lowercase().ends_with("_proxy") {
                command.env_remove(name);
            }
        }
        command.env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.home.path());
        command.env("HF_TOKEN", "secret");
        command
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    /// A path in the cache's folder of `test/tied`.
    pub fn cached(&self, path: impl AsRef<Path>) -> PathBuf {
        self.home.path().join("hub/models--test--tied").join(path)
    }
}

/// The reply of a sound hub to one who has the token.
pub fn contents(request: &Request) -> Reply {
    let path = request.path.replace("%20", " ");
    match Vec::from_iter(path.splitn(6, '/'))[..] {
        ["", "api", "models", "test", model, _] => {
            let siblings = files(model).into_keys().map(|name| json!({"rfilename": name}));
            Reply::new(200, json!({"siblings": Vec::from_iter(siblings)}).to_string())
        }
        ["", "test", model, "resolve", _, name] => {
            let Some(body) = files(model).remove(name) else {
                return Reply::new(404, "").header("x-error-code", "EntryNotFound");
            };
            let etag = String::from_iter(Sha256::digest(&body).iter().map(|b| format!("{b:02x}")));
            let reply = match request.offset {
                Some(offset) => Reply::new(206, &body[offset..]),
                None => Reply::new(200, body),
            };
            reply.header("etag", format!("\"{etag}\"")).header("x-repo-commit", COMMIT)
        }
        _ => Reply::new(404, ""),
    }
}

fn usual_reply(request: &Request) -> Reply {
    if request.has_token { contents(request) } else { Reply::new(401, "") }
}

fn files(model: &str) -> BTreeMap<String, Vec<u8>> {
    let Ok(folder) = fs::read_dir(format!("{REFERENCE}/{model}")) else { return BTreeMap::new() };
    let recorded = folder
        .map(Result::unwrap)
        .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()));
    recorded.chain(EXTRAS.map(|(name, body)| (name.into(), body.into()))).collect()
}

fn read_request(client: &TcpStream) -> Request {
    let lines = BufReader::new(client).lines().map_while(Result::ok);
    let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let header = |start: &str| {
        lines.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(start)?.to_owned()))
    };
    let words = Vec::from_iter(lines[0].split(' '));
    Request {
        method: words[0].into(),
        path: words[1].into(),
        has_token: header("authorization: ").is_some_and(|value| value == "bearer secret"),
        offset: header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
    }
}

fn send(mut client: &TcpStream, request: &Request, reply: Reply) -> io::Result<()> {
    let Reply { status, headers, body, delivery } = reply;
    let await_hang_up = |mut client: &TcpStream| client.read(&mut [0]).map(drop);
    if let Delivery::Silence = delivery {
        return await_hang_up(client);
    }
    let mut head = format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\n", body.len());
    head.extend(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    client.write_all(format!("{head}connection: close\r\n\r\n").as_bytes())?;
    let half = &body[..body.len() / 2];
    match delivery {
        _ if request.method == "HEAD" => Ok(()),
        Delivery::Whole | Delivery::Silence => client.write_all(&body),
        Delivery::Cut => client.write_all(half),
        Delivery::Stalled => client.write_all(half).and_then(|()| await_hang_up(client)),
        Delivery::Slow(pause) => body.chunks(body.len().div_ceil(8)).try_for_each(|part| {
            thread::sleep(pause);
            client.write_all(part)
        }),
    }
}

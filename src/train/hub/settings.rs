//! The variables that `huggingface_hub` reads, with the meanings that it gives them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Settings {
    /// The hub's URL, with no slash at the end.
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub user_agent: String,
    /// How long the hub may be silent when it is asked about a file.
    pub etag_timeout: Duration,
    /// How long it may be silent at any point of a download.
    pub download_timeout: Duration,
}

impl Settings {
    pub fn from_env() -> io::Result<Self> {
        let home = path("HF_HOME").or_else(|| {
            let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
            Some(caches?.join("huggingface"))
        });
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let cache = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| in_home("hub"))
            .ok_or_else(|| io::Error::other("this user has no home folder; set HF_HOME"))?;

        let stored_token = || fs::read_to_string(path("HF_TOKEN_PATH").or(in_home("token"))?).ok();
        let token = text("HF_TOKEN").or_else(stored_token).map(|token| token.trim().to_owned());
        let token =
            token.filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"));

        let mut user_agent = concat!("devicemesh/", env!("CARGO_PKG_VERSION")).to_owned();
        if let Some(origin) = text("HF_HUB_USER_AGENT_ORIGIN") {
            user_agent += &format!("; origin/{origin}");
        }
        let endpoint = text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache,
            token,
            offline: is_on("HF_HUB_OFFLINE"),
            user_agent,
            etag_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

/// An empty variable counts as unset.
pub fn text(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.is_empty())
}

fn is_on(variable: &str) -> bool {
    text(variable).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// `~` and `$NAME` are expanded, since no shell has seen a value from a `.env` file or a Dockerfile.
fn path(variable: &str) -> Option<PathBuf> {
    let value = env::var_os(variable).filter(|value| !value.is_empty())?;
    let Some(value) = value.to_str() else { return Some(value.into()) };
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(value, home, text).into_owned().into())
}

fn timeout(variable: &str) -> io::Result<Duration> {
    let Some(value) = text(variable) else { return Ok(DEFAULT_TIMEOUT) };
    match value.trim().parse::<u64>() {
        Ok(0) => Ok(DEFAULT_TIMEOUT),
        // The clock cannot add just any number of seconds.
        Ok(seconds) => Ok(Duration::from_secs(seconds.min(u32::MAX.into()))),
        Err(_) => {
            Err(io::Error::other(format!("{variable} is {value:?}, not a number of seconds")))
        }
    }
}

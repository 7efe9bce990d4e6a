//! Fetching a model, from a hub of our own on loopback.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use serde_json::json;
use tempfile::tempdir;

use super::mock_hub::{COMMIT, Delivery, EXTRAS, Hub, Reply, Request, contents};
use super::train;
use crate::common::Outcome;
use crate::common::command::{Ended, run, steps};
use crate::common::llama::assert_as_recorded;

const WEIGHTS: &str = "model.safetensors";

#[track_caller]
fn assert_trains(command: &mut Command) -> Ended {
    let ended = run(command);
    assert_as_recorded(&steps(&ended), "tied", 1..=2);
    ended
}

/// A hub whose reply to a download of the weights is changed.
fn with_weights(change: impl Fn(Reply) -> Reply + Send + Sync + 'static) -> Hub {
    Hub::with(move |request, usual| if request.gets(WEIGHTS) { change(usual) } else { usual })
}

#[track_caller]
fn assert_fails_and_caches_no_weights(hub: &Hub, words: &str) {
    run(&mut hub.train("test/tied")).assert_error(words);
    assert!(!hub.cached(format!("snapshots/{COMMIT}/{WEIGHTS}")).is_symlink());
    let blobs = Vec::from_iter(fs::read_dir(hub.cached("blobs")).unwrap());
    assert_eq!(blobs.len(), 2, "only the config and the tokenizer: {blobs:?}");
}

#[track_caller]
fn assert_has_extras(folder: &Path) {
    for (name, contents) in EXTRAS {
        assert_eq!(fs::read(folder.join(name)).ok().as_deref(), Some(contents), "{name}");
    }
}

/// The one warning of a run that exports, which must come before its first step.
#[track_caller]
fn warning_of(command: &mut Command) -> Option<String> {
    let out = tempdir().unwrap();
    let said = assert_trains(command.arg("--out").arg(out.path().join("out"))).stderr;
    let before = &said[..said.find("tokens/s").unwrap()];
    let warning = before.lines().find(|line| line.starts_with("warning: "));
    assert_eq!(said.matches("warning: ").count(), usize::from(warning.is_some()), "{said}");
    warning.map(String::from)
}

#[test]
fn each_file_is_fetched_once_and_then_no_network_is_needed() -> Outcome {
    let hub = Hub::start();
    for name in ["tied", "untied"] {
        let mut command = hub.train(&format!("test/{name}"));
        assert_as_recorded(&steps(&run(&mut command)), name, 1..=2);
        let asked = hub.take_requests();
        assert!((1..asked.len()).all(|at| !asked[..at].contains(&asked[at])), "{asked:?}");
        let sharded = asked.iter().any(|request| request.gets("model-00002-of-00002.safetensors"));
        assert_eq!(sharded, name == "untied");

        assert_as_recorded(&steps(&run(&mut command)), name, 1..=2);
        assert_as_recorded(&steps(&run(command.env("HF_HUB_OFFLINE", "1"))), name, 1..=2);
        assert_eq!(hub.take_requests(), []);
    }
    assert_eq!(fs::read_to_string(hub.cached("refs/main"))?, COMMIT);
    let link = fs::read_link(hub.cached(format!("snapshots/{COMMIT}/{WEIGHTS}")))?;
    assert_eq!(link.parent(), Some(Path::new("../../blobs")));
    assert!(
        hub.home
            .path()
            .join("hub/models--test--untied/.no_exist")
            .join(COMMIT)
            .join(WEIGHTS)
            .exists()
    );
    Ok(())
}

#[test]
fn the_variables_say_where_the_cache_and_the_token_are() -> Outcome {
    let (hub, home) = (Hub::start(), tempdir()?);
    let at_home = || {
        let mut command = hub.train("test/tied");
        command.env("HOME", home.path()).env("HF_HOME", "~/hf").env_remove("HF_TOKEN");
        command
    };
    let has_model = |cache: &str| home.path().join(cache).join("models--test--tied").exists();
    fs::create_dir(home.path().join("hf"))?;
    fs::write(home.path().join("hf/token"), "secret\n")?;
    run(at_home().env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")).assert_error("it needs HF_TOKEN");

    assert_trains(&mut at_home());
    assert!(has_model("hf/hub") && !Path::new("~").exists());
    assert_trains(at_home().env("HF_HUB_CACHE", "$HOME/models"));
    assert!(has_model("models"));
    let mut command = at_home();
    command.env_remove("HF_HOME").env_remove("XDG_CACHE_HOME");
    assert_trains(command.env("HF_TOKEN_PATH", "~/hf/token"));
    assert!(has_model(".cache/huggingface/hub"));
    Ok(())
}

#[test]
fn a_model_that_cannot_be_had_is_a_clear_error() {
    let hub = Hub::start();
    run(&mut hub.train("test/unknown")).assert_error(
        r#""test/unknown" is no folder, and cannot be fetched: there is no such model"#,
    );
    run(hub.train("test/tied").env_remove("HF_TOKEN")).assert_error("it needs HF_TOKEN");
    for (variable, value, words) in [
        ("HF_HUB_OFFLINE", "true", "HF_HUB_OFFLINE is set"),
        ("HF_ENDPOINT", "hub", r#"HF_ENDPOINT is "hub", not an HTTP URL"#),
        ("HF_TOKEN", "two\nlines", "is not one line"),
        ("HF_HUB_ETAG_TIMEOUT", "soon", "not a number of seconds"),
    ] {
        run(hub.train("test/tied").env(variable, value)).assert_error(words);
    }
}

#[test]
fn an_error_page_is_an_error_and_is_not_cached() {
    for (status, words) in [(403, "403 Forbidden"), (503, "503 Service"), (200, "and sent 13")] {
        let hub = with_weights(move |_| Reply::new(status, "<html></html>"));
        assert_fails_and_caches_no_weights(&hub, words);
    }
    let portal = Hub::with(|_, _| Reply::new(200, "<html></html>"));
    run(&mut portal.train("test/tied")).assert_error("is HF_ENDPOINT a Hugging Face hub?");
    assert!(!portal.cached("").exists());
}

#[test]
fn so_is_a_body_that_is_always_cut_short() {
    let hub = with_weights(|usual| Reply { delivery: Delivery::Cut, ..usual });
    assert_fails_and_caches_no_weights(&hub, "model.safetensors: the connection to the hub failed");
}

#[test]
fn so_is_a_large_file_with_another_checksum() {
    let storage = Hub::with(|request, _| Reply::new(200, vec![0; contents(request).body.len()]));
    let hub = Hub::with(move |request, usual| match request.path.ends_with(WEIGHTS) {
        true => usual.redirected_to(format!("{}{}", storage.endpoint, request.path)),
        false => usual,
    });
    assert_fails_and_caches_no_weights(&hub, "announced the SHA-256");
}

#[test]
fn names_from_the_hub_stay_inside_the_cache() {
    for name in ["etag", "x-repo-commit"] {
        let hub = Hub::with(move |_, usual| usual.header(name, "../../outside"));
        run(&mut hub.train("test/tied")).assert_error("no valid commit and ETag");
    }
}

#[test]
fn a_busy_hub_is_asked_again_and_a_broken_download_goes_on() {
    for has_ranges in [true, false] {
        let tries = AtomicUsize::new(0);
        let hub = Hub::with(move |request, usual| {
            match request.gets(WEIGHTS).then(|| tries.fetch_add(1, SeqCst)) {
                Some(0) => Reply::new(429, ""),
                Some(1) => Reply { delivery: Delivery::Cut, ..usual },
                Some(_) if !has_ranges => contents(&Request { offset: None, ..request.clone() }),
                _ => usual,
            }
        });
        assert_trains(&mut hub.train("test/tied"));
        assert!(hub.take_requests().iter().any(|request| request.offset.is_some()));
    }
}

#[test]
fn silence_ends_after_ten_seconds_and_progress_does_not() {
    let silent = Hub::with(|_, usual| Reply { delivery: Delivery::Silence, ..usual });
    let stalled = with_weights(|usual| Reply { delivery: Delivery::Stalled, ..usual });
    let delivery = Delivery::Slow(Duration::from_millis(1500));
    let slow = with_weights(move |usual| Reply { delivery, ..usual });
    thread::scope(|scope| {
        scope.spawn(|| run(&mut silent.train("test/tied")).assert_error("silent for 10 s"));
        scope.spawn(|| assert_fails_and_caches_no_weights(&stalled, "silent for 10 s"));
        assert_trains(&mut slow.train("test/tied"));
    });
    assert_eq!(silent.take_requests().len(), 1);
    assert_eq!(slow.take_requests().iter().filter(|request| request.gets(WEIGHTS)).count(), 1);

    run(silent.train("test/tied").env("HF_HUB_ETAG_TIMEOUT", "1")).assert_error("for 1 s");
    run(stalled.train("test/tied").env("HF_HUB_DOWNLOAD_TIMEOUT", "1")).assert_error("for 1 s");
}

#[test]
fn redirects_are_followed_and_only_the_hub_gets_the_token() {
    let storage = Hub::with(|request, _| Reply::new(200, contents(request).body));
    let elsewhere = storage.endpoint.clone();
    let hub = Hub::with(move |request, usual| {
        if request.path.contains("/renamed/") {
            Reply::new(307, "").header("location", request.path.replace("/renamed/", "/tied/"))
        } else if request.path.ends_with(WEIGHTS) {
            usual.redirected_to(format!("{elsewhere}{}", request.path))
        } else {
            usual
        }
    });
    assert_trains(&mut hub.train("test/renamed"));
    let asked = storage.take_requests();
    assert!(matches!(&asked[..], [only] if only.gets(WEIGHTS) && !only.has_token), "{asked:?}");

    let circle = Hub::with(|request, _| Reply::new(302, "").header("location", &request.path));
    run(&mut circle.train("test/tied")).assert_error("redirects more than 10 times");
}

#[test]
fn the_proxy_of_the_url_s_scheme_is_used() {
    let (hub, proxy) = (Hub::start(), Hub::start());
    let through = |variables: &[(&str, &str)]| {
        let home = tempdir().unwrap();
        assert_trains(hub.train("test/tied").env("HF_HOME", home.path()).envs(variables.to_vec()));
        [&hub, &proxy].map(|server| !server.take_requests().is_empty())
    };
    assert_eq!(through(&[("HTTP_PROXY", &proxy.endpoint)]), [false, true]);
    assert_eq!(through(&[("HTTPS_PROXY", &proxy.endpoint)]), [true, false]);
    assert_eq!(
        through(&[("http_proxy", &proxy.endpoint), ("no_proxy", "127.0.0.1")]),
        [true, false]
    );
}

#[test]
fn exports_and_checkpoints_have_all_the_tokenizer_s_files() -> Outcome {
    let (hub, folder) = (Hub::start(), tempdir()?);
    let [out, series, again] = ["out", "series", "again"].map(|name| folder.path().join(name));
    assert_trains(hub.train("test/tied").arg("--out").arg(&out).arg("--checkpoint").arg(&series));
    assert_has_extras(&out);
    assert_has_extras(&series.join("step-00000002"));
    run(train(&out, "--steps 1").arg("--out").arg(&again)).lines();
    assert_has_extras(&again);
    assert_eq!(warning_of(hub.train("test/tied").env("HF_HUB_OFFLINE", "1")), None);
    Ok(())
}

#[test]
fn a_run_says_before_it_starts_what_its_export_will_lack() {
    static BUSY: AtomicBool = AtomicBool::new(true);
    let hub = Hub::with(|request, usual| {
        let refuses = request.path.ends_with("/chat_template.jinja") && BUSY.load(SeqCst);
        if refuses { Reply::new(429, "") } else { usual }
    });
    let lack = "will lack chat_template.jinja (chat_template.jinja: ";
    let warning = warning_of(&mut hub.train("test/tied")).unwrap();
    assert!(warning.contains(&format!("{lack}the hub answered 429")), "{warning}");
    let warning = warning_of(hub.train("test/tied").env("HF_HUB_OFFLINE", "1")).unwrap();
    assert!(warning.contains(&format!("{lack}it is not in the cache")), "{warning}");
    BUSY.store(false, SeqCst);
    assert_eq!(warning_of(&mut hub.train("test/tied")), None);
}

#[test]
fn with_no_list_of_files_it_says_what_the_export_may_lack() -> Outcome {
    let hub = Hub::with(|request, usual| match request.path.starts_with("/api/") {
        true => Reply::new(404, ""),
        false => usual,
    });
    let warning = warning_of(&mut hub.train("test/tied")).unwrap();
    assert!(
        warning.contains("will lack additional_chat_templates/, if the model has"),
        "{warning}"
    );

    let mut offline = hub.train("test/tied");
    fs::remove_file(hub.cached(format!("snapshots/{COMMIT}/tokenizer.model")))?;
    let warning = warning_of(offline.env("HF_HUB_OFFLINE", "1")).unwrap();
    assert!(warning.contains("will lack tokenizer.model, additional_chat_templates/"), "{warning}");

    // Python's `snapshot_download` leaves a list.
    let tree = json!({"format_version": 1, "files": {"chat_template.jinja": {"size": 14}}});
    fs::create_dir(hub.cached("trees"))?;
    fs::write(hub.cached(format!("trees/{COMMIT}.json")), tree.to_string())?;
    assert_eq!(warning_of(hub.train("test/tied").env("HF_HUB_OFFLINE", "1")), None);
    Ok(())
}

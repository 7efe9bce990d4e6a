//! The client against the server, over loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use super::protocol::MAX_VALUE;
use super::{Client, Server};
use crate::ErrorKind;
use crate::net::Reach::ThisHost;

const HOST: &str = "127.0.0.1";
const LONG: Duration = Duration::from_secs(20);
const SHORT: Duration = Duration::from_millis(20);

fn store() -> (Server, Client) {
    let server = Server::bind("localhost", 0, ThisHost, None).unwrap();
    let client = join(&server);
    (server, client)
}

fn join(server: &Server) -> Client {
    Client::connect("localhost", server.address().port(), None, LONG).unwrap()
}

#[test]
fn localhost_means_loopback() {
    let (server, client) = store();
    assert!(server.address().ip().is_loopback());
    assert!(client.local_ip().is_loopback());
}

#[test]
fn a_get_waits_for_a_value_of_any_allowed_size() {
    let (server, mut writer) = store();
    let mut reader = join(&server);
    let value: Vec<u8> = (0..MAX_VALUE).map(|i| (i % 251) as u8).collect();
    let reading = thread::spawn(move || reader.get("key", LONG));
    writer.set("key", &value).unwrap();
    assert!(reading.join().unwrap().unwrap() == Some(value));
    assert_eq!(writer.set("key", &vec![0; MAX_VALUE + 1]).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn a_get_that_times_out_leaves_the_client_usable() {
    let (_server, mut client) = store();
    assert_eq!(client.get("key", SHORT), Ok(None));
    assert_eq!(client.get("key", Duration::ZERO), Ok(None));
    client.set("key", b"late").unwrap();
    assert_eq!(client.get("key", Duration::ZERO), Ok(Some(b"late".into())));
    assert_eq!(client.get("key", Duration::MAX), Ok(Some(b"late".into())));
}

#[test]
fn counters_are_shared_and_stored_as_text() {
    let (server, mut client) = store();
    assert_eq!(client.add("count", 5), Ok(5));
    assert_eq!(join(&server).add("count", -7), Ok(-2));
    assert_eq!(client.get("count", LONG), Ok(Some(b"-2".into())));
}

#[test]
fn the_first_compare_set_wins() {
    let (server, mut client) = store();
    assert_eq!(client.compare_set("key", b"", b"first").unwrap(), b"first");
    assert_eq!(client.compare_set("key", b"", b"second").unwrap(), b"first");
    assert_eq!(server.get("key").unwrap(), b"first");
    assert_eq!(client.compare_set("key", b"first", b"third").unwrap(), b"third");
}

#[test]
fn a_client_waits_for_a_late_server_up_to_its_timeout() {
    let port = Server::bind(HOST, 0, ThisHost, None).unwrap().address().port();
    assert_eq!(Client::connect(HOST, port, None, SHORT).err().unwrap().kind(), ErrorKind::Timeout);
    let early = thread::spawn(move || Client::connect(HOST, port, None, LONG)?.add("count", 1));
    thread::sleep(SHORT);
    let _server = Server::bind(HOST, port, ThisHost, None).unwrap();
    assert_eq!(early.join().unwrap(), Ok(1));
}

#[test]
fn a_dropped_server_ends_waits_and_frees_its_port() {
    let (server, mut client) = store();
    let port = server.address().port();
    let taken = Server::bind(HOST, port, ThisHost, None).err().unwrap().to_string();
    assert!(taken.contains(&format!("port {port} on {HOST} is already in use")), "{taken}");

    let waiting = thread::spawn(move || client.get("never", LONG));
    drop(server);
    assert!(waiting.join().unwrap().unwrap_err().to_string().contains("lost the store"));
    Server::bind(HOST, port, ThisHost, None).unwrap();
}

#[test]
fn strays_are_dropped_and_harm_nobody() {
    let (server, mut client) = store();
    let _silent = TcpStream::connect(server.address()).unwrap();
    let unvalidated_cancel = b"\x0c";
    let endless_key = b"\0\xce\xf7\x85\x3c\x03\xff\xff\xff\xff\xff\xff\xff\xff";
    for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], unvalidated_cancel, endless_key] {
        let mut stray = TcpStream::connect(server.address()).unwrap();
        stray.set_read_timeout(Some(LONG)).unwrap();
        stray.write_all(bytes).unwrap();
        assert_eq!(stray.read(&mut [0]).unwrap(), 0);
    }
    assert_eq!(client.add("count", 1), Ok(1));
}

#[test]
fn a_listener_that_is_no_store_is_an_error_long_before_the_timeout() {
    let silent = TcpListener::bind((HOST, 0)).unwrap();
    let port = silent.local_addr().unwrap().port();
    let error = Client::connect(HOST, port, None, Duration::MAX).err().unwrap().to_string();
    assert!(error.contains("does not answer as a store"), "{error}");
}

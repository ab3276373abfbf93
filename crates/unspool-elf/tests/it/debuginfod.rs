//! Downloads, from servers that the tests start on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use tempfile::TempDir;
use unspool_elf::{Binaries, ElfFile, Finder, Search};

use crate::finding::{assert_refused, at, id};
use crate::image::Image;
use crate::program::{Guard, build, search};

const LONG: Duration = Duration::from_secs(60);

fn client(url: &str, cache: &Path) -> Search {
    search().debuginfod(url).debuginfod_cache(cache)
}

/// A server that gives these bytes to its one visitor, and waits for it to leave.
fn serve_once(answer: Vec<u8>, hang_up: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let mut request = BufReader::new(stream.try_clone().unwrap())
            .lines()
            .map_while(Result::ok);
        request.find(String::is_empty);
        stream.write_all(&answer).ok();
        if !hang_up {
            request.for_each(drop);
        }
    });
    url
}

fn ok(length: usize, body: &[u8]) -> Vec<u8> {
    [
        format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n").as_bytes(),
        body,
    ]
    .concat()
}

#[test]
fn a_download_follows_a_404_and_is_then_cached() {
    let (cache, library) = (TempDir::new().unwrap(), Image::library(1).bytes());
    let missing = serve_once(
        b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n".to_vec(),
        true,
    );
    let search =
        client(&missing, cache.path()).debuginfod(&serve_once(ok(library.len(), &library), true));
    for _ in 0..2 {
        let file = search.find(&at("/gone").with_build_id(id(1))).unwrap();
        assert_eq!(
            file.path().unwrap(),
            cache.path().join(format!("{}/executable", id(1)))
        );
    }
}

#[test]
fn a_bad_answer_is_refused_and_leaves_nothing_behind() {
    let (library, other) = (Image::library(1).bytes(), Image::library(2).bytes());
    let endless = [b"HTTP/1.1 200 OK\r\n\r\n".as_slice(), &library, &[0; 4096]].concat();
    for (answer, reason) in [
        (b"HTTP/1.1 404 Not Found\r\n\r\n".to_vec(), "HTTP 404"),
        (b"HTTP/1.1 503 Busy\r\n\r\n".to_vec(), "HTTP 503"),
        (ok(other.len(), &other), "its build id is 0202"),
        (ok(200, &library[..200]), "cut short"),
        (ok(6, b"<html>"), "not an ELF file"),
        (ok(library.len() + 1, &library), "disconnected"),
        (ok(4097, &[]), "larger than the limit of 4096"),
        (endless, "larger than the limit of 4096"),
    ] {
        let cache = TempDir::new().unwrap();
        let search = client(&serve_once(answer, true), cache.path())
            .debuginfod_timeout(Duration::MAX)
            .debuginfod_max_time(LONG)
            .debuginfod_max_size(4096);
        assert_refused(&search, at("/gone").with_build_id(id(1)), reason);
        // There are three control files, and a miss is an empty file in the build's folder.
        let miss = fs::read(cache.path().join(format!("{}/executable", id(1))));
        assert_eq!(miss.ok(), (reason == "HTTP 404").then(Vec::new));
        let entries = fs::read_dir(&cache).unwrap().count();
        assert_eq!(entries, 3 + usize::from(reason == "HTTP 404"), "{reason}");
    }
}

#[test]
fn a_server_that_never_answers_or_stalls_is_waited_for_once() {
    for answer in [Vec::new(), ok(100, b"\x7fELF")] {
        let cache = TempDir::new().unwrap();
        let search = client(&serve_once(answer, false), cache.path());
        let search = search.debuginfod_timeout(Duration::from_millis(200));
        assert_refused(
            &search,
            at("/gone").with_build_id(id(1)),
            "no answer in 200ms",
        );
        assert_refused(&search, at("/gone").with_build_id(id(2)), "not asked");
    }
}

#[test]
fn a_download_is_limited_in_time() {
    let cache = TempDir::new().unwrap();
    let search = client(&serve_once(ok(100, b"\x7fELF"), false), cache.path());
    let search = search.debuginfod_max_time(Duration::from_millis(500));
    assert_refused(&search, at("/gone").with_build_id(id(1)), "timeout");
}

#[test]
#[ignore = "needs debuginfod"]
fn the_real_server_gives_the_binary_and_its_debug_file() {
    let split = "objcopy --only-keep-debug chain served/chain.debug; objcopy -S chain served/chain";
    let folder = build(
        "chain",
        &format!("mkdir served; cc -O2 -g -Wl,--build-id $SRC -o chain; {split}"),
    );
    let build_id = ElfFile::open(folder.path().join("chain"))
        .unwrap()
        .build_id()
        .unwrap()
        .clone();
    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let mut server = Command::new("debuginfod");
    server.args([
        "-F",
        "-c1",
        "-d",
        "index.sqlite",
        "-p",
        &address.port().to_string(),
        "served",
    ]);
    server
        .env_remove("DEBUGINFOD_URLS")
        .current_dir(&folder)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let _server = Guard(server.spawn().unwrap());

    let search = || client(&format!("http://{address}/"), &folder.path().join("cache"));
    // The server listens before it has scanned its folder.
    crate::image::write(folder.path().join("cache/cache_miss_s"), "0");
    let mut tries = (0..600).filter_map(|_| {
        thread::sleep(Duration::from_millis(50));
        TcpStream::connect(address).ok()?;
        Some(Binaries::new(search()).get(at("/gone").with_build_id(build_id.clone())))
    });
    let binary = tries.find(|binary| binary.debug_file().is_some()).unwrap();
    assert_eq!(
        binary.file().unwrap().data()[..],
        fs::read(folder.path().join("served/chain")).unwrap()
    );
    assert!(
        binary
            .debug_file()
            .unwrap()
            .symbols()
            .any(|symbol| symbol.name() == b"middle")
    );
    assert_refused(&search(), at("/gone").with_build_id(id(1)), "HTTP 404");
}

//! What the environment says of debuginfod, with servers and proxies that the tests start on loopback.

use std::fs::{self, File, FileTimes};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{env, io, thread};

use tempfile::TempDir;
use unspool_elf::{Binaries, Search};

use crate::finding::{at, id, split_id};
use crate::image::{Image, write};
use crate::program::{Guard, build};

/// The environment belongs to a whole process, so each test runs itself again as the client.
struct Client(TempDir);

impl Client {
    /// In the second process, looks for build 1 and prints how that went.
    fn new() -> Self {
        if env::var_os("IS_CLIENT").is_some() {
            let search = Search::from_env();
            let binaries = Binaries::new(search.clone());
            let binary = binaries.get(at("/gone").with_build_id(id(1)));
            let found = (binary.file().is_some(), binary.debug_file().is_some());
            let (problems, warnings) = (binaries.problems(), binaries.warnings());
            eprintln!("found {found:?} {problems:?} {warnings:?} {search:?}");
            std::process::exit(0);
        }
        Self(TempDir::new().unwrap())
    }

    fn run(&self, variables: &[(&str, &str)]) -> String {
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", "--include-ignored", "--nocapture"])
            .arg(thread::current().name().unwrap())
            .env_clear()
            .envs([("IS_CLIENT", "1"), ("PERF_CONFIG_NOSYSTEM", "1")])
            .env("HOME", self.0.path())
            .envs(variables.iter().copied())
            .output();
        String::from_utf8(output.unwrap().stderr).unwrap()
    }

    /// Runs with an empty cache.
    fn fetch(&self, urls: &str, variables: &[(&str, &str)]) -> String {
        fs::remove_dir_all(self.0.path().join(".cache")).ok();
        self.run(&[&[("DEBUGINFOD_URLS", urls)], variables].concat())
    }

    fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        write(self.0.path().join(name), contents)
            .display()
            .to_string()
    }
}

const CACHE: &str = ".cache/debuginfod_client";
const FOUND: &str = "found (true, true)";

struct Server {
    url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// `answer` is given each request's head in lower case.
    fn new(answer: impl Fn(&str, &mut TcpStream) -> io::Result<()> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let log = requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let head = head.join("\n").to_lowercase();
                log.lock().unwrap().push(head.clone());
                answer(&head, &mut stream).ok();
            }
        });
        Self { url, requests }
    }

    fn good() -> Self {
        Self::new(|_, stream| give_file(stream))
    }

    fn saying(status: impl ToString) -> Self {
        let status = status.to_string();
        Self::new(move |_, stream| say(&status, stream))
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn give_file(stream: &mut TcpStream) -> io::Result<()> {
    stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    stream.write_all(&Image::library(1).bytes())
}

fn say(status: &str, stream: &mut TcpStream) -> io::Result<()> {
    write!(stream, "HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n")
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text}");
}

#[test]
fn perfs_configuration_moves_the_cache() {
    let client = Client::new();
    Image::library(1).write(client.0.path().join("a/.build-id").join(split_id(1)));
    let text = format!("[buildid]\n\tdir = {}/a\n", client.0.path().display());
    client.file(".perfconfig", text);
    assert_has(&client.run(&[]), "found (true");
    assert_has(&client.run(&[("PERF_CONFIG", "/dev/null")]), "found (false");
}

#[test]
fn a_miss_is_remembered_for_as_long_as_the_control_file_says() {
    let (client, server) = (Client::new(), Server::saying("404 No"));
    let asks = || {
        assert_has(&client.run(&[("DEBUGINFOD_URLS", &server.url)]), "404");
        server.take().len()
    };
    assert_eq!([asks(), asks()], [1, 0]);
    client.file(&format!("{CACHE}/cache_miss_s"), "0\n");
    assert_eq!([asks(), asks()], [1, 1]);
}

#[test]
fn only_a_fault_that_may_pass_is_retried_and_none_is_remembered() {
    let client = Client::new();
    for (status, limit, asked) in [
        ("503 Busy", "", 3),
        ("503 Busy", "0", 1),
        ("401 Who", "5", 1),
    ] {
        let server = Server::saying(status);
        let variables = [
            ("DEBUGINFOD_URLS", &*server.url),
            ("DEBUGINFOD_RETRY_LIMIT", limit),
        ];
        assert_has(&client.run(&variables), &status[..3]);
        assert_eq!(server.take().len(), asked);
    }
}

#[test]
fn a_debug_file_that_fails_to_download_is_a_warning_unless_it_is_just_missing() {
    let client = Client::new();
    for (status, told) in [("401 Who", "debuginfo: HTTP 401"), ("404 No", "[] []")] {
        let server = Server::new(move |head, stream| match head.contains("/executable") {
            true => give_file(stream),
            false => say(status, stream),
        });
        assert_has(&client.fetch(&server.url, &[]), told);
    }
}

#[test]
fn passwords_and_headers_reach_the_server_alone() {
    let (client, target) = (Client::new(), Server::saying("403 No"));
    let server = Server::saying(format!("302 There\r\nLocation: {}/x", target.url));
    let headers = client.file("headers", "X-Token: secret\r\n \r\n");
    let variables = [
        ("DEBUGINFOD_HEADERS_FILE", &*headers),
        ("DEBUGINFOD_MAXSIZE", "4096"),
        ("DEBUGINFOD_VERBOSE", "1"),
    ];
    let said = client.fetch(&server.url.replace("//", "//me:secret%21@"), &variables);
    assert_has(&said, "debuginfod: asking http://127.0.0.1");
    assert!(said.contains("403") && !said.contains("secret"), "{said}");
    let head = &server.take()[0];
    // `me:secret!`
    assert_has(
        head,
        &"authorization: Basic bWU6c2VjcmV0IQ==".to_lowercase(),
    );
    assert_has(head, "x-token: secret");
    assert_has(head, "x-debuginfod-maxsize: 4096");
    assert!(!target.take()[0].contains("authorization"));
}

#[test]
fn each_scheme_has_its_own_proxy() {
    let (client, server, proxy) = (Client::new(), Server::good(), Server::good());
    for (variable, no_proxy, is_used) in [
        ("https_proxy", "", false),
        ("HTTP_PROXY", "", false),
        ("http_proxy", "", true),
        ("ALL_PROXY", "a.test", true),
        ("http_proxy", "a.test, 127.0.0.0/8", false),
    ] {
        let variables = [(variable, &*proxy.url), ("no_proxy", no_proxy)];
        assert_has(&client.fetch(&server.url, &variables), FOUND);
        let whole_url = format!("get {}/buildid/", server.url);
        let forwarded = proxy.take().iter().any(|head| head.starts_with(&whole_url));
        assert_eq!(
            (forwarded, server.take().is_empty()),
            (is_used, is_used),
            "{variable}"
        );
    }
}

#[test]
fn a_server_that_trickles_is_given_up() {
    let client = Client::new();
    let server = Server::new(|_, stream| {
        give_file(stream)?;
        loop {
            thread::sleep(Duration::from_millis(100));
            stream.write_all(&[0])?;
        }
    });
    assert_has(
        &client.fetch(&server.url, &[("DEBUGINFOD_TIMEOUT", "1")]),
        "less than 100 KiB",
    );
}

#[test]
fn urls_may_name_folders_and_signatures_are_not_pretended() {
    let (client, server) = (Client::new(), Server::good());
    client.file(
        &format!("served/buildid/{}/executable", id(1)),
        Image::library(1).bytes(),
    );
    let folder = format!("file://{}/served", client.0.path().display());
    let said = client.fetch(&folder, &[("DEBUGINFOD_PROGRESS", "1")]);
    assert_has(&said, "found (true");
    assert_has(&said, "Downloading from file://");
    assert_has(
        &client.fetch(&format!("ima:enforcing {}", server.url), &[]),
        "cannot verify",
    );
    assert!(server.take().is_empty());
}

#[test]
fn the_cache_is_the_old_folder_if_that_exists_and_is_not_needed() {
    let (client, server) = (Client::new(), Server::good());
    let old = client.0.path().join(".debuginfod_client_cache");
    fs::create_dir(&old).unwrap();
    assert_has(&client.fetch(&server.url, &[]), FOUND);
    assert!(old.join(format!("{}/executable", id(1))).exists());
    let unwritable = client.file("a-file", "");
    assert_has(
        &client.fetch(&server.url, &[("DEBUGINFOD_CACHE_PATH", &unwritable)]),
        FOUND,
    );
}

#[test]
fn cleaning_removes_the_downloads_that_have_gone_unused_and_nothing_else() {
    let (client, server) = (Client::new(), Server::good());
    let files = [
        ("aa/debuginfo", 8),
        ("bb/debuginfo", 6),
        ("cc/notes", 8),
        ("mine/debuginfo", 8),
    ];
    let paths = files.map(|(name, days)| {
        let path = client.file(&format!("{CACHE}/{name}"), "x");
        let then = SystemTime::now() - Duration::from_secs(days * 24 * 60 * 60);
        File::open(&path)
            .unwrap()
            .set_times(FileTimes::new().set_accessed(then))
            .unwrap();
        path
    });
    let left = || {
        assert_has(&client.run(&[("DEBUGINFOD_URLS", &server.url)]), FOUND);
        paths.each_ref().map(|path| fs::exists(path).unwrap())
    };
    assert_eq!(left(), [true; 4]);
    client.file(&format!("{CACHE}/cache_clean_interval_s"), "0");
    assert_eq!(left(), [false, true, true, true]);
}

#[test]
#[ignore = "needs openssl"]
fn https_trusts_the_systems_authorities_and_passes_through_a_tunnel() {
    let client = Client::new();
    let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let folder = build(
        "chain",
        &format!(
            "{request} -subj /CN=authority -keyout ca.key -out ca.pem
             {request} -subj /CN=other -keyout other.key -out other.pem
             {request} -subj /CN=server -keyout key.pem -out server.pem -CA ca.pem -CAkey ca.key \
                 -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        ),
    );
    Image::library(1).write(folder.path().join(format!("buildid/{}/executable", id(1))));
    let mut server = Command::new("openssl");
    server.args("s_server -WWW -accept 127.0.0.1:0 -cert server.pem -key key.pem".split(' '));
    server
        .current_dir(&folder)
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut server = Guard(server.spawn().unwrap());
    let mut lines = BufReader::new(server.0.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let address = lines
        .find_map(|line| Some(line.strip_prefix("ACCEPT ")?.to_owned()))
        .unwrap();
    let url = format!("https://{address}");
    let [ours, other] =
        ["ca.pem", "other.pem"].map(|name| folder.path().join(name).display().to_string());

    assert_has(
        &client.fetch(&url, &[("SSL_CERT_FILE", &ours)]),
        "found (true",
    );
    assert_has(
        &client.fetch(&url, &[("SSL_CERT_FILE", &other)]),
        "certificate",
    );

    let proxy = Server::new(move |_, near| {
        let mut far = TcpStream::connect(&address)?;
        near.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let mut back = (far.try_clone()?, near.try_clone()?);
        thread::spawn(move || io::copy(&mut back.0, &mut back.1));
        io::copy(near, &mut far)?;
        far.shutdown(std::net::Shutdown::Both)
    });
    let variables = [("SSL_CERT_FILE", &*ours), ("https_proxy", &proxy.url)];
    assert_has(&client.fetch(&url, &variables), "found (true");
    assert!(proxy.take()[0].starts_with("connect 127.0.0.1:"));
}

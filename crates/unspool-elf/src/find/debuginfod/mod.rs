//! Downloads by build id, as debuginfod-client-config(7) describes them.
//!
//! The `debuginfod` crate cannot fetch executables, and follows few of that page's settings.

mod cache;
mod http;
mod proxy;
mod settings;
mod url;

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cache::Cache;
use settings::Settings;
use url::Url;

use super::Attempt;
use crate::files::open::open_regular;
use crate::files::open::{Access, host_path};
use crate::{BuildId, ElfFile};

/// A server that gives less than this in the time of the timeout is given up.
const MIN_PROGRESS: u64 = 100 << 10;
const BETWEEN_PROGRESS_LINES: Duration = Duration::from_secs(1);

/// Says why a file does not serve.
type Check<'a> = &'a dyn Fn(&ElfFile) -> Result<(), String>;

#[derive(Clone, Debug, Default)]
pub(super) struct Debuginfod {
    servers: Vec<Arc<Server>>,
    settings: Settings,
}

#[derive(Debug)]
struct Server {
    url: Url,
    /// Why it is left alone. One that could not be reached is, so that the wait is paid once.
    failure: OnceLock<String>,
}

/// Why no server gave a file.
pub(super) struct Failure {
    pub attempts: Vec<Attempt>,
    /// Whether each of them simply does not have it.
    pub is_miss: bool,
}

/// Why one request failed, by what is to be done about it.
#[derive(Debug)]
enum Fault {
    Miss,
    /// The same would happen again.
    Refused(String),
    /// It may pass.
    Passing(String),
    /// It may pass, and if it does not, the server is of no use for any file.
    Unreachable(String),
    Silent(Duration),
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Miss => f.write_str("not found (HTTP 404)"),
            Self::Refused(why) | Self::Passing(why) | Self::Unreachable(why) => f.write_str(why),
            Self::Silent(time) => write!(f, "no answer in {time:?}, or less than 100 KiB"),
        }
    }
}

impl Debuginfod {
    pub fn from_env() -> Self {
        let mut client = Self {
            servers: Vec::new(),
            settings: Settings::from_env(),
        };
        let mut needs_signatures = false;
        let urls = std::env::var("DEBUGINFOD_URLS").unwrap_or_default();
        for word in urls.split_whitespace() {
            // A policy holds for the servers after it.
            if let Some(policy) = word.strip_prefix("ima:") {
                needs_signatures = policy == "enforcing";
                continue;
            }
            let refusal = "ima:enforcing asks for signatures, which unspool cannot verify";
            client.add(word, needs_signatures.then_some(refusal));
        }
        client
    }

    fn add(&mut self, url: &str, refusal: Option<&str>) {
        let url = url.trim_end_matches('/');
        let url = Url::new(url.strip_suffix("/buildid").unwrap_or(url));
        if self.servers.iter().all(|server| server.url != url) {
            let failure = refusal.map_or_else(OnceLock::new, |why| why.to_owned().into());
            self.servers.push(Arc::new(Server { url, failure }));
        }
    }

    /// The `executable` or the `debuginfo` of a build, from the cache or else from a server.
    pub fn fetch(
        &self,
        id: &BuildId,
        kind: &str,
        access: Access,
        check: Check<'_>,
    ) -> Result<ElfFile, Failure> {
        let mut failure = Failure {
            attempts: Vec::new(),
            is_miss: true,
        };
        if self.servers.is_empty() {
            return Err(failure);
        }
        let id = id.unpadded();
        let check = |file: &ElfFile| file.check_whole().and_then(|()| check(file));
        let cache = self.settings.cache.as_deref().map(Cache::open);
        let entry = cache.map(|cache| cache.entry(&id, kind));
        if let Some(entry) = &entry {
            if let Some(file) = entry.load(access).filter(|file| check(file).is_ok()) {
                self.log(format_args!("found {entry}"));
                return Ok(file);
            }
            if entry.is_recent_miss() {
                const WHY: &str = "not found a short while ago (HTTP 404), so not asked again";
                self.log(format_args!("{entry}: {WHY}"));
                failure.attempts.push(Attempt::new(entry, WHY));
                return Err(failure);
            }
        }
        for server in &self.servers {
            let url = server.url.with_suffix(&format!("/buildid/{id}/{kind}"));
            let got = self.ask(server, &url, cache).and_then(|mut download| {
                let file = ElfFile::of_open(&download, Some(url.as_str().as_ref()), access);
                let file = file.map_err(|cause| Fault::Refused(cause.to_string()))?;
                check(&file).map_err(Fault::Refused)?;
                let Some(entry) = &entry else { return Ok(file) };
                let kept = entry.store(&mut download).map_err(|error| {
                    file.warn(format_args!("cannot keep it as {entry}: {error}"));
                });
                Ok(kept.ok().and_then(|()| entry.load(access)).unwrap_or(file))
            });
            match got {
                Ok(file) => return Ok(file),
                Err(fault) => {
                    failure.is_miss &= matches!(fault, Fault::Miss);
                    failure.attempts.push(Attempt::new(&url, fault));
                }
            }
        }
        if let Some(entry) = entry.filter(|_| failure.is_miss) {
            entry.store_miss();
        }
        Err(failure)
    }

    /// Downloads into a file that has no name, and tries again after a fault that may pass.
    fn ask(&self, server: &Server, url: &Url, cache: Option<Cache<'_>>) -> Result<File, Fault> {
        if let Some(failure) = server.failure.get() {
            return Err(Fault::Refused(format!("not asked: {failure}")));
        }
        let (mut first, mut retries) = (None, 0..self.settings.retries);
        loop {
            self.log(format_args!("asking {url}"));
            let fault = match self.download(url, cache) {
                Ok(file) => return Ok(file),
                Err(fault) => fault,
            };
            self.log(format_args!("{url}: {fault}"));
            let may_pass = matches!(fault, Fault::Passing(_) | Fault::Unreachable(_));
            if may_pass && retries.next().is_some() {
                first.get_or_insert(fault);
                continue;
            }
            if matches!(fault, Fault::Unreachable(_) | Fault::Silent(_)) {
                let why = || format!("the server failed before ({fault})");
                server.failure.get_or_init(why);
            }
            // What went wrong at first says more than what came of it.
            return Err(first.filter(|_| may_pass).unwrap_or(fault));
        }
    }

    fn download(&self, url: &Url, cache: Option<Cache<'_>>) -> Result<File, Fault> {
        let settings = &self.settings;
        let mut window = (Instant::now(), 0);
        let (mut body, length) = open(url, settings)?;
        let too_large = |size: u64| {
            let limit = settings.max_size.filter(|&limit| size > limit);
            limit.map_or(Ok(()), |limit| {
                let why = format!("it is larger than the limit of {limit} bytes");
                Err(Fault::Refused(why))
            })
        };
        too_large(length.unwrap_or(0))?;
        let unwritten = |error| Fault::Refused(format!("cannot write a temporary file: {error}"));
        let file = cache.and_then(Cache::temporary_file);
        let mut file = file
            .map_or_else(tempfile::tempfile, Ok)
            .map_err(unwritten)?;
        let (mut buffer, mut size, mut last_line) = (vec![0; 64 << 10], 0, Instant::now());
        loop {
            let count = match body.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map_err(|error| http::fault_of_body(error, settings))?,
            };
            size += count as u64;
            too_large(size)?;
            file.write_all(&buffer[..count]).map_err(unwritten)?;
            if settings.shows_progress
                && (count == 0 || last_line.elapsed() >= BETWEEN_PROGRESS_LINES)
            {
                last_line = Instant::now();
                let whole = length.map_or("?".to_owned(), |length| length.to_string());
                writeln!(io::stderr(), "Downloading from {url} {size}/{whole}").ok();
            }
            if count == 0 {
                self.log(format_args!("got {size} bytes from {url}"));
                return io::Seek::rewind(&mut file)
                    .map(|()| file)
                    .map_err(unwritten);
            }
            if size - window.1 >= MIN_PROGRESS {
                window = (Instant::now(), size);
            } else if let Some(timeout) = settings.timeout
                && window.0.elapsed() > timeout
                && Some(size) != length
            {
                return Err(Fault::Silent(timeout));
            }
        }
    }

    fn log(&self, line: impl Display) {
        if self.settings.is_verbose {
            writeln!(io::stderr(), "debuginfod: {line}").ok();
        }
    }
}

/// What lies at a URL, and its length if that is known.
fn open(url: &Url, settings: &Settings) -> Result<(Box<dyn Read>, Option<u64>), Fault> {
    let Some(path) = url.as_str().strip_prefix("file://") else {
        let body = http::get(url, settings)?;
        let length = body.content_length();
        return Ok((Box::new(body.into_reader()), length));
    };
    let path: Vec<u8> = percent_encoding::percent_decode_str(path).collect();
    match open_regular(host_path(&path)) {
        Ok(file) => Ok((Box::new(file), None)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Fault::Miss),
        Err(error) => Err(Fault::Refused(error.to_string())),
    }
}

//! Downloads by build id, as `debuginfod(8)` describes them.
//!
//! The `debuginfod` crate cannot fetch executables, and has no limit on size.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use ureq::tls::TlsConfig;

use super::{Attempt, Search};
use crate::open::Access;
use crate::{BuildId, ElfFile};

/// How long a server may take to begin its answer. It may have to unpack a package first.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long one download may take.
const DEFAULT_MAX_TIME: Duration = Duration::from_secs(30 * 60);
/// The size of one download. A browser's debug file reaches 5 GiB.
const DEFAULT_MAX_SIZE: u64 = 8 << 30;

/// A longer time, added to the present one, could overflow.
const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);

/// Says why a file does not serve.
type Check<'a> = &'a dyn Fn(&ElfFile) -> Result<(), String>;

#[derive(Clone, Debug)]
pub(super) struct Debuginfod {
    servers: Vec<Arc<Server>>,
    cache: Option<PathBuf>,
    timeout: Duration,
    max_time: Duration,
    max_size: u64,
}

#[derive(Debug)]
struct Server {
    url: String,
    /// Why it could not be reached. It is then left alone, so that the wait is paid once.
    failure: OnceLock<String>,
}

impl Search {
    /// Adds a debuginfod server, to be asked for what this machine lacks.
    pub fn debuginfod(mut self, url: &str) -> Self {
        self.debuginfod.add(url);
        self
    }

    /// Keeps downloads in this folder, in place of the one that elfutils and gdb use.
    pub fn debuginfod_cache(mut self, folder: impl Into<PathBuf>) -> Self {
        self.debuginfod.cache = Some(folder.into());
        self
    }

    /// Sets how long a server may stay silent before it is given up. The default is 20 seconds.
    pub fn debuginfod_timeout(mut self, timeout: Duration) -> Self {
        self.debuginfod.timeout = timeout.min(FOR_EVER);
        self
    }

    /// Sets how long one download may take. The default is 30 minutes.
    pub fn debuginfod_max_time(mut self, time: Duration) -> Self {
        self.debuginfod.max_time = time.min(FOR_EVER);
        self
    }

    /// Sets the size of one download. The default is 8 GiB.
    pub fn debuginfod_max_size(mut self, bytes: u64) -> Self {
        self.debuginfod.max_size = bytes;
        self
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

impl Default for Debuginfod {
    fn default() -> Self {
        let caches =
            variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        Self {
            servers: Vec::new(),
            cache: caches.map(|caches| caches.join("debuginfod_client")),
            timeout: DEFAULT_TIMEOUT,
            max_time: DEFAULT_MAX_TIME,
            max_size: DEFAULT_MAX_SIZE,
        }
    }
}

impl Debuginfod {
    pub fn from_env() -> Self {
        let number = |name| {
            std::env::var(name)
                .ok()?
                .trim()
                .parse()
                .ok()
                .filter(|&value: &u64| value > 0)
        };
        let seconds = |name| number(name).map(|seconds| Duration::from_secs(seconds).min(FOR_EVER));
        let mut client = Self {
            servers: Vec::new(),
            cache: variable("DEBUGINFOD_CACHE_PATH").or(Self::default().cache),
            timeout: seconds("DEBUGINFOD_TIMEOUT").unwrap_or(DEFAULT_TIMEOUT),
            max_time: seconds("DEBUGINFOD_MAXTIME").unwrap_or(DEFAULT_MAX_TIME),
            max_size: number("DEBUGINFOD_MAXSIZE").unwrap_or(DEFAULT_MAX_SIZE),
        };
        let urls = std::env::var("DEBUGINFOD_URLS").unwrap_or_default();
        // The list may also hold words such as `ima:enforcing`, which are no servers.
        urls.split_whitespace()
            .filter(|word| !word.starts_with("ima:"))
            .for_each(|url| client.add(url));
        client
    }

    fn add(&mut self, url: &str) {
        let scheme = if url.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}", url.trim_end_matches('/'));
        self.servers.push(Arc::new(Server {
            url,
            failure: OnceLock::new(),
        }));
    }

    /// The `executable` or the `debuginfo` of a build, from the cache or else from a server.
    pub fn fetch(
        &self,
        id: &BuildId,
        kind: &str,
        access: Access,
        check: Check<'_>,
        attempts: &mut Vec<Attempt>,
    ) -> Option<ElfFile> {
        self.servers.first()?;
        let Some(cache) = &self.cache else {
            attempts.push(Attempt::new(
                "debuginfod",
                "there is no folder for downloads: set DEBUGINFOD_CACHE_PATH",
            ));
            return None;
        };
        let id = id.unpadded();
        let path = cache.join(id.to_string()).join(kind);
        let cached = || {
            ElfFile::load(&path, access)
                .ok()
                .filter(|file| check(file).is_ok())
        };
        cached().or_else(|| {
            self.servers.iter().find_map(|server| {
                let url = format!("{}/buildid/{id}/{kind}", server.url);
                let saved = self
                    .request(server, &url)
                    .and_then(|body| self.save(body, cache, &path, check));
                saved
                    .map_err(|error| attempts.push(Attempt::new(&url, error)))
                    .ok()?;
                cached()
            })
        })
    }

    fn request<'a>(&self, server: &'a Server, url: &str) -> io::Result<Body<'a>> {
        if let Some(failure) = server.failure.get() {
            return Err(io::Error::other(format!(
                "not asked, as the server failed before ({failure})"
            )));
        }
        #[allow(deprecated)] // For lack of post-quantum ciphers, which public files do not need.
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("unspool/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(self.timeout))
            .timeout_connect(Some(self.timeout))
            .timeout_recv_response(Some(self.timeout))
            .timeout_global(Some(self.max_time));
        match config.build().new_agent().get(url).call() {
            Ok(response) if response.body().content_length() > Some(self.max_size) => {
                Err(self.too_large())
            }
            Ok(response) => Ok(Body::new(
                response.into_body().into_reader(),
                server,
                self.timeout,
            )),
            Err(ureq::Error::StatusCode(404)) => Err(io::Error::other("not found (HTTP 404)")),
            Err(ureq::Error::StatusCode(status)) => Err(io::Error::other(format!("HTTP {status}"))),
            Err(ureq::Error::Timeout(_)) => Err(server.fail(silence(self.timeout))),
            Err(error) => Err(server.fail(error.to_string())),
        }
    }

    /// Only a whole file of the right build gets its final name.
    fn save(&self, body: Body<'_>, cache: &Path, path: &Path, check: Check<'_>) -> io::Result<()> {
        let in_cache =
            |error| io::Error::other(format!("cannot write to {}: {error}", cache.display()));
        let temporary =
            fs::create_dir_all(cache).and_then(|()| tempfile::NamedTempFile::new_in(cache));
        let mut temporary = temporary.map_err(in_cache)?;
        if io::copy(
            &mut body.take(self.max_size.saturating_add(1)),
            &mut temporary,
        )? > self.max_size
        {
            return Err(self.too_large());
        }
        let file = ElfFile::open(temporary.path()).map_err(|error| error.cause.to_string());
        file.and_then(|file| check(&file))
            .map_err(io::Error::other)?;
        fs::create_dir_all(path.parent().unwrap_or(cache)).map_err(in_cache)?;
        temporary
            .persist(path)
            .map(drop)
            .map_err(|error| in_cache(error.error))
    }

    fn too_large(&self) -> io::Error {
        io::Error::other(format!(
            "it is larger than the limit of {} bytes",
            self.max_size
        ))
    }
}

impl Server {
    fn fail(&self, why: String) -> io::Error {
        io::Error::other(self.failure.get_or_init(|| why).clone())
    }
}

fn silence(timeout: Duration) -> String {
    format!("no answer in {timeout:?}")
}

/// A response that fails when the server stalls. ureq can only limit the time of the whole body,
/// which must be long, so a thread does the reading, and ends at that limit at the latest.
struct Body<'a> {
    chunks: mpsc::Receiver<io::Result<Vec<u8>>>,
    current: io::Cursor<Vec<u8>>,
    server: &'a Server,
    timeout: Duration,
}

impl<'a> Body<'a> {
    fn new(
        mut response: impl Read + Send + 'static,
        server: &'a Server,
        timeout: Duration,
    ) -> Self {
        let (sender, chunks) = mpsc::sync_channel(4);
        std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            loop {
                let chunk = response
                    .read(&mut buffer)
                    .map(|length| buffer[..length].to_vec());
                let more = chunk.as_ref().is_ok_and(|chunk| !chunk.is_empty());
                if sender.send(chunk).is_err() || !more {
                    break;
                }
            }
        });
        Self {
            chunks,
            current: io::Cursor::default(),
            server,
            timeout,
        }
    }
}

impl Read for Body<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = match self.chunks.recv_timeout(self.timeout) {
                Ok(chunk) => io::Cursor::new(chunk?),
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    return Err(self.server.fail(silence(self.timeout)));
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(0),
            };
        }
        self.current.read(buffer)
    }
}

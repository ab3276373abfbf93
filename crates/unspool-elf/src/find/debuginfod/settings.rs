//! The settings of downloads, from the environment or from the methods of [`Search`].

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt, io};

use super::proxy::Proxies;
use crate::Search;
use crate::files::open::open_regular;

/// How long a server may take to begin its answer. It may have to unpack a package first.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(90);
const DEFAULT_RETRIES: u64 = 2;
/// A longer time, added to the present one, could overflow.
const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);

/// `None` is no limit.
#[derive(Clone)]
pub(super) struct Settings {
    pub cache: Option<PathBuf>,
    pub timeout: Option<Duration>,
    pub max_time: Option<Duration>,
    pub max_size: Option<u64>,
    pub retries: u64,
    /// The text of the file of headers, or why it cannot be read.
    pub headers: Result<String, String>,
    pub proxies: Proxies,
    pub shows_progress: bool,
    pub is_verbose: bool,
}

impl Search {
    /// Adds a debuginfod server, to be asked for what this machine lacks.
    pub fn debuginfod(mut self, url: &str) -> Self {
        self.debuginfod.add(url, None);
        self
    }

    /// Keeps downloads in this directory, in place of the one that elfutils and gdb use.
    pub fn debuginfod_cache(mut self, folder: impl Into<PathBuf>) -> Self {
        self.debuginfod.settings.cache = Some(folder.into());
        self
    }

    /// Sets how long a server may take to give 100 KiB before it is given up. The default is 90
    /// seconds.
    pub fn debuginfod_timeout(mut self, timeout: Duration) -> Self {
        self.debuginfod.settings.timeout = Some(timeout.min(FOR_EVER));
        self
    }

    /// Sets how long one download may take. By default there is no limit.
    pub fn debuginfod_max_time(mut self, time: Duration) -> Self {
        self.debuginfod.settings.max_time = Some(time.min(FOR_EVER));
        self
    }

    /// Sets the size of one download. By default there is no limit.
    pub fn debuginfod_max_size(mut self, bytes: u64) -> Self {
        self.debuginfod.settings.max_size = Some(bytes);
        self
    }
}

fn path_in(variable: &str) -> Option<PathBuf> {
    let value = env::var_os(variable).filter(|value| !value.is_empty());
    value.map(PathBuf::from)
}

impl Default for Settings {
    fn default() -> Self {
        let home = env::home_dir();
        let old = home
            .as_ref()
            .map(|home| home.join(".debuginfod_client_cache"));
        let caches = path_in("XDG_CACHE_HOME").or(home.map(|home| home.join(".cache")));
        Self {
            cache: old
                .filter(|old| old.is_dir())
                .or(caches.map(|caches| caches.join("debuginfod_client"))),
            timeout: Some(DEFAULT_TIMEOUT),
            max_time: None,
            max_size: None,
            retries: DEFAULT_RETRIES,
            headers: Ok(String::new()),
            proxies: Proxies::from_env(),
            shows_progress: false,
            is_verbose: false,
        }
    }
}

impl Settings {
    pub fn from_env() -> Self {
        let number = |name| {
            let value: i64 = env::var(name).ok()?.trim().parse().ok()?;
            Some(value.max(0).cast_unsigned())
        };
        let limit = |value: u64| (value > 0).then_some(value);
        let seconds = |value| limit(value).map(|value| Duration::from_secs(value).min(FOR_EVER));
        let read = |path: PathBuf| {
            let text = open_regular(&path).and_then(io::read_to_string);
            text.map_err(|error| format!("cannot read {}: {error}", path.display()))
        };
        let default = Self::default();
        Self {
            cache: path_in("DEBUGINFOD_CACHE_PATH").or(default.cache),
            timeout: number("DEBUGINFOD_TIMEOUT").map_or(default.timeout, seconds),
            max_time: number("DEBUGINFOD_MAXTIME").and_then(seconds),
            max_size: number("DEBUGINFOD_MAXSIZE").and_then(limit),
            retries: number("DEBUGINFOD_RETRY_LIMIT").unwrap_or(default.retries),
            headers: path_in("DEBUGINFOD_HEADERS_FILE").map_or(default.headers, read),
            proxies: default.proxies,
            shows_progress: env::var_os("DEBUGINFOD_PROGRESS").is_some(),
            is_verbose: env::var_os("DEBUGINFOD_VERBOSE").is_some(),
        }
    }
}

/// Headers hold tokens, so they are not shown.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("cache", &self.cache)
            .finish_non_exhaustive()
    }
}

//! Choosing the symbols that fit a recorded kernel.

use std::path::{Path, PathBuf};

use unspool_elf::{Attempt, BuildId, Search};

use crate::Kallsyms;

const RUNNING: &str = "/proc/kallsyms";

/// Finds the symbols of a recorded kernel, from what the recording tells of it.
#[derive(Clone, Debug, Default)]
pub struct KernelSearch {
    path: Option<PathBuf>,
    build_id: Option<BuildId>,
    release: Option<String>,
    reference: Option<(String, u64)>,
}

impl KernelSearch {
    /// A search that knows nothing of the kernel yet, and so would find nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// A copy of `/proc/kallsyms` that is known to be this kernel's, as in perf's `kcore_dir`.
    #[must_use]
    pub fn with_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.path = Some(path.into());
        self
    }

    /// The kernel's build id.
    #[must_use]
    pub fn with_build_id(mut self, id: BuildId) -> Self {
        self.build_id = Some(id);
        self
    }

    /// The kernel's `uname -r`.
    #[must_use]
    pub fn with_release(mut self, release: impl Into<String>) -> Self {
        self.release = Some(release.into());
        self
    }

    /// A symbol, such as `_text`, and its address in the recorded boot.
    #[must_use]
    pub fn with_reference_symbol(mut self, name: impl Into<String>, address: u64) -> Self {
        self.reference = Some((name.into(), address));
        self
    }

    /// Tries the given path, the build-id cache of `search` and the running kernel. Symbols from
    /// the recorded boot come first. Those from another boot are taken only with the same build id.
    /// A saved copy is mapped, unless `search` [copies files](Search::copy_files).
    ///
    /// # Errors
    ///
    /// Each place that was tried, and why it was refused.
    pub fn find(&self, search: &Search) -> Result<Kallsyms, Vec<Attempt>> {
        let mut attempts = Vec::new();
        if let Some(symbols) = self
            .path
            .as_ref()
            .and_then(|path| self.read(path, search, &mut attempts))
        {
            return Ok(symbols);
        }
        if self.reference.is_none() {
            attempts.push(Attempt::new(
                "the recording",
                "it does not say where the kernel lay (see kernel.kptr_restrict)",
            ));
            return Err(attempts);
        }
        let running_id = unspool_elf::kernel_build_id();
        let differs = self.differs_from_running(running_id.as_ref());
        // The kernel takes 40 ms to print its symbols, so the cache serves the running one too.
        let id = self
            .build_id
            .as_ref()
            .or(running_id.as_ref().filter(|_| differs.is_none()));
        let cached = id.and_then(|id| search.cached(id, "kallsyms"));
        if cached.is_none() {
            let reason = if id.is_some() {
                "not found"
            } else {
                "no build id was recorded"
            };
            attempts.push(Attempt::new("the build-id cache", reason));
        }
        let mut other_boot = None;
        for path in cached
            .as_deref()
            .into_iter()
            .chain(differs.is_none().then_some(Path::new(RUNNING)))
        {
            match self.read(path, search, &mut attempts) {
                Some(symbols) if !symbols.is_moved() => return Ok(symbols),
                Some(symbols) if self.build_id.is_some() => other_boot = Some(symbols),
                Some(_) => attempts.push(Attempt::new(path.display(), "from another boot")),
                None => {}
            }
        }
        attempts.extend(differs.map(|reason| Attempt::new(RUNNING, reason)));
        other_boot.ok_or(attempts)
    }

    fn read(&self, path: &Path, search: &Search, attempts: &mut Vec<Attempt>) -> Option<Kallsyms> {
        let relocated = Kallsyms::load(path, !search.copies_files())
            .map_err(|error| error.to_string())
            .and_then(|mut symbols| match &self.reference {
                Some((name, address)) if !symbols.relocate(name, *address) => Err(format!(
                    "no address for {} (see kernel.kptr_restrict)",
                    name.escape_debug()
                )),
                _ => Ok(symbols),
            });
        relocated
            .map_err(|reason| attempts.push(Attempt::new(path.display(), reason)))
            .ok()
    }

    fn differs_from_running(&self, running_id: Option<&BuildId>) -> Option<&'static str> {
        if let (Some(recorded), Some(running)) = (&self.build_id, running_id) {
            return (!recorded.matches(running)).then_some("another build id");
        }
        self.release
            .as_ref()
            .is_some_and(|release| *release != unspool_elf::kernel_release())
            .then_some("another kernel release")
    }
}

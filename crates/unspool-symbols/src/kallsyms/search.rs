//! Choosing the symbols that fit a recorded kernel.

use std::path::Path;

use unspool_elf::{Attempt, BuildId, Search};

use super::Kallsyms;

const RUNNING: &str = "/proc/kallsyms";

/// What a recording tells of its kernel.
pub struct KernelSearch<'a> {
    /// A copy of `/proc/kallsyms` that is known to be this kernel's, as in perf's `kcore_dir`.
    pub path: Option<&'a Path>,
    pub build_id: Option<&'a BuildId>,
    pub release: Option<&'a str>,
    /// A symbol, such as `_text`, and its address in the recorded boot.
    pub reference: Option<(&'a str, u64)>,
}

impl KernelSearch<'_> {
    /// Tries the given path, the build-id cache of `search` and the running kernel. Symbols from
    /// the recorded boot come first. Those from another boot are taken only with the same build id.
    /// A saved copy is mapped, unless `search` [copies files](Search::copy_files).
    pub fn find(&self, search: &Search) -> Result<Kallsyms, Vec<Attempt>> {
        let mut attempts = Vec::new();
        if let Some(symbols) = self
            .path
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
        let relocated = Kallsyms::open(path, Some(search))
            .map_err(|error| error.to_string())
            .and_then(|mut symbols| match &self.reference {
                Some((name, address)) if !symbols.relocate(name, *address) => {
                    Err(format!("no address for {name} (see kernel.kptr_restrict)"))
                }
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
            .is_some_and(|release| release != unspool_elf::kernel_release())
            .then_some("another kernel release")
    }
}

//! The files in which a JIT compiler describes its code, followed as the samples come.

mod budget;
mod dump;
#[cfg(feature = "file")]
pub mod excerpt;
pub mod format;
mod perf_map;
mod runtimes;
mod tail;

use std::collections::BTreeMap;
use std::ops::Range;

use unspool_elf::Identity;

use self::budget::Budget;
use self::dump::{Dump, Trouble};
use self::perf_map::{KnownPieces, Suspects};
use self::tail::Tail;
use crate::Warning;
use crate::state::files::Files;
use crate::state::image::Image;

/// The jitdump files of one process: one for each runtime in it.
const MAX_DUMPS: usize = 16;
/// The files that are warned of.
const MAX_WARNED: usize = 16;

/// Whether this is the path of a jitdump file. A runtime maps it as code only so that a recording
/// tells where it is. Most call it `jit-PID.dump`, and some add a suffix to the number.
pub fn is_dump(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let name = name.strip_suffix(b" (deleted)").unwrap_or(name);
    matches!(name.strip_prefix(b"jit-"), Some([b'0'..=b'9', ..])) && name.ends_with(b".dump")
}

/// What the processes of a session share.
#[derive(Debug, Default)]
pub struct Jits {
    /// Whether any process has [`Sources`]. The samples of other recordings need not look.
    pub is_used: bool,
    budget: Budget,
    /// By the path that was recorded.
    troubles: BTreeMap<String, Vec<Trouble>>,
}

/// How far the files of one process have been read.
#[derive(Debug, Default)]
pub struct Sources {
    /// With the path that was recorded. One that was not found is `None`.
    dumps: Vec<(String, Option<Dump>)>,
    known: KnownPieces,
    suspects: Suspects,
    has_kept: bool,
}

impl Sources {
    /// Notes a mapping that is taken for a binary, and may turn out to hold generated code.
    pub fn suspect(&mut self, range: Range<u64>) {
        self.suspects.add(range);
    }

    /// Takes what the recording has kept of the process's files, in their place.
    fn add_kept(&mut self, pid: u32, files: &Files) {
        let Some(kept) = files.kept.as_ref().filter(|_| !self.has_kept) else {
            return;
        };
        self.has_kept = true;
        for (path, records) in kept.jitdumps(pid).take(MAX_DUMPS) {
            let dump = Dump::new(Tail::of_bytes(records), pid);
            self.dumps
                .push((String::from_utf8_lossy(path).into_owned(), Some(dump)));
        }
        if let Some(lines) = kept.perf_map(pid) {
            self.suspects.read_from(Tail::of_bytes(lines));
        }
    }
}

impl Jits {
    pub fn add_dump(&mut self, sources: &mut Sources, identity: &Identity, files: &Files) {
        sources.add_kept(identity.pid().unwrap_or(0), files);
        let path = String::from_utf8_lossy(identity.path()).into_owned();
        let (dumps, pid) = (&mut sources.dumps, identity.pid().unwrap_or(0));
        if dumps.len() >= MAX_DUMPS || dumps.iter().any(|(known, _)| *known == path) {
            return;
        }
        let found = files.binaries.find_data(identity).map_err(|attempts| {
            let places: Vec<_> = attempts.iter().map(ToString::to_string).collect();
            let reason = format!("it was not found; tried {}", places.join("; "));
            self.report(&path, vec![Trouble::Unreadable(reason)]);
        });
        dumps.push((path, found.ok().map(|file| Dump::new(Tail::new(file), pid))));
    }

    /// Brings a process's generated code up to `now`, if that time is of `CLOCK_MONOTONIC`.
    pub fn advance(
        &mut self,
        sources: &mut Sources,
        (pid, image): (u32, &mut Image),
        now: Option<u64>,
        files: &Files,
    ) {
        let binaries = &files.binaries;
        sources.add_kept(pid, files);
        if image.kept.is_none() {
            image.kept.clone_from(&files.kept);
        }
        sources.suspects.advance(pid, image, binaries);
        // A jitdump has all that a map could tell, and the times too.
        if sources.dumps.iter().all(|(_, dump)| dump.is_none()) {
            sources.known.advance(pid, image, binaries, &self.budget);
        }
        for (path, dump) in &mut sources.dumps {
            if let Some(dump) = dump {
                dump.advance(now, image, &self.budget);
                self.report(path, dump.troubles().collect());
            }
        }
    }

    fn report(&mut self, path: &str, troubles: Vec<Trouble>) {
        if troubles.is_empty() {
            self.troubles.remove(path);
        } else if let Some(known) = self.troubles.get_mut(path) {
            *known = troubles;
        } else if self.troubles.len() < MAX_WARNED {
            self.troubles.insert(path.to_owned(), troubles);
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = Warning> {
        self.troubles.iter().flat_map(|(path, troubles)| {
            troubles.iter().map(|trouble| {
                let path = path.clone();
                let reason = match trouble {
                    Trouble::Clock => return Warning::JitdumpClock { path },
                    Trouble::Unreadable(reason) => reason,
                    Trouble::Cut => "it is cut short, or still being written",
                    Trouble::Full => "generated code has reached its limit of 1 GiB of memory",
                };
                Warning::Jitdump {
                    path,
                    reason: reason.to_owned(),
                }
            })
        })
    }
}

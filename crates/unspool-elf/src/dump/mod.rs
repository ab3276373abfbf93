//! Core dumps: each thread's registers, the memory, and what was mapped where.

mod finder;
mod loader;
mod memory;
mod notes;
mod space;
mod thread;

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use object::elf;
use unspool::internal::Check;
use unspool::{AddressSpace, Arch, Memory, Trace, Unwinder};

use memory::Dumped;
use notes::Notes;
pub use thread::Thread;

use crate::files::error::Cause;
use crate::files::mapped::{CHANGED, with_sigbus_unblocked};
use crate::{Binaries, Binary, ElfFile, Error, Finder};

const FILES_NOT_LISTED: &str = "the core dump does not list its mapped files, so they are taken from the \
    loader's list, and checked only if their headers were dumped";

/// An ELF core dump of a Linux process, from the kernel or from gdb.
///
/// ```no_run
/// use unspool::Unwinder;
/// use unspool_elf::{CoreDump, Search};
///
/// let core = CoreDump::open("core", Search::new().symfs("sysroot"))?;
/// let mut unwinder = Unwinder::new();
/// for thread in core.threads() {
///     let trace = core.unwind(&mut unwinder, thread);
///     println!("{}: {:?} ({})", thread.tid(), trace.frames(), trace.end());
/// }
/// # Ok::<(), unspool_elf::Error>(())
/// ```
pub struct CoreDump {
    arch: Arch,
    pid: u32,
    name: Vec<u8>,
    threads: Vec<Thread>,
    memory: Dumped,
    space: AddressSpace,
    binaries: Binaries,
    warnings: Vec<String>,
}

impl CoreDump {
    /// Maps a core dump. `finder` looks for its binaries when a walk needs them.
    pub fn open(path: impl AsRef<Path>, finder: impl Finder + 'static) -> Result<Self, Error> {
        Self::new(ElfFile::open(path)?, finder)
    }

    /// Reads a core dump that is already open. One that is cut short gives what it holds.
    pub fn new(file: ElfFile, finder: impl Finder + 'static) -> Result<Self, Error> {
        Self::parse(&file, None, Arc::new(finder)).map_err(|cause| refusal(&file, cause))
    }

    /// Like [`new`](Self::new), for a dump whose program has moved or is not named in it. The
    /// program is refused if the dump shows that it is another.
    pub fn with_program(
        file: ElfFile,
        program: ElfFile,
        finder: impl Finder + 'static,
    ) -> Result<Self, Error> {
        Self::parse(&file, Some(program), Arc::new(finder)).map_err(|cause| refusal(&file, cause))
    }

    fn parse(
        file: &ElfFile,
        program: Option<ElfFile>,
        finder: Arc<dyn Finder>,
    ) -> Result<Self, Cause> {
        if file.layout().kind != elf::ET_CORE {
            return Err(Cause::NotCore);
        }
        let arch = file
            .arch()
            .ok_or_else(|| Cause::Unsupported(file.machine_name()))?;
        let notes = Notes::read(file, arch)?;
        let ends = file
            .layout()
            .segments
            .iter()
            .filter(|segment| segment.file_size > 0);
        let whole = ends
            .map(|segment| segment.offset.saturating_add(segment.file_size))
            .max()
            .unwrap_or(0);
        let present = file.data().len() as u64;
        let Some(first) = notes.threads.first() else {
            return Err(if present < whole {
                Cause::CutBeforeThreads
            } else {
                Cause::NoThreads
            });
        };

        let mut warnings = Vec::new();
        if present < whole {
            warnings.push(format!(
                "the core dump is cut short: it has {present} of {whole} bytes"
            ));
        }
        if notes.files.is_empty() {
            warnings.push(FILES_NOT_LISTED.to_owned());
        }
        let memory = Dumped::new(file);
        let (binaries, space) = space::build(arch, &notes, &memory, program, finder)?;
        let pid = notes.pid.unwrap_or(first.tid());
        Ok(Self {
            arch,
            pid,
            name: notes.name.to_vec(),
            threads: notes.threads,
            memory,
            space,
            binaries,
            warnings,
        })
    }

    /// The architecture of the process.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// The id of the process.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The name of the process.
    pub fn comm(&self) -> &[u8] {
        &self.name
    }

    /// The threads, at least one. The kernel puts the one that crashed first.
    pub fn threads(&self) -> &[Thread] {
        &self.threads
    }

    /// What the dump lacks, a line each.
    pub fn warnings(&self) -> Vec<String> {
        let changed = self.memory.has_changed(Check::Now);
        let changed = changed.then(|| format!("{CHANGED}, so some stacks may be cut"));
        self.warnings.iter().cloned().chain(changed).collect()
    }

    /// The executable memory of the process.
    pub fn address_space(&self) -> &AddressSpace {
        &self.space
    }

    /// The mapped binaries, and the [problems](Binaries::problems) in finding them.
    pub fn binaries(&self) -> &Binaries {
        &self.binaries
    }

    /// The binary that holds a runtime address, and the offset in its file.
    pub fn locate(&self, address: u64) -> Option<(Binary, u64)> {
        self.binaries.locate(&self.space, address)
    }

    /// Walks a thread's stack, through signal frames and alternate stacks, and loads the binaries
    /// that it meets.
    pub fn unwind<'a>(&'a self, unwinder: &'a mut Unwinder, thread: &Thread) -> Trace<'a> {
        // Reads fail from here on if this finds a change.
        self.memory.has_changed(Check::Now);
        let load = |handle: &_, part| self.binaries.load(handle, part);
        with_sigbus_unblocked(|| {
            unwinder.unwind_memory(&self.space, thread.registers(), self, load)
        })
    }
}

/// A dump that has changed since it was opened seems to have faults that it never had.
fn refusal(file: &ElfFile, cause: Cause) -> Error {
    match file.data().has_changed(Check::Now) {
        true => Error::new(file.path(), io::Error::other(CHANGED)),
        false => Error::new(file.path(), cause),
    }
}

impl Memory for CoreDump {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        with_sigbus_unblocked(|| self.memory.read(address, buffer))
    }
}

impl fmt::Debug for CoreDump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CoreDump")
            .field("pid", &self.pid)
            .field("threads", &self.threads)
            .finish_non_exhaustive()
    }
}

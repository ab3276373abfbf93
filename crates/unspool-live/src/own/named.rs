//! Names for this process's own addresses, and a backtrace that prints them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use unspool::{AddressSpace, End, Frame};
use unspool_elf::{Binaries, Search, printable};
use unspool_symbols::{Names, Symbolizer};

use super::library::{Library, Sighting, locate};

/// A call chain of this thread that can be kept. It is named only when asked, and rightly even
/// after its libraries have been unloaded.
///
/// ```
/// let backtrace = unspool_live::Backtrace::capture();
/// println!("{backtrace}");
/// assert_eq!(backtrace.end(), unspool::End::Root);
/// ```
#[derive(Clone)]
pub struct Backtrace {
    frames: Box<[Frame]>,
    end: End,
    /// One for each frame.
    libraries: Box<[Option<Arc<Library>>]>,
}

impl Backtrace {
    /// The calls that led here, from the one to this function outwards. Where
    /// [`trace`](super::trace) gives `None`, it has no frames and ends with [`End::NoUserStack`].
    ///
    /// Unlike `trace` it allocates and locks, and opens the files of those of its libraries that could be unloaded.
    #[inline(never)]
    pub fn capture() -> Self {
        let traced = super::trace(usize::MAX, |trace| {
            (trace.frames()[1..].into(), trace.end())
        });
        let (frames, end): (Box<[Frame]>, _) = traced.unwrap_or(([].into(), End::NoUserStack));
        let (mut namer, mut met) = (Namer::lock(), BTreeMap::new());
        let libraries = frames.iter().map(|frame| {
            let (start, is_permanent) = locate(frame.lookup_address())?;
            let find = || {
                let library = namer.library(frame.lookup_address(), (start, is_permanent));
                library.inspect(|library| {
                    if !is_permanent {
                        library.hold()
                    }
                })
            };
            met.entry(start).or_insert_with(find).clone()
        });
        Self {
            libraries: libraries.collect(),
            frames,
            end,
        }
    }

    /// The frames, from the innermost outwards.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// Why the chain goes no further.
    pub fn end(&self) -> End {
        self.end
    }

    /// The names, inlined calls and lines of each frame.
    pub fn names(&self) -> impl ExactSizeIterator<Item = Names> {
        let frames = self.frames.iter().zip(&self.libraries);
        frames
            .map(|(frame, library)| Namer::lock().name(library.as_deref(), frame.lookup_address()))
    }
}

impl fmt::Display for Backtrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, names) in self.names().enumerate() {
            for function in names.functions() {
                let name = function.name().unwrap_or("[unknown]");
                write!(f, "{depth:4}: {}", printable(name.as_bytes()))?;
                match function.file().zip(function.line()) {
                    Some((file, line)) => writeln!(f, " at {}:{line}", printable(file.as_bytes()))?,
                    None => writeln!(
                        f,
                        " in {}+{:#x}",
                        printable(names.dso().as_bytes()),
                        names.dso_offset()
                    )?,
                }
            }
        }
        write!(f, " end: {}", self.end)
    }
}

impl fmt::Debug for Backtrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backtrace")
            .field("frames", &self.frames)
            .field("end", &self.end)
            .finish_non_exhaustive()
    }
}

/// Names an address in what this process has loaded now. For a frame, pass its
/// [`lookup_address`](Frame::lookup_address). This allocates, locks and opens files.
pub fn names_at(address: u64) -> Names {
    let mut namer = Namer::lock();
    let library = locate(address).and_then(|place| namer.library(address, place));
    namer.name(library.as_deref(), address)
}

#[derive(Default)]
struct Namer {
    symbolizer: Symbolizer,
    /// By their starts.
    libraries: BTreeMap<u64, Arc<Library>>,
    /// When they are more than this, those that have been unloaded are dropped.
    tidy_above: usize,
}

impl Namer {
    /// The child of a `fork` makes its own, as a thread that it does not have may hold its parent's.
    fn lock() -> MutexGuard<'static, Self> {
        static CURRENT: AtomicPtr<(u32, Mutex<Namer>)> = AtomicPtr::new(std::ptr::null_mut());
        let pid = std::process::id();
        loop {
            let current = CURRENT.load(Acquire);
            // SAFETY: one that has been current is never freed.
            if let Some((_, namer)) = unsafe { current.as_ref() }.filter(|(owner, _)| *owner == pid)
            {
                return namer.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let new = Box::into_raw(Box::new((pid, Mutex::default())));
            if CURRENT
                .compare_exchange(current, new, AcqRel, Acquire)
                .is_err()
            {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    /// The library at an address, given what [`locate`] says of it.
    fn library(
        &mut self,
        address: u64,
        (start, is_permanent): (u64, bool),
    ) -> Option<Arc<Library>> {
        let known = self
            .libraries
            .get(&start)
            .filter(|known| !known.is_spoilt());
        if let Some(known) = known.filter(|_| is_permanent) {
            return Some(known.clone());
        }
        let sighting = Sighting::at(address)?;
        if let Some(known) = known.filter(|known| known.sighting == sighting) {
            return Some(known.clone());
        }
        if self.libraries.len() > self.tidy_above {
            self.libraries
                .retain(|&start, _| locate(start).is_some_and(|(now, _)| now == start));
            self.tidy_above = 2 * self.libraries.len();
        }
        let library = Arc::new(Library::new(sighting));
        self.libraries.insert(start, library.clone());
        Some(library)
    }

    fn name(&mut self, library: Option<&Library>, address: u64) -> Names {
        if let Some((binary, offset)) = library.and_then(|library| library.binary_at(address)) {
            return self.symbolizer.in_binary(&binary, offset).without_version();
        }
        let names = self.symbolizer.in_generated(std::process::id(), address);
        match names.function().name() {
            Some(_) => names,
            None => self.symbolizer.in_space(
                &Binaries::new(Search::new()),
                &AddressSpace::new(),
                None,
                address,
            ),
        }
    }
}

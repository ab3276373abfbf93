//! Names for this process's own addresses, and a backtrace that prints them.

use std::fmt;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use unspool::{End, Frame, Part};
use unspool_elf::{Binary, Identity, Search, printable};
use unspool_symbols::{Names, Symbolizer};

use super::layout::Layout;
use super::object::Object;
use super::{loader, machine, pool, walk};

static SYMBOLIZER: LazyLock<Mutex<Symbolizer>> = LazyLock::new(Mutex::default);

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
    layout: Option<Arc<Layout>>,
}

impl Backtrace {
    /// The calls that led here, from the one to this function outwards. Where
    /// [`trace`](super::trace) gives `None`, it has no frames and ends with [`End::NoUserStack`].
    #[inline(never)]
    pub fn capture() -> Self {
        match machine::with_registers_here(
            #[inline(always)]
            |here| walk::from_caller(here, usize::MAX),
        ) {
            Some(walked) => Self {
                frames: walked.trace().frames()[1..].into(),
                end: walked.trace().end(),
                layout: walked.hold.share(),
            },
            None => Self {
                frames: [].into(),
                end: End::NoUserStack,
                layout: None,
            },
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
        self.frames
            .iter()
            .map(|frame| name(self.layout.as_deref(), frame.lookup_address()))
    }
}

impl fmt::Display for Backtrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, names) in self.names().enumerate() {
            for function in names.functions() {
                write!(
                    f,
                    "{depth:4}: {}",
                    printable(function.name().unwrap_or("[unknown]").as_bytes())
                )?;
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
/// [`lookup_address`](Frame::lookup_address). This allocates and locks.
pub fn names_at(address: u64) -> Names {
    let mut layout = None;
    if !loader::is_loading() {
        loader::exclusively(|| {
            let layout = layout.insert(pool::renew(pool::Renewal::Objects));
            if let Some(object) = layout.object_at(address as usize) {
                // SAFETY: the objects of that layout stay until `exclusively` ends.
                unsafe { object.load(Part::Main) };
            }
        });
    }
    name(layout.as_deref(), address)
}

fn name(layout: Option<&Layout>, address: u64) -> Names {
    let mut symbolizer = SYMBOLIZER.lock().unwrap_or_else(PoisonError::into_inner);
    let found = layout.and_then(|layout| {
        layout
            .object_at(address as usize)
            .zip(layout.space.lookup(address))
    });
    match found.and_then(|(object, mapping)| Some((object, object.file()?, mapping))) {
        Some((object, file, mapping)) => {
            let new = || Binary::of_file(identity(object), file.clone(), Search::new());
            let binary = object.binary.get_or_init(new);
            symbolizer.in_binary(binary, mapping.file_offset_of(address))
        }
        None => symbolizer.in_generated(std::process::id(), address),
    }
}

fn identity(object: &Object) -> Identity {
    let path = object
        .path()
        .map(|path| path.canonicalize().unwrap_or(path));
    Identity::new(
        path.as_ref()
            .map_or(&b"[vdso]"[..], |path| path.as_os_str().as_encoded_bytes()),
    )
}

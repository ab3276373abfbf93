//! The message of a thread's last failure, kept without allocating where a signal handler may be the caller.

use std::cell::{RefCell, UnsafeCell};
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A C string with room for every message of a function that is safe in a signal handler.
type Short = [u8; 64];

pub(crate) enum Message {
    Short(Short),
    Long(String),
}

impl Message {
    pub fn new(message: impl Display) -> Self {
        let mut short = [0; size_of::<Short>()];
        let mut room = &mut short[..size_of::<Short>() - 1];
        let fits = write!(room, "{message}").is_ok();
        let length = size_of::<Short>() - 1 - room.len();
        match fits && !short[..length].contains(&0) {
            true => Self::Short(short),
            false => Self::Long(message.to_string().replace('\0', "?")),
        }
    }

    pub fn keep(self) {
        let text = match self {
            Self::Short(short) => short.into_iter().take_while(|&byte| byte != 0).collect(),
            Self::Long(long) => long.into_bytes(),
        };
        LAST.try_with(|last| last.replace(CString::new(text).unwrap_or_default()))
            .ok();
        if let Some(note) = Note::of_thread(false) {
            // SAFETY: only this thread uses its note.
            unsafe { note.text.get().cast::<u8>().write(0) };
        }
    }

    /// glibc allocates at a thread's first use of the thread-local storage of a library that
    /// `dlopen` loaded, so this keeps clear of that too.
    pub fn keep_in_handler(self) {
        match self {
            Self::Short(short) => {
                if let Some(note) = Note::of_thread(true) {
                    // SAFETY: only this thread uses its note.
                    unsafe { note.text.get().write(short) };
                }
            }
            long => long.keep(),
        }
    }
}

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

/// A thread takes one for good, and leaves it to the next that has its `pthread_t`. Once all are
/// taken, further threads get a status and no message from a function that is safe in a handler.
static NOTES: [Note; 1024] = [const {
    Note {
        thread: AtomicUsize::new(0),
        text: UnsafeCell::new([0; 64]),
    }
}; 1024];

struct Note {
    thread: AtomicUsize,
    /// If it is not empty, it is newer than `LAST`.
    text: UnsafeCell<Short>,
}

// SAFETY: the text is used only by the thread that has taken the note.
unsafe impl Sync for Note {}

impl Note {
    fn of_thread(may_take: bool) -> Option<&'static Self> {
        #[cfg(unix)]
        // SAFETY: this has no precondition.
        let thread = unsafe { libc::pthread_self() } as usize;
        #[cfg(not(unix))]
        let thread = LAST.try_with(|last| last.as_ptr().addr()).ok()?;
        let take = |note: &Self| {
            note.thread
                .compare_exchange(0, thread, Relaxed, Relaxed)
                .is_ok()
        };
        // Notes are taken in order, so a thread's own comes before any that is free.
        NOTES.iter().find(|note| match note.thread.load(Relaxed) {
            0 => may_take && take(note),
            holder => holder == thread,
        })
    }
}

/// The message of this thread's last failed call. It is valid until the next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn unspool_last_error() -> *const c_char {
    let note = Note::of_thread(false).map(|note| note.text.get().cast_const().cast::<c_char>());
    // SAFETY: only this thread uses its note.
    note.filter(|text| unsafe { text.read() } != 0)
        .or_else(|| LAST.try_with(|message| message.borrow().as_ptr()).ok())
        .unwrap_or(c"".as_ptr())
}

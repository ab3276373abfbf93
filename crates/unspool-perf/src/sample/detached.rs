//! A sample that has left its session, to be walked elsewhere.

use std::fmt;
use std::sync::Arc;

use unspool::{AddressSpace, Registers, Snapshot};

use super::Stack;
use crate::state::image::Image;
use crate::state::interpreted::Interpreted;
use crate::{Event, Kernel, Sample};

/// A sample that is yet to be walked, with its process's address space as it was at that moment.
///
/// It borrows nothing, so it can go to another thread while the session takes further records.
/// Give it to a [`Walker`](crate::Walker), or unwind its parts yourself.
///
/// It holds a copy of its record and shares the rest with the session, so bound the queue that it
/// waits in by the size of the records.
///
/// ```
/// # #[cfg(feature = "file")] {
/// # std::env::set_current_dir("../../demo").unwrap();
/// use std::sync::mpsc::sync_channel;
///
/// use unspool_elf::{Binaries, Search};
/// use unspool_perf::{Recording, Session};
///
/// let session = Session::new(Binaries::new(Search::new()));
/// let mut walker = session.walker();
/// let (queue, samples) = sync_channel(256);
/// let worker = std::thread::spawn(move || {
///     for sample in samples {
///         walker.walk(sample, |sample| println!("{:?}", sample.frames()));
///     }
/// });
///
/// let mut recording = Recording::open("perf.data", session)?;
/// while let Some(sample) = recording.next_detached()? {
///     queue.send(sample).unwrap();
/// }
/// drop(queue);
/// worker.join().unwrap();
/// # }
/// # Ok::<(), unspool_perf::Error>(())
/// ```
pub struct DetachedSample {
    pub(crate) record: Box<[u8]>,
    pub(crate) stack: Stack,
    pub(crate) events: Arc<Vec<Event>>,
    /// The index of each event that the record is a sample of, with its period.
    pub(crate) entries: Box<[(usize, u64)]>,
    /// The names of the thread and of its process.
    pub(crate) comms: [Option<Arc<[u8]>>; 2],
    pub(crate) image: Image,
    pub(crate) kernel: Arc<Kernel>,
    pub(crate) interpreted: Arc<Interpreted>,
    pub(crate) after_loss: bool,
}

impl DetachedSample {
    /// The process, or -1 if it is not known.
    pub fn pid(&self) -> i32 {
        self.stack.fields.pid
    }

    /// The thread, or -1 if it is not known.
    pub fn tid(&self) -> i32 {
        self.stack.fields.tid
    }

    /// The time in nanoseconds, if it was recorded.
    pub fn time(&self) -> Option<u64> {
        self.stack.fields.time
    }

    /// The user registers, if they were recorded and we can unwind their architecture.
    pub fn registers(&self) -> Option<&Registers> {
        self.stack.registers.as_ref()
    }

    /// The copy of the user stack, for a sample that has [`registers`](Self::registers).
    pub fn snapshot(&self) -> Option<Snapshot<'_>> {
        self.stack.snapshot(&self.record)
    }

    /// The executable memory of the process when the sample was taken.
    pub fn address_space(&self) -> &AddressSpace {
        self.image.space()
    }

    pub(crate) fn samples(&self) -> impl Iterator<Item = Sample<'_>> {
        self.entries.iter().map(|&(event, period)| Sample {
            record: &self.record,
            stack: &self.stack,
            event: &self.events[event],
            period,
            comm: self.comms[0].as_deref().unwrap_or_default(),
            process_comm: self.comms[1].as_deref().unwrap_or_default(),
            image: &self.image,
            kernel: &self.kernel,
            interpreted: &self.interpreted,
            after_loss: self.after_loss,
        })
    }
}

impl fmt::Debug for DetachedSample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DetachedSample")
            .field("tid", &self.tid())
            .field("time", &self.time())
            .finish_non_exhaustive()
    }
}

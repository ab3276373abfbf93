//! Writes the text, from a second thread once there is much of it.

use std::fs::File;
use std::io::Write;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};

use crate::file::Output;

/// Text is written in pieces of this size, which is a pipe's capacity and stays in the CPU's cache.
const PIECE: usize = 64 << 10;
/// A piece for the second thread is larger, as waking it costs more than a write.
const HANDED_PIECE: usize = 512 << 10;
/// The second thread starts after this many pieces.
const PIECES_ALONE: u64 = 64;

/// Copying the text into a file or a pipe takes the kernel about as long as making it takes us.
pub struct Printer {
    sink: Arc<Sink>,
    pieces: u64,
    writer: Option<Writer>,
}

struct Sink {
    file: File,
    name: String,
}

struct Writer {
    full: SyncSender<Vec<u8>>,
    empty: Receiver<Vec<u8>>,
    thread: JoinHandle<Result<()>>,
}

impl Printer {
    pub fn new(output: &Output) -> Result<Self> {
        let (file, name) = (output.file().try_clone()?, output.name().to_owned());
        Ok(Self {
            sink: Arc::new(Sink { file, name }),
            pieces: 0,
            writer: None,
        })
    }

    /// Takes the text if there is enough of it.
    #[inline]
    pub fn offer(&mut self, text: &mut Vec<u8>) -> Result<()> {
        match &self.writer {
            Some(writer) if text.len() >= HANDED_PIECE => {
                let full = std::mem::replace(text, writer.empty.try_recv().unwrap_or_default());
                if writer.full.send(full).is_err() {
                    return self.finish(&[]);
                }
            }
            None if text.len() >= PIECE => {
                self.sink.print(text)?;
                text.clear();
                self.pieces += 1;
                if self.pieces == PIECES_ALONE && !self.sink.is_device() {
                    self.writer = Writer::start(self.sink.clone());
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Waits for all that was taken, and writes the rest.
    pub fn finish(&mut self, rest: &[u8]) -> Result<()> {
        if let Some(Writer { full, thread, .. }) = self.writer.take() {
            drop(full);
            thread
                .join()
                .map_err(|_| anyhow!("the thread that writes has failed"))??;
        }
        self.sink.print(rest)
    }
}

impl Sink {
    fn print(&self, text: &[u8]) -> Result<()> {
        let written = (&self.file).write_all(text);
        written.with_context(|| format!("cannot write {}", self.name))
    }

    /// Whether it is a terminal, `/dev/null` or the like.
    fn is_device(&self) -> bool {
        #[cfg(unix)]
        return (self.file.metadata())
            .is_ok_and(|it| std::os::unix::fs::FileTypeExt::is_char_device(&it.file_type()));
        #[cfg(not(unix))]
        return false;
    }
}

impl Writer {
    fn start(sink: Arc<Sink>) -> Option<Self> {
        thread::available_parallelism()
            .ok()
            .filter(|&cores| cores > NonZero::<usize>::MIN)?;
        let ((full, to_write), (written, empty)) = (sync_channel::<Vec<u8>>(2), sync_channel(4));
        let write = move || {
            for mut text in to_write {
                sink.print(&text)?;
                text.clear();
                let _ = written.try_send(text);
            }
            Ok(())
        };
        Some(Self {
            full,
            empty,
            thread: thread::Builder::new().spawn(write).ok()?,
        })
    }
}

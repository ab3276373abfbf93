//! Writes the text, from a second thread once there is much of it.

use std::num::NonZero;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};

use crate::output::{self, print};

/// Text is written in pieces of this size, which is a pipe's capacity and stays in the CPU's cache.
const PIECE: usize = 64 << 10;
/// A piece for the second thread is larger, as waking it costs more than a write.
const HANDED_PIECE: usize = 512 << 10;
/// The second thread starts after this many pieces.
const PIECES_ALONE: u64 = 64;

/// Copying the text into a file or a pipe takes the kernel about as long as making it takes us.
#[derive(Default)]
pub struct Printer {
    pieces: u64,
    writer: Option<Writer>,
}

struct Writer {
    full: SyncSender<Vec<u8>>,
    empty: Receiver<Vec<u8>>,
    thread: JoinHandle<Result<()>>,
}

impl Printer {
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
                print(text)?;
                text.clear();
                self.pieces += 1;
                if self.pieces == PIECES_ALONE && !output::is_device() {
                    self.writer = Writer::start();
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
        print(rest)
    }
}

impl Writer {
    fn start() -> Option<Self> {
        thread::available_parallelism()
            .ok()
            .filter(|&cores| cores > NonZero::<usize>::MIN)?;
        let ((full, to_write), (written, empty)) = (sync_channel::<Vec<u8>>(2), sync_channel(4));
        let write = move || {
            for mut text in to_write {
                print(&text)?;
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

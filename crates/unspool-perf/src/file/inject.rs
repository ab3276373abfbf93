//! Copying a recording with callchains in place of its snapshots.

use std::io::{Seek, Write};

use unspool_elf::internal::with_sigbus_unblocked;

use super::Recording;
use super::chain::rewrite;
use super::writer::{FileWriter, Form, PipeWriter, record_header};
use crate::Error;
use crate::error::Cause;
use crate::wire::attr::{Attr, field};
use crate::wire::{Cursor, Endian, Header, kind};

/// A reader holds back two rounds, so they are kept short.
const ROUND_BYTES: usize = 64 << 10;

impl Recording {
    /// Writes the recording as a seekable `perf.data` in which each sample has its unwound
    /// callchain in place of its registers and snapshot. Call it before any sample is read.
    ///
    /// A caller is stored as its return address minus one, as perf names the addresses of a chain
    /// as they are. Each frame's method and each stack's end are kept where other readers skip
    /// them, and a [`Recording`] of the copy gives them back. The records are written in time order and uncompressed, and an instruction
    /// trace is left out. `output` must be at its start. `progress` is called now and then with the
    /// first figure of [`progress`](Self::progress).
    ///
    /// # Errors
    ///
    /// If `output` fails, or the rest of the recording cannot be read. In the second case `output`
    /// is a valid recording of all that came before.
    pub fn inject_file(
        &mut self,
        output: impl Write + Seek,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Error> {
        self.inject(&mut FileWriter::new(output), &mut progress)
    }

    /// As [`inject_file`](Self::inject_file), in the form that `perf record -o -` writes.
    ///
    /// # Errors
    ///
    /// As for `inject_file`.
    pub fn inject_stream(
        &mut self,
        output: impl Write,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Error> {
        self.inject(&mut PipeWriter::new(output), &mut progress)
    }

    fn inject(
        &mut self,
        writer: &mut dyn Form,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(), Error> {
        let result = with_sigbus_unblocked(|| self.copy_records(writer, progress))
            .and_then(|()| self.failure.take().map_or(Ok(()), Err));
        result.map_err(|cause| match cause {
            Cause::Output(_) => cause.unnamed(),
            _ => cause.named(&self.name),
        })
    }

    fn copy_records(
        &mut self,
        writer: &mut dyn Form,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(), Cause> {
        if self.session.events.endian != Endian::HOST {
            return Err(Cause::Unsupported(
                "rewriting a recording of the other byte order".to_owned(),
            ));
        }
        let mut round = Vec::new();
        while let Some(place) = self.next_record()? {
            let record = self.store.bytes(place);
            if self.session.accept(record).is_err() {
                continue;
            }
            match self.attr_to_rewrite(record) {
                Some(attr) => rewrite(record, attr, &self.session.stack, &mut round),
                None => round.extend_from_slice(record),
            }
            // Deferred chains are copied as they are, so the samples that wait for them can go.
            while self.session.advance() {}
            if round.len() >= ROUND_BYTES {
                round.extend(record_header(kind::FINISHED_ROUND, 0, 0));
                writer
                    .write(&round, self.session.events(), &self.metadata.features)
                    .map_err(Cause::Output)?;
                round.clear();
                progress(self.progress().0);
            }
        }
        // perf takes a file with no records for one that was never finished.
        round.extend(record_header(kind::FINISHED_ROUND, 0, 0));
        let (events, features) = (self.session.events(), &self.metadata.features);
        writer
            .write(&round, events, features)
            .and_then(|()| writer.finish(events, features))
            .map_err(Cause::Output)
    }

    fn attr_to_rewrite(&self, record: &[u8]) -> Option<&Attr> {
        let header =
            Header::parse(record, Endian::HOST).filter(|header| header.kind == kind::SAMPLE)?;
        let event = self
            .session
            .events
            .of_record(Cursor::new(record, Endian::HOST), header)?;
        Some(&event.attr).filter(|attr| attr.has(field::STACK_USER))
    }
}

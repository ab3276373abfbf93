//! Replays a jitdump file into its process's address space, up to the time of each sample.

use std::ops::Range;

use unspool::{Bytes, Function, GeneratedCode, Module};

use super::budget::Budget;
use super::format::{self, HEADER_SIZE, Header, MAX_RECORD, PREFIX_SIZE, Record};
use super::runtimes;
use super::tail::Tail;
use crate::state::image::Image;

/// About what a piece and one of its lines take in memory, beside their text and code.
const PIECE_BYTES: usize = 1024;
const LINE_BYTES: usize = 48;
/// No machine has been up for these 31 years, so a later time is of the wall clock.
const MAX_UPTIME: u64 = 1_000_000_000_000_000_000;

/// Why a file gave less than all of its code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Nothing after this can be read.
    Unreadable(String),
    /// It ends within a record, for now.
    Cut,
    /// Its times and the recording's are of different clocks.
    Clock,
    Full,
}

#[derive(Debug)]
pub struct Dump {
    pid: u32,
    /// `None` once nothing more can be read.
    tail: Option<Tail>,
    header: Option<Header>,
    /// What has been announced for the next piece. The lines have that piece's address.
    lines: Option<Vec<u8>>,
    eh_frame: Vec<u8>,
    /// Whether the times cannot say which of the pieces at one address was there.
    is_untimed: bool,
    is_cut: bool,
    lost_code: bool,
    damage: Option<String>,
}

impl Dump {
    pub fn new(tail: Tail, pid: u32) -> Self {
        Self {
            pid,
            tail: Some(tail),
            header: None,
            lines: None,
            eh_frame: Vec::new(),
            is_untimed: false,
            is_cut: false,
            lost_code: false,
            damage: None,
        }
    }

    pub fn troubles(&self) -> impl Iterator<Item = Trouble> {
        let flags = [
            self.is_cut.then_some(Trouble::Cut),
            self.is_untimed.then_some(Trouble::Clock),
            self.lost_code.then_some(Trouble::Full),
        ];
        let damage = self.damage.clone().map(Trouble::Unreadable);
        flags.into_iter().flatten().chain(damage)
    }

    /// Applies the records up to `now`, a time of `CLOCK_MONOTONIC`, or with `None` all of them.
    pub fn advance(&mut self, now: Option<u64>, image: &mut Image, budget: &Budget) {
        let Some(mut tail) = self.tail.take() else {
            return;
        };
        match self.read(&mut tail, now, image, budget) {
            Ok(()) => self.tail = Some(tail),
            Err(reason) => self.damage = Some(reason),
        }
    }

    fn read(
        &mut self,
        tail: &mut Tail,
        now: Option<u64>,
        image: &mut Image,
        budget: &Budget,
    ) -> Result<(), String> {
        loop {
            let position = tail.position();
            let damaged = || format!("it is damaged at byte {position}");
            let Some(header) = self.header else {
                let Some(bytes) = self.next(tail, HEADER_SIZE)?.and_then(<[u8]>::first_chunk)
                else {
                    return Ok(());
                };
                let header = Header::parse(bytes)?;
                if header.size > MAX_RECORD {
                    return Err(damaged());
                }
                if self.next(tail, header.size)?.is_none() {
                    return Ok(());
                }
                tail.consume(header.size);
                self.header = Some(header);
                continue;
            };
            let prefix = self.next(tail, PREFIX_SIZE)?.and_then(format::prefix);
            let Some((size, time)) = prefix else {
                return Ok(());
            };
            match size {
                ..PREFIX_SIZE => return Err(damaged()),
                PREFIX_SIZE..=MAX_RECORD => {}
                _ => return Err(format!("{}, or has a record over 64 MiB", damaged())),
            }
            self.is_untimed |= now.is_none() || header.counts_cycles || time > MAX_UPTIME;
            if !self.is_untimed && now < Some(time) {
                return Ok(());
            }
            let Some(record) = self.next(tail, size)? else {
                return Ok(());
            };
            self.apply(header, record, image, budget)
                .ok_or_else(damaged)?;
            tail.consume(size);
        }
    }

    /// The next bytes, if the file has so many.
    fn next<'a>(&mut self, tail: &'a mut Tail, count: usize) -> Result<Option<&'a [u8]>, String> {
        let bytes = tail.peek(count).map_err(|error| error.to_string())?;
        self.is_cut = (1..count).contains(&bytes.len());
        Ok(bytes.get(..count))
    }

    fn apply(
        &mut self,
        header: Header,
        record: &[u8],
        image: &mut Image,
        budget: &Budget,
    ) -> Option<()> {
        match Record::parse(record)? {
            Record::Load { range, name, code } => {
                let piece = self.piece(header, range.clone(), name, code, budget);
                self.lost_code |= piece.is_none();
                // Even a piece that we cannot keep ends those that it overwrote.
                match piece {
                    Some(piece) => self.add(piece, image),
                    None => _ = image.retire_code(range),
                }
            }
            Record::Move { from, to } => {
                let old = image.space().code_at(from);
                match old.filter(|old| old.range().start == from).cloned() {
                    Some(old) => {
                        if !self.is_untimed {
                            image.retire_code(old.range());
                        }
                        self.add(old.moved_to(to.start), image);
                    }
                    None => _ = image.retire_code(to),
                }
            }
            Record::Lines { .. } => self.lines = Some(record.to_vec()),
            Record::Unwinding(eh_frame) => self.eh_frame = eh_frame.to_vec(),
            Record::Other => {}
        }
        Some(())
    }

    /// `None` if the budget is spent.
    fn piece(
        &mut self,
        header: Header,
        range: Range<u64>,
        name: &[u8],
        code: &[u8],
        budget: &Budget,
    ) -> Option<GeneratedCode> {
        let (lines, eh_frame) = (self.lines.take(), std::mem::take(&mut self.eh_frame));
        let lines = match lines.as_deref().and_then(Record::parse) {
            Some(Record::Lines { start, lines }) if start == range.start => lines,
            _ => Vec::new(),
        };
        let files = || lines.chunk_by(|a, b| std::ptr::eq(a.file, b.file) || a.file == b.file);
        let file_bytes = files().map(|run| LINE_BYTES + run[0].file.len());
        let others = PIECE_BYTES + eh_frame.len() + LINE_BYTES * lines.len();
        let bytes = budget.keep(&[name, code], others + file_bytes.sum::<usize>())?;

        let first = range.start.wrapping_add(header.line_shift(&range, &lines));
        let lines = files().flat_map(|run| {
            let file = Bytes::from(run[0].file.to_vec());
            run.iter().map(move |line| {
                (
                    line.address.saturating_sub(first),
                    file.clone(),
                    line.number,
                )
            })
        });
        let piece = GeneratedCode::new(range.clone())
            .with_name(bytes.slice(0..name.len())?)
            .with_lines(lines);
        let Some(arch) = header.arch else {
            return Some(piece);
        };
        if let Some(known) = runtimes::module(arch, name, &range) {
            return Some(piece.with_module(known));
        }
        // Julia reports a function before it has copied the code into place, so the record is zeros.
        let has_code = code.iter().any(|&byte| byte != 0);
        let code = bytes.slice(name.len()..name.len() + if has_code { code.len() } else { 0 })?;
        let size = range.end - range.start;
        let mut module = Module::generated(arch, range.start, code)
            .segment(0, range.start, size, true)
            .functions([Function::new(range.start, size)]);
        if !eh_frame.is_empty() {
            // Its relative addresses assume the place that `perf inject` gives it, after the code.
            let address = range.start.wrapping_add(size.wrapping_add(7) & !7);
            module = module.eh_frame(address, eh_frame);
        }
        Some(piece.with_module(module.build().into()))
    }

    /// Without times, nothing says which of two pieces at one address a sample was in. Then a blank
    /// piece takes the place of both, and of any that comes there later.
    fn add(&self, piece: GeneratedCode, image: &mut Image) {
        let range = piece.range();
        if self.is_untimed
            && let Some(old) = image.retire_code(range.clone())
        {
            let both = old.start.min(range.start)..old.end.max(range.end);
            return image.add_code(self.pid, GeneratedCode::new(both));
        }
        image.add_code(self.pid, piece);
    }
}

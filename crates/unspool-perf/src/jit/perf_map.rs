//! What a process's `perf-PID.map` tells a walk. The names in it are the symbolizer's business.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

use unspool::{GeneratedCode, ModuleHandle};
use unspool_elf::internal::PerfMapEntry;
use unspool_elf::{Binaries, Identity};

use super::budget::Budget;
use super::runtimes;
use super::tail::Tail;
use crate::state::image::Image;

/// A longer line ends the reading.
pub const MAX_LINE: usize = 1 << 20;
/// The lines in which a runtime that we know must show itself.
const FIRST_LINES: usize = 64;
/// The binaries of a process among which Python's interpreter is looked for.
const MAX_BINARIES: usize = 256;
/// What a piece with no module of its own takes in memory, beside its name.
const PIECE_BYTES: usize = 320;
/// The mappings that wait for a line to name code in them, and the lines that are kept for that.
const MAX_SUSPECTS: usize = 4096;
const MAX_STARTS: usize = 1 << 20;

/// The lines of a map, as they are written.
#[derive(Debug, Default)]
struct Lines {
    tail: Option<Tail>,
    tries: u32,
    is_over: bool,
}

impl Lines {
    /// Gives `each` the addresses and the name on every new line, until it breaks.
    fn read(
        &mut self,
        pid: u32,
        binaries: &Binaries,
        mut each: impl FnMut(Range<u64>, &[u8]) -> ControlFlow<()>,
    ) {
        // Most processes never write one, so it is looked for less and less often.
        self.tries = self.tries.saturating_add(1);
        if self.tail.is_none() && !self.is_over && self.tries.is_power_of_two() {
            let identity = Identity::perf_map(pid);
            self.tail = binaries.find_data(&identity).ok().map(Tail::new);
        }
        let mut wanted = 1;
        while let Some(tail) = &mut self.tail {
            let bytes = tail.peek(wanted).unwrap_or_default();
            let flow = match bytes.iter().position(|byte| b"\r\n".contains(byte)) {
                Some(end) => {
                    let entry = PerfMapEntry::parse(&bytes[..end]);
                    let flow = entry.map(|entry| each(entry.range(), entry.name()));
                    tail.consume(end + 1);
                    wanted = 1;
                    flow
                }
                None if bytes.len() < wanted => return,
                None => {
                    wanted = bytes.len() + 1;
                    (wanted > MAX_LINE).then_some(ControlFlow::Break(()))
                }
            };
            if flow.is_some_and(|flow| flow.is_break()) {
                (self.tail, self.is_over) = (None, true);
            }
        }
    }
}

/// Adds the pieces of which their name is enough to know the code.
#[derive(Debug, Default)]
pub struct KnownPieces {
    lines: Lines,
    seen: usize,
    matters: bool,
    /// The outer `None` means not looked for yet.
    trampoline: Option<Option<(u64, ModuleHandle)>>,
}

impl KnownPieces {
    pub fn advance(&mut self, pid: u32, image: &mut Image, binaries: &Binaries, budget: &Budget) {
        self.lines.read(pid, binaries, |range, name| {
            self.seen += 1;
            self.matters |= runtimes::matters(name);
            if !self.matters && self.seen >= FIRST_LINES {
                return ControlFlow::Break(());
            }
            let module = if runtimes::is_python_trampoline(name) {
                let trampoline = self.trampoline.get_or_insert_with(|| trampoline_of(image));
                trampoline
                    .clone()
                    .filter(|(size, _)| *size == range.end - range.start)
                    .map(|(_, module)| module)
            } else {
                image
                    .arch()
                    .and_then(|arch| runtimes::module(arch, name, &range))
            };
            if let Some(module) = module
                && let Some(name) = budget.keep(&[name], PIECE_BYTES)
            {
                image.add_code(
                    pid,
                    GeneratedCode::new(range)
                        .with_module(module)
                        .with_name(name),
                );
            }
            ControlFlow::Continue(())
        });
    }
}

/// The interpreter is `libpython`, or the program, whatever its name.
fn trampoline_of(image: &Image) -> Option<(u64, ModuleHandle)> {
    let mut binaries: Vec<_> = image.binaries(0..u64::MAX).collect();
    binaries.reverse();
    binaries.sort_by_key(|binary| {
        let name = binary.identity().path().rsplit(|&byte| byte == b'/').next();
        !name.is_some_and(|name| name.starts_with(b"libpython"))
    });
    let mut binaries = binaries.into_iter().take(MAX_BINARIES);
    binaries.find_map(|binary| runtimes::python_trampoline(binary.file()?))
}

/// Private mappings of files that have no name any more. Each is a deleted library, unless the map
/// names code in it.
#[derive(Debug, Default)]
pub struct Suspects {
    lines: Lines,
    mappings: Vec<Range<u64>>,
    starts: BTreeSet<u64>,
    /// How many of the mappings have been compared with the lines so far.
    compared: usize,
}

impl Suspects {
    pub fn read_from(&mut self, map: Tail) {
        self.lines.tail = Some(map);
    }

    pub fn add(&mut self, range: Range<u64>) {
        if self.mappings.len() < MAX_SUSPECTS {
            self.mappings.push(range);
        }
    }

    pub fn advance(&mut self, pid: u32, image: &mut Image, binaries: &Binaries) {
        if self.mappings.is_empty() {
            return;
        }
        self.lines.read(pid, binaries, |range, _| {
            if self.starts.len() >= MAX_STARTS {
                return ControlFlow::Break(());
            }
            self.starts.insert(range.start);
            self.compared = 0;
            ControlFlow::Continue(())
        });
        let mut new = self.mappings.split_off(self.compared);
        new.retain(|range| {
            let start = self.starts.range(range.clone()).next();
            start
                .inspect(|&&start| _ = image.claim(pid, start))
                .is_none()
        });
        self.mappings.append(&mut new);
        self.compared = self.mappings.len();
    }
}

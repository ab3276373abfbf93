//! Confirming that the binaries under a thread's frames are those of an earlier list of mappings.
//!
//! A program that unloads a library and loads another gets the same addresses, and may be back at the first
//! by the next list. Only while a thread stands still is the code under its frames certain to stay. Reading
//! the list then, for each thread, would take time quadratic in the number of threads. So only the mappings
//! that the thread's copy points into are looked up, by their links in `/proc/TID/map_files`.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use unspool::Registers;
use unspool_elf::MapsEntry;

use super::procfs::Maps;

/// On every architecture, their DWARF numbers are below this.
const GENERAL_REGISTERS: u16 = 32;
/// aarch64 signs a return address in the bits above these.
const ADDRESS_BITS: u64 = (1 << 48) - 1;

/// For each executable mapping of a file in a list, whether the file is still there.
pub(super) struct Witness {
    files: Arc<[MapsEntry]>,
    /// `None` until it is looked up.
    answers: Vec<Option<bool>>,
}

impl Witness {
    pub fn new(maps: &Maps) -> Self {
        Self {
            files: maps.code_files.clone(),
            answers: vec![None; maps.code_files.len()],
        }
    }

    fn position(&self, address: u64) -> Option<usize> {
        let next = self.files.partition_point(|it| it.range().end <= address);
        (self.files.get(next)?.range().start <= address).then_some(next)
    }

    /// Looks up each mapping that a register or a word of the copied memory points into. It does not allocate.
    pub fn ask_about<'a>(
        &mut self,
        tid: u32,
        registers: &Registers,
        parts: impl Iterator<Item = &'a [u8]>,
    ) {
        let words = parts.flat_map(|bytes| bytes.chunks_exact(registers.arch().word_size()));
        let words = words.map(|word| match word.first_chunk() {
            Some(&word) => u64::from_le_bytes(word),
            None => word
                .first_chunk()
                .map_or(0, |&word| u32::from_le_bytes(word).into()),
        });
        let held = (0..GENERAL_REGISTERS).filter_map(|number| registers.get(number));
        let values = held.chain([registers.pc()]).chain(words);
        let start = self.files.first().map_or(0, |it| it.range().start);
        let span = start..self.files.last().map_or(0, |it| it.range().end);
        let addresses = values.map(|value| value & ADDRESS_BITS);
        addresses
            .filter(|it| span.contains(it))
            .for_each(|address| {
                if let Some(position) = self.position(address) {
                    self.answers[position]
                        .get_or_insert_with(|| is_mapped(tid, &self.files[position]));
                }
            });
    }

    /// Whether the list has a file at this address that was not seen to be there.
    pub fn doubts(&self, address: u64) -> bool {
        self.position(address)
            .is_some_and(|position| self.answers[position] != Some(true))
    }
}

/// Reading the link takes no capability, unlike following it.
fn is_mapped(tid: u32, entry: &MapsEntry) -> bool {
    let (Range { start, end }, path) = (entry.range(), entry.identity().path());
    let (mut link, mut target) = ([0; 64], [0; libc::PATH_MAX as usize]);
    if write!(&mut link[..], "/proc/{tid}/map_files/{start:x}-{end:x}\0").is_err() {
        return false;
    }
    // SAFETY: the name ends in a zero, and the kernel writes no more than the buffer's length.
    let size = unsafe {
        libc::readlink(
            link.as_ptr().cast(),
            target.as_mut_ptr().cast(),
            target.len(),
        )
    };
    usize::try_from(size).is_ok_and(|size| &target[..size] == path)
}

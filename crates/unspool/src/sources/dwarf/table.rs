//! Finds the FDE that covers an address.

use alloc::borrow::Cow;
use alloc::vec::Vec;
use core::ops::Range;

use super::cursor::{Bases, Cursor};
use super::entry::{Cie, Dialect, Entry, read_fde};
use crate::sources::{Image, Section};
use crate::support::id::Counter;
use crate::support::prefetch;
use crate::{Arch, Bytes};

/// How many FDEs before the nearest are tried. Empty and nested ones hide the one that covers
/// an address; compilers emit at most a few in a row.
const MAX_HIDING_FDES: usize = 8;

/// A CFI section and the means to search it.
#[derive(Debug)]
pub(crate) struct Table {
    pub(super) id: u64,
    pub(super) arch: Arch,
    pub(super) section: Section,
    dialect: Dialect,
    index: Index,
    /// The offset of the `.debug_frame` FDE at address 0 that may be of a real function.
    at_zero: Option<usize>,
    /// The CIEs of a few FDEs, with their offsets. Most others are likely to share them.
    usual_cies: Vec<(usize, Cie)>,
}

/// The FDEs, by rising start address.
#[derive(Debug)]
enum Index {
    /// The linker's table: pairs of 32-bit offsets from `base`, to a function and to its FDE.
    Header { base: u64, pairs: Bytes },
    /// Our own: start addresses, and offsets in the section.
    Built(Vec<(u64, usize)>),
    /// The same for the only FDE that is of interest.
    One(u64, usize),
}

/// An FDE with its CIE.
#[derive(Clone)]
pub(super) struct Fde<'a> {
    pub table: &'a Table,
    pub cie: Cow<'a, Cie>,
    /// The module addresses that it covers.
    pub range: Range<u64>,
    /// Where its instructions lie in the section.
    pub program: Range<usize>,
    /// Module addresses at which no FDE that is nested in this one could be found in its place.
    pub unshadowed: Range<u64>,
}

impl Table {
    pub fn eh_frame(arch: Arch, section: Section, header: Option<Section>) -> Self {
        let mut table = Self::unindexed(arch, section, Dialect::EhFrame);
        if let Some(index) = header.and_then(|header| header_index(arch, &header)) {
            table.index = index;
            if table.header_is_sound() {
                return table.with_usual_cies();
            }
        }
        table.indexed()
    }

    /// An `.eh_frame` that a process has loaded, read without allocating. The `header` is trusted, as the process's
    /// own exceptions trust it. Without one the section is scanned, and the table has only the FDE for `address`.
    pub fn in_place(
        arch: Arch,
        section: Section,
        header: Option<Section>,
        address: u64,
    ) -> Option<Self> {
        let mut table = Self::unindexed(arch, section, Dialect::EhFrame);
        table.index = header
            .and_then(|header| header_index(arch, &header))
            .or_else(|| table.scan(address))?;
        Some(table)
    }

    fn scan(&self, address: u64) -> Option<Index> {
        let (section, mut offset, mut last_cie) = (&*self.section.bytes, 0, None);
        loop {
            let entry = Entry::read(section, offset, self.dialect)?;
            if let Some(at) = entry.cie {
                if last_cie.as_ref().is_none_or(|&(last, _)| last != at) {
                    last_cie = self.cie(section, at).map(|cie| (at, cie));
                }
                let fde = last_cie
                    .as_ref()
                    .and_then(|(_, cie)| read_fde(entry.body, cie, self.section.address));
                if let Some((range, _)) = fde.filter(|(range, _)| range.contains(&address)) {
                    return Some(Index::One(range.start, offset));
                }
            }
            offset = entry.body.end();
        }
    }

    /// The module addresses of the bytes of the FDE that covers an address.
    pub fn fde_extent(&self, image: Image<'_>, address: u64) -> Option<Range<u64>> {
        let end = self.find(image, address)?.program.end;
        let positions = (0..self.count_up_to(address)).rev().take(MAX_HIDING_FDES);
        let mut offsets = positions.filter_map(|position| Some(self.entry(position)?.1));
        let start =
            offsets.find(|&offset| self.read(offset).is_some_and(|fde| fde.program.end == end))?;
        Some(self.section.address + start as u64..self.section.address + end as u64)
    }

    pub fn debug_frame(arch: Arch, section: Section) -> Self {
        Self::unindexed(arch, section, Dialect::DebugFrame).indexed()
    }

    /// The FDE that covers a module address. Of several, the one that starts last.
    #[inline(never)]
    pub(super) fn find(&self, image: Image<'_>, address: u64) -> Option<Fde<'_>> {
        let after = self.count_up_to(address);
        for position in (after.saturating_sub(MAX_HIDING_FDES)..after).rev() {
            let (start, offset) = self.entry(position)?;
            if !self.surely_ends_by(offset, address)
                && let Some(mut fde) = self.read(offset)
                && fde.range.contains(&address)
            {
                fde.unshadowed = start..self.start(position + 1);
                return Some(fde);
            }
        }
        self.at_zero
            .and_then(|offset| self.find_at_zero(image, offset, address))
    }

    /// The same, if that is the last FDE to start at or before the address. A CIE that the table does not keep goes
    /// to `rare_cie`, so that the result is a few words.
    #[inline(always)]
    pub(super) fn nearest<'a>(
        &'a self,
        address: u64,
        rare_cie: &'a mut Option<Cie>,
    ) -> Option<Fde<'a>> {
        let (section, after) = (&*self.section.bytes, self.count_up_to(address));
        let (start, offset) = self.entry(after.checked_sub(1)?)?;
        // Most FDEs run on into the next cache line.
        prefetch::line(section.as_ptr().wrapping_add(offset).wrapping_add(56));
        let entry = Entry::read(section, offset, self.dialect)?;
        let cie = match self.usual_cie(entry.cie?) {
            Some(cie) => cie,
            None => rare_cie.insert(Cie::read(section, entry.cie?, self.dialect, self.arch)?),
        };
        let (range, program) = read_fde(entry.body, cie, self.section.address)?;
        range.contains(&address).then_some(())?;
        Some(Fde {
            table: self,
            cie: Cow::Borrowed(cie),
            range,
            program,
            unshadowed: start..self.start(after),
        })
    }

    /// An FDE at address 0 counts only if the module has code there. Mostly it has none, or its ELF header.
    #[cold]
    fn find_at_zero(&self, image: Image<'_>, offset: usize, address: u64) -> Option<Fde<'_>> {
        let has_code = !matches!(image.code(0), [] | [0x7f, b'E', b'L', b'F', ..]);
        let fde = self
            .read(offset)
            .filter(|fde| has_code && fde.range.contains(&address))?;
        Some(Fde {
            unshadowed: fde.range.clone(),
            ..fde
        })
    }

    /// For a sweep, which needs no search: shows `visit` the end and the rule of each row of the FDE that starts at
    /// `address`, and gives its range. `None` if there is no such FDE, or it needs the full reader, which may show
    /// only after some rows. `position` is where in the index to look first, and is left at the next FDE.
    #[inline]
    pub fn plain_rows(
        &self,
        position: &mut usize,
        address: u64,
        mut visit: impl FnMut(u64, crate::rule::ShortRule),
    ) -> Option<Range<u64>> {
        if self.start(*position) != address {
            *position = self.count_up_to(address).checked_sub(1)?;
        }
        let fde = self.read(self.entry(*position)?.1)?;
        *position += 1;
        let is_alone = fde.range.start == address && fde.range.end <= self.start(*position);
        let initial = (fde.cie.initial.as_ref()).filter(|_| is_alone && !fde.range.is_empty())?;
        let program = self.section.bytes.get(..fde.program.end)?;
        let (mut state, arch, cie) = (*initial, self.arch, &*fde.cie);
        (state.position, state.location) = (fde.program.start, address);
        state.run_until(arch, cie, initial.columns(), program, |row, end| {
            if row.location < end && end < fde.range.end {
                visit(end, row.rule(arch, cie));
            }
            end >= fde.range.end
        })?;
        visit(fde.range.end, state.rule(arch, cie));
        Some(fde.range)
    }

    /// Where the FDE at a position in the index starts, or `u64::MAX` past the last.
    #[inline]
    pub fn start(&self, position: usize) -> u64 {
        self.entry(position).map_or(u64::MAX, |(start, _)| start)
    }

    /// The number of FDEs.
    pub fn len(&self) -> usize {
        match &self.index {
            Index::Header { pairs, .. } => pairs.len() / 8,
            Index::Built(index) => index.len(),
            Index::One(..) => 1,
        }
    }

    /// The addresses around `address`, which no FDE covers, between the nearest FDEs.
    pub fn gap(&self, address: u64) -> Range<u64> {
        let after = self.count_up_to(address);
        let before = after
            .checked_sub(1)
            .and_then(|position| self.read(self.entry(position)?.1));
        let start = before.map_or(0, |fde| fde.range.end.min(address));
        start..self.entry(after).map_or(u64::MAX, |(start, _)| start)
    }

    fn unindexed(arch: Arch, section: Section, dialect: Dialect) -> Self {
        static IDS: Counter = Counter::new();
        Self {
            id: IDS.next(),
            arch,
            section,
            dialect,
            index: Index::Built(Vec::new()),
            at_zero: None,
            usual_cies: Vec::new(),
        }
    }

    fn indexed(mut self) -> Self {
        let section = &*self.section.bytes;
        let (mut index, mut at_zero) = (Vec::new(), Vec::new());
        let mut last_cie = (usize::MAX, None);
        let mut offset = 0;
        // After a damaged length, the next entry is looked for at each aligned offset.
        let mut lost = false;
        while let Some(length) = Cursor::new(section, offset).u32() {
            if length == 0 && !lost && self.dialect == Dialect::EhFrame {
                break;
            }
            let entry = Entry::read(section, offset, self.dialect).filter(|entry| {
                let cie_offset = entry.cie.unwrap_or(offset);
                if last_cie.0 != cie_offset {
                    last_cie = (
                        cie_offset,
                        self.cie(section, cie_offset).map(Cow::into_owned),
                    );
                }
                last_cie.1.is_some()
            });
            lost = entry.is_none();
            let (Some(entry), Some(cie)) = (entry, &last_cie.1) else {
                offset = (offset + 4) & !3;
                continue;
            };
            let fde = entry
                .cie
                .and_then(|_| read_fde(entry.body, cie, self.section.address));
            match fde.filter(|(range, _)| !range.is_empty()) {
                // Linkers leave the entries of functions that they dropped, at address 0.
                Some((range, _)) if range.start == 0 && self.dialect == Dialect::DebugFrame => {
                    at_zero.push((range.end, offset));
                }
                Some((range, _)) => index.push((range.start, offset)),
                None => {}
            }
            offset = entry.body.end();
        }
        index.sort_unstable();
        index.shrink_to_fit();
        // A real function at 0 ends where the next begins, but for padding, and no other can be as long.
        at_zero.retain(|&(end, _)| index.first().is_none_or(|&(next, _)| end <= next));
        at_zero.sort_unstable();
        self.at_zero = match at_zero[..] {
            [.., (shorter, _), (end, _)] if shorter == end => None,
            _ => at_zero.last().map(|&(_, offset)| offset),
        };
        self.index = Index::Built(index);
        self.with_usual_cies()
    }

    fn with_usual_cies(mut self) -> Self {
        let section = &*self.section.bytes;
        for position in self.spread() {
            let offset = self
                .entry(position)
                .and_then(|(_, fde)| Entry::read(section, fde, self.dialect)?.cie);
            let cie =
                offset.and_then(|offset| Some((offset, self.cie(section, offset)?.into_owned())));
            self.usual_cies.extend(cie);
        }
        self
    }

    /// A few positions from all over the index, in rising order.
    fn spread(&self) -> [usize; 4] {
        let count = self.len();
        [0, count / 3, count / 3 * 2, count.saturating_sub(1)]
    }

    /// Whether the linker's table describes this section, judged by a few of its entries.
    fn header_is_sound(&self) -> bool {
        let mut previous = 0;
        self.spread().into_iter().all(|position| {
            self.entry(position).is_some_and(|(start, offset)| {
                core::mem::replace(&mut previous, start) <= start
                    && self
                        .read(offset)
                        .is_some_and(|fde| fde.range.start == start)
            })
        })
    }

    /// How many FDEs start at or before `address`.
    #[inline(never)]
    fn count_up_to(&self, address: u64) -> usize {
        match &self.index {
            Index::Header { base, pairs } => {
                let relative = address.wrapping_sub(*base) as i64;
                let (pairs, _) = pairs.as_chunks::<8>();
                // The FDEs of neighbours mostly share a page, whose translation takes as long as the rest of the search.
                let to_section = base.wrapping_sub(self.section.address);
                let near = |pair: &[u8; 8]| {
                    let offset = to_section.wrapping_add_signed(halves(pair).1);
                    prefetch::line(self.section.bytes.as_ptr().wrapping_add(offset as usize));
                };
                count_while(pairs, |pair| halves(pair).0 <= relative, near)
            }
            Index::Built(index) => count_while(index, |&(start, _)| start <= address, |_| {}),
            &Index::One(start, _) => usize::from(start <= address),
        }
    }

    /// The start address and section offset of the FDE at this position in the index.
    #[inline]
    fn entry(&self, position: usize) -> Option<(u64, usize)> {
        match &self.index {
            Index::Header { base, pairs } => {
                let (start, fde) = halves(pairs.as_chunks().0.get(position)?);
                let offset = base
                    .wrapping_add_signed(fde)
                    .wrapping_sub(self.section.address);
                Some((base.wrapping_add_signed(start), offset.try_into().ok()?))
            }
            Index::Built(index) => index.get(position).copied(),
            &Index::One(start, offset) => (position == 0).then_some((start, offset)),
        }
    }

    /// A quick test for the FDE at an offset. Every address in a gap is compared with several.
    #[inline(always)]
    fn surely_ends_by(&self, offset: usize, address: u64) -> bool {
        let end = Entry::read(&self.section.bytes, offset, self.dialect).and_then(|entry| {
            let cie = self.usual_cie(entry.cie?)?;
            Some(read_fde(entry.body, cie, self.section.address)?.0.end)
        });
        end.is_some_and(|end| end <= address)
    }

    #[inline(never)]
    fn read(&self, offset: usize) -> Option<Fde<'_>> {
        let section = &*self.section.bytes;
        let entry = Entry::read(section, offset, self.dialect)?;
        let cie = self.cie(section, entry.cie?)?;
        let (range, program) = read_fde(entry.body, &cie, self.section.address)?;
        Some(Fde {
            table: self,
            cie,
            range,
            program,
            unshadowed: 0..0,
        })
    }

    #[inline]
    fn cie(&self, section: &[u8], offset: usize) -> Option<Cow<'_, Cie>> {
        match self.usual_cie(offset) {
            Some(cie) => Some(Cow::Borrowed(cie)),
            None => Cie::read(section, offset, self.dialect, self.arch).map(Cow::Owned),
        }
    }

    #[inline(always)]
    fn usual_cie(&self, offset: usize) -> Option<&Cie> {
        let (_, cie) = self.usual_cies.iter().find(|(usual, _)| *usual == offset)?;
        Some(cie)
    }
}

/// As `partition_point`, but by quarters: a large table is seldom in the processor's cache, and three loads at once
/// take no longer than one. `near` is shown an item shortly before the result, as soon as one is known.
#[inline(always)]
fn count_while<T>(items: &[T], holds: impl Fn(&T) -> bool, near: impl Fn(&T)) -> usize {
    let (mut start, mut length) = (0, items.len());
    while length > 16 {
        let quarter = length / 4;
        let passed: usize = (1..4)
            .map(|n| usize::from(holds(&items[start + n * quarter])))
            .sum();
        (start, length) = (start + passed * quarter, length - 3 * quarter);
    }
    let items = &items[start..][..length];
    items.first().into_iter().for_each(near);
    start + items.partition_point(holds)
}

#[inline]
fn halves(pair: &[u8; 8]) -> (i64, i64) {
    let pair = i64::from_le_bytes(*pair);
    ((pair as i32).into(), pair >> 32)
}

/// The search table of `.eh_frame_hdr`, if it has the one form that linkers write.
fn header_index(arch: Arch, header: &Section) -> Option<Index> {
    const DATA_RELATIVE_SDATA4: u8 = 0x3b;
    let &[
        1,
        pointer_encoding,
        count_encoding,
        DATA_RELATIVE_SDATA4,
        ..,
    ] = &*header.bytes
    else {
        return None;
    };
    let bases = Bases {
        section: header.address,
        word: arch.facts().word,
    };
    let mut cursor = Cursor::new(&header.bytes, 4);
    cursor.number(pointer_encoding, bases.word)?;
    let count = cursor.pointer(count_encoding, bases)?;
    let pairs = cursor.take(count.checked_mul(8)?)?;
    Some(Index::Header {
        base: header.address,
        pairs: header.bytes.slice(pairs.position()..pairs.end())?,
    })
}

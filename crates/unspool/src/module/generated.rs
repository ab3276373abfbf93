//! One piece of code that a process made as it ran.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use super::Mapping;
use crate::support::id::Counter;
use crate::{Bytes, ModuleHandle};

static IDS: Counter = Counter::new();

/// A piece of generated code, such as one function of a JIT compiler's, for
/// [`AddressSpace::add_code`](crate::AddressSpace::add_code).
///
/// With a [module](crate::Module::generated), a walk crosses it by its CFI or its instructions.
/// Without one, only a frame pointer can. Its name and lines are for those who name the frames.
///
/// ```
/// use unspool::{AddressSpace, Arch, Function, GeneratedCode, Module};
///
/// let (start, code) = (0x7f00_0000, vec![0x50, 0xff, 0xd7, 0x58, 0xc3]);
/// let module = Module::generated(Arch::X86_64, start, code).functions([Function::new(start, 5)]);
/// let piece = GeneratedCode::new(start..start + 5).with_module(module.build().into());
///
/// let mut space = AddressSpace::new();
/// space.add_code(piece.with_name(b"thunk".to_vec()));
/// assert_eq!(space.code_at(start + 3).unwrap().name(), Some(&b"thunk"[..]));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct GeneratedCode {
    id: u64,
    pub(super) mapping: Mapping,
    name: Option<Bytes>,
    /// By rising offset.
    lines: Arc<[Line]>,
}

#[derive(Debug)]
struct Line {
    offset: u64,
    file: Bytes,
    number: u32,
}

impl GeneratedCode {
    /// Code at these runtime addresses, of which nothing else is known.
    pub fn new(range: Range<u64>) -> Self {
        Self {
            id: IDS.next(),
            mapping: Mapping::new(range, 0, None),
            name: None,
            lines: Arc::default(),
        }
    }

    /// Gives its module, whose file offset 0 is the piece's first byte. Pieces that are copies of
    /// one another can share a handle, and then share their cached rules.
    pub fn with_module(self, module: ModuleHandle) -> Self {
        Self {
            mapping: Mapping::new(self.range(), 0, Some(module)),
            ..self
        }
    }

    /// Gives its name.
    pub fn with_name(self, name: impl Into<Bytes>) -> Self {
        Self {
            name: Some(name.into()),
            ..self
        }
    }

    /// Gives its source: how far into the piece each line's code starts, the file, and the line.
    pub fn with_lines(self, lines: impl IntoIterator<Item = (u64, Bytes, u32)>) -> Self {
        let lines = lines.into_iter().map(|(offset, file, number)| Line {
            offset,
            file,
            number,
        });
        let mut lines: Vec<_> = lines.collect();
        lines.sort_by_key(|line| line.offset);
        Self {
            lines: lines.into(),
            ..self
        }
    }

    /// The same code, after a garbage collector has moved it to start at this runtime address.
    pub fn moved_to(self, start: u64) -> Self {
        let old = self.range();
        let range = start..start.saturating_add(old.end.saturating_sub(old.start));
        Self {
            mapping: Mapping::new(
                range,
                self.mapping.file_offset(),
                self.mapping.module().cloned(),
            ),
            ..self
        }
    }

    /// A new piece, with no name or lines, for one of several functions in this one's module.
    pub fn part(&self, range: Range<u64>) -> Self {
        let offset = self.mapping.file_offset_of(range.start);
        Self {
            mapping: Mapping::new(range.clone(), offset, self.mapping.module().cloned()),
            ..Self::new(range)
        }
    }

    /// A number that its clones and moved copies share, and no other piece ever has. An address
    /// may be used again, so keep names under this.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The runtime addresses.
    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.mapping.range()
    }

    /// The name, as the compiler gave it.
    pub fn name(&self) -> Option<&[u8]> {
        self.name.as_deref()
    }

    /// The source file and line of the instruction at a runtime address.
    pub fn line(&self, address: u64) -> Option<(&[u8], u32)> {
        let offset = address.checked_sub(self.range().start)?;
        let line = self.lines[..self.lines.partition_point(|line| line.offset <= offset)].last()?;
        Some((&line.file, line.number))
    }
}

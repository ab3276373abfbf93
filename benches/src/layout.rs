//! Where the peers find a binary's segments and CFI. It is read with `object`, and owes nothing to the code under test.

use std::ops::Range;

use object::{Object, ObjectSection, ObjectSegment};

/// Part of a file, and its address in the module.
#[derive(Clone, Debug)]
pub struct Piece {
    pub address: u64,
    pub file_range: Range<usize>,
}

impl Piece {
    fn new(address: u64, (offset, size): (u64, u64)) -> Self {
        Self {
            address,
            file_range: offset as usize..(offset + size) as usize,
        }
    }

    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.file_range.len() as u64
    }
}

#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub segments: Vec<Piece>,
    /// The executable segments.
    pub code: Vec<Piece>,
    pub text: Option<Piece>,
    pub got: Option<Piece>,
    pub eh_frame: Option<Piece>,
    pub eh_frame_hdr: Option<Piece>,
    /// Decompressed.
    pub debug_frame: Option<Vec<u8>>,
}

impl Layout {
    pub fn of(bytes: &[u8]) -> Self {
        let Ok(file) = object::File::parse(bytes) else {
            return Self::default();
        };
        let section = |name| {
            file.section_by_name(name)
                .and_then(|at| Some(Piece::new(at.address(), at.file_range()?)))
        };
        let debug_frame = file
            .section_by_name(".debug_frame")
            .and_then(|section| section.uncompressed_data().ok());
        let piece = |segment: object::Segment| Piece::new(segment.address(), segment.file_range());
        Self {
            segments: file.segments().map(piece).collect(),
            code: file
                .segments()
                .filter(|segment| segment.permissions().executable())
                .map(piece)
                .collect(),
            text: section(".text"),
            got: section(".got"),
            eh_frame: section(".eh_frame"),
            eh_frame_hdr: section(".eh_frame_hdr"),
            debug_frame: debug_frame.map(Vec::from),
        }
    }

    /// Whether the CFI is only in `.debug_frame`, as Go's is.
    pub fn needs_debug_frame(&self) -> bool {
        self.eh_frame.is_none() && self.debug_frame.is_some()
    }

    /// Runtime address minus module address, for a mapping of code that starts at `file_offset`.
    pub fn bias(&self, start: u64, file_offset: u64) -> Option<u64> {
        // A mapping starts at a page, and a binary that BOLT has rewritten has two executable segments.
        let holds = |piece: &&Piece| {
            (piece.file_range.start & !0xfff..piece.file_range.end)
                .contains(&(file_offset as usize))
        };
        let segment = self.code.iter().rfind(holds)?;
        let delta = segment
            .address
            .wrapping_sub(segment.file_range.start as u64);
        Some(start.wrapping_sub(file_offset).wrapping_sub(delta))
    }
}

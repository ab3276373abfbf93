//! Python frames in the form of native ones, for code that knows only those.

use foldhash::HashMap;
use unspool::{AddressSpace, CodeAddress, End, GeneratedCode, Method, OwnedTrace, Trace};
use unspool_elf::internal::{INTERPRETED, MAX_INTERPRETED};

use crate::{Entry, Frame};

const MISSING: &str = "[missing Python frames]";
const MAX_BYTES: usize = 32 << 20;

/// Gives each distinct line of each function an address that no code has, so that it can be an [`unspool::Frame`].
///
/// Its method is [`Method::Interpreted`]. The piece of code at its address has the name `py::NAME`, the file and the
/// line, by which a symbolizer names the frame. [`Entry::Missing`] is named `[missing Python frames]`.
#[derive(Debug, Default)]
pub struct Table {
    /// `None` stands for the missing frames.
    indexes: HashMap<Option<Frame>, usize>,
    pieces: Vec<GeneratedCode>,
    bytes: usize,
}

impl Table {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// The frame for an entry.
    pub fn frame(&mut self, entry: Entry) -> unspool::Frame {
        let index = match entry {
            Entry::Native(frame) => return frame,
            Entry::Python(frame) => self.index(Some(frame)),
            Entry::Missing => self.index(None),
        };
        unspool::Frame::new(
            CodeAddress::Exact(INTERPRETED + index as u64),
            Method::Interpreted,
        )
    }

    /// The piece for each address that has been given out, in that order.
    pub fn pieces(&self) -> &[GeneratedCode] {
        &self.pieces
    }

    /// A trace of at most `max_depth` of these entries, which ends as the native one did. Their pieces are added to `space`.
    pub fn trace(
        &mut self,
        entries: Vec<Entry>,
        native: Trace<'_>,
        max_depth: usize,
        space: &mut AddressSpace,
    ) -> OwnedTrace {
        let is_cut = entries.len() > max_depth;
        let frames: Vec<_> = entries
            .into_iter()
            .take(max_depth)
            .map(|it| self.frame(it))
            .collect();
        for frame in frames
            .iter()
            .filter(|it| it.method() == Method::Interpreted)
        {
            let piece = &self.pieces[(frame.address() - INTERPRETED) as usize];
            if space
                .code_at(frame.address())
                .is_none_or(|it| it.id() != piece.id())
            {
                space.add_code(piece.clone());
            }
        }
        match frames.last().filter(|_| is_cut) {
            Some(last) => Trace::new(&frames, End::DepthLimit, last.address()).into(),
            None => Trace::new(&frames, native.end(), native.end_address()).into(),
        }
    }

    fn index(&mut self, frame: Option<Frame>) -> usize {
        if let Some(&index) = self.indexes.get(&frame) {
            return index;
        }
        let index = self.pieces.len();
        let address = INTERPRETED + index as u64;
        let piece = GeneratedCode::new(address..address + 1);
        self.pieces.push(match &frame {
            None => piece.with_name(MISSING.as_bytes().to_vec()),
            Some(_) if index + 1 >= MAX_INTERPRETED || self.bytes > MAX_BYTES => {
                return self.index(None);
            }
            Some(frame) => {
                self.bytes += frame.name().len() + frame.file().len();
                let line = (0, frame.file().as_bytes().to_vec().into(), frame.line());
                (piece.with_name(format!("py::{}", frame.name()).into_bytes()))
                    .with_lines(Some(line).filter(|_| !frame.file().is_empty()))
            }
        });
        self.indexes.insert(frame, index);
        index
    }
}

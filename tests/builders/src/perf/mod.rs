//! Small builders for events, records, recordings and the binaries that they map.

mod container;
mod jitdump;
mod program;
mod properties;
mod records;

pub use container::*;
pub use jitdump::*;
pub use program::*;
pub use properties::*;
pub use records::*;

use unspool::{Arch, End};
use unspool_elf::Binaries;
use unspool_perf::{Sample, Session};

/// Bytes under construction, in either byte order.
#[derive(Clone, Default)]
pub struct Out {
    pub bytes: Vec<u8>,
    pub big: bool,
}

impl Out {
    pub fn new(big: bool) -> Self {
        Self {
            bytes: Vec::new(),
            big,
        }
    }

    fn int(mut self, value: u64, size: usize) -> Self {
        match self.big {
            true => self.bytes.extend(&value.to_be_bytes()[8 - size..]),
            false => self.bytes.extend(&value.to_le_bytes()[..size]),
        }
        self
    }

    pub fn u16(self, value: u16) -> Self {
        self.int(value.into(), 2)
    }

    pub fn u32(self, value: u32) -> Self {
        self.int(value.into(), 4)
    }

    pub fn words(self, values: &[u64]) -> Self {
        values.iter().fold(self, |out, &value| out.int(value, 8))
    }

    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend(bytes);
        self
    }

    /// With a NUL, and padded to a multiple of 8.
    pub fn text(self, text: &str) -> Self {
        self.raw(text.as_bytes()).raw(&[0; 8][text.len() % 8..])
    }

    pub fn when(self, condition: bool, add: impl FnOnce(Self) -> Self) -> Self {
        if condition { add(self) } else { self }
    }

    /// The bytes as the body of a record.
    pub fn record(self, kind: u32, misc: u16) -> Vec<u8> {
        let size = u16::try_from(self.bytes.len() + 8).unwrap();
        Self::new(self.big)
            .u32(kind)
            .u16(misc)
            .u16(size)
            .raw(&self.bytes)
            .bytes
    }
}

/// What a test keeps of a sample.
#[derive(Clone, Debug, PartialEq)]
pub struct Seen {
    pub time: u64,
    pub comm: String,
    pub event: String,
    pub period: u64,
    pub addresses: Vec<u64>,
    pub dsos: Vec<String>,
    pub end: End,
    pub after_loss: bool,
}

impl Seen {
    pub fn of(sample: &Sample<'_>) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            time: sample.time().unwrap_or(0),
            comm: text(sample.comm()),
            event: sample.event().name().to_owned(),
            period: sample.period(),
            addresses: sample
                .frames()
                .iter()
                .map(|frame| frame.lookup_address())
                .collect(),
            dsos: sample
                .locations()
                .map(|(_, location)| text(location.dso()))
                .collect(),
            end: sample.end(),
            after_loss: sample.after_loss(),
        }
    }

    /// Whether this is the whole stack of [`Spec::in_program`].
    pub fn is_in(&self, path: &str, base: u64) -> bool {
        self.end == End::Root
            && self.dsos == [path, path]
            && self.addresses == [base + IN_WORK, base + AFTER_CALL - 1]
    }
}

/// A session that knows no architecture, and finds only the [`Programs`].
pub fn bare_session() -> Session {
    Session::new(Binaries::new(Programs))
}

pub fn session(arch: Arch, event: &Attr) -> Session {
    let mut session = bare_session().with_arch(arch);
    session.add_event(&event.bytes(), &[event.id]).unwrap();
    session
}

pub fn feed(session: &mut Session, records: &[Vec<u8>]) -> Vec<Seen> {
    let mut seen = Vec::new();
    for record in records {
        session
            .feed(record, |sample| seen.push(Seen::of(sample)))
            .unwrap();
    }
    seen
}

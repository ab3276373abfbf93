//! `struct perf_event_attr`, which decides the layout of an event's records.

use super::{Cursor, Endian, Header, kind};
use crate::error::Cause;

/// The bits of `sample_type`.
pub mod field {
    pub const IP: u64 = 1;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const READ: u64 = 1 << 4;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const RAW: u64 = 1 << 10;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const REGS_USER: u64 = 1 << 12;
    pub const STACK_USER: u64 = 1 << 13;
    pub const IDENTIFIER: u64 = 1 << 16;
}

/// The positions of the one-bit flags.
pub mod flag {
    pub const INHERIT: u32 = 1;
    pub const EXCLUDE_USER: u32 = 4;
    pub const EXCLUDE_KERNEL: u32 = 5;
    pub const EXCLUDE_HV: u32 = 6;
    pub const FREQ: u32 = 10;
    /// Two bits.
    pub const PRECISE_IP: u32 = 15;
    pub const SAMPLE_ID_ALL: u32 = 18;
    pub const EXCLUDE_HOST: u32 = 19;
    pub const EXCLUDE_GUEST: u32 = 20;
    pub const USE_CLOCKID: u32 = 25;
    pub const CONTEXT_SWITCH: u32 = 26;
}

/// The offsets of the members.
pub mod offset {
    pub const SIZE: usize = 4;
    pub const CONFIG: usize = 8;
    pub const PERIOD: usize = 16;
    pub const SAMPLE_TYPE: usize = 24;
    pub const READ_FORMAT: usize = 32;
    pub const FLAGS: usize = 40;
    pub const BRANCH_SAMPLE_TYPE: usize = 72;
    pub const REGS_USER: usize = 80;
    pub const STACK_USER: usize = 88;
    pub const CLOCKID: usize = 92;
}

/// `PERF_ATTR_SIZE_VER0`, which a size of 0 stands for.
pub const FIRST_SIZE: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Attr {
    pub size: usize,
    pub kind: u32,
    pub config: u64,
    /// A frequency under [`flag::FREQ`].
    pub period: u64,
    pub sample_type: u64,
    pub read_format: u64,
    pub branch_sample_type: u64,
    pub register_mask: u64,
    pub stack_size: u32,
    clock: u32,
    flags: u64,
}

impl Attr {
    /// Members beyond the stored size are zero, and those that we do not know are ignored.
    pub fn parse(bytes: &[u8], endian: Endian) -> Result<Self, Cause> {
        let size = match Cursor::new(bytes, endian).at(offset::SIZE).u32() {
            None | Some(0) => FIRST_SIZE,
            Some(size) => size as usize,
        };
        let bytes = bytes.get(..size).filter(|_| size >= FIRST_SIZE);
        let bytes = bytes.ok_or(Cause::Damaged(
            "an event's attributes have an impossible size",
        ))?;
        let cursor = Cursor::new(bytes, endian);
        let word = |at| cursor.at(at).u64().unwrap_or(0);
        let half = |at| cursor.at(at).u32().unwrap_or(0);
        let attr = Self {
            size,
            kind: half(0),
            config: word(offset::CONFIG),
            period: word(offset::PERIOD),
            sample_type: word(offset::SAMPLE_TYPE),
            read_format: word(offset::READ_FORMAT),
            branch_sample_type: word(offset::BRANCH_SAMPLE_TYPE),
            register_mask: word(offset::REGS_USER),
            stack_size: half(offset::STACK_USER),
            clock: half(offset::CLOCKID),
            // A big-endian compiler fills a bit field from the top.
            flags: match endian {
                Endian::Little => word(offset::FLAGS),
                Endian::Big => word(offset::FLAGS).reverse_bits(),
            },
        };
        attr.refuse_unknown_fields()?;
        Ok(attr)
    }

    /// A field from a newer kernel could lie anywhere, and move those that we read.
    fn refuse_unknown_fields(&self) -> Result<(), Cause> {
        for (used, name, bits, known) in [
            (true, "sample_type", self.sample_type, 25),
            (self.has(field::READ), "read_format", self.read_format, 5),
            (
                self.has(field::BRANCH_STACK),
                "branch_sample_type",
                self.branch_sample_type,
                20,
            ),
        ] {
            let unknown = bits >> known << known;
            if used && unknown != 0 {
                return Err(Cause::Unsupported(format!(
                    "an event has the unknown bits {unknown:#x} in its {name}"
                )));
            }
        }
        Ok(())
    }

    /// Whether samples have any of these fields.
    #[inline]
    pub fn has(&self, fields: u64) -> bool {
        self.sample_type & fields != 0
    }

    #[inline]
    pub fn flag(&self, position: u32) -> bool {
        self.flags >> position & 1 != 0
    }

    /// Whether times are of `CLOCK_MONOTONIC`, as with `perf record -k 1`.
    pub fn is_monotonic(&self) -> bool {
        self.flag(flag::USE_CLOCKID) && self.clock == 1
    }

    /// The bytes taken by those of these one-word fields that are present.
    #[inline]
    pub fn size_of(&self, fields: u64) -> usize {
        8 * (self.sample_type & fields).count_ones() as usize
    }

    /// Where a record of the kernel holds its event's id.
    #[inline]
    pub fn id_position(&self, header: Header) -> Option<usize> {
        use field::*;
        match (self.has(IDENTIFIER), self.has(ID)) {
            (true, _) => self.position(header, 0, IDENTIFIER),
            (_, true) => self.position(header, IP | TID | TIME | ADDR, ID | STREAM_ID | CPU),
            _ => None,
        }
    }

    /// Where a record of the kernel holds its time.
    #[inline]
    pub fn time_position(&self, header: Header) -> Option<usize> {
        use field::*;
        let position = self.position(
            header,
            IDENTIFIER | IP | TID,
            TIME | ID | STREAM_ID | CPU | IDENTIFIER,
        );
        position.filter(|_| self.has(TIME))
    }

    /// Where a record other than a sample holds its pid and tid.
    pub fn trailer_position(&self, header: Header) -> Option<usize> {
        use field::*;
        let position = self.position(header, 0, TID | TIME | ID | STREAM_ID | CPU | IDENTIFIER);
        position.filter(|_| self.has(TID))
    }

    /// A sample has the field after `before`. Other records end with `last`, which starts with it.
    #[inline]
    fn position(&self, header: Header, before: u64, last: u64) -> Option<usize> {
        if header.kind == kind::SAMPLE {
            return Some(Header::SIZE + self.size_of(before));
        }
        let position = header.size.checked_sub(self.size_of(last))?;
        (self.flag(flag::SAMPLE_ID_ALL) && position >= Header::SIZE).then_some(position)
    }
}

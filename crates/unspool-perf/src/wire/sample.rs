//! The fields of a sample record, in the order of the kernel's `perf_output_sample`.

use std::ops::Range;

use super::attr::{Attr, field, flag};
use super::{Cursor, Header, Mode};

/// The markers in a callchain.
pub mod context {
    #[cfg(feature = "file")]
    pub const KERNEL: u64 = -128i64 as u64;
    pub const USER: u64 = -512i64 as u64;
    /// A cookie follows, and the user frames come in a later record.
    pub const USER_DEFERRED: u64 = -640i64 as u64;
    /// No address is this high.
    pub const LOWEST: u64 = -4095i64 as u64;
}

/// The values of the word before the user registers.
pub mod abi {
    pub const NONE: u64 = 0;
    pub const BITS_32: u64 = 1;
    pub const BITS_64: u64 = 2;
}

const READ_TIMES: u64 = 0b11;
const READ_ID: u64 = 1 << 2;
const READ_GROUP: u64 = 1 << 3;
const READ_LOST: u64 = 1 << 4;

pub const BRANCH_CALL_STACK: u64 = 1 << 11;
const BRANCH_HW_INDEX: u64 = 1 << 17;
const BRANCH_COUNTERS: u64 = 1 << 19;

/// A sample up to its user stack. Ranges are of the record's bytes.
#[derive(Clone, Debug, Default)]
pub struct Fields {
    pub mode: Mode,
    pub ip: Option<u64>,
    pub pid: i32,
    pub tid: i32,
    pub time: Option<u64>,
    pub cpu: Option<u32>,
    pub period: u64,
    /// The values of READ, after any member count.
    counters: Range<usize>,
    /// The addresses and markers, after their count. Empty, at its place, if there is no chain.
    pub callchain: Range<usize>,
    /// A tracepoint's payload, or a BPF program's, after its size.
    pub raw: Range<usize>,
    /// Three words each: from, to and flags.
    pub branches: Range<usize>,
    pub abi: u64,
    pub registers: Range<usize>,
    /// Only the bytes that the kernel could copy.
    pub stack: Range<usize>,
    /// The registers and the stack, with their lengths and padding.
    pub user_state: Range<usize>,
}

impl Fields {
    /// `None` if the record is shorter than its own lengths say.
    #[inline]
    pub fn parse(record: Cursor<'_>, header: Header, attr: &Attr) -> Option<Self> {
        let mut cursor = record.at(Header::SIZE + attr.size_of(field::IDENTIFIER));
        let mut fields = Self {
            mode: header.mode(),
            pid: -1,
            tid: -1,
            ..Self::default()
        };
        fields.ip = cursor.u64_if(attr.has(field::IP))?;
        if attr.has(field::TID) {
            (fields.pid, fields.tid) = (cursor.i32()?, cursor.i32()?);
        }
        fields.time = cursor.u64_if(attr.has(field::TIME))?;
        cursor.skip(1, attr.size_of(field::ADDR | field::ID | field::STREAM_ID))?;
        if attr.has(field::CPU) {
            fields.cpu = Some(cursor.u32()?);
            cursor.u32()?;
        }
        let fixed_period = if attr.flag(flag::FREQ) {
            1
        } else {
            attr.period
        };
        fields.period = cursor
            .u64_if(attr.has(field::PERIOD))?
            .unwrap_or(fixed_period);
        if attr.has(field::READ) {
            let (before, _, stride) = counter_layout(attr.read_format);
            let members = cursor
                .u64_if(attr.read_format & READ_GROUP != 0)?
                .unwrap_or(1);
            cursor.skip(1, before)?;
            fields.counters = cursor.skip(members, stride)?;
        }
        let depth = cursor.u64_if(attr.has(field::CALLCHAIN))?.unwrap_or(0);
        fields.callchain = cursor.skip(depth, 8)?;
        if attr.has(field::RAW) {
            let size = cursor.u32()?;
            fields.raw = cursor.skip(size.into(), 1)?;
        }
        if attr.has(field::BRANCH_STACK) {
            let count = cursor.u64()?;
            cursor.u64_if(attr.branch_sample_type & BRANCH_HW_INDEX != 0)?;
            fields.branches = cursor.skip(count, 24)?;
            if attr.branch_sample_type & BRANCH_COUNTERS != 0 {
                cursor.skip(count, 8)?;
            }
        }
        fields.parse_user_state(cursor, attr)?;
        Some(fields)
    }

    #[inline]
    fn parse_user_state(&mut self, mut cursor: Cursor<'_>, attr: &Attr) -> Option<()> {
        let start = cursor.position();
        self.abi = cursor
            .u64_if(attr.has(field::REGS_USER))?
            .unwrap_or(abi::NONE);
        if self.abi > abi::BITS_64 {
            // Registers of an unknown form are of unknown length, so the stack cannot be found.
            self.user_state = start..start + 8 + cursor.rest().len();
            return Some(());
        }
        if self.abi != abi::NONE {
            self.registers = cursor.skip(attr.register_mask.count_ones().into(), 8)?;
        }
        let size = cursor.u64_if(attr.has(field::STACK_USER))?.unwrap_or(0);
        if size != 0 {
            let room = cursor.skip(size, 1)?;
            let copied = cursor.u64().filter(|&copied| copied <= size)?;
            self.stack = room.start..room.start + copied as usize;
        }
        self.user_state = start..cursor.position();
        Some(())
    }

    /// Today's `perf record --off-cpu` leaves the ordinary fields empty or untrue, and puts
    /// the thread, its time asleep and its user chain in the payload (`__set_offcpu_sample`).
    pub fn read_off_cpu(&mut self, record: Cursor<'_>) -> Option<()> {
        let mut cursor = record.at(self.raw.start);
        (self.pid, self.tid, self.period) = (cursor.i32()?, cursor.i32()?, cursor.u64()?);
        let depth = cursor.u64()?;
        self.callchain = cursor
            .skip(depth, 8)
            .filter(|chain| chain.end <= self.raw.end)?;
        self.ip = record.words(self.callchain.clone()).nth(1);
        self.mode = Mode::User;
        Some(())
    }

    /// Whether the kernel copied less of the stack than it had made room for, which it does when it
    /// meets a page that is not present. The record's last word of user state is the length copied.
    #[cfg(feature = "code-analysis")]
    pub fn is_copy_short(&self) -> bool {
        self.stack.start != 0 && self.stack.end + 8 < self.user_state.end
    }

    /// The id and the running total of each counter that was read, if the ids were recorded.
    pub fn counters<'a>(
        &self,
        record: Cursor<'a>,
        attr: &Attr,
    ) -> Option<impl Iterator<Item = (u64, u64)> + use<'a>> {
        if !attr.has(field::READ) || attr.read_format & READ_ID == 0 {
            return None;
        }
        let (_, id, stride) = counter_layout(attr.read_format);
        let counter = move |at| record.at(at + id).u64().zip(record.at(at).u64());
        Some(self.counters.clone().step_by(stride).filter_map(counter))
    }
}

/// The bytes before the first value, from a value to its id, and from one value to the next.
fn counter_layout(format: u64) -> (usize, usize, usize) {
    let size = |bits: u64| 8 * (format & bits).count_ones() as usize;
    let (times, rest) = (size(READ_TIMES), size(READ_ID | READ_LOST));
    if format & READ_GROUP != 0 {
        (times, 8, 8 + rest)
    } else {
        (0, 8 + times, 8 + times + rest)
    }
}

//! The layout of perf records, after `include/uapi/linux/perf_event.h`.

pub mod attr;
mod cursor;
#[cfg_attr(not(feature = "file"), allow(dead_code))]
pub mod kept;
pub mod labels;
pub mod sample;
pub mod sideband;
pub mod switch;

pub use cursor::{Cursor, Endian, until_nul};

/// The record types. Those from 64 up are the perf tool's own (`tools/lib/perf/include/perf/event.h`).
#[cfg_attr(not(feature = "zstd"), allow(dead_code))]
pub mod kind {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const LOST_SAMPLES: u32 = 13;
    pub const SWITCH: u32 = 14;
    pub const SWITCH_CPU_WIDE: u32 = 15;
    pub const KSYMBOL: u32 = 17;
    pub const CALLCHAIN_DEFERRED: u32 = 22;
    pub const FIRST_OF_TOOL: u32 = 64;
    pub const ATTR: u32 = 64;
    pub const EVENT_TYPE: u32 = 65;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUXTRACE_INFO: u32 = 70;
    pub const AUXTRACE: u32 = 71;
    pub const THREAD_MAP: u32 = 73;
    pub const EVENT_UPDATE: u32 = 78;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
}

/// What the processor was running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    Kernel,
    #[default]
    User,
    /// A hypervisor or a guest, whose mappings are not those of this machine.
    Foreign,
}

/// `struct perf_event_header`.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub kind: u32,
    pub misc: u16,
    pub size: usize,
}

impl Header {
    pub const SIZE: usize = 8;

    #[inline]
    pub fn parse(bytes: &[u8], endian: Endian) -> Option<Self> {
        let mut cursor = Cursor::new(bytes, endian);
        Some(Self {
            kind: cursor.u32()?,
            misc: cursor.u16()?,
            size: cursor.u16()?.into(),
        })
    }

    #[inline]
    pub fn mode(self) -> Mode {
        match self.misc & 7 {
            1 => Mode::Kernel,
            0 | 2 => Mode::User,
            _ => Mode::Foreign,
        }
    }

    #[inline]
    pub fn has(self, misc_bit: u32) -> bool {
        self.misc >> misc_bit & 1 != 0
    }
}

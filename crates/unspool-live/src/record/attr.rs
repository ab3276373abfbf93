//! `struct perf_event_attr`, the names of events, and the layout of the records that ours give.

use std::{ptr, slice};

use unspool_elf::{Binaries, Search};
use unspool_perf::Session;

use super::Error;

pub const HARDWARE: u32 = 0;
pub const SOFTWARE: u32 = 1;
const CACHE: u32 = 3;
const RAW: u32 = 4;

pub const CYCLES: (u32, u64) = (HARDWARE, 0);
pub const CPU_CLOCK: (u32, u64) = (SOFTWARE, 0);
pub const CONTEXT_SWITCHES: (u32, u64) = (SOFTWARE, 3);
const MIGRATIONS: (u32, u64) = (SOFTWARE, 4);
pub const DUMMY: (u32, u64) = (SOFTWARE, 9);

/// The one-bit fields, by their place in the declaration.
pub mod flag {
    const fn bit(position: u32) -> u64 {
        match cfg!(target_endian = "little") {
            true => 1 << position,
            false => 1 << (63 - position),
        }
    }

    pub const DISABLED: u64 = bit(0);
    pub const INHERIT: u64 = bit(1);
    pub const EXCLUDE_USER: u64 = bit(4);
    pub const EXCLUDE_KERNEL: u64 = bit(5);
    pub const EXCLUDE_HYPERVISOR: u64 = bit(6);
    /// `mmap`, `comm`, `task`, `mmap_data`, `mmap2` and `comm_exec`.
    pub const TRACK: u64 = bit(8) | bit(9) | bit(13) | bit(17) | bit(23) | bit(24);
    pub const FREQ: u64 = bit(10);
    pub const ENABLE_ON_EXEC: u64 = bit(12);
    pub const SAMPLE_ID_ALL: u64 = bit(18);
    pub const EXCLUDE_GUEST: u64 = bit(20);
    pub const EXCLUDE_CALLCHAIN_KERNEL: u64 = bit(21);
    pub const EXCLUDE_CALLCHAIN_USER: u64 = bit(22);
    pub const USE_CLOCKID: u64 = bit(25);
    pub const CONTEXT_SWITCH: u64 = bit(26);
    pub const BUILD_ID: u64 = bit(34);
}

/// `PERF_FORMAT_LOST`: a read of the event gives its count, and then the records that it lost.
pub const READ_LOST: u64 = 1 << 4;
/// The most that perf's own snapshot can hold.
pub const SNAPSHOT_SIZE: u32 = 65_528;

/// IP, TID, TIME, CALLCHAIN, CPU, PERIOD, REGS_USER, STACK_USER and IDENTIFIER.
const SAMPLE_TYPE: u64 = 0b1_0011_0001_1010_0111;

/// Where those fields lie in a sample.
pub mod offset {
    pub const TIME: usize = 32;
    pub const CPU: usize = 40;
    pub const CALLCHAIN: usize = 56;
    /// Any other record ends with the task, the time, the CPU and the event's id.
    pub const TRAILER: usize = 32;
    pub const TIME_FROM_END: usize = 24;
}

/// The registers that `perf record --call-graph dwarf` asks for.
pub const REGISTERS: u64 = match () {
    _ if cfg!(target_arch = "x86_64") => 0xff_0fff,
    _ if cfg!(target_arch = "aarch64") => 0x1_ffff_ffff,
    _ if cfg!(target_arch = "riscv64") => 0xffff_ffff,
    _ => 0xffff,
};

/// `PERF_ATTR_SIZE_VER5`. perf refuses a file whose attributes are newer than itself.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Attr {
    pub kind: u32,
    size: u32,
    pub config: u64,
    /// A frequency under [`flag::FREQ`].
    pub period: u64,
    sample_type: u64,
    pub read_format: u64,
    pub flags: u64,
    unused: [u64; 4],
    registers: u64,
    pub stack_size: u32,
    clock: i32,
    unused_too: [u64; 2],
}

impl Attr {
    /// An event that is off, and has the clock that JIT compilers use in their jitdump files.
    pub fn new((kind, config): (u32, u64)) -> Self {
        Self {
            kind,
            size: size_of::<Self>() as u32,
            config,
            period: 1,
            sample_type: SAMPLE_TYPE,
            flags: flag::DISABLED | flag::SAMPLE_ID_ALL | flag::EXCLUDE_GUEST | flag::USE_CLOCKID,
            registers: REGISTERS,
            clock: libc::CLOCK_MONOTONIC,
            ..Self::default()
        }
    }

    /// An event as perf spells it: a generic name or `rHEX`, and then perhaps `:u` or `:k`.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (name, flags) = match text.rsplit_once(':') {
            Some((name, "u")) => (name, flag::EXCLUDE_KERNEL),
            Some((name, "k")) => (name, flag::EXCLUDE_USER),
            _ => (text, 0),
        };
        let name = match name {
            "cpu-cycles" => "cycles",
            "branch-instructions" => "branches",
            "faults" => "page-faults",
            "cs" => "context-switches",
            "migrations" => "cpu-migrations",
            other => other,
        };
        let raw = || Some((RAW, u64::from_str_radix(name.strip_prefix('r')?, 16).ok()?));
        let event = generic(name).or_else(raw).ok_or_else(|| {
            Error::new(format_args!(
                "unknown event {text}: give one of perf's hardware, cache or software events, such as \
                 cycles, LLC-load-misses or page-faults, or a raw one as rHEX, with :u or :k at most"
            ))
        })?;
        let mut attr = Self::new(event);
        if flags != 0 {
            attr.exclude(flags);
        }
        Ok(attr)
    }

    /// Leaves out the kernel or user space, with the other flags as perf has them for `:u` and `:k`.
    pub fn exclude(&mut self, side: u64) {
        self.flags = self.flags & !flag::EXCLUDE_GUEST | side | flag::EXCLUDE_HYPERVISOR;
        // A sample can skid into the kernel, so new kernels count its chain as privileged even then.
        if side == flag::EXCLUDE_KERNEL {
            self.flags |= flag::EXCLUDE_CALLCHAIN_KERNEL;
        }
    }

    /// Whether it would never fire with the kernel left out, as that is where threads are switched.
    pub fn needs_kernel(&self) -> bool {
        self.flags & flag::EXCLUDE_USER != 0
            || [CONTEXT_SWITCHES, MIGRATIONS].contains(&(self.kind, self.config))
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the struct is integers without padding.
        unsafe { slice::from_raw_parts(ptr::from_ref(self).cast(), size_of::<Self>()) }
    }

    pub fn name(&self) -> String {
        let mut session = Session::new(Binaries::new(Search::new()));
        let index = session.add_event(self.bytes(), &[]);
        index.map_or(String::new(), |index| {
            session.events()[index].name().to_owned()
        })
    }
}

/// The event that a session would give this name, so that there is one table of names.
fn generic(name: &str) -> Option<(u32, u64)> {
    let hardware = (0..10).map(|config| (HARDWARE, config));
    let software = (0..DUMMY.1).map(|config| (SOFTWARE, config));
    // Seven caches, three operations, and accesses or misses.
    let caches = (0..42).map(|n| (CACHE, (n % 7) | (n / 7 % 3) << 8 | (n / 21) << 16));
    let mut all = hardware.chain(software).chain(caches);
    all.find(|&event| Attr::new(event).name() == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_spelt_as_in_perf() {
        let parse = |text| Attr::parse(text).ok().map(|attr| (attr.kind, attr.config));
        assert_eq!(parse("cpu-cycles"), Some((0, 0)));
        assert_eq!(parse("ref-cycles:k"), Some((0, 9)));
        assert_eq!(parse("major-faults"), Some((1, 6)));
        assert_eq!(parse("dTLB-store-misses"), Some((3, 0x1_0103)));
        assert_eq!(parse("r1a8"), Some((4, 0x1a8)));
        assert_eq!(Attr::parse("task-clock:u").unwrap().name(), "task-clock:u");
        for unknown in ["", "r", "dummy", "sched:sched_switch", "cycles:x"] {
            assert_eq!(parse(unknown), None, "{unknown}");
        }
    }
}

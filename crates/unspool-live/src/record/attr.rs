//! The attributes of our events, and the layout of the records that they give.

use std::ops::{Deref, DerefMut};
use std::{ptr, slice};

use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use super::Error;

pub const CONTEXT_SWITCHES: (u32, u64) = software(abi::PERF_COUNT_SW_CONTEXT_SWITCHES);
pub const DUMMY: (u32, u64) = software(abi::PERF_COUNT_SW_DUMMY);
const MIGRATIONS: (u32, u64) = software(abi::PERF_COUNT_SW_CPU_MIGRATIONS);
const CLOCKS: [(u32, u64); 2] = [
    software(abi::PERF_COUNT_SW_CPU_CLOCK),
    software(abi::PERF_COUNT_SW_TASK_CLOCK),
];

const fn software(config: abi::perf_sw_ids) -> (u32, u64) {
    (abi::PERF_TYPE_SOFTWARE, config as u64)
}

/// The side of a sample that an event can leave out.
pub mod flag {
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct Side(bool);

    pub const EXCLUDE_USER: Side = Side(false);
    pub const EXCLUDE_KERNEL: Side = Side(true);
}

/// The most that perf's own snapshot can hold.
pub const SNAPSHOT_SIZE: u32 = 65_528;

const SAMPLE_TYPE: u64 = (abi::PERF_SAMPLE_IDENTIFIER
    | abi::PERF_SAMPLE_IP
    | abi::PERF_SAMPLE_TID
    | abi::PERF_SAMPLE_TIME
    | abi::PERF_SAMPLE_CPU
    | abi::PERF_SAMPLE_PERIOD
    | abi::PERF_SAMPLE_CALLCHAIN
    | abi::PERF_SAMPLE_REGS_USER
    | abi::PERF_SAMPLE_STACK_USER) as u64;

/// Where those fields lie in a sample.
pub mod offset {
    pub const ID: usize = 8;
    pub const PID: usize = 24;
    pub const TID: usize = 28;
    pub const TIME: usize = 32;
    pub const CPU: usize = 40;
    pub const PERIOD: usize = 48;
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

/// aarch64's VG, which the CFI of a frame with SVE vectors needs. Only a hardware event can have it, and only
/// on a processor with SVE.
pub const VECTOR_LENGTH: u64 = (cfg!(target_arch = "aarch64") as u64) << 46;

#[derive(Clone, Copy)]
pub struct Attr(perf_event_attr);

impl Deref for Attr {
    type Target = perf_event_attr;

    fn deref(&self) -> &perf_event_attr {
        &self.0
    }
}

impl DerefMut for Attr {
    fn deref_mut(&mut self) -> &mut perf_event_attr {
        &mut self.0
    }
}

impl Attr {
    /// An event that is off, and has the clock that JIT compilers use in their jitdump files.
    pub fn new((kind, config): (u32, u64)) -> Self {
        let mut attr = Self(perf_event_attr::default());
        (attr.type_, attr.config, attr.sample_period) = (kind, config, 1);
        // perf refuses a file whose attributes are newer than itself.
        attr.size = abi::PERF_ATTR_SIZE_VER5;
        (attr.sample_type, attr.sample_regs_user) = (SAMPLE_TYPE, REGISTERS);
        attr.clockid = libc::CLOCK_MONOTONIC;
        attr.set_use_clockid(1);
        attr.set_disabled(1);
        attr.set_sample_id_all(1);
        attr.set_exclude_guest(1);
        attr
    }

    /// An event as perf spells it: a generic name or `rHEX`, and then perhaps modifiers.
    ///
    /// `p` and `P` are accepted and have no effect. They would move the sampled pc back to where the
    /// counter overflowed, and the stack is that of the interrupt.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (name, modifiers) = text.split_once(':').unwrap_or((text, ""));
        let raw = || {
            let config = u64::from_str_radix(name.strip_prefix('r')?, 16).ok()?;
            Some((abi::PERF_TYPE_RAW, config))
        };
        let event = unspool_perf::internal::generic_event(name).or_else(raw);
        let event = event
            .filter(|&event| event != DUMMY && modifiers.chars().all(|it| "ukpP".contains(it)))
            .ok_or_else(|| {
                Error::new(format_args!(
                    "unknown event {text}: give one of perf's hardware, cache or software events, such as \
                     cycles, LLC-load-misses or page-faults, or a raw one as rHEX, with :u or :k at most"
                ))
            })?;
        let mut attr = Self::new(event);
        match (modifiers.contains('u'), modifiers.contains('k')) {
            (true, false) => attr.exclude(flag::EXCLUDE_KERNEL),
            (false, true) => attr.exclude(flag::EXCLUDE_USER),
            _ => {}
        }
        Ok(attr)
    }

    /// Leaves out the kernel or user space, with the other flags as perf has them for `:u` and `:k`.
    pub fn exclude(&mut self, side: flag::Side) {
        self.set_exclude_guest(0);
        self.set_exclude_hv(1);
        if side == flag::EXCLUDE_USER {
            return self.set_exclude_user(1);
        }
        self.set_exclude_kernel(1);
        // A sample can skid into the kernel, so new kernels count its chain as privileged even then.
        self.set_exclude_callchain_kernel(1);
    }

    /// Has the kernel report tasks and mappings with this event's records.
    pub fn track(&mut self) {
        self.set_task(1);
        self.set_comm(1);
        self.set_comm_exec(1);
        self.set_mmap(1);
        self.set_mmap2(1);
        self.set_mmap_data(1);
    }

    fn is_clock(&self) -> bool {
        CLOCKS.contains(&(self.type_, self.config))
    }

    /// A clock's timer fires at most every 10 µs, whatever period its samples state (`perf_swevent_hrtimer`).
    pub fn least_period(&self) -> u64 {
        if self.is_clock() { 10_000 } else { 1 }
    }

    /// The nanoseconds between the ticks of a clock.
    pub fn tick(&self) -> Option<u64> {
        self.is_clock().then(|| match self.freq() {
            0 => self.sample_period,
            _ => 1_000_000_000 / self.sample_freq,
        })
    }

    /// Whether all that it counts is sampled, in the kernel too. A clock counts the side that it leaves out.
    pub fn samples_all_time(&self) -> bool {
        let is_timed = self.type_ != abi::PERF_TYPE_SOFTWARE || self.is_clock();
        is_timed && self.exclude_kernel() == 0 && self.exclude_user() == 0
    }

    /// Whether it would never fire with the kernel left out, as that is where threads are switched.
    pub fn needs_kernel(&self) -> bool {
        self.exclude_user() != 0
            || [CONTEXT_SWITCHES, MIGRATIONS].contains(&(self.type_, self.config))
    }

    /// The attributes to open it with on a CPU that the PMU of this type serves, where a processor has
    /// several kinds of core.
    ///
    /// The kernel gives a generic event to the PMU in the top half of its config, or else to that of
    /// `PERF_TYPE_RAW` (`perf_init_event`). On Intel that is `cpu_core`, which refuses the other cores
    /// (`x86_pmu_event_init`).
    pub fn on_pmu(mut self, pmu: u32) -> Self {
        match self.type_ {
            abi::PERF_TYPE_HARDWARE | abi::PERF_TYPE_HW_CACHE => {
                self.config |= u64::from(pmu) << abi::PERF_PMU_TYPE_SHIFT
            }
            abi::PERF_TYPE_RAW => self.type_ = pmu,
            _ => {}
        }
        self
    }

    /// Whether its samples cannot be asked for their period. The kernel would then sample every
    /// occurrence of a software event, whatever period it was given (`perf_swevent_event`).
    pub fn omits_period(&self) -> bool {
        self.type_ == abi::PERF_TYPE_SOFTWARE
            && !self.is_clock()
            && self.freq() == 0
            && self.sample_period > 1
    }

    /// What the kernel is given. A sample that [omits its period](Self::omits_period) has another word
    /// before its CPU, so that all later fields keep their places until the period is put back.
    pub fn for_kernel(&self) -> perf_event_attr {
        let mut attr = self.0;
        if self.omits_period() {
            attr.sample_type ^= u64::from(abi::PERF_SAMPLE_PERIOD | abi::PERF_SAMPLE_ADDR);
        }
        attr
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the struct is integers without padding, and longer than the size that it states.
        unsafe { slice::from_raw_parts(ptr::from_ref(&self.0).cast(), self.size as usize) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_spelt_as_in_perf() {
        let parse = |text| Attr::parse(text).ok().map(|attr| (attr.type_, attr.config));
        assert_eq!(parse("cpu-cycles"), Some((0, 0)));
        assert_eq!(parse("cycles:P"), Some((0, 0)));
        assert_eq!(parse("ref-cycles:k"), Some((0, 9)));
        assert_eq!(parse("major-faults"), Some((1, 6)));
        assert_eq!(parse("dTLB-store-misses"), Some((3, 0x1_0103)));
        assert_eq!(parse("r1a8"), Some((4, 0x1a8)));
        for unknown in ["", "r", "dummy", "sched:sched_switch", "cycles:x"] {
            assert_eq!(parse(unknown), None, "{unknown}");
        }
        let sides = |text| Attr::parse(text).map(|it| (it.exclude_user(), it.exclude_kernel()));
        assert_eq!(sides("task-clock:upp").unwrap(), (0, 1));
        assert_eq!(sides("task-clock:k").unwrap(), (1, 0));
        assert_eq!(sides("task-clock:uk").unwrap(), (0, 0));
    }

    #[test]
    fn a_kind_of_core_is_named_in_the_config_or_for_a_raw_event_in_the_type() {
        let on_atom = |text| Attr::parse(text).unwrap().on_pmu(10);
        let on_atom = |text| (on_atom(text).type_, on_atom(text).config);
        assert_eq!(on_atom("instructions"), (0, 0xa_0000_0001));
        assert_eq!(on_atom("LLC-loads"), (3, 0xa_0000_0002));
        assert_eq!(on_atom("r3c"), (10, 0x3c));
        assert_eq!(on_atom("cpu-clock"), (1, 0));
    }
}

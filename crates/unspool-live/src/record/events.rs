//! Opening the events: one descriptor for each event, thread and CPU, all writing to that CPU's ring.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use perf_event_open_sys::{bindings as abi, ioctls, perf_event_open};

use super::attr::{self, Attr, flag};
use super::ring::Ring;
use super::system::{self, kernel_setting};
use super::{Error, Rate, Recorder};

/// The calling thread, to `perf_event_open`.
pub const THIS_THREAD: u32 = 0;

const MAX_RATE: &str = "perf_event_max_sample_rate";

pub struct Event {
    /// As it was asked for.
    name: String,
    pub attr: Attr,
    pub ids: Vec<u64>,
    files: Vec<File>,
}

impl Event {
    /// The sum, over all threads and CPUs, of this word of what a read gives.
    fn total(&self, index: usize) -> u64 {
        let read = |mut file: &File| {
            let mut values = [0; 16];
            let size = file.read(&mut values).unwrap_or(0);
            super::records::word(&values[..size], 8 * index)
        };
        self.files.iter().map(read).sum()
    }
}

pub struct Events {
    pub list: Vec<Event>,
    /// The type of each CPU's PMU, if the processor has several kinds of core.
    pmus: HashMap<u32, u32>,
    /// Whether a clock stands in for cycles that were asked for, by name or by a period.
    lacks_cycles: bool,
}

impl Events {
    /// Finds the most that this kernel and our privileges allow of what was asked for.
    pub fn choose(options: &Recorder, cpus: &[u32], has_bpf: bool) -> Result<Self, Error> {
        let mut events = Self {
            list: Vec::new(),
            lacks_cycles: false,
            pmus: system::hybrid_pmus("/sys/bus/event_source/devices".as_ref()),
        };
        let complete = |mut attr: Attr| {
            attr.set_inherit(options.children.into());
            // The BPF program gives both of these.
            if !has_bpf {
                attr.sample_stack_user = attr::SNAPSHOT_SIZE;
                attr.sample_regs_user |= attr::VECTOR_LENGTH;
            }
            attr
        };
        let mut add_sampled = |name: &str| {
            let mut attr = complete(Attr::parse(name)?);
            match options.rate {
                Rate::Frequency(0) | Rate::Period(0) => {
                    return Err(Error::new("the frequency or period must be at least 1"));
                }
                Rate::Frequency(hertz) => {
                    attr.sample_freq = hertz.into();
                    attr.set_freq(1);
                }
                Rate::Period(period) => {
                    attr.sample_period = period.clamp(attr.least_period(), i64::MAX as u64)
                }
            }
            if events.list.is_empty() {
                attr.track();
                attr.set_context_switch(options.off_cpu.into());
            }
            events.add(name, attr, cpus)
        };
        let mut lacks_cycles = false;
        for name in options.event.as_deref().unwrap_or("cycles").split(',') {
            // As perf does where there are no counters. A period of cycles would mean nothing to a clock.
            let clock = name
                .strip_prefix("cycles")
                .map(|modifiers| format!("cpu-clock{modifiers}"));
            let may_fall_back =
                options.event.is_none() || matches!(options.rate, Rate::Frequency(_));
            match (add_sampled(name), clock.filter(|_| may_fall_back)) {
                (Err(_), Some(clock)) if Attr::parse(name).is_ok() => {
                    add_sampled(&clock)?;
                    lacks_cycles =
                        options.event.is_some() || matches!(options.rate, Rate::Period(_));
                }
                (result, _) => result?,
            }
        }
        events.lacks_cycles = lacks_cycles;
        if options.off_cpu {
            let attr = complete(Attr::new(attr::CONTEXT_SWITCHES));
            events.add("context-switches", attr, cpus)?;
        }
        Ok(events)
    }

    /// Tries an event on this thread, giving up what it can do without until the kernel takes it.
    fn add(&mut self, name: &str, mut attr: Attr, cpus: &[u32]) -> Result<(), Error> {
        attr.read_format = abi::PERF_FORMAT_LOST.into();
        let is_tracking = attr.mmap2();
        attr.set_build_id(is_tracking);
        let mut may_toggle_guest = true;
        while let Err(error) = (cpus.iter()).try_for_each(|&cpu| {
            open_within_limits(&mut attr, THIS_THREAD, cpu, &self.pmus).map(drop)
        }) {
            match error.raw_os_error() {
                Some(libc::EACCES | libc::EPERM)
                    if !attr.needs_kernel() && attr.exclude_kernel() == 0 =>
                {
                    attr.exclude(flag::EXCLUDE_KERNEL)
                }
                Some(libc::EINVAL | libc::EOPNOTSUPP)
                    if attr.sample_regs_user != attr::REGISTERS =>
                {
                    attr.sample_regs_user = attr::REGISTERS
                }
                // Linux 6.0 and 5.12 added these.
                Some(libc::EINVAL) if attr.read_format != 0 => attr.read_format = 0,
                Some(libc::EINVAL) if attr.build_id() != 0 => attr.set_build_id(0),
                // Some processors cannot leave out a guest, and Apple's cannot count one.
                Some(libc::EOPNOTSUPP) if std::mem::take(&mut may_toggle_guest) => {
                    let toggled = attr.exclude_guest() ^ 1;
                    attr.set_exclude_guest(toggled)
                }
                _ => return Err(explain(name, &attr, &error)),
            }
        }
        self.list.push(Event {
            name: name.to_owned(),
            attr,
            ids: Vec::new(),
            files: Vec::new(),
        });
        Ok(())
    }

    /// Follows a thread and all that it starts from now on. [`THIS_THREAD`] is not sampled itself: its
    /// children are, from their exec.
    pub fn follow(
        &mut self,
        tid: u32,
        rings: &[Ring],
        bpf: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        for event in &mut self.list {
            event.attr.set_enable_on_exec((tid == THIS_THREAD).into());
            for ring in rings {
                let file = open_within_limits(&mut event.attr, tid, ring.cpu, &self.pmus)?;
                let (descriptor, mut id) = (file.as_raw_fd(), 0);
                // SAFETY: the first request writes one `u64`, and the others take an integer.
                unsafe {
                    system::check(ioctls::ID(descriptor, &raw mut id))?;
                    system::check(ioctls::SET_OUTPUT(descriptor, ring.as_fd().as_raw_fd()))?;
                    if let Some(program) = bpf {
                        system::check(ioctls::SET_BPF(descriptor, program.as_raw_fd() as u32))?;
                    }
                    if tid != THIS_THREAD {
                        system::check(ioctls::ENABLE(descriptor, 0))?;
                    }
                }
                event.ids.push(id);
                event.files.push(file.into());
            }
        }
        Ok(())
    }

    /// Why a thread could not be followed.
    pub fn explain(&self, error: &io::Error) -> Error {
        explain(&self.list[0].name, &self.list[0].attr, error)
    }

    /// Says how the events differ from what was asked for.
    pub fn warnings(&self, options: &Recorder) -> Vec<String> {
        let allowed = self.list[0].attr.sample_freq;
        let rate = match options.rate {
            Rate::Frequency(asked) if asked != u32::MAX && allowed < asked.into() => Some(format!(
                "sampled at {allowed} Hz and not {asked}, as kernel.{MAX_RATE} allows no more"
            )),
            Rate::Period(asked) => (self.list.iter())
                .find(|event| asked < event.attr.least_period())
                .map(|Event { name, attr, .. }| {
                    let least = attr.least_period();
                    format!("sampled {name} every {least} ns and not {asked}, as the kernel's timer is no faster")
                }),
            _ => None,
        };
        let clock = "sampled cpu-clock, as this machine has no counter of cycles";
        rate.into_iter()
            .chain(self.lacks_cycles.then(|| clock.to_owned()))
            .collect()
    }

    pub fn disable(&self) {
        for file in self.list.iter().flat_map(|event| &event.files) {
            // SAFETY: the request takes an integer. It fails only for a thread that is gone.
            unsafe { ioctls::DISABLE(file.as_raw_fd(), 0) };
        }
    }

    /// The records that found their ring full. The kernel tells of them in the ring too, but only when
    /// it next has something to write there. It is 0 before Linux 6.0.
    pub fn lost(&self) -> u64 {
        self.list.iter().map(|event| event.total(1)).sum()
    }

    /// The first event's count, if its samples should add up to that.
    pub fn count_in_kernel_too(&self) -> Option<u64> {
        let event = &self.list[0];
        event.attr.samples_all_time().then(|| event.total(0))
    }
}

/// Opens an event on its CPU's own PMU, and lowers its frequency if the kernel allows less. The kernel
/// lowers that limit by itself when interrupts take long, so also while we open the events.
fn open_within_limits(
    attr: &mut Attr,
    tid: u32,
    cpu: u32,
    pmus: &HashMap<u32, u32>,
) -> io::Result<OwnedFd> {
    loop {
        // Before Linux 6.6 an ARM PMU cannot be named, and the kernel tries each.
        let named = pmus.get(&cpu).map(|&pmu| open(&attr.on_pmu(pmu), tid, cpu));
        let named = named.filter(|it| {
            !it.as_ref()
                .is_err_and(|it| it.kind() == io::ErrorKind::NotFound)
        });
        let result = named.unwrap_or_else(|| open(attr, tid, cpu));
        let is_invalid = |error: &io::Error| error.raw_os_error() == Some(libc::EINVAL);
        if !result.as_ref().is_err_and(is_invalid) || attr.freq() == 0 {
            return result;
        }
        match kernel_setting(MAX_RATE) {
            Some(limit @ 1..) if (limit as u64) < attr.sample_freq => {
                attr.sample_freq = limit as u64
            }
            _ => return result,
        }
    }
}

fn explain(name: &str, attr: &Attr, error: &io::Error) -> Error {
    let reason = reason(attr, error, kernel_setting("perf_event_paranoid"));
    Error::new(format_args!("cannot sample {name}: {reason}"))
}

fn reason(attr: &Attr, error: &io::Error, paranoid: Option<i64>) -> String {
    let allowed = if attr.needs_kernel() { 1 } else { 2 };
    match (error.raw_os_error(), paranoid) {
        (Some(libc::EACCES | libc::EPERM), Some(level)) if level > allowed => format!(
            "kernel.perf_event_paranoid is {level}. Run as root or with CAP_PERFMON, or allow it with \
             `sudo sysctl kernel.perf_event_paranoid={allowed}`"
        ),
        (Some(libc::EACCES | libc::EPERM), _) => format!(
            "{error}. Another user's process needs root, and a container needs CAP_PERFMON \
             (`docker run --cap-add PERFMON`)"
        ),
        (Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV), _) => {
            "this machine has no such counter on every CPU, as is usual in a virtual one".to_owned()
        }
        (Some(libc::EMFILE), _) => {
            format!("{error}. It takes one for each thread and CPU: raise `ulimit -Hn`")
        }
        _ => error.to_string(),
    }
}

pub fn open(attr: &Attr, tid: u32, cpu: u32) -> io::Result<OwnedFd> {
    // The kernel writes its own size back if it refuses ours.
    let (mut attr, flags) = (attr.for_kernel(), abi::PERF_FLAG_FD_CLOEXEC.into());
    // SAFETY: `attr` has at least the size that it states, and the result is a new descriptor.
    unsafe {
        system::descriptor(perf_event_open(&raw mut attr, tid as i32, cpu as i32, -1, flags).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_setting_only_if_that_is_the_cause() {
        let denied = io::Error::from_raw_os_error(libc::EACCES);
        let why = |event, level| reason(&Attr::parse(event).unwrap(), &denied, Some(level));
        assert!(why("cpu-clock", 4).contains("is 4. Run as root"));
        assert!(why("cpu-clock", 3).ends_with("kernel.perf_event_paranoid=2`"));
        assert!(why("cs", 2).ends_with("kernel.perf_event_paranoid=1`"));
        assert!(!why("cpu-clock", 2).contains("paranoid"));
    }
}

//! Opening the events: one descriptor for each event, thread and CPU, all writing to that CPU's ring.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use super::attr::{self, Attr, flag};
use super::ring::Ring;
use super::system::{self, kernel_setting};
use super::{Error, Recorder};

const CLOSE_ON_EXEC: libc::c_ulong = 8;
const ENABLE: libc::Ioctl = request(0, 0, 0);
const DISABLE: libc::Ioctl = request(0, 1, 0);
const SET_OUTPUT: libc::Ioctl = request(0, 5, 0);
const GET_ID: libc::Ioctl = request(2, 7, size_of::<*mut u64>());
const SET_BPF: libc::Ioctl = request(1, 8, size_of::<u32>());

/// One of perf's requests, as `_IOC` of `asm-generic/ioctl.h` makes it for every architecture that we
/// unwind. `direction` is 1 where the kernel reads the argument, and 2 where it writes it.
const fn request(direction: u32, number: u32, size: usize) -> libc::Ioctl {
    (direction << 30 | (size as u32) << 16 | (b'$' as u32) << 8 | number) as libc::Ioctl
}

/// The calling thread, to `perf_event_open`.
pub const THIS_THREAD: u32 = 0;

pub struct Event {
    pub attr: Attr,
    pub ids: Vec<u64>,
    files: Vec<File>,
}

pub struct Events {
    pub list: Vec<Event>,
}

impl Events {
    /// Finds the most that this kernel and our privileges allow of what was asked for.
    pub fn choose(options: &Recorder, cpus: &[u32], has_bpf: bool) -> Result<Self, Error> {
        let complete = |mut attr: Attr| {
            attr.flags |= flag::INHERIT;
            match has_bpf {
                true => attr.flags |= flag::EXCLUDE_CALLCHAIN_USER,
                false => attr.stack_size = attr::SNAPSHOT_SIZE,
            }
            attr
        };
        let sampled = |mut attr: Attr| {
            attr.period = options.frequency.into();
            attr.flags |= flag::FREQ | flag::TRACK;
            attr.flags |= if options.off_cpu {
                flag::CONTEXT_SWITCH
            } else {
                0
            };
            negotiate(complete(attr), cpus).map_err(|error| explain(&attr, &error))
        };
        if options.frequency == 0 {
            return Err(Error::new("the frequency must be at least 1"));
        }
        let mut attrs = vec![match &options.event {
            Some(name) => sampled(Attr::parse(name)?)?,
            None => {
                sampled(Attr::new(attr::CYCLES)).or_else(|_| sampled(Attr::new(attr::CPU_CLOCK)))?
            }
        }];
        if options.off_cpu {
            let attr = complete(Attr::new(attr::CONTEXT_SWITCHES));
            attrs.push(negotiate(attr, cpus).map_err(|error| explain(&attr, &error))?);
        }
        let event = |attr| Event {
            attr,
            ids: Vec::new(),
            files: Vec::new(),
        };
        Ok(Self {
            list: attrs.into_iter().map(event).collect(),
        })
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
            let mut attr = event.attr;
            attr.flags |= if tid == THIS_THREAD {
                flag::ENABLE_ON_EXEC
            } else {
                0
            };
            for ring in rings {
                let file = File::from(open(&attr, tid, ring.cpu)?);
                event.ids.push(id_of(&file)?);
                control(&file, SET_OUTPUT, ring.as_fd().as_raw_fd())?;
                if let Some(program) = bpf {
                    control(&file, SET_BPF, program.as_raw_fd())?;
                }
                if tid != THIS_THREAD {
                    control(&file, ENABLE, 0)?;
                }
                event.files.push(file);
            }
        }
        Ok(())
    }

    pub fn disable(&self) {
        for file in self.list.iter().flat_map(|event| &event.files) {
            // It fails only for a thread that is gone.
            let _ = control(file, DISABLE, 0);
        }
    }

    /// The records that found their ring full. The kernel tells of them in the ring too, but only when
    /// it next has something to write there. It is 0 before Linux 6.0.
    pub fn lost(&self) -> u64 {
        let lost = |mut file: &File| {
            let mut values = [0; 16];
            (file.read(&mut values).ok()? == 16).then(|| super::records::word(&values, 8))
        };
        self.list
            .iter()
            .flat_map(|event| &event.files)
            .filter_map(lost)
            .sum()
    }
}

/// Tries an event on this thread, giving up what it can do without until the kernel takes it.
fn negotiate(mut attr: Attr, cpus: &[u32]) -> io::Result<Attr> {
    attr.read_format = attr::READ_LOST;
    attr.flags |= flag::BUILD_ID;
    let mut may_toggle_guest = true;
    loop {
        let Err(error) = cpus
            .iter()
            .try_for_each(|&cpu| open(&attr, THIS_THREAD, cpu).map(drop))
        else {
            return Ok(attr);
        };
        match error.raw_os_error() {
            Some(libc::EACCES | libc::EPERM)
                if !attr.needs_kernel() && attr.flags & flag::EXCLUDE_KERNEL == 0 =>
            {
                attr.exclude(flag::EXCLUDE_KERNEL)
            }
            // Linux 6.0 and 5.12 added these.
            Some(libc::EINVAL) if attr.read_format != 0 => attr.read_format = 0,
            Some(libc::EINVAL) if attr.flags & flag::BUILD_ID != 0 => attr.flags &= !flag::BUILD_ID,
            // Some processors cannot leave out a guest, and Apple's cannot count one.
            Some(libc::EOPNOTSUPP) if may_toggle_guest => {
                (attr.flags, may_toggle_guest) = (attr.flags ^ flag::EXCLUDE_GUEST, false)
            }
            _ => return Err(error),
        }
    }
}

pub fn explain(attr: &Attr, error: &io::Error) -> Error {
    let settings = ["perf_event_paranoid", "perf_event_max_sample_rate"].map(kernel_setting);
    Error::new(format_args!(
        "cannot sample {}: {}",
        attr.name(),
        reason(attr, error, settings)
    ))
}

fn reason(attr: &Attr, error: &io::Error, [paranoid, max_rate]: [Option<i64>; 2]) -> String {
    let allowed = if attr.needs_kernel() { 1 } else { 2 };
    match (error.raw_os_error(), paranoid, max_rate) {
        (Some(libc::EACCES | libc::EPERM), Some(level), _) if level > allowed => format!(
            "kernel.perf_event_paranoid is {level}. Run as root or with CAP_PERFMON, or allow it with \
             `sudo sysctl kernel.perf_event_paranoid={allowed}`"
        ),
        (Some(libc::EACCES | libc::EPERM), ..) => format!(
            "{error}. Another user's process needs root, and a container needs CAP_PERFMON \
             (`docker run --cap-add PERFMON`)"
        ),
        (Some(libc::EINVAL), _, Some(rate))
            if attr.flags & flag::FREQ != 0 && attr.period > rate as u64 =>
        {
            format!("kernel.perf_event_max_sample_rate allows {rate} Hz at most")
        }
        (Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV), ..) => {
            "this machine has no such counter on every CPU, as is usual in a virtual one".to_owned()
        }
        (Some(libc::EMFILE), ..) => {
            format!("{error}. It takes one for each thread and CPU: raise `ulimit -Hn`")
        }
        _ => error.to_string(),
    }
}

pub fn open(attr: &Attr, tid: u32, cpu: u32) -> io::Result<OwnedFd> {
    // The kernel writes its own size back if it refuses ours.
    let mut attr = *attr;
    // SAFETY: `attr` has the size that it states, and the result is a new descriptor.
    unsafe {
        let result = libc::syscall(
            libc::SYS_perf_event_open,
            &raw mut attr,
            tid,
            cpu,
            -1,
            CLOSE_ON_EXEC,
        );
        system::descriptor(result)
    }
}

fn control(event: &File, request: libc::Ioctl, argument: i32) -> io::Result<()> {
    // SAFETY: each request that comes here takes an integer, and touches no memory.
    match unsafe { libc::ioctl(event.as_raw_fd(), request, argument as libc::c_long) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

fn id_of(event: &File) -> io::Result<u64> {
    let mut id = 0u64;
    // SAFETY: the request writes one `u64`.
    match unsafe { libc::ioctl(event.as_raw_fd(), GET_ID, &raw mut id) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(id),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_setting_only_if_that_is_the_cause() {
        let denied = io::Error::from_raw_os_error(libc::EACCES);
        let why = |event, level| reason(&Attr::new(event), &denied, [Some(level), None]);
        assert!(why(attr::CPU_CLOCK, 4).contains("is 4. Run as root"));
        assert!(why(attr::CPU_CLOCK, 3).ends_with("kernel.perf_event_paranoid=2`"));
        assert!(why(attr::CONTEXT_SWITCHES, 2).ends_with("kernel.perf_event_paranoid=1`"));
        assert!(!why(attr::CPU_CLOCK, 2).contains("paranoid"));
    }
}

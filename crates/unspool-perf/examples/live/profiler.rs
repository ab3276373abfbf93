//! Opens the events, drains their ring buffers into a session, and folds its samples.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{error::Error, fs, io, mem, process::Command, ptr, slice, thread, time::Duration};

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::{bindings::*, perf_event_open};
use unspool_elf::{Binaries, Search};
use unspool_perf::{Location, Region, Sample, Session};

/// The registers that `perf record --call-graph dwarf` asks for.
const REGISTERS: u64 = match () {
    _ if cfg!(target_arch = "x86_64") => 0xff_0fff,
    _ if cfg!(target_arch = "aarch64") => 0x1_ffff_ffff,
    _ if cfg!(target_arch = "riscv64") => 0xffff_ffff,
    _ => 0xffff,
};

/// Runs a command, and counts its samples by stack.
pub fn profile(command: &mut Command) -> Result<BTreeMap<String, u64>, Box<dyn Error>> {
    let mut attr = perf_event_attr {
        type_: PERF_TYPE_SOFTWARE,
        ..Default::default()
    };
    attr.size = size_of_val(&attr) as u32;
    attr.config = PERF_COUNT_SW_CPU_CLOCK.into();
    attr.sample_period = 2_000_000; // nanoseconds
    attr.sample_type =
        (PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER)
            .into();
    (attr.sample_regs_user, attr.sample_stack_user) = (REGISTERS, 8192);
    // The child inherits the events while they are off, and its exec turns them on.
    attr.set_disabled(1);
    attr.set_inherit(1);
    attr.set_enable_on_exec(1);
    attr.set_exclude_kernel(1);
    // The session follows processes by these records.
    attr.set_mmap(1);
    attr.set_mmap2(1);
    attr.set_comm(1);
    attr.set_comm_exec(1);
    attr.set_task(1);
    attr.set_sample_id_all(1);

    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let mut session =
        Session::new(Binaries::new(Search::new())).with_kernel_release(release.trim());
    // SAFETY: the structure is plain integers with no padding.
    let bytes = unsafe { slice::from_raw_parts(ptr::from_ref(&attr).cast(), size_of_val(&attr)) };
    session.add_event(bytes, &[])?;
    // SAFETY: `sysconf` has no preconditions.
    let [cpus, page] =
        [libc::_SC_NPROCESSORS_CONF, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    let rings = (0..cpus as i32)
        .map(|cpu| open(attr, cpu, page as usize))
        .collect::<io::Result<Vec<_>>>()?;

    let mut child = command.spawn()?;
    let (mut stacks, mut queue, mut running) = (BTreeMap::new(), Vec::new(), true);
    while running {
        thread::sleep(Duration::from_millis(10));
        running = child.try_wait()?.is_none();
        // Each CPU has its own ring, so only what is older than the last round is sure to be complete.
        let settled = queue
            .last()
            .and_then(|record: &Vec<u8>| session.time_of(record));
        rings
            .iter()
            .for_each(|ring| drain(ring, page as usize, &mut queue));
        queue.sort_by_key(|record| session.time_of(record));
        let ready = queue.partition_point(|record| !running || session.time_of(record) <= settled);
        for record in queue.drain(..ready) {
            session.feed(&record, |sample| {
                *stacks.entry(fold(sample)).or_default() += 1
            })?;
        }
    }
    session
        .warnings()
        .iter()
        .for_each(|warning| eprintln!("{warning}"));
    Ok(stacks)
}

/// Opens the event on one CPU, and maps its page of control and its ring of 512 KiB.
fn open(mut attr: perf_event_attr, cpu: i32, page: usize) -> io::Result<(OwnedFd, MmapRaw)> {
    // SAFETY: `attr` is valid for its stated size.
    let event = match unsafe { perf_event_open(&mut attr, 0, cpu, -1, PERF_FLAG_FD_CLOEXEC.into()) }
    {
        ..0 => return Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and ours alone.
        descriptor => unsafe { OwnedFd::from_raw_fd(descriptor) },
    };
    let ring = MmapOptions::new()
        .len(page + (512 << 10))
        .map_raw(event.as_raw_fd())?;
    Ok((event, ring))
}

fn drain((_, ring): &(OwnedFd, MmapRaw), page: usize, queue: &mut Vec<Vec<u8>>) {
    // SAFETY: the first page is a `perf_event_mmap_page`, whose two positions are used atomically.
    let position = |offset| unsafe { AtomicU64::from_ptr(ring.as_mut_ptr().add(offset).cast()) };
    let head = position(mem::offset_of!(perf_event_mmap_page, data_head)).load(Ordering::Acquire);
    let tail = position(mem::offset_of!(perf_event_mmap_page, data_tail));
    // SAFETY: the offset is inside the ring, and the kernel leaves what lies from tail to head alone.
    let byte = |at: u64| unsafe {
        *ring
            .as_ptr()
            .add(page + (at as usize & (ring.len() - page - 1)))
    };
    let mut at = tail.load(Ordering::Relaxed);
    while at < head {
        let end = at + u64::from(u16::from_ne_bytes([byte(at + 6), byte(at + 7)]));
        queue.push((mem::replace(&mut at, end)..end).map(byte).collect());
    }
    tail.store(head, Ordering::Release);
}

fn fold(sample: &Sample<'_>) -> String {
    let mut names: Vec<_> = sample
        .locations()
        .map(|(_, location)| name(location).unwrap_or(b"[unknown]"))
        .collect();
    names.push(sample.comm());
    let text = names
        .iter()
        .rev()
        .map(|name| String::from_utf8_lossy(name).replace([';', '\n'], "_"));
    text.collect::<Vec<_>>().join(";")
}

/// The crate `unspool-symbols` does this faster, with debug files and demangling.
fn name(location: Location<'_>) -> Option<&[u8]> {
    let Region::Binary(binary) = location.region() else {
        return None;
    };
    let file = binary.file()?;
    let address = location.module_address()?;
    let mut symbols = file.symbols().chain(file.dynamic_symbols());
    symbols
        .find(|symbol| address.wrapping_sub(symbol.module_address()) < symbol.size())
        .map(|symbol| symbol.name())
}

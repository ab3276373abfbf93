//! Records from a perf ring buffer in, stacks out.

use std::ffi::{c_char, c_void};

use unspool::Arch;
use unspool_perf::{Region, Sample, Session};

use crate::boundary::{Outcome, array, bytes, create, destroy, growing, guard, required, sized};
use crate::options::{binaries, read, settings};
use crate::problems::Problems;
use crate::registers::arch_of;
use crate::{unspool_options, unspool_status, unspool_trace};

/// Follows processes and their mappings through perf's records, finds their binaries, and unwinds
/// their samples.
#[derive(Debug)]
pub struct unspool_session {
    session: Session,
    problems: Problems,
}

/// A sample, which is valid during the callback that is given it.
#[derive(Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct unspool_sample {
    /// The library's `sizeof(unspool_sample)`, which tells what fields it has.
    pub size: usize,
    /// For `unspool_sample_locate`.
    pub internal: *const c_void,
    /// The process.
    pub pid: i32,
    /// The thread.
    pub tid: i32,
    /// The CPU, or -1 if it was not recorded.
    pub cpu: i32,
    /// Whether records were lost before it, so that its mappings may be stale.
    pub after_loss: bool,
    /// The time in nanoseconds, or zero if it was not recorded.
    pub time: u64,
    /// How many events it stands for.
    pub period: u64,
    /// Its event, counted from zero in the order in which they were added.
    pub event: usize,
    /// The thread's name. It does not end in a NUL.
    pub comm: *const c_char,
    /// The length of the name.
    pub comm_length: usize,
    /// How many of its frames, from the first, are the kernel's.
    pub kernel_frames: usize,
    /// Your trace, filled with its frames.
    pub trace: *const unspool_trace,
}

/// What is mapped at an address. The pointers are valid as long as the sample.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct unspool_location {
    /// `sizeof(unspool_location)`.
    pub size: usize,
    /// The binary's path, or a name such as `[kernel.kallsyms]`. It does not end in a NUL.
    pub path: *const c_char,
    /// The length of the path.
    pub path_length: usize,
    /// The offset in that file, kernel module or kernel symbol. Elsewhere, the runtime address.
    pub file_offset: u64,
    /// The binary's build id.
    pub build_id: *const u8,
    /// The length of the build id, or zero if it is unknown.
    pub build_id_length: usize,
}

growing!(unspool_location up to build_id_length: usize);

/// Takes one sample. It must not use the session, throw, or leave by `longjmp`.
pub type unspool_sample_callback =
    Option<unsafe extern "C" fn(sample: *const unspool_sample, context: *mut c_void)>;

/// Makes a session for records from the running kernel, unless `options->arch` names another machine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_session_new(
    options: *const unspool_options,
    out: *mut *mut unspool_session,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            let mut session = Session::new(binaries(options)?).with_options(settings(options)?.0);
            if let arch @ 1.. = read(options)?.arch {
                session = session.with_arch(arch_of(arch)?);
            } else if let Some(arch) = Arch::from_name(std::env::consts::ARCH) {
                session = session
                    .with_arch(arch)
                    .with_kernel_release(unspool_elf::kernel_release());
            }
            Ok(unspool_session {
                session,
                problems: Problems::default(),
            })
        })
    }
}

/// Adds an event by its `struct perf_event_attr`. With more than one event, give the ids that
/// `PERF_EVENT_IOC_ID` returns for each of its descriptors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_session_add_event(
    session: *mut unspool_session,
    attr: *const c_void,
    attr_size: usize,
    ids: *const u64,
    id_count: usize,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let session = &mut required(session.as_mut(), "session")?.session;
        session.add_event(
            bytes(attr, attr_size, "attr")?,
            array(ids, id_count, "ids")?,
        )?;
        Ok(())
    })
}

/// Adds a process that was already running, by the text of its `/proc/PID/maps`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_session_add_process(
    session: *mut unspool_session,
    pid: i32,
    maps: *const c_char,
    maps_length: usize,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let session = &mut required(session.as_mut(), "session")?.session;
        session.add_process(pid, bytes(maps.cast(), maps_length, "maps")?);
        Ok(())
    })
}

/// Names a thread that was already running, by its `/proc/PID/task/TID/comm`. A process is freed
/// when the last thread that the session knows of exits, so add them all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_session_add_thread(
    session: *mut unspool_session,
    pid: i32,
    tid: i32,
    comm: *const c_char,
    comm_length: usize,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let session = &mut required(session.as_mut(), "session")?.session;
        session.add_thread(pid, tid, bytes(comm.cast(), comm_length, "comm")?);
        Ok(())
    })
}

/// Stores the time of a record, by which those of several ring buffers are put in order. It is
/// zero for a record that has none, which should be fed at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_session_time_of(
    session: *const unspool_session,
    record: *const c_void,
    record_size: usize,
    time: *mut u64,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let session = &required(session.as_ref(), "session")?.session;
        let found = session.time_of(bytes(record, record_size, "record")?);
        required(std::ptr::NonNull::new(time), "time")?.write(found.unwrap_or(0));
        Ok(())
    })
}

/// Takes one record, header included, in time order. For each sample that it completes, fills
/// `trace` and calls `callback`. The session stays usable after a damaged record.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_session_feed(
    session: *mut unspool_session,
    record: *const c_void,
    record_size: usize,
    trace: *mut unspool_trace,
    callback: unspool_sample_callback,
    context: *mut c_void,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let each = deliver(trace, callback, context)?;
        let session = &mut required(session.as_mut(), "session")?.session;
        Ok(session.feed(bytes(record, record_size, "record")?, each)?)
    })
}

/// After the last record, gives the samples that still wait for a deferred callchain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_session_finish(
    session: *mut unspool_session,
    trace: *mut unspool_trace,
    callback: unspool_sample_callback,
    context: *mut c_void,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let each = deliver(trace, callback, context)?;
        required(session.as_mut(), "session")?.session.finish(each);
        Ok(())
    })
}

/// What hands each sample to the caller, whose `trace` must outlive it.
#[inline]
unsafe fn deliver(
    trace: *mut unspool_trace,
    callback: unspool_sample_callback,
    context: *mut c_void,
) -> Outcome<impl FnMut(&Sample<'_>)> {
    // SAFETY: the header's rules.
    unsafe { sized(trace, "trace") }?;
    let callback = required(callback, "callback")?;
    // SAFETY: as above.
    Ok(move |sample: &Sample<'_>| unsafe {
        (*trace).fill(sample.frames(), sample.end(), sample.end_address());
        callback(&describe(sample, &*trace), context);
    })
}

fn describe(sample: &Sample<'_>, trace: &unspool_trace) -> unspool_sample {
    unspool_sample {
        size: size_of::<unspool_sample>(),
        internal: std::ptr::from_ref(sample).cast(),
        pid: sample.pid(),
        tid: sample.tid(),
        cpu: sample.cpu().map_or(-1, u32::cast_signed),
        after_loss: sample.after_loss(),
        time: sample.time().unwrap_or(0),
        period: sample.period(),
        event: sample.event().index(),
        comm: sample.comm().as_ptr().cast(),
        comm_length: sample.comm().len(),
        kernel_frames: sample.kernel_frames().len().min(trace.count),
        trace,
    }
}

/// Tells what the sample's process had mapped at a runtime address, so that you can name it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_sample_locate(
    sample: *const unspool_sample,
    address: u64,
    location: *mut unspool_location,
) -> unspool_status {
    // SAFETY: the header's rules. `internal` is the sample that `describe` was given.
    guard(|| unsafe {
        let size = sized(location, "location")?.size;
        let sample = &*required(sample.as_ref(), "sample")?
            .internal
            .cast::<Sample<'_>>();
        let found = sample.locate(address);
        let build_id = match found.region() {
            Region::Binary(binary) => binary
                .identity()
                .build_id()
                .or_else(|| binary.file()?.build_id()),
            _ => None,
        };
        let build_id = build_id.map_or(&[][..], |id| id.as_bytes());
        location.write(unspool_location {
            size,
            path: found.dso().as_ptr().cast(),
            path_length: found.dso().len(),
            file_offset: found.dso_offset(),
            build_id: build_id.as_ptr(),
            build_id_length: build_id.len(),
        });
        Ok(())
    })
}

/// Stores in `text` the binaries that could not be used since the last call, with each place tried
/// and why it was refused, and those that were found damaged or changed. The text may be empty, and
/// is valid until the next call on the session.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_session_problems(
    session: *mut unspool_session,
    text: *mut *const c_char,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let (this, text) = (
            required(session.as_mut(), "session")?,
            required(std::ptr::NonNull::new(text), "text")?,
        );
        let binaries = this.session.binaries();
        let new = binaries
            .take_problems()
            .into_iter()
            .map(|it| it.to_string());
        text.write(this.problems.text(new.collect(), binaries.warnings()));
        Ok(())
    })
}

/// Frees a session.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_session_free(session: *mut unspool_session) {
    // SAFETY: the header's rules.
    unsafe { destroy(session) }
}

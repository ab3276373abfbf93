//! libunwind and libdw, through the drivers in `c/`. Each has one instance for each address space.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use anyhow::Result;

use super::{Contender, MAX_DEPTH};
use crate::workload::{Mapping, Sample, Workload};

/// Version 1, a pc-relative pointer, a 32-bit count and a table of 32-bit offsets: what every linker writes.
const USUAL_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

#[repr(C)]
struct RawSegment {
    start: u64,
    end: u64,
    bytes: *const u8,
}

#[repr(C)]
struct RawBinary {
    start: u64,
    end: u64,
    eh_frame_hdr: u64,
    fde_count: u64,
    file: c_int,
}

#[repr(C)]
struct RawSpace {
    binaries: *const RawBinary,
    binary_count: usize,
    segments: *const RawSegment,
    segment_count: usize,
}

#[repr(C)]
struct RawSample {
    registers: [u64; 17],
    stack: *const u8,
    stack_size: usize,
}

unsafe extern "C" {
    fn libunwind_open(space: &RawSpace) -> *mut c_void;
    fn libunwind_walk(
        peer: *mut c_void,
        sample: &RawSample,
        addresses: *mut u64,
        capacity: usize,
    ) -> usize;
    fn libunwind_close(peer: *mut c_void);
    fn libdw_open(space: &RawSpace) -> *mut c_void;
    fn libdw_walk(
        peer: *mut c_void,
        sample: &RawSample,
        addresses: *mut u64,
        capacity: usize,
    ) -> usize;
    fn libdw_close(peer: *mut c_void);
}

pub struct Driver {
    open: unsafe extern "C" fn(&RawSpace) -> *mut c_void,
    walk: unsafe extern "C" fn(*mut c_void, &RawSample, *mut u64, usize) -> usize,
    close: unsafe extern "C" fn(*mut c_void),
}

pub const LIBUNWIND: Driver = Driver {
    open: libunwind_open,
    walk: libunwind_walk,
    close: libunwind_close,
};
pub const LIBDW: Driver = Driver {
    open: libdw_open,
    walk: libdw_walk,
    close: libdw_close,
};

pub struct Peer<'a> {
    workload: &'a Workload,
    driver: Driver,
    /// libdw reads files, and some binaries, such as the vdso, have none. So each gets a copy.
    _files: Vec<File>,
    spaces: Vec<(Vec<RawBinary>, Vec<RawSegment>)>,
    instances: Vec<*mut c_void>,
    addresses: Vec<u64>,
}

impl<'a> Peer<'a> {
    pub fn new(workload: &'a Workload, driver: Driver) -> Result<Self> {
        let mut files = Vec::new();
        for binary in &workload.binaries {
            let mut file = tempfile::tempfile()?;
            file.write_all(binary.bytes())?;
            files.push(file);
        }
        let spaces = workload
            .spaces
            .iter()
            .map(|mappings| describe(workload, mappings, &files))
            .collect();
        Ok(Self {
            workload,
            driver,
            _files: files,
            spaces,
            instances: Vec::new(),
            addresses: vec![0; MAX_DEPTH],
        })
    }

    fn close(&mut self) {
        for instance in self.instances.drain(..) {
            // SAFETY: it came from this driver's `open`, and is not used again.
            unsafe { (self.driver.close)(instance) };
        }
    }
}

fn describe(
    workload: &Workload,
    mappings: &[Mapping],
    files: &[File],
) -> (Vec<RawBinary>, Vec<RawSegment>) {
    let (mut binaries, mut segments) = (Vec::<RawBinary>::new(), Vec::new());
    for (mapping, index) in mappings
        .iter()
        .filter_map(|mapping| Some((mapping, mapping.binary?)))
    {
        let (layout, bytes) = (
            &workload.binaries[index].layout,
            workload.binaries[index].bytes(),
        );
        let Some(bias) = layout.bias(mapping.range.start, mapping.file_offset) else {
            continue;
        };
        let start = bias.wrapping_add(layout.segments[0].address) & !0xfff;
        if binaries.iter().any(|binary| binary.start == start) {
            continue;
        }
        segments.extend(layout.segments.iter().map(|segment| RawSegment {
            start: bias.wrapping_add(segment.address),
            end: bias.wrapping_add(segment.addresses().end),
            bytes: bytes[segment.file_range.clone()].as_ptr(),
        }));
        let table = layout.eh_frame_hdr.as_ref().and_then(|header| {
            let count = bytes[header.file_range.clone()]
                .strip_prefix(&USUAL_HEADER)?
                .get(4..)?
                .first_chunk()?;
            Some((
                bias.wrapping_add(header.address),
                u64::from(u32::from_le_bytes(*count)),
            ))
        });
        let ((eh_frame_hdr, fde_count), end) =
            (table.unwrap_or_default(), segments[segments.len() - 1].end);
        binaries.push(RawBinary {
            start,
            end,
            eh_frame_hdr,
            fde_count,
            file: files[index].as_raw_fd(),
        });
    }
    (binaries, segments)
}

impl Contender for Peer<'_> {
    fn forget(&mut self) {
        self.close();
        for (binaries, segments) in &self.spaces {
            let space = RawSpace {
                binaries: binaries.as_ptr(),
                binary_count: binaries.len(),
                segments: segments.as_ptr(),
                segment_count: segments.len(),
            };
            // SAFETY: the lists, the files and the bytes that they point to outlive the instance.
            self.instances.push(unsafe { (self.driver.open)(&space) });
        }
    }

    fn unwind(&mut self, sample: &Sample) -> usize {
        let stack = self.workload.snapshot(sample).bytes();
        let mut registers =
            std::array::from_fn(|number| sample.registers.get(number as u16).unwrap_or(0));
        registers[16] = sample.registers.pc();
        let raw = RawSample {
            registers,
            stack: stack.as_ptr(),
            stack_size: stack.len(),
        };
        // SAFETY: the instance is open, and the buffer has the capacity given.
        unsafe {
            (self.driver.walk)(
                self.instances[sample.space],
                &raw,
                self.addresses.as_mut_ptr(),
                MAX_DEPTH,
            )
        }
    }

    fn addresses(&mut self, sample: &Sample) -> Vec<u64> {
        let count = self.unwind(sample);
        self.addresses[..count].to_vec()
    }
}

impl Drop for Peer<'_> {
    fn drop(&mut self) {
        self.close();
    }
}

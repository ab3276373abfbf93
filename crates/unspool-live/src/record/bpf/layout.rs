//! The records in the ring, and the memory that the recorder shares with the program. `bpf/layout.h` has the
//! same in C, and describes each field.

use std::sync::atomic::{AtomicU32, AtomicU64};

pub const MAX_STACK: u64 = 8 << 20;
pub const CHUNK: u64 = 4096;
const MAX_CHUNKS: usize = 4096;
const MAX_AREAS: usize = 32;
const MAX_RETURN_PROBES: usize = 64;

pub const EXCERPT_SIZE: usize = 192;
pub const EXCERPT_LEAD: u64 = 64;

pub const GRANULE_BITS: u32 = 16;
pub const GRANULES: usize = 1 << 16;
pub const GAP_SETS: usize = 1021;
pub const GAP_WAYS: usize = 4;
pub const PYTHON_SLOTS: usize = 509;
pub const PYTHON_WAYS: usize = 4;

pub const END_IS_GUESS: u32 = 1;
pub const THROTTLED: u32 = 2;
pub const NO_STACK: u32 = 4;
pub const HAS_HOLES: u32 = 8;
pub const AFTER_BREAKPOINT: u32 = 16;

#[repr(C)]
pub struct Area {
    pub address: u64,
    pub size: u64,
}

#[repr(C)]
pub struct ReturnProbe {
    pub sp: u64,
    pub return_address: u64,
}

#[repr(C)]
pub struct Header {
    pub start_time: u64,
    pub end_time: u64,
    pub sp: u64,
    pub pc: u64,
    pub weight: u64,
    pub copied_instruction: u64,
    pub probed_instruction: u64,
    pub return_trampoline: u64,
    pub switches: u64,
    pub program: u64,
    pub python_runtime: u64,
    pub pieces_start: u32,
    pub pieces_end: u32,
    pub cpu: u32,
    pub flags: u32,
    pub vector_granules: u32,
    pub area_count: u32,
    pub return_probe_count: u32,
    pub excerpt_count: u32,
    pub areas: [Area; MAX_AREAS],
    pub return_probes: [ReturnProbe; MAX_RETURN_PROBES],
    pub holes: [u64; MAX_CHUNKS / 64],
}

/// Generated code around an address, as it was at the moment of the sample.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Excerpt {
    pub address: u64,
    pub start: u64,
    pub bytes: [u8; EXCERPT_SIZE],
}

#[repr(C)]
pub struct Gap {
    pub start: AtomicU64,
    pub end: AtomicU64,
    pub slot: AtomicU64,
    pub return_address: AtomicU64,
}

#[repr(C)]
pub struct PythonSlot {
    pub program: AtomicU64,
    pub runtime: AtomicU64,
    pub code_type: AtomicU64,
    pub layout: [AtomicU32; 27],
}

#[repr(C)]
pub struct Shared {
    pub lost: AtomicU64,
    pub left_out: AtomicU64,
    pub switches: AtomicU64,
    pub guess: AtomicU64,
    pub has_generated_code: AtomicU64,
    pub has_long_copy: AtomicU64,
    pub gaps: [[Gap; GAP_WAYS]; GAP_SETS],
    pub granules: [AtomicU32; GRANULES],
    pub pythons: [PythonSlot; PYTHON_SLOTS + PYTHON_WAYS],
}

// `layout.h` asserts the same sizes.
const _: () = assert!(
    size_of::<Header>() == 2168 && size_of::<Excerpt>() == 208 && size_of::<Shared>() == 462_648
);

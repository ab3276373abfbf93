//! What the BPF program and the recorder agree on: the records in the ring, and their shared memory.

use std::sync::atomic::{AtomicU32, AtomicU64};

/// The most that is copied of a thread's stack: all that the usual `ulimit -s` allows.
pub const MAX_STACK: i32 = 8 << 20;
/// The most that is copied of a goroutine's stack while its thread runs on another.
pub const MAX_GOROUTINE_STACK: i32 = 4 << 20;
/// What is copied at first of a stack whose end is not known, such as a fiber's in the heap.
pub const FIRST_GUESS: i32 = 64 << 10;
/// What is copied when there is no time or no room for more.
pub const SHORT_COPY: i32 = 256 << 10;
/// Memory is copied in chunks that lie in one page, so each is readable whole or not at all.
pub const CHUNK: i32 = 4096;
pub const MAX_CHUNKS: usize = 4096;

/// The thread's stack, the goroutine's, and Go's `g`, `m`, `m.g0` and `m.curg`.
pub const AREAS: usize = 6;

/// How far up the stack to look for addresses of generated code.
pub const MAX_SCAN: i32 = 256 << 10;
pub const MAX_EXCERPTS: i32 = 192;
pub const EXCERPT_SIZE: usize = 192;
/// The bytes of an excerpt that lie before its address.
pub const EXCERPT_LEAD: i32 = 64;
pub const RECENT: usize = 32;

/// Generated code is marked in granules of this many bits of address.
pub const GRANULE_BITS: i32 = 16;
pub const GRANULES: usize = 1 << 16;
pub const THREADS: usize = 4096;
pub const CPUS: usize = 1024;

/// The start of a record. The bytes of each area follow, and then the excerpts.
#[repr(C)]
pub struct Header {
    pub areas: [Area; AREAS],
    pub cpu: u64,
    pub sp: u64,
    pub pc: u64,
    /// Whether the end of the stack is a guess.
    pub is_guess: u64,
    pub start_time: u64,
    pub end_time: u64,
    pub hole_count: u64,
    pub excerpt_count: u64,
    /// Where the next byte goes in the record. In the end, where the excerpts start.
    pub offset: u64,
    /// The program's own: the area and the chunk that come next, and what is left of this area.
    pub next_area: u64,
    pub next_chunk: u64,
    pub rest: Area,
    /// The program's own: addresses that have an excerpt, by their low bits.
    pub recent: [u64; RECENT],
    /// For each chunk of each area in turn, nonzero if it could not be read and holds zeros.
    pub holes: [u8; MAX_CHUNKS],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Area {
    pub address: u64,
    pub size: u64,
}

/// Generated code around an address, as it was at the moment of the sample.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Excerpt {
    pub address: u64,
    /// The address of the first byte.
    pub start: u64,
    pub bytes: [u8; EXCERPT_SIZE],
}

/// The one value of an array that both sides map.
#[repr(C)]
pub struct Shared {
    /// Samples that were dropped because the ring was full.
    pub lost: AtomicU64,
    /// The bytes to copy of a stack whose end is not known.
    pub guess: AtomicU64,
    /// Whether any granule is marked.
    pub has_generated_code: AtomicU64,
    /// Whether any sample has been of a Go program.
    pub has_go: AtomicU64,
    /// Whether any copy has been a long one since the recorder last looked.
    pub has_long_copy: AtomicU64,
    /// For each CPU, the time before which it makes no long copy.
    pub rests_until: [AtomicU64; CPUS],
    /// By the low bits of the thread id.
    pub threads: [Thread; THREADS],
    /// By the low bits of a granule's number: that number plus one, if it holds generated code.
    pub granules: [AtomicU32; GRANULES],
}

/// What the program remembers of a thread.
#[repr(C)]
pub struct Thread {
    pub id: AtomicU64,
    /// The mapping that held its stack. `bpf_find_vma` fails while any thread changes mappings.
    pub start: AtomicU64,
    pub end: AtomicU64,
    /// Go's `g0` for this thread, once it has been found.
    pub g0: AtomicU64,
}

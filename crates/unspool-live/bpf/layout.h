// What the program and the recorder agree on: the records in the ring, and the memory that both map.
// ../src/record/bpf/layout.rs says the same in Rust.
#pragma once

#include "kernel.h"

enum {
    // The most that is copied of a stack: all that the usual `ulimit -s` allows.
    MAX_STACK = 8 << 20,
    // What is copied of a stack however little time there is: as much as perf's own snapshot holds.
    SHORT_COPY = 64 << 10,
    // Memory is copied in chunks that lie in one page, so each is readable whole or not at all.
    CHUNK = 4096,
    MAX_CHUNKS = 4096,
    MAX_AREAS = 32,
    // The kernel's `MAX_URETPROBE_DEPTH`.
    MAX_RETURN_PROBES = 64,

    EXCERPT_SIZE = 192,
    // The bytes of an excerpt that lie before its address.
    EXCERPT_LEAD = 64,

    // Generated code is marked in granules of this many bits of address.
    GRANULE_BITS = 16,
    GRANULES = 1 << 16,
    // A prime, as stacks lie at multiples of large powers of two.
    GAP_SETS = 1021,
    // A function that is called from several places has as many gaps with the same start.
    GAP_WAYS = 4,

    // A prime too. A program may be in any of the slots that follow its own.
    PYTHON_SLOTS = 509,
    PYTHON_WAYS = 4,
};

// The bits of `header.flags`.
enum {
    // A stack may go on beyond its copy, as its end was not known.
    END_IS_GUESS = 1,
    // A stack was cut short to save the thread's time, or room in the ring.
    THROTTLED = 2,
    // The thread is in `execve` or `exit`, and the memory that its registers refer to is gone.
    NO_STACK = 4,
    // Some bit of `header.holes` is set.
    HAS_HOLES = 8,
    // The process has met a uprobe, and the byte before the pc is that of a breakpoint.
    AFTER_BREAKPOINT = 16,
};

struct area {
    u64 address;
    u64 size;
};

// A return address that a uretprobe has replaced with that of the kernel's trampoline.
struct return_probe {
    // At the probed function's entry.
    u64 sp;
    u64 return_address;
};

// The start of a record. The bytes of each area follow, then the excerpts, and then the pieces of Python's memory.
struct header {
    u64 start_time;
    u64 end_time;
    u64 sp;
    u64 pc;
    // How many samples this one stands for. See throttle.h.
    u64 weight;
    // If a uprobe is running a copy of an instruction, where the copy and the original are. Otherwise 0.
    u64 copied_instruction;
    u64 probed_instruction;
    u64 return_trampoline;
    // How often the thread has left its CPU, counting the switch that this may be a sample of.
    u64 switches;
    // What tells this run of a program from others, and the `runtime` of its `struct python` if it has one.
    u64 program;
    u64 python_runtime;
    // Where the pieces start and end in the record.
    u32 pieces_start;
    u32 pieces_end;
    u32 cpu;
    u32 flags;
    // aarch64's VG: the length of an SVE vector in 64-bit words, or 0.
    u32 vector_granules;
    u32 area_count;
    u32 return_probe_count;
    u32 excerpt_count;
    // The first area starts at the top of the thread's stack.
    struct area areas[MAX_AREAS];
    // Innermost first.
    struct return_probe return_probes[MAX_RETURN_PROBES];
    // A bit for each chunk of each area in turn, set if it could not be read and holds zeros.
    u64 holes[MAX_CHUNKS / 64];
};

// Generated code around an address, as it was at the moment of the sample.
struct excerpt {
    u64 address;
    // The address of the first byte.
    u64 start;
    u8 bytes[EXCERPT_SIZE];
};

// Part of a struct of Python's. Its bytes follow, padded to a multiple of 8. One of no size names a thread state.
struct piece {
    u64 address;
    u64 size;
};

// CPython in a program. The offsets are unspool-python's `Layout`, which describes them.
struct python {
    // 0 while the recorder writes the rest.
    u64 program;
    u64 runtime;
    u64 code_type;
    u32 minor, runtime_interpreters, interpreter_next, interpreter_threads;
    u32 thread_id, thread_frame, thread_cframe, thread_stack_top, cframe_frame, cframe_previous;
    u32 frame_size, frame_previous, frame_code, frame_instruction, frame_owner, frame_copy;
    u32 code_size, code_name, code_file, code_lines, code_first_line, code_first_traceable, code_copies;
    u32 object_size, ascii_size, compact_size, kind_shift;
};

// Whole chunks of a stack that a walk has passed over: the inside of a large frame, or what lies beyond the root.
// They are left out of any copy for as long as that frame's return address is in its place.
struct gap {
    u64 start;
    u64 end;
    // The address of the return address, and its low half.
    u64 slot;
    u64 return_address;
};

struct shared {
    // Samples that were dropped because the ring was full.
    u64 lost;
    // Samples of deep stacks for which others stand.
    u64 left_out;
    // How often the threads have left their CPUs, between their first samples and their last.
    u64 switches;
    // The bytes to copy of a stack whose end is not known.
    u64 guess;
    // Whether any granule is marked.
    u64 has_generated_code;
    // Whether any copy has been a long one since the recorder last looked.
    u64 has_long_copy;
    // By `start / CHUNK % GAP_SETS`.
    struct gap gaps[GAP_SETS][GAP_WAYS];
    // By the low bits of a granule's number: that number plus one, if it holds generated code.
    u32 granules[GRANULES];
    // By `program % PYTHON_SLOTS`.
    struct python pythons[PYTHON_SLOTS + PYTHON_WAYS];
};

_Static_assert(sizeof(struct header) == 2168, "layout.rs must change too");
_Static_assert(sizeof(struct excerpt) == 208, "layout.rs must change too");
_Static_assert(sizeof(struct shared) == 462648, "layout.rs must change too");

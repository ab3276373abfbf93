// The maps, and the state of one run of the program.
#pragma once

#include "arch.h"
#include "layout.h"

enum {
    THREADS = 4096,
    RECENT_EXCERPTS = 32,
    RECENT_CODES = 32,
    // A thread has one for each interpreter that it has entered.
    MAX_THREAD_STATES = 4,
    // What a callback of `bpf_loop` returns.
    CONTINUE = 0,
    BREAK = 1,
};

// What the program remembers of a thread. Another thread may take its slot at any time, so nothing here is trusted
// for more than the choice of what to copy.
struct thread {
    u64 id;
    // The mapping that was last looked up for its stack.
    u64 mapping_start, mapping_end;
    // Its CPU time at its last sample, and the time of long copies that it has not yet earned. See throttle.h.
    u64 runtime, debt;
    // The size of its last copy of a stack that could have been deep.
    u64 deep_size;
    // Of its next `remaining` such samples, the one at which that count comes to `chosen` is taken, with this weight.
    u64 remaining, chosen, weight;
    // How often it had left its CPU at its last sample.
    u64 switches;
    // Go's `g0` for this thread, once it has been found.
    u64 g0;
    // Its Python thread state, the size of its last pieces, and the samples until the next long search for a state.
    u64 python_state, python_size, search_rest;
};

// The state of python.h.
struct python_walk {
    struct python python;
    u64 states[MAX_THREAD_STATES], state_count;
    // The bytes that the record has for pieces, and whether they proved too few.
    u64 room, is_full;
    // While searching for the states: where the search is, and its steps so far.
    u64 interpreter, state, steps;
    // While copying: the next state, `_PyCFrame` and frame, and the first frame of that `_PyCFrame`.
    u64 next_state, cframe, frame, outer_frame;
    // The part of a line table that is yet to be copied, and where the last piece ends.
    u64 table, table_end, offset;
    // Code objects that have been copied, by their low bits.
    u64 recent[RECENT_CODES];
};

// A CPU's scratch memory. The kernel never nests two runs on one CPU. State that changes in a loop is here and not on
// the stack, because the verifier would follow each value that it takes there.
struct cpu {
    // The plan of the record, and in the end its header.
    struct header header;
    // The bytes of all the areas so far.
    u64 size;
    // How large `size` may grow by stacks beyond their first SHORT_COPY bytes.
    u64 room;
    // The part of a stack that is yet to be planned, or of an area that is yet to be copied.
    u64 address, end;
    // The `size` up to which the stack that is being planned may go.
    u64 limit;
    // While copying: the next area, the next chunk, and the next byte of the record.
    u64 area, chunk, offset;
    // Addresses that have an excerpt, by their low bits.
    u64 recent[RECENT_EXCERPTS];
    struct python_walk walk;
    // These two last from run to run.
    u64 debt;
    bool has_seen_go;
};

struct sample {
    struct bpf_dynptr record;
    struct registers registers;
    struct task_struct *task;
    struct thread *thread;
    struct cpu *cpu;
    struct shared *shared;
    // Whether its event is sampled every time that it occurs.
    bool is_occurrence;
};

// The recorder sets its size.
struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
} ring SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, 1);
    __type(key, u32);
    __type(value, struct shared);
} shared SEC(".maps");

// By the low bits of the thread id.
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, THREADS);
    __type(key, u32);
    __type(value, struct thread);
} threads SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, u32);
    __type(value, struct cpu);
} cpus SEC(".maps");

static __always_inline u64 min(u64 a, u64 b) {
    return a < b ? a : b;
}

static __always_inline u64 max(u64 a, u64 b) {
    return a > b ? a : b;
}

// The word at an address of the process, or 0. A failed read costs a page fault, so what is plainly no pointer is not
// tried.
static __noinline u64 read_word(u64 address) {
    u64 word = 0;
    if (address >= 1 << 16 && address % 8 == 0) bpf_probe_read_user(&word, sizeof word, (void *)address);
    return word;
}

// CPython's frames, and the names and line tables of their code.
//
// A code object may be freed before the recorder sees the sample, and the process may be gone. So everything that
// unspool-python's reader will ask for is copied now, as pieces that start where its reads do. The program verifies
// little: the reader does that. No piece holds a variable of the Python program.
#pragma once

#include "sample.h"

enum {
    MIN_PIECES = 16 << 10,
    // About 10,000 frames of a recursion, or 1,000 of distinct functions.
    MAX_PIECES = 1 << 20,
    MAX_PIECE_STEPS = 1 << 15,
    MAX_STRUCT = 512,
    // The reader's `SHORT_TABLE`.
    MAX_TABLE = 32 << 10,
    // A byte of a piece takes about so many times as long as one of a stack.
    PIECE_COST = 4,
    // The thread states that are looked at: at most, and on average for a thread that has none.
    LONG_SEARCH = 1 << 14,
    SHORT_SEARCH = 64,
    // A `pthread_t` is the thread pointer on x86-64, and lies a control block below it on aarch64.
    MAX_CONTROL_BLOCK = 4096,
    // In a thread state.
    STATE_PREVIOUS = 0,
    STATE_NEXT = 8,
    // That of 3.10.
    STATE_SIZE = 280,
    OWNED_BY_INTERPRETER = 3,
};

// A fork keeps it and an exec changes it, and unlike a pid it is the same in every namespace.
static __always_inline u64 program_of(struct task_struct *task) {
    return task->mm->start_stack ^ task->mm->end_code << 16;
}

// Whether a thread state is that of the sampled thread, and may have frames.
static __noinline bool is_own_state(struct sample *sample, u64 state) {
    struct python *python = &sample->cpu->walk.python;
    if (sample->registers.thread_pointer - read_word(state + python->thread_id) >= MAX_CONTROL_BLOCK) return false;
    if (python->thread_frame != 0) return read_word(state + python->thread_frame) != 0;
    return read_word(read_word(state + python->thread_cframe) + python->cframe_previous) != 0;
}

static long search_states(u64 index, struct sample *sample) {
    (void)index;
    struct python_walk *walk = &sample->cpu->walk;
    walk->steps++;
    if (walk->state == 0) {
        if (walk->interpreter == 0) return BREAK;
        walk->state = read_word(walk->interpreter + walk->python.interpreter_threads);
        walk->interpreter = read_word(walk->interpreter + walk->python.interpreter_next);
        return CONTINUE;
    }
    u64 state = walk->state;
    walk->state = read_word(state + STATE_NEXT);
    if (!is_own_state(sample, state)) return CONTINUE;
    walk->states[walk->state_count++ % MAX_THREAD_STATES] = state;
    // On to the next interpreter.
    walk->state = 0;
    return walk->state_count < MAX_THREAD_STATES ? CONTINUE : BREAK;
}

// Whether a state that the thread once had is still in the list of the only interpreter.
static __always_inline bool is_listed(struct python_walk *walk, u64 state) {
    if (read_word(walk->interpreter + walk->python.interpreter_next) != 0) return false;
    u64 previous = read_word(state + STATE_PREVIOUS);
    return read_word(previous != 0 ? previous + STATE_NEXT : walk->interpreter + walk->python.interpreter_threads) ==
           state;
}

// Finds the thread's states, if the recorder has told of an interpreter in its program. The GIL plays no part in it.
static __noinline void find_python(struct sample *sample) {
    struct python_walk *walk = &sample->cpu->walk;
    struct thread *thread = sample->thread;
    u64 program = sample->cpu->header.program = program_of(sample->task);
    u64 slot = program % PYTHON_SLOTS;
    // The verifier does not know the range of a remainder.
    asm volatile("" : "+r"(slot));
    if (slot >= PYTHON_SLOTS) return;
    struct python *python = &sample->shared->pythons[slot];
    int way = 0;
    while (way < PYTHON_WAYS && python[way].program != program)
        way++;
    if (way == PYTHON_WAYS) return;
    walk->python = python[way];
    sample->cpu->header.python_runtime = walk->python.runtime;
    walk->room = min(2 * thread->python_size + MIN_PIECES, MAX_PIECES);

    walk->interpreter = read_word(walk->python.runtime + walk->python.runtime_interpreters);
    if (is_own_state(sample, thread->python_state) && is_listed(walk, thread->python_state)) {
        walk->states[0] = thread->python_state;
        walk->state_count = 1;
        return;
    }
    // New states come first in a list, so a short search finds them.
    walk->state = walk->steps = 0;
    bpf_loop(thread->search_rest != 0 ? SHORT_SEARCH : LONG_SEARCH, search_states, sample, 0);
    if (walk->state_count != 0)
        thread->python_state = walk->states[0];
    else
        thread->search_rest = thread->search_rest != 0 ? thread->search_rest - 1 : walk->steps / SHORT_SEARCH;
}

// The verifier gives out only slices of a fixed size, so the last piece needs room for a whole chunk.
static __always_inline u64 room_for_pieces(struct cpu *cpu) {
    return cpu->walk.state_count != 0 ? cpu->walk.room + CHUNK : 0;
}

// Appends a piece and gives its bytes, or null if it cannot be read or the record is full.
static __noinline u8 *take(struct sample *sample, u64 address, u64 size) {
    struct python_walk *walk = &sample->cpu->walk;
    if (address < 1 << 16) return 0;
    struct piece *piece = bpf_dynptr_data(&sample->record, walk->offset, sizeof *piece + CHUNK);
    if (!piece) {
        walk->is_full = true;
        return 0;
    }
    if (size > CHUNK || bpf_probe_read_user(piece + 1, size, (void *)address) != 0) return 0;
    *piece = (struct piece){address, size};
    walk->offset += sizeof *piece + ((size + 7) & -8ULL);
    return (u8 *)(piece + 1);
}

static __always_inline u64 word_at(const u8 *bytes, u64 offset) {
    return *(const u64 *)(bytes + (offset & (MAX_STRUCT - 8)));
}

static __always_inline u32 half_at(const u8 *bytes, u64 offset) {
    return *(const u32 *)(bytes + (offset & (MAX_STRUCT - 4)));
}

static __noinline u64 take_word(struct sample *sample, u64 address) {
    u8 *bytes = take(sample, address, 8);
    return bytes ? word_at(bytes, 0) : 0;
}

static __noinline void take_string(struct sample *sample, u64 address) {
    struct python *python = &sample->cpu->walk.python;
    u8 *header = take(sample, address, python->ascii_size);
    if (!header) return;
    // Three bits of the size of a character, then `compact`, then `ascii`.
    u32 state = half_at(header, python->object_size + 16) >> python->kind_shift;
    u64 size = min(min(word_at(header, python->object_size), CHUNK) * (state & 7), CHUNK);
    if (size == 0) return;
    u64 start = address + ((state & 24) == 24 ? python->ascii_size : python->compact_size);
    // An instance of a subclass is not compact, and has a pointer to its characters there.
    take(sample, state & 8 ? start : take_word(sample, start), size);
}

// `copy` tells which copy of the bytecode the frame runs, in a free-threaded build.
static __always_inline void take_code(struct sample *sample, u64 address, u64 copy) {
    struct python_walk *walk = &sample->cpu->walk;
    struct python *python = &walk->python;
    u64 *recent = &walk->recent[(address >> 4 ^ address >> 9) % RECENT_CODES];
    if (*recent == address) return;
    *recent = address;
    u8 *code = take(sample, address, python->code_size);
    if (!code || word_at(code, python->object_size - 8) != python->code_type) return;
    take_string(sample, word_at(code, python->code_name));
    take_string(sample, word_at(code, python->code_file));
    if (copy != 0) take_word(sample, word_at(code, python->code_copies) + 8 + 8 * copy);
    u64 length = word_at(code, python->code_lines) + python->object_size;
    walk->table = length + 16;
    walk->table_end = walk->table + min(take_word(sample, length), MAX_TABLE);
}

static __always_inline void take_frame(struct sample *sample) {
    struct python_walk *walk = &sample->cpu->walk;
    struct python *python = &walk->python;
    u8 *frame = take(sample, walk->frame, python->frame_size);
    walk->frame = frame ? word_at(frame, python->frame_previous) : 0;
    if (!frame || (python->minor >= 12 && frame[python->frame_owner % MAX_STRUCT] >= OWNED_BY_INTERPRETER)) return;
    u64 copy = python->frame_copy != 0 ? half_at(frame, python->frame_copy) : 0;
    take_code(sample, word_at(frame, python->frame_code) & -4ULL, copy);
}

static __always_inline void begin_state(struct sample *sample, u64 state) {
    struct python_walk *walk = &sample->cpu->walk;
    struct python *python = &walk->python;
    take(sample, state, 0);
    if (python->thread_frame != 0) walk->frame = take_word(sample, state + python->thread_frame);
    if (python->thread_cframe != 0) walk->cframe = take_word(sample, state + python->thread_cframe);
    if (python->thread_stack_top == 0) return;
    take_word(sample, state + python->thread_stack_top);
    take_word(sample, state + python->thread_stack_top + 8);
}

// One step of the walk that unspool-python's reader.rs describes.
static long take_next(u64 index, struct sample *sample) {
    (void)index;
    struct python_walk *walk = &sample->cpu->walk;
    struct python *python = &walk->python;
    if (walk->is_full) return BREAK;
    if (walk->table < walk->table_end) {
        take(sample, walk->table, min(walk->table_end - walk->table, CHUNK));
        walk->table += CHUNK;
        return CONTINUE;
    }
    if (walk->frame == 0 && walk->cframe == 0) {
        if (walk->next_state >= walk->state_count) return BREAK;
        begin_state(sample, walk->states[walk->next_state++ % MAX_THREAD_STATES]);
        return CONTINUE;
    }
    if (python->minor == 10) {
        // The last is in the thread state, and its own link is never set.
        u64 state = walk->states[(walk->next_state - 1) % MAX_THREAD_STATES];
        walk->cframe =
            walk->cframe - state < STATE_SIZE ? 0 : take_word(sample, walk->cframe + python->cframe_previous);
    } else if (walk->cframe != 0 && (walk->frame == 0 || walk->frame == walk->outer_frame)) {
        walk->frame = take_word(sample, walk->cframe + python->cframe_frame);
        walk->cframe = take_word(sample, walk->cframe + python->cframe_previous);
        walk->outer_frame = take_word(sample, walk->cframe + python->cframe_frame);
        return CONTINUE;
    }
    take_frame(sample);
    return CONTINUE;
}

// Appends the pieces. Returns false if the record is to be made again, with more room for them.
static __always_inline bool take_python(struct sample *sample) {
    struct cpu *cpu = sample->cpu;
    struct python_walk *walk = &cpu->walk;
    __builtin_memset(walk->recent, 0, sizeof walk->recent);
    walk->next_state = walk->cframe = walk->frame = walk->table = walk->table_end = walk->is_full = 0;
    cpu->header.pieces_start = walk->offset = cpu->offset;
    bpf_loop(MAX_PIECE_STEPS, take_next, sample, 0);
    cpu->header.pieces_end = walk->offset;
    u64 limit = min(max(cpu->room, cpu->size + SHORT_COPY) - cpu->size, MAX_PIECES);
    if (!walk->is_full || walk->room >= limit) return true;
    walk->room = min(4 * walk->room, limit);
    return false;
}

// The bytes of stack that take as long to copy as the thread's last pieces did.
static __always_inline u64 python_cost(struct sample *sample) {
    return PIECE_COST * sample->thread->python_size;
}

// Has the throttle count the pieces of the record that was written.
static __always_inline void note_pieces(struct sample *sample) {
    struct cpu *cpu = sample->cpu;
    sample->thread->python_size = cpu->header.pieces_end - cpu->header.pieces_start;
    cpu->size += python_cost(sample);
    cpu->chunk += python_cost(sample) / CHUNK;
}

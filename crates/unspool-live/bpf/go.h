// Go's runtime (src/runtime/runtime2.go).
//
// A goroutine, a `g`, has a small stack in the heap. Its thread, an `m`, has another for the runtime and for C, which
// belongs to `m.g0`. While that one runs, the callers are on the stack of `m.curg`. The walk needs that stack and
// these four structs as they were at the sample.
//
// Nothing tells the program that a process is Go. It tries each place where a `g` may be, and takes one only if
// `g.m.g0.m` is `g.m`.
#pragma once

#include "plan.h"

enum {
    G_STACK_LOW = 0,
    G_STACK_HIGH = 8,
    G_M = 48,
    G_SAVED_SP = 56,
    G_SIZE = 128,
    M_G0 = 0,
    // `m.curg` since Go 1.25, and before. The other offset holds a function, or a `g` only in a crash.
    M_CURG = 184,
    M_OLD_CURG = 192,
    // `m.vdsoSP` and `m.vdsoPC` lie between these two.
    M_VDSO_START = 512,
    M_SIZE = 1536,
    // `g0.stack.hi` leaves out the frames of the C library that started the thread.
    ABOVE_G0 = 4096,
    // A goroutine's saved sp may be out of date, so its stack is copied from this far below that.
    BELOW_SAVED_SP = 16 << 10,
    // A `g` lies this near to its stack in a small Go heap.
    NEAR_STACK = 64 << 20,
};

// Addresses in the process. `g` is 0 if it is not Go, and `curg` is 0 if the thread runs no goroutine.
struct go {
    u64 g, m, g0, curg;
};

static __noinline bool try_g(struct go *go, u64 g) {
    u64 m = read_word(g + G_M);
    u64 g0 = read_word(m + M_G0);
    if (m == 0 || read_word(g0 + G_M) != m) return false;
    *go = (struct go){g, m, g0, 0};
    return true;
}

static __always_inline u64 try_curg(u64 m, u64 offset) {
    u64 g = read_word(m + offset);
    return read_word(g + G_M) == m ? g : 0;
}

static __noinline void find_go(struct sample *sample, struct go *go) {
    struct registers *registers = &sample->registers;
    // In other programs the register holds anything, and following it would cost a page fault at most samples.
    bool is_register_likely =
        sample->cpu->has_seen_go || registers->sp - registers->goroutine + NEAR_STACK < 2ULL * NEAR_STACK;
    if (!try_g(go, read_word(registers->thread_pointer + GO_TLS_OFFSET)) && !try_g(go, sample->thread->g0) &&
        !(is_register_likely && try_g(go, registers->goroutine)))
        return;
    sample->cpu->has_seen_go = true;
    sample->thread->g0 = go->g0;
    go->curg = try_curg(go->m, M_CURG) ?: try_curg(go->m, M_OLD_CURG);
}

// The end of the stack of `g` if it holds `sp`, and otherwise 0.
static __noinline u64 end_if_on_stack_of(u64 g, u64 sp) {
    u64 high = read_word(g + G_STACK_HIGH);
    return sp < high && read_word(g + G_STACK_LOW) <= sp ? high : 0;
}

// The end of the stack that holds `sp` if it is one of Go's, and otherwise 0.
static __always_inline u64 go_stack_end(const struct go *go, u64 sp) {
    u64 end = end_if_on_stack_of(go->curg, sp);
    if (end != 0) return end;
    end = end_if_on_stack_of(go->g, sp) ?: end_if_on_stack_of(go->g0, sp);
    return end != 0 ? end + ABOVE_G0 : 0;
}

struct search {
    u64 m, stack_low;
    struct cpu *cpu;
};

// A call of the vdso saves its sp in `m`, at a place that changes with each release. This lowers `cpu.address` to any
// word there that points into the goroutine's stack.
static long lower_to_vdso_sp(u64 index, struct search *search) {
    u64 word = read_word(search->m + M_VDSO_START + index * sizeof(u64));
    if (search->stack_low <= word && word < search->cpu->address) search->cpu->address = word;
    return CONTINUE;
}

// Adds the structs, and the goroutine's stack if the thread is on another.
static __always_inline void plan_go(struct sample *sample, const struct go *go) {
    plan_area(sample->cpu, go->g, G_SIZE);
    plan_area(sample->cpu, go->m, M_SIZE);
    plan_area(sample->cpu, go->g0, G_SIZE);
    if (go->curg == 0) return;
    plan_area(sample->cpu, go->curg, G_SIZE);

    u64 low = read_word(go->curg + G_STACK_LOW), high = read_word(go->curg + G_STACK_HIGH);
    if (sample->registers.sp - low < high - low) return;
    u64 top = read_word(go->curg + G_SAVED_SP);
    if (high - low > BELOW_SAVED_SP) {
        struct search search = {go->m, low, sample->cpu};
        sample->cpu->address = top;
        bpf_loop((M_SIZE - M_VDSO_START) / sizeof(u64), lower_to_vdso_sp, &search, 0);
        top = sample->cpu->address;
    }
    top -= BELOW_SAVED_SP;
    plan_stack(sample, top - low < high - low ? top : low, high);
}

// A second program, which gives the registers of a thread that sleeps. `/proc` has only its pc and sp, and ptrace
// would wake it. The recorder runs this as an iterator over that one thread.
#pragma once

#include "arch.h"

// A `struct pt_regs` starts as ptrace's `NT_PRSTATUS` does. That of a 32-bit thread has other words, in this order.
#if defined(TARGET_x86_64)
enum { STATUS_WORDS = 27, COMPAT_WORDS = 17, CS = 17, USER32_CS = 0x23 };
#define COMPAT_ORDER 5, 11, 12, 13, 14, 4, 10, 21, 21, 21, 21, 15, 16, 17, 18, 19, 20

static __always_inline bool is_32_bit(const u64 *words) {
    return (words[CS] & 0xffff) == USER32_CS;
}
#elif defined(TARGET_aarch64)
enum { STATUS_WORDS = 34, COMPAT_WORDS = 18, PSTATE = 33 };
#define COMPAT_ORDER 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 32, 33, 0

static __always_inline bool is_32_bit(const u64 *words) {
    return words[PSTATE] & PSR_MODE32_BIT;
}
#endif

// The kernel's `struct bpf_iter__task`, and the start of its `struct bpf_iter_meta`.
struct iteration {
    struct {
        struct seq_file *output;
    } * meta;
    struct task_struct *task;
};

SEC("iter/task")
int registers(struct iteration *iteration) {
    struct task_struct *task = iteration->task;
    u64 words[STATUS_WORDS] = {0};
    if (!task || bpf_probe_read_kernel(words, CONTEXT_REGISTERS * sizeof(u64), (void *)bpf_task_pt_regs(task)) != 0)
        return 0;
    if (!is_32_bit(words)) {
        bpf_seq_write(iteration->meta->output, words, sizeof words);
        return 0;
    }
    const u8 order[COMPAT_WORDS] = {COMPAT_ORDER};
    u32 halves[COMPAT_WORDS];
#pragma unroll
    for (int index = 0; index < COMPAT_WORDS; index++)
        halves[index] = words[order[index]];
    bpf_seq_write(iteration->meta->output, halves, sizeof halves);
    return 0;
}

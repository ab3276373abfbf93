// What differs between x86-64 and aarch64.
#pragma once

#include "kernel.h"

// A thread's registers in user space.
struct registers {
    u64 sp;
    u64 pc;
    u64 thread_pointer;
    // The register in which Go code keeps its `g`.
    u64 goroutine;
    u32 vector_granules;
};

#if defined(TARGET_x86_64)

enum {
    // A leaf function may keep saved registers this far below sp.
    RED_ZONE = 128,
    // From the thread pointer to Go's `g`, unless C code in the program has thread-local variables too.
    GO_TLS_OFFSET = -8,
    // In a `ucontext_t`, from `uc_stack` to the interrupted sp.
    UC_STACK_TO_SP = 144,
    // The words of `bpf_user_pt_regs_t`.
    CONTEXT_REGISTERS = 21,
};

static __always_inline void read_registers(struct task_struct *task, struct registers *registers) {
    struct pt_regs *saved = (struct pt_regs *)bpf_task_pt_regs(task);
    *registers = (struct registers){saved->sp, saved->ip, task->thread.fsbase, saved->r14, 0};
}

// `int3` leaves the pc after itself, until the kernel's handler puts it back.
static __always_inline bool is_after_breakpoint(u64 pc) {
    u8 opcode = 0;
    bpf_probe_read_user(&opcode, 1, (void *)(pc - 1));
    return opcode == 0xcc;
}

#elif defined(TARGET_aarch64)

enum {
    RED_ZONE = 0,
    GO_TLS_OFFSET = 16,
    UC_STACK_TO_SP = 416,
    CONTEXT_REGISTERS = 34,
    PSR_MODE32_BIT = 0x10,
};

static __always_inline void read_registers(struct task_struct *task, struct registers *registers) {
    struct pt_regs *saved = (struct pt_regs *)bpf_task_pt_regs(task);
    *registers =
        (struct registers){saved->sp, saved->pc, task->thread.uw.tp_value, saved->regs[28], task->thread.vl[0] / 8};
    // A 32-bit task's sp is its r13, the kernel's `compat_sp`.
    u64 compat_sp = saved->regs[13];
    if (saved->pstate & PSR_MODE32_BIT) registers->sp = compat_sp;
}

// `brk` leaves the pc at itself.
static __always_inline bool is_after_breakpoint(u64 pc) {
    (void)pc;
    return false;
}

#endif

// The kernel's `struct bpf_perf_event_data`, whose header is only for the host's architecture.
struct context {
    u64 registers[CONTEXT_REGISTERS];
    u64 sample_period;
};

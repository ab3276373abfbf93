// The parts of the kernel's structs that the program reads. The loader replaces each offset with that of the running
// kernel (CO-RE), so only the names and the types matter here.
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>

typedef __u8 u8;
typedef __u32 u32;
typedef __u64 u64;

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

#if defined(TARGET_x86_64)
struct pt_regs {
    u64 r14, ip, sp;
};

struct thread_struct {
    u64 fsbase;
};
#elif defined(TARGET_aarch64)
struct pt_regs {
    u64 regs[31], sp, pc, pstate;
};

struct thread_struct {
    struct {
        u64 tp_value;
    } uw;
    // The vector lengths of SVE and SME, in bytes.
    u32 vl[2];
};
#endif

struct vm_area_struct {
    u64 vm_start, vm_end;
};

struct xol_area {
    u64 vaddr;
};

struct uprobes_state {
    struct xol_area *xol_area;
};

struct mm_struct {
    u64 end_code, start_stack;
    struct uprobes_state uprobes_state;
};

struct return_instance {
    u64 stack, orig_ret_vaddr;
    struct return_instance *next;
};

struct uprobe_task {
    u64 vaddr, xol_vaddr;
    struct return_instance *return_instances;
};

struct sched_entity {
    u64 sum_exec_runtime;
};

struct task_struct {
    struct sched_entity se;
    struct mm_struct *mm;
    u64 nvcsw, nivcsw;
    u64 sas_ss_sp, sas_ss_size;
    struct uprobe_task *utask;
    struct thread_struct thread;
    // No kernel has this, so it exists only in a program that has not been relocated.
    int not_relocated;
};

#pragma clang attribute pop

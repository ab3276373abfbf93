//! The part of the BPF program that knows Go's runtime (`src/runtime/runtime2.go`).
//!
//! A goroutine, a `g`, has a small stack in the heap. Its thread, an `m`, has another for the runtime
//! and for C, which belongs to `m.g0`. While that one runs, the callers are on the stack of `m.curg`.
//! The walk needs that stack and these four structs as they were at the sample.
//!
//! Nothing tells the program that a process is Go. It tries each place where a `g` may be, and takes
//! one only if `g.m.g0.m` is `g.m`.

use super::assembler::Register::*;
use super::assembler::Test::*;
use super::assembler::{Assembler, Helper};
use super::layout::*;
use super::program::{Maps, Plan, area_address, area_size, at};

const STACK_LOW: i32 = 0;
const STACK_HIGH: i32 = 8;
const G_M: i32 = 48;
const G_SAVED_SP: i32 = 56;
const G_SIZE: i32 = 128;
const M_SIZE: i32 = 256;
/// `m.curg` since Go 1.25, and before. The other offset holds a function, or a `g` only in a crash.
const M_CURG: [i32; 2] = [184, 192];
/// The `g` in thread-local storage, unless C code in the program has thread-local variables too.
const TLS_G: i32 = if cfg!(target_arch = "x86_64") { -8 } else { 16 };
/// `g0.stack.hi` leaves out the frames of the C library that started the thread.
const ABOVE_G0: i32 = 4096;
/// In a signal handler or the vdso, the goroutine's saved sp is out of date. So a stack is copied whole
/// up to this size, and a larger one from this far below the saved sp.
const BELOW_SAVED_SP: i32 = 16 << 10;

const GOROUTINE: usize = 1;
const G: usize = 2;
const M: usize = 3;
const G0: usize = 4;
const CURG: usize = 5;

pub fn assemble(a: &mut Assembler, maps: Maps<'_>) {
    plan_go(a, maps);
    try_g(a);
    peek(a);
}

/// `(plan, thread)`. In a Go program, adds the areas above, and sets `end` if sp is on a stack of Go's.
///
/// R6: the plan. R7: the thread's slot, then sp. R8: a `g`. R9: `has_go`, then the end of a stack.
fn plan_go(a: &mut Assembler, maps: Maps<'_>) {
    a.function("plan_go").mov(R6, R1).mov(R7, R2);
    a.map_value(R9, maps.shared, at!(Shared, has_go));
    a.load(R1, (R6, at!(Plan, thread_pointer)))
        .add(R1, TLS_G)
        .call("peek");
    a.mov(R1, R6)
        .mov(R2, R0)
        .call("try_g")
        .jump_if(R0, Differs, 0, "is_go");
    a.mov(R1, R6)
        .load(R2, (R7, at!(Thread, g0)))
        .call("try_g")
        .jump_if(R0, Differs, 0, "is_go");
    // In other programs the register holds anything, so it is followed only if it lies as near to sp
    // as a `g` does to its stack in Go's heap, or once there is a Go program.
    a.load(R2, (R6, at!(Plan, go_register)));
    a.load(R1, (R9, 0)).jump_if(R1, Differs, 0, "try_register");
    a.load(R1, (R6, at!(Plan, sp)))
        .sub(R1, R2)
        .add(R1, 1 << 26)
        .shr(R1, 27);
    a.jump_if(R1, Differs, 0, "go_planned");
    a.label("try_register")
        .mov(R1, R6)
        .call("try_g")
        .jump_if(R0, Equal, 0, "go_planned");

    a.label("is_go").store((R9, 0), 1);
    a.load(R1, (R6, area_address(G0)))
        .store((R7, at!(Thread, g0)), R1);
    a.load(R7, (R6, at!(Plan, sp)));

    a.load(R8, (R6, area_address(G)));
    a.address(R1, (R8, STACK_LOW))
        .call("peek")
        .jump_if(R7, Below, R0, "find_curg");
    a.address(R1, (R8, STACK_HIGH))
        .call("peek")
        .jump_if(R7, AtLeast, R0, "find_curg");
    a.add(R0, ABOVE_G0).store((R6, at!(Plan, end)), R0);

    a.label("find_curg");
    for offset in M_CURG {
        a.load(R1, (R6, area_address(M)))
            .add(R1, offset)
            .call("peek")
            .mov(R8, R0);
        a.address(R1, (R8, G_M))
            .call("peek")
            .load(R1, (R6, area_address(M)));
        a.jump_if(R0, Equal, R1, "has_curg");
    }
    a.exit(0);

    a.label("has_curg")
        .store((R6, area_address(CURG)), R8)
        .store((R6, area_size(CURG)), G_SIZE);
    a.address(R1, (R8, STACK_HIGH)).call("peek").mov(R9, R0);
    a.address(R1, (R8, STACK_LOW)).call("peek");
    a.jump_if(R7, Below, R0, "elsewhere")
        .jump_if(R7, AtLeast, R9, "elsewhere");
    a.store((R6, at!(Plan, end)), R9).exit(0);

    a.label("elsewhere")
        .mov(R7, R0)
        .address(R1, (R8, G_SAVED_SP))
        .call("peek");
    a.sub(R0, BELOW_SAVED_SP)
        .jump_if(R0, Below, R7, "has_start")
        .jump_if(R0, AtLeast, R9, "has_start");
    a.mov(R7, R0);
    a.label("has_start")
        .and(R7, -8)
        .sub(R9, R7)
        .and(R9, -8)
        .min(R9, MAX_GOROUTINE_STACK);
    a.store((R6, area_address(GOROUTINE)), R7)
        .store((R6, area_size(GOROUTINE)), R9);
    a.label("go_planned").exit(0);
}

/// `(plan, g)`. If it is a `g`, adds it, its `m` and `m.g0` to the plan, and returns 1.
///
/// R6: the plan. R7: `g`. R8: `m`. R9: `g0`.
fn try_g(a: &mut Assembler) {
    a.function("try_g").mov(R6, R1).mov(R7, R2);
    a.address(R1, (R7, G_M))
        .call("peek")
        .mov(R8, R0)
        .jump_if(R8, Equal, 0, "no_g");
    a.mov(R1, R8).call("peek").mov(R9, R0);
    a.address(R1, (R9, G_M))
        .call("peek")
        .jump_if(R0, Differs, R8, "no_g");
    for (area, address, size) in [(G, R7, G_SIZE), (M, R8, M_SIZE), (G0, R9, G_SIZE)] {
        a.store((R6, area_address(area)), address)
            .store((R6, area_size(area)), size);
    }
    a.exit(1).label("no_g").exit(0);
}

/// `(address)`. Returns the word there, or 0. A failed read costs a page fault, so what is plainly no
/// pointer is not tried.
fn peek(a: &mut Assembler) {
    a.function("peek").jump_if(R1, Below, 1 << 16, "no_word");
    a.mov(R3, R1).and(R1, 7).jump_if(R1, Differs, 0, "no_word");
    a.address(R1, (Frame, -8))
        .mov(R2, 8)
        .helper(Helper::ProbeReadUser);
    a.load(R1, (Frame, -8)).exit(R1).label("no_word").exit(0);
}

//! The BPF program. It runs at each sample, before the kernel writes that, and copies memory into a
//! ring. It does not unwind.
//!
//! Its `main` first makes a plan of what to copy, in its own frame. Each function's comment gives its
//! arguments, R1 onwards, and the registers in which it keeps things.

use std::mem::offset_of;
use std::os::fd::BorrowedFd;

use super::assembler::Register::*;
use super::assembler::Test::*;
use super::assembler::{Assembler, Helper, Instruction};
use super::btf::Fields;
use super::layout::*;
use super::{excerpts, go};

macro_rules! at {
    ($($path:tt)*) => { std::mem::offset_of!($($path)*) as i32 };
}
pub(super) use at;

/// What `main` works out before it knows how large a record to ask for. It starts as a header does.
#[repr(C)]
pub struct Plan {
    pub areas: [Area; AREAS],
    pub cpu: u64,
    pub sp: u64,
    pub pc: u64,
    pub is_guess: u64,
    pub start_time: u64,
    pub thread_pointer: u64,
    pub go_register: u64,
    /// Where the stack ends, or 0 while that is not known.
    pub end: u64,
    /// The stack's mapping.
    pub vm_start: u64,
    pub vm_end: u64,
    /// The bytes kept for excerpts, or 0 if none are wanted.
    pub excerpt_room: u64,
}

/// The bytes that a plan and a header have in common.
const COMMON: i32 = at!(Plan, thread_pointer);
const _: () = assert!(offset_of!(Header, end_time) == COMMON as usize);

/// In the frame of `write_record`: the `bpf_dynptr` of the record.
const RECORD: i32 = -16;
/// In the frame of `main`.
const PLAN: i32 = -(size_of::<Plan>() as i32);

/// An x86-64 leaf function may keep saved registers this far below sp.
const RED_ZONE: i32 = if cfg!(target_arch = "x86_64") { 128 } else { 0 };
/// The kernel maps nothing else this close below the main thread's stack (`MIN_GAP`).
const MAIN_STACK_GAP: i32 = 128 << 20;
/// How far a thread's mapping is taken to reach if the kernel cannot say.
const UNKNOWN_MAPPING: i32 = 1 << 20;
const NO_WAKEUP: i32 = 1;

pub const fn area_address(index: usize) -> i32 {
    (index * size_of::<Area>()) as i32
}

pub const fn area_size(index: usize) -> i32 {
    area_address(index) + at!(Area, size)
}

#[derive(Clone, Copy)]
pub struct Maps<'a> {
    pub ring: BorrowedFd<'a>,
    pub shared: BorrowedFd<'a>,
}

/// The instructions, and where each function starts.
pub fn assemble(maps: Maps<'_>, kernel: &Fields) -> (Vec<Instruction>, Vec<u32>) {
    let mut a = Assembler::default();
    main(&mut a, maps, kernel);
    find_stack_end(&mut a, maps, kernel);
    go::assemble(&mut a, maps);
    write_record(&mut a, maps);
    copy_chunk(&mut a);
    excerpts::assemble(&mut a, maps);
    a.finish()
}

/// Returns 1 to let the kernel write the sample, which then has a record in the ring, or 0 to drop it.
///
/// R6: the plan. R7: the task, then the shared memory. R8: this CPU's `rests_until`.
fn main(a: &mut Assembler, maps: Maps<'_>, kernel: &Fields) {
    a.function("main").address(R6, (Frame, PLAN));
    for offset in (0..size_of::<Plan>() as i32).step_by(8) {
        a.store((R6, offset), 0);
    }
    a.helper(Helper::KtimeGetNs)
        .store((R6, at!(Plan, start_time)), R0);
    a.helper(Helper::GetSmpProcessorId)
        .store((R6, at!(Plan, cpu)), R0);
    a.and(R0, CPUS as i32 - 1).mul(R0, 8);
    a.map_value(R8, maps.shared, at!(Shared, rests_until))
        .add(R8, R0);

    a.helper(Helper::GetCurrentTaskBtf).mov(R7, R0);
    a.load(R1, (R7, kernel.thread_pointer))
        .store((R6, at!(Plan, thread_pointer)), R1);
    a.mov(R1, R7).helper(Helper::TaskPtRegs);
    a.load(R1, (R0, kernel.sp)).store((R6, at!(Plan, sp)), R1);
    a.load(R1, (R0, kernel.pc)).store((R6, at!(Plan, pc)), R1);
    a.load(R1, (R0, kernel.go_register))
        .store((R6, at!(Plan, go_register)), R1);
    a.mov(R1, R6).mov(R2, R7).call("find_stack_end");

    a.load(R1, (R6, at!(Plan, sp)))
        .sub(R1, RED_ZONE)
        .and(R1, -8);
    a.load(R2, (R6, at!(Plan, end)))
        .sub(R2, R1)
        .and(R2, -8)
        .min(R2, MAX_STACK);
    a.store((R6, area_address(0)), R1)
        .store((R6, area_size(0)), R2);

    a.map_value(R7, maps.shared, 0)
        .load(R1, (R7, at!(Shared, has_generated_code)));
    // Few frames are smaller than a quarter of an excerpt, so a shallow stack needs less room.
    a.mul(R2, 4)
        .add(R2, CHUNK)
        .min(R2, MAX_EXCERPTS * size_of::<Excerpt>() as i32)
        .mul(R1, R2);
    a.store((R6, at!(Plan, excerpt_room)), R1);

    // Megabytes take as long to copy as the time between samples. So that the program keeps at least
    // half of its time, a long copy is followed by a rest of the same length.
    a.load(R1, (R6, at!(Plan, start_time))).load(R2, (R8, 0));
    a.jump_if(R1, Below, R2, "short");
    a.mov(R1, R6)
        .call("write_record")
        .jump_if(R0, Equal, 0, "short");
    a.load(R1, (R6, area_size(0)))
        .load(R2, (R6, area_size(1)))
        .add(R1, R2);
    a.jump_if(R1, AtMost, SHORT_COPY, "keep");
    a.store((R7, at!(Shared, has_long_copy)), 1);
    a.helper(Helper::KtimeGetNs)
        .load(R1, (R6, at!(Plan, start_time)));
    a.add(R0, R0).sub(R0, R1).store((R8, 0), R0);
    a.label("keep").exit(1);

    a.label("short");
    for stack in [area_size(0), area_size(1)] {
        a.load(R1, (R6, stack))
            .min(R1, SHORT_COPY)
            .store((R6, stack), R1);
    }
    a.mov(R1, R6)
        .call("write_record")
        .jump_if(R0, Differs, 0, "keep");
    a.mov(R1, 1).atomic_add((R7, at!(Shared, lost)), R1).exit(0);
}

/// `(plan, task)`. Sets the plan's `end`.
///
/// R6: the plan. R7: the task. R8: the thread's slot. R9: sp.
fn find_stack_end(a: &mut Assembler, maps: Maps<'_>, kernel: &Fields) {
    a.function("find_stack_end").mov(R6, R1).mov(R7, R2);
    a.load(R9, (R6, at!(Plan, sp)));

    a.helper(Helper::GetCurrentPidTgid).mov(R1, R0);
    a.and(R1, THREADS as i32 - 1)
        .mul(R1, size_of::<Thread>() as i32);
    a.map_value(R8, maps.shared, at!(Shared, threads))
        .add(R8, R1);
    a.load(R1, (R8, at!(Thread, id)))
        .jump_if(R1, Equal, R0, "known_thread");
    a.store((R8, at!(Thread, id)), R0)
        .store((R8, at!(Thread, end)), 0);
    a.store((R8, at!(Thread, g0)), 0);
    a.label("known_thread")
        .mov(R1, R6)
        .mov(R2, R8)
        .call("plan_go");

    // A task that is exiting has no memory left.
    a.load(R1, (R7, kernel.mm))
        .mov(R2, R9)
        .jump_if(R1, Equal, 0, "found_end");
    // The main thread's stack starts at the program's arguments.
    a.load(R2, (R1, kernel.start_stack))
        .add(R2, 64)
        .mov(R1, R2)
        .sub(R1, R9);
    a.jump_if(R1, Below, MAIN_STACK_GAP, "found_end");
    a.load(R2, (R6, at!(Plan, end)))
        .jump_if(R2, Differs, 0, "found_end");

    a.load(R1, (R8, at!(Thread, start)))
        .jump_if(R9, Below, R1, "ask_kernel");
    a.load(R2, (R8, at!(Thread, end)))
        .jump_if(R9, Below, R2, "has_mapping");
    a.label("ask_kernel")
        .mov(R1, R7)
        .mov(R2, R9)
        .callback(R3, "note_mapping");
    a.mov(R4, R6).mov(R5, 0).helper(Helper::FindVma);
    a.address(R2, (R9, UNKNOWN_MAPPING))
        .jump_if(R0, Differs, 0, "has_mapping");
    a.load(R1, (R6, at!(Plan, vm_start)))
        .store((R8, at!(Thread, start)), R1);
    a.load(R2, (R6, at!(Plan, vm_end)))
        .store((R8, at!(Thread, end)), R2);

    // glibc, musl and bionic put a thread's control block at the top of its stack's mapping. The
    // mapping's own end would not do: the kernel merges it with whatever lies above.
    a.label("has_mapping")
        .load(R1, (R6, at!(Plan, thread_pointer)));
    a.jump_if(R1, AtMost, R9, "guess_end")
        .jump_if(R1, AtLeast, R2, "guess_end");
    a.mov(R2, R1).jump("found_end");

    // A stack of the program's own may lie anywhere in a heap of gigabytes.
    a.label("guess_end")
        .map_value(R1, maps.shared, at!(Shared, guess));
    a.load(R1, (R1, 0))
        .add(R1, R9)
        .jump_if(R2, AtMost, R1, "found_end");
    a.mov(R2, R1).store((R6, at!(Plan, is_guess)), 1);
    a.label("found_end").store((R6, at!(Plan, end)), R2).exit(0);

    // (task, vm_area_struct, plan)
    a.function("note_mapping");
    a.load(R1, (R2, kernel.vm_start))
        .store((R3, at!(Plan, vm_start)), R1);
    a.load(R1, (R2, kernel.vm_end))
        .store((R3, at!(Plan, vm_end)), R1);
    a.exit(0);
}

/// `(plan)`. Returns 0 if the ring has no room.
///
/// R6: the plan. R7: the record. R8: its header.
fn write_record(a: &mut Assembler, maps: Maps<'_>) {
    a.function("write_record")
        .mov(R6, R1)
        .address(R7, (Frame, RECORD));
    // The verifier gives out only slices of a fixed size, so the last chunk needs room for a whole one.
    a.load(R2, (R6, at!(Plan, excerpt_room)))
        .add(R2, size_of::<Header>() as i32 + CHUNK);
    for area in 0..AREAS {
        a.load(R1, (R6, area_size(area))).add(R2, R1);
    }
    a.map(R1, maps.ring)
        .mov(R3, 0)
        .mov(R4, R7)
        .helper(Helper::RingbufReserveDynptr);
    a.mov(R1, R7)
        .mov(R2, 0)
        .mov(R3, size_of::<Header>() as i32)
        .helper(Helper::DynptrData);
    a.jump_if(R0, Differs, 0, "reserved");
    a.mov(R1, R7)
        .mov(R2, NO_WAKEUP)
        .helper(Helper::RingbufDiscardDynptr)
        .exit(0);

    a.label("reserved").mov(R8, R0);
    for offset in (0..COMMON).step_by(8) {
        a.load(R1, (R6, offset)).store((R8, offset), R1);
    }
    for offset in (COMMON..at!(Header, holes)).step_by(8) {
        a.store((R8, offset), 0);
    }
    a.store((R8, at!(Header, offset)), size_of::<Header>() as i32);
    a.mov(R1, MAX_CHUNKS as i32).callback(R2, "copy_chunk");
    a.mov(R3, R7).mov(R4, 0).helper(Helper::Loop);

    a.load(R1, (R6, at!(Plan, excerpt_room)))
        .jump_if(R1, Equal, 0, "submit");
    a.mov(R1, R7).mov(R2, R8).call("take_excerpts");
    a.label("submit")
        .helper(Helper::KtimeGetNs)
        .store((R8, at!(Header, end_time)), R0);
    a.mov(R1, R7)
        .mov(R2, NO_WAKEUP)
        .helper(Helper::RingbufSubmitDynptr)
        .exit(1);
}

/// `(_, record)`, called by `bpf_loop` until it returns 1.
///
/// R6: the record. R7: its header. R8: the chunk's address. R9: its size.
fn copy_chunk(a: &mut Assembler) {
    let (address, left) = (at!(Header, rest.address), at!(Header, rest.size));
    a.function("copy_chunk").mov(R6, R2);
    a.mov(R1, R6)
        .mov(R2, 0)
        .mov(R3, size_of::<Header>() as i32)
        .helper(Helper::DynptrData);
    a.jump_if(R0, Equal, 0, "copied_all").mov(R7, R0);
    a.load(R4, (R7, left)).jump_if(R4, Differs, 0, "in_area");

    a.load(R1, (R7, at!(Header, next_area)))
        .jump_if(R1, AtLeast, AREAS as i32, "copied_all");
    a.address(R2, (R1, 1))
        .store((R7, at!(Header, next_area)), R2);
    a.mul(R1, size_of::<Area>() as i32).add(R1, R7);
    a.load(R2, (R1, area_address(0))).store((R7, address), R2);
    a.load(R2, (R1, area_size(0))).store((R7, left), R2).exit(0);

    a.label("in_area")
        .load(R8, (R7, address))
        .mov(R1, R8)
        .and(R1, CHUNK - 1);
    a.mov(R9, CHUNK).sub(R9, R1).min(R9, R4).min(R9, CHUNK);
    a.sub(R4, R9).store((R7, left), R4);
    a.mov(R1, R8).add(R1, R9).store((R7, address), R1);
    a.load(R2, (R7, at!(Header, offset)));
    a.mov(R1, R2)
        .add(R1, R9)
        .store((R7, at!(Header, offset)), R1);
    a.mov(R1, R6)
        .mov(R3, CHUNK)
        .helper(Helper::DynptrData)
        .jump_if(R0, Equal, 0, "copied_all");
    // This never faults a page in. Where it fails it writes zeros.
    a.mov(R1, R0)
        .mov(R2, R9)
        .mov(R3, R8)
        .helper(Helper::ProbeReadUser)
        .min(R0, 1);

    a.load(R1, (R7, at!(Header, hole_count)))
        .add(R1, R0)
        .store((R7, at!(Header, hole_count)), R1);
    a.load(R1, (R7, at!(Header, next_chunk)));
    a.address(R2, (R1, 1))
        .store((R7, at!(Header, next_chunk)), R2);
    a.and(R1, MAX_CHUNKS as i32 - 1)
        .add(R1, R7)
        .store_u8((R1, at!(Header, holes)), R0)
        .exit(0);
    a.label("copied_all").exit(1);
}

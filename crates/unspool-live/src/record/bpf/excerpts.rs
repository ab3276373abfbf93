//! The part of the BPF program that keeps evidence of generated code.
//!
//! The recorder reads such code some milliseconds after the sample, when it may be other code. So the
//! program copies an excerpt around the pc, and around each word of the stack that points into
//! generated code. The recorder marks where that lies, in `Shared::granules`.

use super::assembler::Register::*;
use super::assembler::Test::*;
use super::assembler::{Assembler, Helper, Register};
use super::layout::*;
use super::program::{Maps, area_size, at};

/// The bytes of stack that one call of `scan` looks at.
const STRIDE: i32 = 64;

pub fn assemble(a: &mut Assembler, maps: Maps<'_>) {
    take_excerpts(a, maps);
    scan(a, maps);
    take_excerpt(a);
}

/// Jumps unless `address` is in a marked granule. It destroys R3 to R5.
fn unless_marked(a: &mut Assembler, maps: Maps<'_>, address: Register, label: &'static str) {
    a.mov(R3, address)
        .shr(R3, GRANULE_BITS)
        .mov(R4, R3)
        .and(R4, GRANULES as i32 - 1)
        .mul(R4, 4);
    a.map_value(R5, maps.shared, at!(Shared, granules))
        .add(R5, R4)
        .load_u32(R5, (R5, 0));
    a.add(R3, 1).jump_if(R3, Differs, R5, label);
}

/// `(record, header)`, once the stack is in the record.
fn take_excerpts(a: &mut Assembler, maps: Maps<'_>) {
    a.function("take_excerpts")
        .mov(R6, R1)
        .mov(R7, R2)
        .load(R2, (R7, at!(Header, pc)));
    unless_marked(a, maps, R2, "scan_stack");
    a.call("take_excerpt");
    a.label("scan_stack")
        .load(R1, (R7, area_size(0)))
        .min(R1, MAX_SCAN);
    a.add(R1, STRIDE - 1)
        .shr(R1, STRIDE.ilog2() as i32)
        .callback(R2, "scan");
    a.mov(R3, R6).mov(R4, 0).helper(Helper::Loop).exit(0);
}

/// `(index, record)`, called by `bpf_loop` for each stride.
///
/// R6: the record. R7: the stride. R8: an offset in it.
fn scan(a: &mut Assembler, maps: Maps<'_>) {
    a.function("scan")
        .mov(R6, R2)
        .mov(R2, R1)
        .mul(R2, STRIDE)
        .add(R2, size_of::<Header>() as i32);
    a.mov(R1, R6)
        .mov(R3, STRIDE)
        .helper(Helper::DynptrData)
        .jump_if(R0, Equal, 0, "scanned");
    a.mov(R7, R0).mov(R8, 0);
    a.label("scan_word")
        .mov(R2, R7)
        .add(R2, R8)
        .load(R2, (R2, 0));
    unless_marked(a, maps, R2, "next_word");
    a.mov(R1, R6).call("take_excerpt");
    a.label("next_word")
        .add(R8, 8)
        .jump_if(R8, Below, STRIDE, "scan_word");
    a.label("scanned").exit(0);
}

/// `(record, address)`
///
/// R6: the record, then the excerpt. R7: the address. R8: the header. R9: the excerpt's start.
fn take_excerpt(a: &mut Assembler) {
    let read = |a: &mut Assembler| {
        a.address(R1, (R6, at!(Excerpt, bytes)))
            .mov(R2, EXCERPT_SIZE as i32)
            .mov(R3, R9);
        a.helper(Helper::ProbeReadUser);
    };
    a.function("take_excerpt").mov(R6, R1).mov(R7, R2);
    a.mov(R2, 0)
        .mov(R3, size_of::<Header>() as i32)
        .helper(Helper::DynptrData);
    a.jump_if(R0, Equal, 0, "no_excerpt").mov(R8, R0);

    // A recursion has the same few addresses many times.
    a.mov(R1, R7)
        .shr(R1, 5)
        .add(R1, R7)
        .and(R1, RECENT as i32 - 1)
        .mul(R1, 8)
        .add(R1, R8);
    a.load(R2, (R1, at!(Header, recent)))
        .jump_if(R2, Equal, R7, "no_excerpt");
    a.store((R1, at!(Header, recent)), R7);

    a.load(R2, (R8, at!(Header, excerpt_count)))
        .jump_if(R2, AtLeast, MAX_EXCERPTS, "no_excerpt");
    a.mul(R2, size_of::<Excerpt>() as i32)
        .load(R1, (R8, at!(Header, offset)))
        .add(R2, R1);
    a.mov(R1, R6)
        .mov(R3, size_of::<Excerpt>() as i32)
        .helper(Helper::DynptrData);
    a.jump_if(R0, Equal, 0, "no_excerpt")
        .mov(R6, R0)
        .address(R9, (R7, -EXCERPT_LEAD));
    read(a);
    a.jump_if(R0, Equal, 0, "has_excerpt");

    // A neighbouring page is not there, so move the excerpt into the address's own.
    a.mov(R1, R7)
        .and(R1, -CHUNK)
        .jump_if(R9, AtLeast, R1, "not_before")
        .mov(R9, R1);
    a.label("not_before")
        .add(R1, CHUNK - EXCERPT_SIZE as i32)
        .min(R9, R1);
    read(a);
    a.jump_if(R0, Differs, 0, "no_excerpt");

    a.label("has_excerpt")
        .store((R6, at!(Excerpt, address)), R7)
        .store((R6, at!(Excerpt, start)), R9);
    a.load(R1, (R8, at!(Header, excerpt_count))).add(R1, 1);
    a.store((R8, at!(Header, excerpt_count)), R1);
    a.label("no_excerpt").exit(0);
}

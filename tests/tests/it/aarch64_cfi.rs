//! The extensions that aarch64 makes to CFI, on tables that no compiler here writes.

use unspool::{AddressSpace, Arch, Bytes, End, Module, Registers, Snapshot, Unwinder};

const FUNCTION: u64 = 0x1000;
const CALLER: u64 = 0x2000;
const STACK: u64 = 0x7000_0000;
const VG: u16 = 46;

const NEGATE_RA_STATE: u8 = 0x2d;
const NEGATE_RA_STATE_WITH_PC: u8 = 0x2c;
/// With the state "signed with sp and pc", and an offset of two bytes.
const SET_RA_STATE: [u8; 4] = [0x2b, 2, 0x80, 0x7f];
/// `DW_CFA_def_cfa_offset 16`, and x30 at the CFA less 8.
const FRAME: [u8; 4] = [0x0e, 16, 0x80 | 30, 1];

fn entry(section: &mut Vec<u8>, id: u32, body: &[u8]) {
    section.extend((4 + body.len() as u32).to_le_bytes());
    section.extend(id.to_le_bytes());
    section.extend(body);
}

/// A function with these CFI instructions, and a caller that is a root.
fn space(augmentation: &str, instructions: &[u8]) -> AddressSpace {
    let mut section = Vec::new();
    // Code in fours, data in eights, x30 for the return address; addresses as `udata4`; the CFA at sp.
    let cie = [
        &[1],
        augmentation.as_bytes(),
        &[0, 4, 0x78, 30, 1, 0x03, 0x0c, 31, 0],
    ];
    entry(&mut section, 0, &cie.concat());
    for (start, instructions) in [(FUNCTION, instructions), (CALLER, &[0x07, 30])] {
        let body = [
            &(start as u32).to_le_bytes()[..],
            &0x100_u32.to_le_bytes(),
            &[0],
            instructions,
        ];
        let back = section.len() as u32 + 4;
        entry(&mut section, back, &body.concat());
    }
    let module = Module::builder(Arch::Aarch64).eh_frame(0x8000, Bytes::new(section));
    let mut space = AddressSpace::new();
    space.map(FUNCTION..CALLER + 0x1000, FUNCTION, module.build().into());
    space
}

fn registers() -> Registers {
    Registers::new(Arch::Aarch64, FUNCTION + 8, STACK)
}

/// The callers, from a stack whose last word is the return address.
fn unwind(
    space: &AddressSpace,
    registers: &Registers,
    words: usize,
    saved: u64,
) -> (Vec<u64>, End) {
    let stack = [vec![0; 8 * (words - 1)], saved.to_le_bytes().to_vec()].concat();
    let mut unwinder = Unwinder::new();
    let trace = unwinder.unwind(space, registers, Snapshot::new(STACK, &stack));
    (
        trace.frames()[1..]
            .iter()
            .map(|frame| frame.address())
            .collect(),
        trace.end(),
    )
}

fn complete() -> (Vec<u64>, End) {
    (vec![CALLER + 4], End::Root)
}

#[test]
fn signatures_are_stripped_under_either_key_and_with_tagged_stacks() {
    for augmentation in ["zR", "zRB", "zRG", "zRBG"] {
        for negate in [
            &[NEGATE_RA_STATE][..],
            &[NEGATE_RA_STATE_WITH_PC],
            &SET_RA_STATE,
            &[],
        ] {
            let space = space(augmentation, &[negate, &FRAME].concat());
            let found = unwind(&space, &registers(), 2, 0x005a << 48 | (CALLER + 4));
            assert_eq!(found, complete(), "{augmentation} {negate:x?}");
        }
    }
}

#[test]
fn a_signed_link_register_is_stripped() {
    let mut registers = registers();
    registers.set(30, 0xa17f << 48 | (CALLER + 4));
    assert_eq!(
        unwind(&space("zR", &[NEGATE_RA_STATE]), &registers, 1, 0),
        complete()
    );
}

#[test]
fn the_mappings_tell_how_many_bits_a_signature_takes() {
    let mut space = space("zR", &[&[NEGATE_RA_STATE][..], &FRAME].concat());
    let (mut registers, signed) = (registers(), 0x5a5a << 39 | (CALLER + 4));
    assert_eq!(unwind(&space, &registers, 2, signed), complete());
    // With a mapping this high, those bits belong to an address, unless the caller says otherwise.
    space.map_generated(0xffff_0000_0000..0xffff_0000_1000);
    assert_eq!(unwind(&space, &registers, 2, signed).0, []);
    let stack = [0, signed].map(u64::to_le_bytes).concat();
    let mut unwinder =
        Unwinder::with_options(unspool::Options::new().pointer_auth_mask(0x007f_ff80_0000_0000));
    assert_eq!(
        unwinder
            .unwind(&space, &registers, Snapshot::new(STACK, &stack))
            .end(),
        End::Root
    );
    registers.set_pointer_auth_mask(0x007f_ff80_0000_0000);
    assert_eq!(unwind(&space, &registers, 2, signed), complete());
}

#[test]
fn the_first_pc_loses_its_signature_too() {
    let registers = Registers::new(Arch::Aarch64, 0x20 << 48 | (FUNCTION + 8), STACK);
    assert_eq!(
        unwind(&space("zR", &FRAME), &registers, 2, CALLER + 4),
        complete()
    );
}

#[test]
fn an_sve_frame_is_as_large_as_vg_says() {
    // The CFA is sp + 16 + 8 * VG: `breg31 16; bregx 46 0; lit8; mul; plus`.
    let space = space(
        "zR",
        &[
            0x0f,
            8,
            0x8f,
            16,
            0x92,
            VG as u8,
            0,
            0x38,
            0x1e,
            0x22,
            0x80 | 30,
            1,
        ],
    );
    assert_eq!(
        unwind(&space, &registers(), 4, CALLER + 4),
        (vec![], End::RegisterMissing)
    );
    for granules in [2, 4, 32] {
        let mut registers = registers();
        registers.set(VG, granules);
        assert_eq!(
            unwind(&space, &registers, 2 + granules as usize, CALLER + 4),
            complete()
        );
    }
}

#[test]
fn the_lazy_resolver_owns_the_pair_that_the_plt_pushed() {
    // Rows of one instruction each: nothing yet; x30 at the CFA plus 8; 32 bytes of its own; the pair popped.
    let space = space("zR", &[0x41, 0x11, 30, 0x7f, 0x41, 0x0e, 32, 0x41, 0x13, 2]);
    for (offset, words) in [(0, 2), (4, 2), (8, 6), (12, 0)] {
        let mut registers = Registers::new(Arch::Aarch64, FUNCTION + offset, STACK);
        registers.set(30, if words == 0 { CALLER + 4 } else { 0 });
        let stack = (CALLER + 4).to_le_bytes().repeat(words);
        let mut unwinder = Unwinder::new();
        let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &stack));
        let caller = trace.frames()[1];
        assert_eq!(
            (caller.address(), caller.stack_pointer()),
            (CALLER + 4, Some(STACK + 8 * words as u64))
        );
    }
}

#[test]
fn the_lazy_resolver_is_mended_at_its_call_too() {
    let space = space("zR", &[0x11, 30, 0x7f, 0x42, 0x0e, 32]);
    // A first frame of the resolver's returns into a second, as when a resolved ifunc binds another symbol.
    let stack = [0, FUNCTION + 12, 0, 0, 0, 0, 0, CALLER + 4]
        .map(u64::to_le_bytes)
        .concat();
    let registers = Registers::new(Arch::Aarch64, FUNCTION, STACK);
    for shortcuts in [true, false] {
        let mut unwinder = Unwinder::with_options(unspool::Options::new().shortcuts(shortcuts));
        let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &stack));
        assert_eq!(
            (trace.frames()[2].stack_pointer(), trace.end()),
            (Some(STACK + 64), End::Root)
        );
    }
}

//! Frame pointers in generated code, in the layout of each link-register architecture's ABI.

use unspool::{AddressSpace, Arch, Method, Registers, Snapshot, Unwinder};

const CODE: u64 = 0x1_0000;
const STACK: u64 = 0x7000_0000;

#[test]
fn a_chain_of_records_is_followed() {
    // The frame pointer's number, and how many words above its record it points.
    for (arch, fp, above) in [
        (Arch::Aarch64, 29, 0),
        (Arch::Arm, 11, 0),
        (Arch::Riscv64, 8, 2),
    ] {
        let word = arch.word_size();
        let pointer = |record: u64| STACK + (record + above) * word as u64;
        let words = [7, 7, pointer(6), CODE + 0x100, 7, 7, 0, CODE + 0x200];
        let stack: Vec<u8> = words
            .iter()
            .flat_map(|value| value.to_le_bytes().into_iter().take(word))
            .collect();
        let mut registers = Registers::new(arch, CODE + 0x10, STACK);
        registers.set(fp, pointer(2));
        let mut space = AddressSpace::new();
        space.map_generated(CODE..CODE + 0x1000);

        let mut unwinder = Unwinder::new();
        let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &stack));
        let callers = trace.frames()[1..]
            .iter()
            .map(|frame| (frame.address(), frame.method()));
        let expected = [CODE + 0x100, CODE + 0x200].map(|address| (address, Method::FramePointer));
        assert_eq!(callers.collect::<Vec<_>>(), expected, "{arch}");
    }
}

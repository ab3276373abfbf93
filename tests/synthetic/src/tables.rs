//! Raw bytes as CFI.

use unspool::{AddressSpace, Arch, Bytes, Module, Options, Registers, Unwinder};

use crate::abi::{ARCHES, Abi};
use crate::cfi::{Format, Section};
use crate::dice::Dice;
use crate::library::{FRAMES, HEADER, Library, TEXT, Variety};
use crate::thread::State;
use crate::walks::walk;

const CODE_BYTES: u64 = 0x100;
/// A function with no frame, in a module of its own.
const LEAF: u64 = TEXT + 0x10000;
const STACK: u64 = 0x7000_0000;
const STACK_WORDS: u64 = 128;

/// An input for [`check_tables`] that holds well-formed sections.
pub fn table_seed(dice: &mut Dice) -> Vec<u8> {
    let arch = dice.index(ARCHES.len());
    let library = Library::generate(dice, ARCHES[arch], 3, Variety::Everything);
    let header = library.header.clone().unwrap_or_default();
    let choices = [
        arch as u8,
        u8::from(!library.has_eh_frame()),
        header.len() as u8,
    ];
    [&choices[..], &header, &library.frames].concat()
}

/// An input for [`check_arm_tables`] with an entry for every 16 bytes of code, in each form that the EHABI has.
pub fn arm_table_seed(dice: &mut Dice) -> Vec<u8> {
    const ENTRIES: u64 = CODE_BYTES / 16;
    // They move vsp, set it from r7 or r11, pop core and VFP registers, or finish.
    const INSTRUCTIONS: [[u8; 2]; 10] = [
        [0x01, 0x40],
        [0xb2, 0x01],
        [0x97, 0x03],
        [0x9b, 0x42],
        [0x84, 0x80],
        [0x88, 0x10],
        [0xb1, 0x0c],
        [0xc9, 0x81],
        [0xd1, 0xab],
        [0xa8, 0xb0],
    ];
    let prel31 = |to: u64, from: u64| to.wrapping_sub(from) as u32 & 0x7fff_ffff;
    let (mut index, mut table) = (Vec::new(), Vec::new());
    for entry in 0..ENTRIES {
        let place = CODE_BYTES + 8 * entry;
        let in_table = prel31(CODE_BYTES + 8 * ENTRIES + 4 * table.len() as u64, place + 4);
        let [[a, b], [c, d], [e, f]] = [(); 3].map(|()| dice.pick(&INSTRUCTIONS));
        let word = u32::from_be_bytes;
        let (contents, words) = match dice.below(6) {
            // `EXIDX_CANTUNWIND`
            0 => (1, vec![]),
            1 | 2 => (word([0x80, a, b, 0xa8]), vec![]),
            3 | 4 => (in_table, vec![word([0x81, 1, a, b]), word([c, d, e, f]), 0]),
            // A personality routine of the compiler's own comes first.
            _ => (in_table, vec![0, word([1, a, b, c]), word([d, e, f, 0xa8])]),
        };
        index.extend([prel31(16 * entry, place), contents]);
        table.extend(words);
    }
    let sections = index
        .iter()
        .chain(&table)
        .flat_map(|word| word.to_le_bytes());
    let choices = [dice.below(2) as u8, 8 * ENTRIES as u8];
    choices.into_iter().chain(sections).collect()
}

/// Takes the bytes as a search table and a CFI section, and walks from every part of the code that they may describe.
/// Each walk must end, the plain walk must agree, and a cut snapshot must give a prefix.
pub fn check_tables(bytes: &[u8]) {
    let [arch, is_debug_frame, header_size, sections @ ..] = bytes else {
        return;
    };
    let abi = Abi::of(ARCHES[usize::from(*arch) % ARCHES.len()]);
    let (header, frames) = sections.split_at(sections.len().min(usize::from(*header_size)));
    let (builder, frames) = (Module::builder(abi.arch), Bytes::new(frames.to_vec()));
    let builder = match (is_debug_frame % 2, header) {
        (1, _) => builder.debug_frame(frames),
        (_, []) => builder.eh_frame(FRAMES, frames),
        _ => builder
            .eh_frame(FRAMES, frames)
            .eh_frame_hdr(HEADER, Bytes::new(header.to_vec())),
    };
    check_module(builder.build());
}

/// Like [`check_tables`], for `.ARM.exidx` and `.ARM.extab`. With its first byte odd, the input is also the code.
pub fn check_arm_tables(bytes: &[u8]) {
    let [has_code, index_size, sections @ ..] = bytes else {
        return;
    };
    let (index, table) = sections.split_at(sections.len().min(usize::from(*index_size)));
    let code = if has_code % 2 == 1 { table } else { &[] };
    // The index follows the code and the table follows the index, so that small offsets lead somewhere.
    let builder = Module::builder(Arch::Arm)
        .code(TEXT, Bytes::new(code.to_vec()))
        .arm_exidx(TEXT + CODE_BYTES, Bytes::new(index.to_vec()))
        .arm_extab(
            TEXT + CODE_BYTES + index.len() as u64,
            Bytes::new(table.to_vec()),
        );
    check_module(builder.build());
}

fn check_module(module: Module) {
    let abi = Abi::of(module.arch());
    let mut space = AddressSpace::new();
    space.map(TEXT..TEXT + CODE_BYTES, TEXT, module.into());
    let mut section = Section::new(abi, Format::DebugFrame, 0);
    section.function(&mut Dice::new(&[]), LEAF, &[section.entry_row()]);
    let leaf = Module::builder(abi.arch)
        .debug_frame(section.finish())
        .build();
    space.map(LEAF..LEAF + CODE_BYTES, LEAF, leaf.into());

    // Return addresses and stack addresses in turn, so that most rules lead somewhere.
    let value = |index: u64| match index % 3 {
        0 => STACK + (index + 6) * abi.word,
        _ => TEXT + index * 28 % CODE_BYTES,
    };
    let stack = (0..STACK_WORDS).flat_map(|index| {
        value(index)
            .to_le_bytes()
            .into_iter()
            .take(abi.word as usize)
    });
    // Some of these numbers are those of the pc and sp.
    let taken = Registers::new(abi.arch, 0, STACK);
    let values = (0..32)
        .filter(|&number| taken.get(number).is_none())
        .map(|number| (number, value(u64::from(number))));
    let mut state = State {
        arch: abi.arch,
        pc: 0,
        sp: STACK,
        values: values.collect(),
        stack: stack.collect(),
        chain: Vec::new(),
    };
    let mut short = state.clone();
    short.stack.truncate(state.stack.len() / 8);

    let options = Options::new().max_depth(16);
    let mut fast = Unwinder::with_options(options.clone());
    let mut plain = Unwinder::with_options(options.shortcuts(false));
    // Each address is sampled and then returned to, since `.ARM.exidx` serves only callers.
    let addresses = (TEXT..TEXT + CODE_BYTES).step_by(16);
    for (pc, link) in addresses.flat_map(|address| [(address, address), (LEAF, address + 4)]) {
        (state.pc, short.pc) = (pc, pc);
        if abi.has_link_register {
            state.values.push((abi.return_column, link));
            short.values.push((abi.return_column, link));
        }
        let whole = walk(&mut fast, &space, &state);
        assert_eq!(
            whole,
            walk(&mut plain, &space, &state),
            "the fast walk (left) and the plain one differ"
        );
        assert_eq!(whole.frames[0].address(), pc);
        let cut = walk(&mut fast, &space, &short);
        assert!(
            whole.frames.starts_with(&cut.frames),
            "cutting changed a frame:\n{whole:?}\n{cut:?}"
        );
    }
}

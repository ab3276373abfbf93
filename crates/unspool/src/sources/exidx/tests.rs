use alloc::vec::Vec;

use super::*;
use crate::{Arch, Bytes, Module};

const INDEX: u32 = 0x8000;
const TABLE: u32 = 0x9000;
const FUNCTION: u64 = 0x1000;

/// What an entry's second word holds.
enum Data {
    Word(u32),
    /// A pointer to the start of the table.
    Table,
}

fn module(entries: &[(u32, Data)], table: &[u32]) -> Module {
    let bytes = |words: &[u32]| {
        Bytes::new(
            words
                .iter()
                .flat_map(|word| word.to_le_bytes())
                .collect::<Vec<u8>>(),
        )
    };
    let offset = |to: u32, from: u32| to.wrapping_sub(from) & 0x7fff_ffff;
    let index = entries
        .iter()
        .zip((INDEX..).step_by(8))
        .flat_map(|((start, data), place)| {
            let data = match data {
                Data::Word(word) => *word,
                Data::Table => offset(TABLE, place + 4),
            };
            [offset(*start, place), data]
        });
    let index: Vec<u32> = index.collect();
    Module::builder(Arch::Arm)
        .arm_exidx(INDEX.into(), bytes(&index))
        .arm_extab(TABLE.into(), bytes(table))
        .build()
}

fn from_table(table: &[u32]) -> Option<Rule> {
    let module = module(&[(FUNCTION as u32, Data::Table)], table);
    module
        .image()
        .coarse_tables()
        .next()?
        .rule_at_call(module.image(), FUNCTION)
}

fn from_bytes(bytes: &[u8]) -> Option<Rule> {
    run(&mut bytes.iter().copied())
}

fn sp_plus(offset: i32) -> Cfa {
    Cfa::Register {
        register: SP,
        offset,
    }
}

/// `pop {r4, lr}`
const POP: u8 = 0xa8;

#[test]
fn an_address_gets_the_last_entry_that_starts_at_or_before_it() {
    let entries = [
        (0x1000, Data::Word(0x80a8_b0b0)),
        (0x1041, Data::Word(0x8001_a8b0)),
        (0x1080, Data::Word(CANTUNWIND)),
    ];
    let module = module(&entries, &[]);
    let image = module.image();
    let table = image.coarse_tables().next().unwrap();
    let cfa = |address| {
        table
            .rule_at_call(module.image(), address)
            .map(|rule| rule.cfa)
    };
    assert_eq!(cfa(0xfff), None);
    assert_eq!([cfa(0x1000), cfa(0x103f)], [Some(sp_plus(8)); 2]);
    assert_eq!(cfa(0x1040), Some(sp_plus(16)));
    assert_eq!(cfa(0x1080), None);
    assert_eq!(
        table.function(image, 0x1050),
        Coverage::Function(0x1040..0x1080)
    );
}

#[test]
fn registers_are_popped_lowest_first() {
    // add sp, #12; pop {r4, r7, r11, lr}
    let rule = from_bytes(&[0x02, 0x84, 0x89]).unwrap();
    assert_eq!(
        (rule.cfa, rule.return_address),
        (sp_plus(28), Recover::AtCfa(-4))
    );
    assert_eq!(
        [4, 7, 11].map(|r| rule.registers[r]),
        [-16, -12, -8].map(Recover::AtCfa)
    );
    assert_eq!(
        [5, 14].map(|r| rule.registers[r]),
        [Recover::Same, Recover::Undefined]
    );
}

#[test]
fn each_instruction_moves_the_stack_by_what_it_pops() {
    let cases: [(&[u8], i32); 11] = [
        (&[0x3f], 256),
        (&[0x3f, 0x41], 248),
        (&[0xb1, 0x0b], 12),
        (&[0xb2, 0x81, 0x01], 0x204 + 4 * 129),
        (&[0xb3, 0x82], 28),
        (&[0xb9], 20),
        (&[0xc1], 16),
        (&[0xc7, 0x03], 8),
        (&[0xc8, 0x01], 16),
        (&[0xc9, 0x87], 64),
        (&[0xd2], 24),
    ];
    for (bytes, size) in cases {
        let rule = from_bytes(&[bytes, &[POP]].concat());
        assert_eq!(
            rule.map(|rule| rule.cfa),
            Some(sp_plus(size + 8)),
            "{bytes:x?}"
        );
    }
}

#[test]
fn a_frame_pointer_can_stand_for_sp() {
    let rule = from_bytes(&[0x97, 0x01, 0x84, 0x08]).unwrap();
    assert_eq!(
        rule.cfa,
        Cfa::Register {
            register: 7,
            offset: 16
        }
    );
    assert_eq!(rule.registers[7], Recover::AtCfa(-8));
}

#[test]
fn an_apcs_frame_holds_its_callers_sp() {
    // vsp = fp - 12; pop {fp, sp, lr}
    let rule = from_bytes(&[0x9b, 0x42, 0x86, 0x80]).unwrap();
    assert_eq!(
        rule.cfa,
        Cfa::Deref {
            register: 11,
            offset: -8,
            add: 0
        }
    );
    assert_eq!(
        rule.return_address,
        Recover::AtRegister {
            register: 11,
            offset: -4
        }
    );
}

#[test]
fn long_and_generic_entries_continue_in_further_words() {
    let expected = from_bytes(&[0x01, 0xc9, 0x81, POP]);
    assert!(expected.is_some());
    assert_eq!(from_table(&[0x8101_01c9, 0x81a8_b0b0]), expected);
    assert_eq!(
        from_table(&[0x7fff_f000, 0x0101_c981, 0xa8b0_b0b0]),
        expected
    );
    assert_eq!(from_table(&[0x8102_01c9, 0x81a8_b0b0]), None);
    assert_eq!(from_table(&[0x8301_a8b0]), None);
}

#[test]
fn refusals_spare_codes_and_cut_instructions_give_no_rule() {
    let cases: [&[u8]; 8] = [
        &[POP, 0x80, 0x00],
        &[POP, 0x9d],
        &[POP, 0xb1, 0x10],
        &[POP, 0xb4],
        &[POP, 0xff],
        &[POP, 0x84],
        &[POP, 0xb2, 0x80],
        &[POP, 0xb2, 0x80, 0x80, 0x80, 0x80, 0x01],
    ];
    for bytes in cases {
        assert_eq!(from_bytes(bytes), None, "{bytes:x?}");
    }
}

#[test]
fn an_entry_that_saves_no_return_address_gives_no_rule() {
    assert_eq!(from_bytes(&[0x01, 0xb0]), None);
}

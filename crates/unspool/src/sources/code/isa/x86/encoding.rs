//! Takes an x86 instruction apart: its prefixes, opcode, operands and length.
//!
//! The analysis follows some thirty instructions. Of the rest it needs only the length and the general registers that
//! are written, which one table gives. The encodings are those of the Intel SDM, volume 2, chapter 2 and appendix A,
//! and of Intel's APX specification, chapter 3.

use crate::arch::x86_encoding::operand_length;

/// What follows an opcode, and what the instruction writes. Zero is for bytes that are no instruction.
pub(super) type Form = u16;
const PLAIN: Form = 1;
const MODRM: Form = 2 | PLAIN;
/// Three bits give the kind of immediate.
const IMMEDIATE: Form = 7 << 2;
const IMM8: Form = 1 << 2 | PLAIN;
/// Four bytes, or two with the operand-size prefix.
const IMM32: Form = 2 << 2 | PLAIN;
const IMM16: Form = 3 << 2 | PLAIN;
/// As large as the operand, or as an address.
const IMM_OPERAND: Form = 4 << 2 | PLAIN;
const IMM_ADDRESS: Form = 5 << 2 | PLAIN;
/// The two of `enter`.
const IMM24: Form = 6 << 2 | PLAIN;
/// In the group of `test`, `not` and `mul`, only the first has one.
const IMM_IF_TEST: Form = 7 << 2 | PLAIN;
/// It writes the register that the `reg`, `r/m` or `vvvv` field names.
pub(super) const REG: Form = 1 << 5 | MODRM;
pub(super) const RM: Form = 1 << 6 | MODRM;
pub(super) const VVVV: Form = 1 << 7 | MODRM;
/// Its operands are bytes.
pub(super) const BYTE: Form = 1 << 8;
pub(super) const FLAGS: Form = 1 << 9 | PLAIN;
pub(super) const AX: Form = 1 << 10 | PLAIN;
pub(super) const CX: Form = 1 << 11 | PLAIN;
pub(super) const DX: Form = 1 << 12 | PLAIN;
pub(super) const WRITES: Form = (REG | RM | VVVV | AX | CX | DX) & !MODRM;
/// It may move sp, jump, or write registers that the form does not show.
const SPECIAL: Form = 1 << 13 | PLAIN;
const ONLY_32: Form = 1 << 14;
const PREFIX: Form = 1 << 15;

/// The instructions that most code consists of. To tell them apart is one jump.
#[derive(Clone, Copy, Default)]
pub(super) enum Kind {
    /// Its form says all that matters of it.
    #[default]
    Plain,
    MoveToRm,
    MoveToReg,
    MoveImmediate,
    LoadAddress,
    /// One of `add`, `or`, `adc`, `sbb`, `and`, `sub`, `xor` and `cmp`.
    Arithmetic,
    Push,
    Pop,
    Branch,
    Jump,
    Call,
    Return,
    Nop,
    Other,
}

/// By opcode, and from 0x100 on by the byte after `0f`.
static OPCODES: [(Form, Kind); 512] = {
    let (mut all, mut opcode) = ([(0, Kind::Plain); 512], 0);
    while opcode < 512 {
        all[opcode as usize] = (legacy_form(opcode), kind(opcode));
        opcode += 1;
    }
    all
};

const fn kind(opcode: u16) -> Kind {
    match opcode {
        0x88 | 0x89 => Kind::MoveToRm,
        0x8a | 0x8b => Kind::MoveToReg,
        0xb0..=0xbf => Kind::MoveImmediate,
        0x8d => Kind::LoadAddress,
        0x00..=0x3f if opcode & 7 < 6 => Kind::Arithmetic,
        0x80..=0x83 => Kind::Arithmetic,
        0x50..=0x57 => Kind::Push,
        0x58..=0x5f => Kind::Pop,
        0x70..=0x7f | 0x180..=0x18f => Kind::Branch,
        0xe9 | 0xeb => Kind::Jump,
        0xe8 => Kind::Call,
        0xc2 | 0xc3 => Kind::Return,
        0x11f => Kind::Nop,
        0x63 | 0x87 | 0x98 | 0xc1 | 0xc6 | 0xc7 | 0xd1 | 0xfe | 0x100 => Kind::Other,
        0x1b6 | 0x1b7 | 0x1ba | 0x1be | 0x1bf => Kind::Other,
        _ if legacy_form(opcode) & SPECIAL == SPECIAL => Kind::Other,
        _ => Kind::Plain,
    }
}

#[rustfmt::skip]
const fn legacy_form(opcode: u16) -> Form {
    // In many pairs of opcodes, the even one works on bytes.
    let sized = if opcode & 1 == 0 { BYTE } else { 0 };
    let immediate = if opcode & 1 == 0 { IMM8 } else { IMM32 };
    match opcode {
        0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3 => PREFIX,
        0x06 | 0x07 | 0x0e | 0x16 | 0x17 | 0x1e | 0x1f | 0x60 | 0x61 | 0xce => SPECIAL | ONLY_32,
        0x27 | 0x2f | 0x37 | 0x3f => AX | FLAGS | ONLY_32,
        0x0f => 0,
        0x38..=0x3b | 0x84 | 0x85 => MODRM | FLAGS | sized,
        0x3c | 0x3d | 0xa8 | 0xa9 => FLAGS | sized | immediate,
        0x00..=0x35 => FLAGS | sized | [RM, REG, AX | immediate][opcode as usize % 8 / 2],
        0x40..=0x4f => SPECIAL | FLAGS | ONLY_32,
        0x50..=0x5f | 0x90..=0x97 | 0x9c | 0xc3 | 0xc9 | 0xcb | 0xcc | 0xcf | 0xf1 | 0xf4 => SPECIAL,
        0x9d | 0x6c..=0x6f | 0xa4..=0xa7 | 0xaa..=0xaf => SPECIAL | FLAGS,
        0x62 => MODRM | ONLY_32,
        0xc4 | 0xc5 => REG | ONLY_32,
        0x63 | 0x8a | 0x8b | 0x8d => REG | sized,
        0x68 | 0xe8 | 0xe9 | 0x180..=0x18f => SPECIAL | IMM32,
        0x6a | 0x70..=0x7f | 0xcd | 0xe3 | 0xeb => SPECIAL | IMM8,
        0xe0..=0xe2 => SPECIAL | IMM8 | CX,
        0x69 => REG | FLAGS | IMM32,
        0x6b => REG | FLAGS | IMM8,
        0x80 | 0x81 => RM | FLAGS | sized | immediate,
        0x82 => RM | FLAGS | BYTE | IMM8 | ONLY_32,
        0x83 | 0xc0 | 0xc1 => RM | FLAGS | sized | IMM8,
        0x86 | 0x87 => REG | RM | sized,
        0x88 | 0x89 => RM | sized,
        0x8c | 0x100 | 0x120 | 0x121 | 0x178 => RM,
        // It may also be XOP's prefix.
        0x8f => SPECIAL | MODRM | PREFIX,
        0x98 | 0x9f | 0xd7 | 0xec | 0xed => AX,
        0x99 => DX,
        0x9b | 0xee | 0xef | 0xfa..=0xfd | 0x106 | 0x108 | 0x109 | 0x10e | 0x130 | 0x177 => PLAIN,
        0x9e | 0xf5 | 0xf8 | 0xf9 => FLAGS,
        0xa0 | 0xa1 => AX | IMM_ADDRESS,
        0xa2 | 0xa3 => IMM_ADDRESS,
        0xb0..=0xb7 => SPECIAL | BYTE | IMM8,
        0xb8..=0xbf => SPECIAL | IMM_OPERAND,
        0xc2 | 0xca => SPECIAL | IMM16,
        0xc6 | 0xc7 => RM | sized | immediate,
        0xc8 => SPECIAL | IMM24,
        0xd0..=0xd3 | 0xfe => RM | FLAGS | sized,
        0xd4 | 0xd5 => AX | FLAGS | IMM8 | ONLY_32,
        0xd8..=0xdf => SPECIAL | MODRM | FLAGS,
        0xe4 | 0xe5 => AX | IMM8,
        0xe6 | 0xe7 => IMM8,
        0xf6 | 0xf7 => SPECIAL | RM | FLAGS | sized | IMM_IF_TEST,
        0xff => SPECIAL | MODRM,
        // `xgetbv` and `rdtscp`, VIA's PadLock, and the group of `cmpxchg8b` and `rdrand`.
        0x101 | 0x1a6 | 0x1a7 | 0x1c7 => SPECIAL | MODRM | FLAGS,
        0x102 | 0x103 | 0x1af | 0x1b8 | 0x1bc | 0x1bd => REG | FLAGS,
        0x105 | 0x107 | 0x10b | 0x134 | 0x135 | 0x137 | 0x1a0..=0x1a2 | 0x1a8 | 0x1a9 | 0x1c8..=0x1cf => SPECIAL,
        0x10f | 0x170..=0x173 | 0x1c2 | 0x1c4 | 0x1c6 => MODRM | IMM8,
        0x11e | 0x12c | 0x12d | 0x17e | 0x1ae | 0x1b9 | 0x1ff => SPECIAL | MODRM,
        0x12e | 0x12f | 0x1a3 => MODRM | FLAGS,
        0x131..=0x133 => AX | DX,
        0x140..=0x150 | 0x1b2 | 0x1b4..=0x1b7 | 0x1be | 0x1bf | 0x1d7 => REG,
        0x190..=0x19f => RM | BYTE,
        0x1a4 | 0x1ac | 0x1ba => RM | FLAGS | IMM8,
        0x1a5 | 0x1ab | 0x1ad | 0x1b3 | 0x1bb => RM | FLAGS,
        0x1b0 | 0x1b1 => RM | AX | FLAGS | sized,
        0x1c0 | 0x1c1 => REG | RM | FLAGS | sized,
        0x1c5 => REG | IMM8,
        // Prefetches, hints and vector instructions.
        0x8e | 0x10d | 0x110..=0x11f | 0x122 | 0x123 | 0x128..=0x12b | 0x151..=0x176 | 0x179 => MODRM,
        0x17c..=0x17f | 0x1c3 | 0x1d0..=0x1fe => MODRM,
        _ => 0,
    }
}

/// The form of an instruction in the maps of `0f 38` and `0f 3a`, or with a VEX, EVEX or XOP prefix. Few of them
/// write a general register, so one that is newer than this code is taken to write none.
#[rustfmt::skip]
fn extended_form(opcode: u16, prefix: u8, is_vector: bool) -> Form {
    let is_scalar = prefix >= 0xf2;
    FLAGS | match opcode {
        0x177 => PLAIN,
        0x12c | 0x12d | 0x178 | 0x179 | 0x52c | 0x52d | 0x56c | 0x56d | 0x578 | 0x579 if is_scalar => REG,
        0x17e | 0x57e if prefix == 0x66 => RM,
        0x150 | 0x193 | 0x1d7 => REG,
        0x1c5 | 0x3f0 => REG | IMM8,
        0x170..=0x173 | 0x1c2 | 0x1c4 | 0x1c6 => MODRM | IMM8,
        0x2f3 | 0x901 | 0x902 if is_vector => VVVV,
        0x2f6 if is_vector => REG | VVVV,
        0x2e0..=0x2f7 if is_vector => REG,
        0x2f0 => REG,
        0x2f6 if prefix != 0 => REG,
        0x2f1 if prefix == 0xf2 => REG,
        0x314..=0x317 => RM | IMM8,
        0x361 | 0x363 => MODRM | CX | IMM8,
        0xa10 => REG | IMM32,
        0x300..=0x3ff | 0x800..=0x8ff => MODRM | IMM8,
        0x100..=0x2ff | 0x500..=0x6ff | 0x900..=0x9ff => MODRM,
        _ => return 0,
    }
}

/// The legacy opcode of an instruction in APX's map 4, or of one that has the same form.
#[rustfmt::skip]
fn promoted(opcode: u8) -> u16 {
    match opcode {
        0x24 | 0x2c => 0x180 | u16::from(opcode),
        0x40..=0x4f | 0xa5 | 0xad | 0xaf => 0x100 | u16::from(opcode),
        // `movbe`, `adcx`, `popcnt`, `crc32`, `tzcnt` and `lzcnt`.
        0x60 | 0x61 | 0x66 | 0x88 | 0xf0 | 0xf1 | 0xf4 | 0xf5 => 0x1b8,
        0x00..=0x3b if opcode & 4 == 0 => opcode.into(),
        0x69 | 0x6b | 0x80..=0x85 | 0x8f | 0xc0 | 0xc1 | 0xd0..=0xd3 | 0xf6 | 0xf7 | 0xfe | 0xff => opcode.into(),
        // The rest write no general register.
        _ => 0x110,
    }
}

/// An operand in memory: `base + index * 2^scale + offset`. Registers have the numbers that instructions give them.
#[derive(Clone, Copy)]
pub(super) struct Memory {
    pub base: Option<u8>,
    pub index: Option<(u8, u8)>,
    pub offset: i32,
}

/// Where the parts of an instruction lie. Its operands are read only when they are asked for, which for most is never.
#[derive(Default)]
pub(super) struct Encoding {
    pub length: u8,
    /// The map in the high byte. Above [`VECTOR`], it has a VEX, EVEX or XOP prefix.
    pub opcode: u16,
    pub kind: Kind,
    pub form: Form,
    /// The one that selects among vector instructions: 0x66, 0xf2, 0xf3 or zero.
    pub prefix: u8,
    /// Bytes in an operand, unless the form says [`BYTE`].
    pub size: u8,
    /// Byte registers 4 to 7 are the low bytes of sp to di, and not `ah` to `bh`.
    pub has_rex: bool,
    /// It is a legacy instruction with APX's EVEX prefix, which may have it write `vvvv` in place of its operand.
    pub is_promoted: bool,
    pub has_new_destination: bool,
    /// Its memory operand has a segment, or an address of half the usual size.
    pub is_opaque: bool,
    is_short_address: bool,
    pub vvvv: u8,
    /// As in REX2's payload, without its top bit: R4 X4 B4 W R3 X3 B3.
    rex: u8,
    /// With no such byte, one that names the register in the opcode's low bits.
    modrm: u8,
    /// The places of the byte after that one, and of the immediate.
    operand_at: u8,
    immediate_at: u8,
}

const VECTOR: u16 = 0x1000;
const MAX_LENGTH: usize = 15;

/// An instruction's bytes, and enough of those after it that no read needs a check.
pub(super) type Window = [u8; 32];

/// The signed number in some bytes of an instruction.
#[inline(always)]
fn signed(bytes: &Window, from: u8, to: u8) -> i64 {
    let all = bytes[usize::from(from % 16)..].first_chunk();
    let all = all.map_or(0, |bytes| i64::from_le_bytes(*bytes));
    let unused = 64 - 8 * u32::from(to - from);
    all.checked_shl(unused).map_or(0, |top| top >> unused)
}

impl Encoding {
    /// Takes apart the instruction that `bytes` begins with. `word` is 8 in 64-bit mode, and else 4.
    #[inline(always)]
    pub fn read(&mut self, bytes: &Window, word: u8) -> Option<()> {
        self.size = 4;
        let mut at = self.read_opcode(bytes, 0, word);
        if self.form & (PLAIN | ONLY_32 | PREFIX) != PLAIN {
            at = self.read_prefixes(bytes, word)?;
        }
        self.modrm = 0xc0 | self.opcode as u8 & 7;
        if self.form & MODRM == MODRM {
            (self.modrm, self.operand_at) = (bytes[at % 32], at as u8 + 1);
            at += match (word == 4 && self.is_short_address, self.modrm & 0xc7) {
                (false, _) => operand_length(&[self.modrm, bytes[(at + 1) % 32]])?,
                (true, 6) => 3,
                (true, _) => 1 + usize::from(self.modrm >> 6) % 3,
            };
        }
        (self.immediate_at, self.length) = (at as u8, at as u8);
        if self.form & IMMEDIATE != 0 {
            self.length += self.immediate_size(word);
        }
        (usize::from(self.length) <= MAX_LENGTH).then_some(())
    }

    #[inline(always)]
    fn immediate_size(&self, word: u8) -> u8 {
        match self.form & (IMMEDIATE | PLAIN) {
            IMM8 => 1,
            IMM16 => 2,
            IMM24 => 3,
            IMM_OPERAND => self.size,
            IMM_ADDRESS => word >> u8::from(self.is_short_address),
            IMM_IF_TEST if self.operation() > 1 => 0,
            IMM_IF_TEST if self.form & BYTE != 0 => 1,
            // In 64-bit mode, no prefix shortens the distance of a jump.
            _ if word == 8 && matches!(self.kind, Kind::Branch | Kind::Jump | Kind::Call) => 4,
            _ => self.size.min(4),
        }
    }

    /// Takes in REX, `0f` and one byte of opcode. Gives the place after them.
    #[inline(always)]
    fn read_opcode(&mut self, bytes: &Window, mut at: usize, word: u8) -> usize {
        self.has_rex = word == 8 && bytes[at % 16] & 0xf0 == 0x40;
        self.set_rex(bytes[at % 16] & (15 * u8::from(self.has_rex)));
        at = at % 16 + usize::from(self.has_rex);
        let is_escaped = bytes[at] == 0x0f;
        at += usize::from(is_escaped);
        self.set_legacy(u16::from(is_escaped) << 8 | u16::from(bytes[at]));
        at + 1
    }

    /// The same after any prefixes, and for longer opcodes.
    #[inline(never)]
    fn read_prefixes(&mut self, bytes: &Window, word: u8) -> Option<usize> {
        let is_rex = |at: usize| word == 8 && bytes[at] & 0xf0 == 0x40;
        let is_prefix = |at: usize| OPCODES[usize::from(bytes[at])].0 == PREFIX;
        let mut at = 0;
        self.size = 4;
        // REX counts only as the last of them.
        while is_prefix(at) || is_rex(at) && (is_rex(at + 1) || is_prefix(at + 1)) {
            match bytes[at] {
                0x66 => (self.size, self.prefix) = (2, self.prefix.max(0x66)),
                0x67 => (self.is_opaque, self.is_short_address) = (true, true),
                0x64 | 0x65 => self.is_opaque = true,
                repeat @ 0xf2.. => self.prefix = repeat,
                _ => {}
            }
            at = Some(at + 1).filter(|&at| at < MAX_LENGTH)?;
        }
        at = self.read_opcode(bytes, at, word);
        let next: &[u8; 5] = bytes[at - 1..].first_chunk()?;
        match self.opcode {
            0x138 | 0x13a => {
                self.opcode = (self.opcode & 2) << 7 | 0x200 | u16::from(next[1]);
                (self.form, at) = (extended_form(self.opcode, self.prefix, false), at + 1);
            }
            // In 32-bit code these are `les`, `lds` and `bound` unless the next byte has its top bits set.
            0x62 | 0xc4 | 0xc5 if word == 8 || next[1] >= 0xc0 => {
                at += self.read_vector_prefix(*next, word)
            }
            // AMD's `extrq` and `insertq`.
            0x178 if self.prefix != 0 => self.form = MODRM | IMM16,
            0x8f if next[1] & 0x18 != 0 => at += self.read_vector_prefix(*next, word),
            // `jmpabs` keeps the opcode of its prefix.
            0xd5 if word == 8 && (next[1] >> 7, next[2]) == (0, 0xa1) => {
                (self.form, self.kind, at) = (PLAIN, Kind::Other, at + 10);
            }
            0xd5 if word == 8 => {
                self.set_legacy(u16::from(next[1] >> 7) << 8 | u16::from(next[2]));
                self.set_rex(next[1]);
                (self.has_rex, at) = (true, at + 2);
            }
            _ => {}
        }
        (self.form & PLAIN != 0 && (word == 4 || self.form & ONLY_32 == 0)).then_some(at)
    }

    #[inline(always)]
    fn set_legacy(&mut self, opcode: u16) {
        (self.opcode, (self.form, self.kind)) = (opcode, OPCODES[usize::from(opcode)]);
    }

    #[inline(always)]
    fn set_rex(&mut self, rex: u8) {
        (self.rex, self.size) = (rex, if rex & 8 != 0 { 8 } else { self.size });
    }

    /// A register's number, from its low bits and the place in `rex` of the next.
    #[inline(always)]
    fn extended(&self, low: u8, bit: u8) -> u8 {
        low & 7 | (self.rex >> bit & 1) << 3 | self.rex >> bit & 16
    }

    /// In a group of opcodes, the `reg` field selects the operation.
    #[inline(always)]
    pub fn operation(&self) -> u8 {
        self.modrm >> 3 & 7
    }

    #[inline(always)]
    pub fn reg(&self) -> u8 {
        self.extended(self.modrm >> 3, 2)
    }

    /// `None` if the operand is in memory.
    #[inline(always)]
    pub fn rm(&self) -> Option<u8> {
        (self.modrm >= 0xc0).then_some(self.extended(self.modrm, 0))
    }

    /// Whether that has only an offset, which in 64-bit mode is from the pc.
    #[inline(always)]
    pub fn is_offset(&self) -> bool {
        self.modrm & 0xc7 == 5
    }

    /// The operand in memory, unless it is opaque.
    #[inline(always)]
    pub fn memory(&self, bytes: &Window) -> Option<Memory> {
        (self.modrm < 0xc0 && !self.is_opaque).then_some(())?;
        let (mut at, mut base, mut index) = (self.operand_at, self.modrm, None);
        if base & 7 == 4 {
            (base, at) = (bytes[usize::from(at % 32)], at + 1);
            index = Some((self.extended(base >> 3, 1), base >> 6)).filter(|it| it.0 != 4);
        }
        Some(Memory {
            base: (self.modrm >= 0x40 || base & 7 != 5).then_some(self.extended(base, 0)),
            index,
            offset: signed(bytes, at, self.immediate_at) as i32,
        })
    }

    #[inline(always)]
    pub fn immediate(&self, bytes: &Window) -> i64 {
        signed(bytes, self.immediate_at, self.length)
    }

    /// Takes in a VEX, EVEX or XOP prefix and the opcode after it. Gives how many bytes follow the first.
    #[inline(always)]
    fn read_vector_prefix(&mut self, bytes: [u8; 5], word: u8) -> usize {
        // The bits that extend a register's number are stored inverted, but for B4.
        let (length, map, mut rex, last) = match bytes {
            [0xc5, last, ..] => (3, 1, !last >> 5 & 4, last & 0x7f),
            [0x62, first, last, ..] => {
                let high = !first << 2 & 0x40 | !last << 3 & 0x20 | first << 1 & 0x10;
                (5, first & 7, !first >> 5 | high, last)
            }
            [_, first, last, ..] => (4, first & 0x1f, !first >> 5, last),
        };
        rex |= last >> 4 & 8;
        self.vvvv = !last >> 3 & 15 | if length == 5 { !bytes[3] << 1 & 16 } else { 0 };
        if word == 4 {
            (rex, self.vvvv) = (0, self.vvvv & 7);
        }
        self.prefix = [0, 0x66, 0xf3, 0xf2][usize::from(last & 3)];
        self.size = if self.prefix == 0x66 { 2 } else { 4 };
        self.set_rex(rex);
        (self.has_rex, self.form, self.kind) = (true, 0, Kind::Plain);
        let opcode = bytes[length - 1];
        if (length, map, word) == (5, 4, 8) {
            (self.is_promoted, self.has_new_destination) = (true, bytes[3] & 0x10 != 0);
            self.set_legacy(promoted(opcode));
            if self.has_new_destination {
                self.kind = Kind::Other;
            }
            // Here `setcc` shares the opcodes of `cmov`, and either operand may be the one that is written.
            if matches!(opcode, 0x40..=0x4f | 0x61) {
                self.form |= RM;
            }
        } else if (map >= 8) == (bytes[0] == 0x8f) && map < 16 {
            let opcode = u16::from(map) << 8 | u16::from(opcode);
            (self.opcode, self.form) = (VECTOR | opcode, extended_form(opcode, self.prefix, true));
        }
        length - 1
    }
}

/// The length of the 64-bit instruction that `code` begins with, if it is a common one that leaves sp alone and may go
/// on to the next, and how far it may branch. That is much quicker than to lower it.
#[inline(always)]
pub(crate) fn pass_over(code: &[u8]) -> Option<(u8, i64)> {
    let (mut it, bytes) = (Encoding::default(), code.first_chunk()?);
    it.read(bytes, 8)?;
    let writes_sp = it.form & REG == REG && it.reg() == 4 || it.rm() == Some(4) || it.vvvv == 4;
    match it.kind {
        Kind::Branch => Some((it.length, it.immediate(bytes))),
        Kind::Push | Kind::Pop | Kind::Jump | Kind::Call | Kind::Return => None,
        Kind::Nop | Kind::Other => None,
        // Zeros are no code, and neither is the address of a register.
        _ if writes_sp || it.opcode == 0 || it.opcode == 0x8d && it.rm().is_some() => None,
        _ => Some((it.length, 0)),
    }
}

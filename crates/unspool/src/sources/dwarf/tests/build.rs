//! Assembles x86-64 CFI, and a thread to walk with it.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use gimli::constants::*;

use crate::{AddressSpace, Arch, End, Frame, Module, Options, Registers, Snapshot, Unwinder};

pub const RBX: u8 = 3;
pub const RBP: u8 = 6;
pub const RSP: u8 = 7;
/// The addresses of three functions.
pub const ROOT: u64 = 0x1000;
pub const MIDDLE: u64 = 0x2000;
pub const CALLEE: u64 = 0x3000;
pub const SP: u64 = 0x7000_0000;
const EH_FRAME: u64 = 0x8000;

/// CFI instructions that start from the rule at a function's entry.
#[derive(Clone)]
pub struct Program(Vec<u8>);

impl Program {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub fn op(self, op: DwCfa) -> Self {
        self.bytes(&[op.0])
    }

    /// An operand of any size.
    pub fn number(self, value: u64) -> Self {
        match value {
            ..0x80 => self.bytes(&[value as u8]),
            _ => self.bytes(&[value as u8 | 0x80]).number(value >> 7),
        }
    }

    pub fn advance(self, bytes: u8) -> Self {
        self.bytes(&[DW_CFA_advance_loc.0 | bytes])
    }

    pub fn frame(self, size: u8) -> Self {
        self.op(DW_CFA_def_cfa_offset).bytes(&[size])
    }

    pub fn cfa(self, register: u8, offset: u8) -> Self {
        self.op(DW_CFA_def_cfa).bytes(&[register, offset])
    }

    pub fn cfa_expression(self, code: &[u8]) -> Self {
        self.op(DW_CFA_def_cfa_expression)
            .number(code.len() as u64)
            .bytes(code)
    }

    pub fn saved(self, register: u8, slot: i8) -> Self {
        self.bytes(&[DW_CFA_offset.0 | register, (slot / -8) as u8])
    }

    pub fn in_register(self, register: u8, holder: u8) -> Self {
        self.op(DW_CFA_register).bytes(&[register, holder])
    }
}

/// An `.eh_frame` that starts with a CIE and the root's FDE.
#[derive(Clone)]
pub struct EhFrame {
    bytes: Vec<u8>,
    /// Each FDE's function and offset.
    index: Vec<(u64, usize)>,
    with_header: bool,
}

impl EhFrame {
    pub fn new() -> Self {
        let mut tables = Self {
            bytes: Vec::new(),
            index: Vec::new(),
            with_header: true,
        };
        // Version 1, no augmentation, code in bytes, data in steps of -8, the return address in 16.
        let cie = Program(vec![1, 0, 1, 0x78, 16]).cfa(RSP, 8).saved(16, -8);
        tables.push(0, &cie.0);
        tables.function(ROOT, Program::new().op(DW_CFA_undefined).bytes(&[16]))
    }

    fn push(&mut self, id: usize, body: &[u8]) {
        let length = body.len().next_multiple_of(4);
        self.bytes.extend(
            [length as u32 + 4, id as u32]
                .map(u32::to_le_bytes)
                .concat(),
        );
        self.bytes.extend(body);
        self.bytes
            .resize(self.len() + length - body.len(), DW_CFA_nop.0);
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn function(self, start: u64, program: Program) -> Self {
        self.entry(start..start + 0x100, program)
    }

    pub fn entry(mut self, range: Range<u64>, program: Program) -> Self {
        self.index.push((range.start, self.len()));
        let bounds = [range.start, range.end - range.start]
            .map(u64::to_le_bytes)
            .concat();
        self.push(self.len() + 4, &[bounds, program.0].concat());
        self
    }

    /// Flips the bits of one byte.
    pub fn damage(mut self, offset: usize) -> Self {
        self.bytes[offset] ^= 0xff;
        self
    }

    pub fn with_header(self, with_header: bool) -> Self {
        Self {
            with_header,
            ..self
        }
    }

    fn module(mut self) -> Module {
        let module = Module::builder(Arch::X86_64).eh_frame(EH_FRAME, self.bytes);
        if !self.with_header {
            return module.build();
        }
        self.index.sort_unstable();
        let encodings = [
            1,
            DW_EH_PE_udata4.0,
            DW_EH_PE_udata4.0,
            DW_EH_PE_datarel.0 | DW_EH_PE_sdata4.0,
        ];
        let pairs = self
            .index
            .iter()
            .flat_map(|&(start, offset)| [start, EH_FRAME + offset as u64]);
        let numbers = [EH_FRAME, self.index.len() as u64].into_iter().chain(pairs);
        let header = encodings
            .into_iter()
            .chain(numbers.flat_map(|n| (n as u32).to_le_bytes()));
        module.eh_frame_hdr(0, header.collect::<Vec<u8>>()).build()
    }
}

pub struct Thread {
    space: AddressSpace,
    registers: Registers,
    stack: Vec<u8>,
}

impl Thread {
    /// A thread eight bytes into the callee, with these words from sp up.
    pub fn new(tables: EhFrame, stack: &[u64]) -> Self {
        let mut space = AddressSpace::new();
        space.map(ROOT..EH_FRAME, ROOT, tables.module().into());
        let stack = stack.iter().flat_map(|word| word.to_le_bytes()).collect();
        Self {
            space,
            registers: Registers::new(Arch::X86_64, CALLEE + 8, SP),
            stack,
        }
    }

    pub fn with(mut self, register: u8, value: u64) -> Self {
        self.registers.set(register.into(), value);
        self
    }

    /// The walks of one unwinder from each of these addresses in turn.
    pub fn walk_each(&self, options: Options, pcs: &[u64]) -> Vec<(Vec<Frame>, End)> {
        let (mut unwinder, mut registers) =
            (Unwinder::with_options(options), self.registers.clone());
        let walk = |&pc| {
            registers.set_pc(pc);
            let trace = unwinder.unwind(&self.space, &registers, Snapshot::new(SP, &self.stack));
            (trace.frames().to_vec(), trace.end())
        };
        pcs.iter().map(walk).collect()
    }

    /// The addresses and the end, on which the plain walk and the fast one, cold and warm, must agree.
    pub fn walk(&self) -> (Vec<u64>, End) {
        let pcs = [self.registers.pc(); 2];
        let mut plain = self.walk_each(Options::new().shortcuts(false), &pcs);
        assert_eq!(self.walk_each(Options::new(), &pcs), plain);
        let (frames, end) = plain.remove(0);
        (frames.iter().map(Frame::address).collect(), end)
    }
}

//! A simulated thread that calls and returns through generated libraries, and so knows its own chain.

use std::rc::Rc;

use unspool::{AddressSpace, Arch, CodeAddress, ModuleHandle, Registers, Snapshot};

use crate::abi::Abi;
use crate::cfi::ROW_BYTES;
use crate::dice::Dice;
use crate::library::Library;
use crate::row::{Cfa, Place, Row, Use};

/// A call is left out when it would take the stack past this size.
const STACK_BYTES: u64 = 1 << 19;

/// Bits that a signature sets in an aarch64 return address, above any user address.
const SIGNATURE: u64 = 0x002d << 48;

/// What a profiler would sample, and the right answer.
#[derive(Clone, Debug)]
pub struct State {
    /// The architecture.
    pub arch: Arch,
    /// The program counter.
    pub pc: u64,
    /// The stack pointer.
    pub sp: u64,
    /// The other registers, by DWARF number.
    pub values: Vec<(u16, u64)>,
    /// The stack from `sp` up.
    pub stack: Vec<u8>,
    /// The true frames, innermost first, each with its stack pointer.
    pub chain: Vec<(CodeAddress, u64)>,
}

impl State {
    /// The registers, as the unwinder takes them.
    pub fn registers(&self) -> Registers {
        let mut registers = Registers::new(self.arch, self.pc, self.sp);
        for &(register, value) in &self.values {
            registers.set(register, value);
        }
        registers
    }

    /// The stack, as the unwinder takes it.
    pub fn snapshot(&self) -> Snapshot<'_> {
        Snapshot::new(self.sp, &self.stack)
    }
}

#[derive(Clone)]
struct Activation {
    library: usize,
    address: u64,
    is_exact: bool,
    sp: u64,
    registers: [u64; 32],
}

/// A process with one thread.
pub struct Process {
    pub(crate) abi: Abi,
    /// Where each library is mapped.
    pub space: AddressSpace,
    pub(crate) libraries: Vec<(Rc<Library>, ModuleHandle)>,
    stack_top: u64,
    /// The bytes below `stack_top`, with whatever returned functions left there.
    memory: Vec<u8>,
    calls: Vec<Activation>,
}

impl Process {
    /// Maps the libraries, and starts a thread in the root function of the first.
    pub fn new(libraries: Vec<Library>) -> Self {
        let abi = libraries[0].abi;
        let stack_top = if abi.word == 8 {
            0x7ffd_0000_0000
        } else {
            0xffd0_0000
        };
        let memory = vec![0; STACK_BYTES as usize];
        let mut process = Self {
            abi,
            space: AddressSpace::new(),
            libraries: Vec::new(),
            stack_top,
            memory,
            calls: Vec::new(),
        };
        for (index, library) in libraries.into_iter().enumerate() {
            let handle = ModuleHandle::from(library.module());
            process.libraries.push((Rc::new(library), handle));
            process.map(index);
        }
        let address = process.base(0) + 8;
        process.calls.push(Activation {
            library: 0,
            address,
            is_exact: false,
            sp: stack_top - 64,
            registers: [0; 32],
        });
        process
    }

    /// Where a library is mapped. The addresses differ only in high bits, which is hard on a cache.
    pub(crate) fn base(&self, library: usize) -> u64 {
        match self.abi.word {
            8 => 0x5500_0040_0000 + ((library as u64) << 32),
            _ => 0x7000_0000 + ((library as u64) << 28),
        }
    }

    fn map(&mut self, index: usize) {
        let ((library, handle), base) = (&self.libraries[index], self.base(index));
        self.space.map(
            base..base + library.size(),
            Library::FILE_OFFSET,
            handle.clone(),
        );
    }

    /// Returns from every function of a library and maps another in its place.
    pub(crate) fn replace(&mut self, index: usize, library: (Rc<Library>, ModuleHandle)) {
        let first = self
            .calls
            .iter()
            .skip(1)
            .position(|call| call.library == index);
        self.leave(first.map_or(0, |first| self.calls.len() - 1 - first));
        self.libraries[index] = library;
        self.map(index);
    }

    /// The number of calls in progress.
    pub fn depth(&self) -> usize {
        self.calls.len()
    }

    /// Returns from `count` functions, but never from the root.
    pub fn leave(&mut self, count: usize) {
        self.calls
            .truncate(self.calls.len().saturating_sub(count).max(1));
        self.calls.pop_if(|call| call.is_exact);
    }

    /// Calls some function.
    pub fn call(&mut self, dice: &mut Dice) {
        self.enter(dice, &[Use::Call], false);
    }

    /// Calls some function and interrupts it with a signal, if a library has a trampoline.
    pub(crate) fn interrupt(&mut self, dice: &mut Dice) {
        if self.enter(dice, &[Use::Call, Use::Leaf], true)
            && !self.enter(dice, &[Use::SignalReturn], false)
        {
            self.calls.pop();
        }
    }

    /// Calls some function, samples it and returns.
    pub fn sample(&mut self, dice: &mut Dice) -> State {
        let entered = self.enter(dice, &[Use::Call, Use::Leaf], true);
        let mut calls = self.calls.clone();
        self.calls.truncate(calls.len() - usize::from(entered));
        calls.reverse();
        // Without room for one more call, an earlier call site stands in.
        if !entered {
            calls[0].address -= 4;
            calls[0].is_exact = true;
        }
        let leaf = &calls[0];
        let link = self.abi.has_link_register.then_some(self.abi.return_column);
        let address = |call: &Activation| match call.is_exact {
            true => CodeAddress::Exact(call.address),
            false => CodeAddress::Return(call.address),
        };
        State {
            arch: self.abi.arch,
            pc: leaf.address,
            sp: leaf.sp,
            values: self
                .abi
                .registers()
                .chain(link)
                .map(|number| (number, leaf.registers[number as usize]))
                .collect(),
            stack: self.memory[self.offset(leaf.sp)..].to_vec(),
            chain: calls.iter().map(|call| (address(call), call.sp)).collect(),
        }
    }

    fn offset(&self, address: u64) -> usize {
        (address + STACK_BYTES - self.stack_top) as usize
    }

    fn store(&mut self, address: u64, value: u64) {
        let (offset, size) = (self.offset(address), self.abi.word as usize);
        self.memory[offset..offset + size].copy_from_slice(&value.to_le_bytes()[..size]);
    }

    fn enter(&mut self, dice: &mut Dice, uses: &[Use], is_exact: bool) -> bool {
        let index = dice.index(self.libraries.len());
        let library = self.libraries[index].0.clone();
        let (count, from) = (library.rows.len(), dice.index(library.rows.len()));
        let Some(number) = (from..from + count)
            .map(|at| at % count)
            .find(|&at| uses.contains(&library.rows[at].usage))
        else {
            return false;
        };
        let row = &library.rows[number];
        let alloca = if matches!(row.cfa, Cfa::Sp | Cfa::Computed) {
            0
        } else {
            dice.below(3) * 4
        };
        let caller = self.calls[self.calls.len() - 1].clone();
        let sp = caller.sp - (row.size + alloca) * self.abi.word;
        if self.stack_top - sp > STACK_BYTES {
            return false;
        }
        // A return address may be the first byte of the next row, and an exact pc the first of its own.
        let within = 4 * (dice.below(ROW_BYTES / 4) + u64::from(!is_exact));
        let address = self.base(index) + number as u64 * ROW_BYTES + within;
        let registers = self.lay_out(row, &caller, sp, address);
        self.calls.push(Activation {
            library: index,
            address,
            is_exact,
            sp,
            registers,
        });
        true
    }

    /// Does what a prologue that leads to `row` does, and gives the registers after it.
    fn lay_out(&mut self, row: &Row, caller: &Activation, sp: u64, address: u64) -> [u64; 32] {
        let (abi, cfa) = (self.abi, caller.sp);
        let mut on_entry = caller.registers;
        on_entry[abi.return_column as usize] =
            caller.address | if row.signed { SIGNATURE } else { 0 };
        let mut registers = on_entry;
        let changed = row
            .places
            .iter()
            .filter(|(_, place)| !matches!(place, Place::Popped(_)));
        for register in changed
            .map(|&(register, _)| register)
            .chain(abi.scratch.iter().copied())
        {
            // Values that would pass for a frame pointer or a return address if they were used by mistake.
            registers[register as usize] = if (address / 4 + u64::from(register)).is_multiple_of(2)
            {
                sp
            } else {
                address
            };
        }
        for &(register, place) in &row.places {
            let value = on_entry[register as usize];
            match place {
                Place::Slot(slot) | Place::ComputedSlot(slot) => {
                    self.store(cfa - slot * abi.word, value)
                }
                Place::Register(holder) => registers[holder as usize] = value,
                Place::Popped(_) | Place::Undefined => {}
            }
        }
        match row.cfa {
            Cfa::Register(register, distance) => {
                registers[register as usize] = cfa - distance * abi.word
            }
            Cfa::Stored => self.store(sp, cfa),
            Cfa::Sp | Cfa::Computed => {}
        }
        registers
    }
}

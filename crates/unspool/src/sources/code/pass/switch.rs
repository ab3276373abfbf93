//! The targets of a jump through a table.

use super::value::{TableEntry, Value, extend};
use crate::sources::code::Program;
use crate::sources::code::ir::Position;

/// The most entries read from one table.
const MAX_CASES: u16 = 2048;
/// The size of an entry in a table of branch instructions, which ARM code jumps straight into.
const BRANCH_SIZE: u64 = 4;

/// A jump through a table that can be read.
#[derive(Clone, Copy)]
pub(super) struct Switch {
    from: Position,
    target: Value,
    /// How many cases are known. Of a table whose index has no bound in sight, only the first is.
    pub cases: u16,
    pub complete: bool,
}

impl Switch {
    pub fn new(program: Program<'_>, from: Position, target: Value) -> Option<Self> {
        let count = match target {
            Value::Entry(TableEntry { count, .. }) => count,
            Value::InTable { count, .. } if !program.image.arch().is_x86() && count > 0 => count,
            _ => return None,
        };
        let switch = Self {
            from,
            target,
            cases: count.clamp(1, MAX_CASES),
            complete: (1..=MAX_CASES).contains(&count),
        };
        switch.case(program, 0).map(|_| switch)
    }

    pub fn case(self, program: Program<'_>, index: u16) -> Option<Position> {
        let widen = |low: u32| self.from.address & !u64::from(u32::MAX) | u64::from(low);
        let index = u64::from(index);
        let address = match self.target {
            Value::InTable { table, .. } => widen(table).wrapping_add(index * BRANCH_SIZE),
            Value::Entry(TableEntry {
                table,
                plus,
                shift,
                format,
                ..
            }) => {
                let (size, signed) = (format.size(), format.is_signed());
                let bytes = program
                    .image
                    .data(widen(table).wrapping_add(index * u64::from(size)));
                let bytes = bytes.get(..size.into())?;
                let entry = bytes
                    .iter()
                    .rev()
                    .fold(0, |entry, &byte| entry << 8 | u64::from(byte));
                // Zero is a pointer that the loader has yet to fill in.
                if entry == 0 && plus == 0 {
                    return None;
                }
                widen(((extend(entry, size, signed) << shift) as u32).wrapping_add(plus))
            }
            _ => return None,
        };
        // A computed jump stays in its instruction set.
        let state_bits = program.facts.state_bits;
        let position = Position {
            address: address & !state_bits,
            mode: self.from.mode & state_bits as u32,
        };
        let aligned = position
            .address
            .is_multiple_of(program.isa.alignment.into());
        (aligned && !program.image.code(position.address).is_empty()).then_some(position)
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use super::*;
    use crate::{Arch, Module};

    #[test]
    fn no_more_than_2048_cases_are_read() {
        let module = Module::builder(Arch::Arm).code(0, vec![0; 16]).build();
        let program = Program::new(module.image()).unwrap();
        let read = |count| {
            let switch =
                Switch::new(program, Position::at(0), Value::InTable { table: 4, count }).unwrap();
            (switch.cases, switch.complete)
        };
        assert_eq!([2048, 2049].map(read), [(2048, true), (2048, false)]);
    }
}

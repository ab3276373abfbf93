//! The targets of a jump through a table.

use super::value::Value;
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
            Value::Entry(entry) => entry.count,
            Value::InTable(_, count) if !program.image.arch().is_x86() && count > 0 => count,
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
            Value::InTable(table, _) => widen(table).wrapping_add(index * BRANCH_SIZE),
            Value::Entry(it) => {
                let size = it.width.size();
                let at = widen(it.table).wrapping_add(index * u64::from(size));
                let bytes = program.image.data(at).get(..size.into())?.iter().rev();
                let entry = bytes.fold(0, |entry, &byte| entry << 8 | u64::from(byte));
                // Zero is a pointer that the loader has yet to fill in.
                (entry != 0 || it.plus != 0).then_some(())?;
                widen(((it.width.extend(entry) << it.shift) as u32).wrapping_add(it.plus))
            }
            _ => return None,
        };
        // A computed jump stays in its instruction set.
        let address = program.position(address).address;
        let is_aligned = address.is_multiple_of(program.isa.alignment.into());
        let position = Position::new(address, program.state(self.from));
        (is_aligned && !program.image.code(address).is_empty()).then_some(position)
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
            let switch = Switch::new(program, Position::at(0), Value::InTable(4, count)).unwrap();
            (switch.cases, switch.complete)
        };
        assert_eq!([2048, 2049].map(read), [(2048, true), (2048, false)]);
    }
}

//! Runs the instructions of a CIE and an FDE, row by row (DWARF 5, 6.4.2).

use core::ops::{ControlFlow, Range};

use super::cursor::{Bases, Cursor};
use super::table::Fde;
use crate::Arch;
use crate::rule::registers::{SLOTS, slot_of};
use crate::rule::{Cfa, Expression, Recover};

/// How deeply `DW_CFA_remember_state` may nest. Compilers use one level.
pub(crate) const MAX_REMEMBERED_STATES: usize = 64;

/// Stands for a register that the walk does not track, and so never knows.
const UNTRACKED: u8 = u8::MAX;

/// The column of the return address. The others are the registers' slots.
pub(super) const RETURN_ADDRESS: usize = SLOTS;
const N: usize = SLOTS + 1;

/// One row of the table.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub cfa: Cfa,
    pub columns: [Recover; N],
    /// The offset last given for a CFA in a register, which outlives an expression.
    cfa_offset: i32,
}

impl Row {
    pub const EMPTY: Self = Self {
        cfa: Cfa::Register {
            register: UNTRACKED,
            offset: 0,
        },
        columns: [Recover::Same; N],
        cfa_offset: 0,
    };
}

/// The state of a run.
pub(super) struct Machine<'a> {
    fde: &'a Fde<'a>,
    row: Row,
    initial: [Recover; N],
    remembered: &'a mut [Row],
    depth: usize,
    /// The most that the frame has held so far.
    deepest: i32,
    /// An earlier row of the FDE has put the CFA back where it was at the function's entry.
    pub follows_epilogue: bool,
    location: u64,
}

impl<'a> Machine<'a> {
    #[inline]
    pub fn new(fde: &'a Fde<'a>, remembered: &'a mut [Row]) -> Self {
        let (row, initial, location) = (Row::EMPTY, [Recover::Same; N], fde.range.start);
        Self {
            fde,
            row,
            initial,
            remembered,
            depth: 0,
            deepest: 0,
            follows_epilogue: false,
            location,
        }
    }

    /// Shows `visit` each row that ends after `from`, with its module addresses, until it breaks. `None` means that the
    /// program ended first, or is damaged from there on.
    #[inline(always)]
    pub(super) fn run<T>(
        &mut self,
        from: u64,
        mut visit: impl FnMut(Range<u64>, &Self) -> ControlFlow<T>,
    ) -> Option<T> {
        let mut value = None;
        self.run_until(from, &mut |range, row| {
            value = visit(range, row).break_value();
            value.is_some()
        });
        value
    }

    /// The interpreter is large, so it is not generic.
    #[inline(never)]
    fn run_until(
        &mut self,
        from: u64,
        is_done: &mut dyn FnMut(Range<u64>, &Self) -> bool,
    ) -> Option<()> {
        let fde @ Fde { table, cie, .. } = self.fde;
        let section = &*table.section.bytes;
        let mut cursor = Cursor::new(section.get(..cie.program.end)?, cie.program.start);
        let mut in_fde = false;
        loop {
            let Some(opcode) = cursor.u8() else {
                if core::mem::replace(&mut in_fde, true) {
                    return is_done(self.location..fde.range.end, self).then_some(());
                }
                (self.initial, self.follows_epilogue) = (self.row.columns, false);
                cursor = Cursor::new(section.get(..fde.program.end)?, fde.program.start);
                continue;
            };
            // Padding is common, and not worth the dispatch.
            if opcode == gimli::DW_CFA_nop.0 {
                continue;
            }
            let next = self.execute(opcode, &mut cursor)?;
            if next > self.location {
                let range = self.location..next.min(fde.range.end);
                if next > from && is_done(range, self) {
                    return Some(());
                }
                if next >= fde.range.end {
                    return None;
                }
                self.location = next;
            }
        }
    }

    #[inline]
    pub fn cfa(&self) -> Cfa {
        self.row.cfa
    }

    /// A column as the CFI gives it.
    #[inline]
    pub fn column(&self, index: usize) -> Recover {
        self.row.columns[index]
    }

    /// A column, corrected for an epilogue. Compilers say nothing when they pop a register, so a
    /// slot that was inside the frame and is now below sp has been restored from. A slot that was
    /// never inside the frame is in the red zone, and still holds the only copy.
    #[inline]
    pub fn column_after_pops(&self, index: usize) -> Recover {
        let sp = self.arch().facts().sp;
        match (self.row.cfa, self.row.columns[index]) {
            (Cfa::Register { register, offset }, Recover::AtCfa(slot))
                if register == sp && (offset + 1..=self.deepest).contains(&-slot) =>
            {
                Recover::Same
            }
            (_, recover) => recover,
        }
    }

    #[inline]
    fn arch(&self) -> Arch {
        self.fde.table.arch
    }

    /// Gives the location at which the next row begins.
    #[inline(always)]
    #[expect(non_upper_case_globals, reason = "the names are those of the standard")]
    fn execute(&mut self, opcode: u8, cursor: &mut Cursor<'_>) -> Option<u64> {
        use gimli::constants::*;
        /// Like `DW_CFA_AARCH64_negate_ra_state`, for a signature that also depends on the pc.
        const NEGATE_RA_STATE_WITH_PC: DwCfa = DwCfa(0x2c);
        /// Replaces that in Arm's DWARF ABI. It gives the state, and the distance to the signing instruction.
        const SET_RA_STATE: DwCfa = DwCfa(0x2b);

        let operand = u64::from(opcode & 0x3f);
        match DwCfa(if opcode < 0x40 { opcode } else { opcode & 0xc0 }) {
            DW_CFA_advance_loc => return self.advanced(operand),
            DW_CFA_advance_loc1 => return self.advanced(cursor.u8()?.into()),
            DW_CFA_advance_loc2 => return self.advanced(cursor.u16()?.into()),
            DW_CFA_advance_loc4 => return self.advanced(cursor.u32()?.into()),
            DW_CFA_set_loc => {
                let Fde { table, cie, .. } = self.fde;
                let bases = Bases {
                    section: table.section.address,
                    word: cie.word,
                };
                return cursor
                    .pointer(cie.pointer_encoding, bases)
                    .filter(|&to| to >= self.location);
            }

            DW_CFA_def_cfa => self.define_cfa(cursor.uleb()?, narrow(cursor.uleb()? as i64)?),
            DW_CFA_def_cfa_sf => self.define_cfa(cursor.uleb()?, self.scaled(cursor.sleb()?)?),
            DW_CFA_def_cfa_register => self.define_cfa(cursor.uleb()?, self.row.cfa_offset),
            DW_CFA_def_cfa_offset => self.move_cfa(narrow(cursor.uleb()? as i64)?),
            DW_CFA_def_cfa_offset_sf => self.move_cfa(self.scaled(cursor.sleb()?)?),
            DW_CFA_def_cfa_expression => {
                self.row.cfa = super::expression::cfa(self.arch(), cursor.block()?)?;
                self.deepest = i32::MAX;
            }

            DW_CFA_offset => self.set(operand, Recover::AtCfa(self.scaled(cursor.uleb()? as i64)?)),
            DW_CFA_offset_extended => {
                self.set(
                    cursor.uleb()?,
                    Recover::AtCfa(self.scaled(cursor.uleb()? as i64)?),
                );
            }
            DW_CFA_offset_extended_sf => {
                self.set(cursor.uleb()?, Recover::AtCfa(self.scaled(cursor.sleb()?)?));
            }
            DW_CFA_GNU_negative_offset_extended => {
                self.set(
                    cursor.uleb()?,
                    Recover::AtCfa(-self.scaled(cursor.uleb()? as i64)?),
                );
            }
            DW_CFA_val_offset => {
                self.set(
                    cursor.uleb()?,
                    Recover::CfaPlus(self.scaled(cursor.uleb()? as i64)?),
                );
            }
            DW_CFA_val_offset_sf => {
                self.set(
                    cursor.uleb()?,
                    Recover::CfaPlus(self.scaled(cursor.sleb()?)?),
                );
            }
            DW_CFA_register => {
                let (number, register) = (cursor.uleb()?, self.slot(cursor.uleb()?));
                self.set(number, Recover::in_register(register));
            }
            DW_CFA_expression => {
                self.set(
                    cursor.uleb()?,
                    super::expression::slot(self.arch(), cursor.block()?)?,
                );
            }
            DW_CFA_val_expression => {
                self.set(
                    cursor.uleb()?,
                    Recover::Expression(Expression::at(cursor.block()?)?),
                );
            }
            DW_CFA_undefined => self.set(cursor.uleb()?, Recover::Undefined),
            DW_CFA_same_value => self.set(cursor.uleb()?, Recover::Same),
            DW_CFA_restore => self.restore(operand),
            DW_CFA_restore_extended => self.restore(cursor.uleb()?),

            DW_CFA_remember_state => {
                *self.remembered.get_mut(self.depth)? = self.row;
                self.depth += 1;
            }
            DW_CFA_restore_state => {
                self.depth = self.depth.checked_sub(1)?;
                self.row = self.remembered[self.depth];
            }

            DW_CFA_GNU_args_size => _ = cursor.uleb()?,
            // Signatures are stripped whatever the CFI says, since the vdso signs and has none.
            DW_CFA_AARCH64_negate_ra_state | NEGATE_RA_STATE_WITH_PC
                if self.arch() == Arch::Aarch64 => {}
            SET_RA_STATE if self.arch() == Arch::Aarch64 => _ = (cursor.uleb()?, cursor.sleb()?),
            _ => return None,
        }
        Some(self.location)
    }

    #[inline]
    fn advanced(&self, delta: u64) -> Option<u64> {
        self.location
            .checked_add(delta.checked_mul(self.fde.cie.code_alignment)?)
    }

    #[inline]
    fn scaled(&self, factored: i64) -> Option<i32> {
        narrow(factored.checked_mul(self.fde.cie.data_alignment)?)
    }

    #[inline]
    fn slot(&self, number: u64) -> u8 {
        number
            .try_into()
            .ok()
            .and_then(|number| slot_of(self.arch(), number))
            .unwrap_or(UNTRACKED)
    }

    #[inline(never)]
    fn define_cfa(&mut self, number: u64, offset: i32) {
        let register = self.slot(number);
        self.row.cfa = Cfa::Register { register, offset };
        self.row.cfa_offset = offset;
        // While the CFA is in another register, the frame may grow unseen.
        let in_sp = register == self.arch().facts().sp;
        self.follows_epilogue |= in_sp && offset <= self.fde.cie.word.into();
        self.deepest = if in_sp {
            self.deepest.max(offset)
        } else {
            i32::MAX
        };
    }

    #[inline]
    fn move_cfa(&mut self, to: i32) {
        if let Cfa::Register { offset, .. } = &mut self.row.cfa {
            *offset = to;
        }
        self.row.cfa_offset = to;
        self.deepest = self.deepest.max(to);
        self.follows_epilogue |= to <= self.fde.cie.word.into();
    }

    #[inline]
    fn column_of(&self, number: u64) -> Option<usize> {
        match u16::try_from(number).ok()? {
            number if number == self.fde.cie.return_column => Some(RETURN_ADDRESS),
            number => slot_of(self.arch(), number).map(usize::from),
        }
    }

    #[inline(never)]
    fn set(&mut self, number: u64, recover: Recover) {
        if let Some(column) = self.column_of(number) {
            self.row.columns[column] = recover;
        }
    }

    #[inline(never)]
    fn restore(&mut self, number: u64) {
        if let Some(column) = self.column_of(number) {
            self.row.columns[column] = self.initial[column];
        }
    }
}

/// An offset that can be negated, or stepped by one, without overflow.
#[inline]
pub(super) fn narrow(offset: i64) -> Option<i32> {
    (offset.unsigned_abs() < i32::MAX as u64).then_some(offset as i32)
}

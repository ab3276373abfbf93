//! Decodes the CFA, the return address and the frame pointer alone, from the instructions that compilers emit.
//!
//! Its state fits the processor's registers, so it is several times as fast as `program`, to which it leaves
//! every other instruction. The plain walk uses only that one, so the tests compare the two.

use core::hint::select_unpredictable;
use core::ops::Range;

use gimli::constants::*;

use super::cursor::Cursor;
use super::entry::Cie;
use crate::Arch;
use crate::rule::registers::slot_of;
use crate::rule::{Cfa, EnteredBy, Recover, ShortRule};

/// The slots are distances from the CFA, and zero while the register is not saved.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Columns {
    /// A slot's number. As a byte it would leave padding, which is slow to copy.
    cfa_register: u32,
    cfa_offset: i32,
    fp: i32,
    return_address: i32,
}

/// The state at the start of a row.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct State {
    /// Where the next instruction lies in the section.
    pub position: usize,
    pub location: u64,
    columns: Columns,
    /// As in `program`.
    deepest: i32,
    /// The least distance from sp to the CFA that the FDE has set.
    shallowest: i32,
}

impl State {
    /// What a CIE's instructions leave, if they and the CIE are of the usual kind.
    pub fn initial(arch: Arch, section: &[u8], cie: &Cie) -> Option<Self> {
        let facts = arch.facts();
        let is_usual = (1..=16).contains(&cie.code_alignment)
            && (-16..0).contains(&cie.data_alignment)
            && !cie.signal
            && ![facts.fp.into(), facts.sp.into()].contains(&cie.return_column);
        let columns = Columns {
            cfa_register: u32::MAX,
            ..Columns::default()
        };
        let mut state = Self {
            position: cie.program.start,
            columns,
            ..Self::default()
        };
        let program = section.get(..cie.program.end).filter(|_| is_usual)?;
        let (end, is_resumable) = state.run(arch, cie, &columns, program, 0)?;
        let is_plain = end == u64::MAX && is_resumable && state.columns.cfa_register != u32::MAX;
        is_plain.then_some(Self {
            shallowest: i32::MAX,
            ..state
        })
    }

    pub fn columns(&self) -> &Columns {
        &self.columns
    }

    /// Whether this row or an earlier one describes an epilogue.
    #[inline(always)]
    pub fn follows_epilogue(&self, cie: &Cie) -> bool {
        self.shallowest <= cie.word.into()
    }

    /// Runs a `program`, which is a section up to the end of an entry, as far as the row that holds `address`. Gives
    /// the end of that row, and whether a later run can go on from there. `None` at an instruction that it leaves, and
    /// the state is then of no use.
    ///
    /// Inlined into a larger function, its state would no longer fit the registers.
    #[inline(never)]
    pub fn run(
        &mut self,
        arch: Arch,
        cie: &Cie,
        initial: &Columns,
        program: &[u8],
        address: u64,
    ) -> Option<(u64, bool)> {
        self.run_until(arch, cie, initial, program, |_, end| end > address)
    }

    /// The same, as far as the row for which `is_sought` holds. That sees each row but the last, with its end.
    #[inline(always)]
    pub fn run_until(
        &mut self,
        arch: Arch,
        cie: &Cie,
        initial: &Columns,
        program: &[u8],
        mut is_sought: impl FnMut(&Self, u64) -> bool,
    ) -> Option<(u64, bool)> {
        let facts = arch.facts();
        let fp = u64::from(facts.fp);
        // The registers besides the frame pointer whose slots matter, as bits.
        let bit = |number: u16| 1_u64.unbounded_shl(number.into());
        let watched = bit(cie.return_column) | bit(facts.sp.into()) | bit(facts.exception.into());
        let (mut cursor, mut remembered) = (Cursor::new(program, self.position), None);
        let end = loop {
            // Most rows are of a push or a pop, which begin so.
            if let Some(offset) = cursor.short_operand_of(DW_CFA_def_cfa_offset.0) {
                self.set_offset(offset.into());
            }
            let Some(opcode) = cursor.u8() else {
                break u64::MAX;
            };
            let operand = u64::from(opcode & 0x3f);
            // The commonest are tested first, which the processor foresees better than a jump through a table.
            let delta = if opcode & 0xc0 == DW_CFA_advance_loc.0 {
                operand
            } else if opcode >= DW_CFA_offset.0 {
                let (fp_slot, return_slot) = if opcode < DW_CFA_restore.0 {
                    let slot = small(&mut cursor).filter(|&slot| slot != 0)?;
                    let slot = slot * cie.data_alignment as i32;
                    (slot, slot)
                } else {
                    (initial.fp, initial.return_address)
                };
                self.columns.fp = select_unpredictable(operand == fp, fp_slot, self.columns.fp);
                if watched >> operand & 1 != 0 {
                    (operand == cie.return_column.into()).then_some(())?;
                    self.columns.return_address = return_slot;
                }
                continue;
            } else if opcode == DW_CFA_advance_loc1.0 {
                cursor.u8()?.into()
            } else if opcode == DW_CFA_advance_loc2.0 {
                cursor.u16()?.into()
            } else if opcode == DW_CFA_advance_loc4.0 {
                cursor.u32()?.into()
            } else {
                self.apply(arch, DwCfa(opcode), &mut cursor, &mut remembered)?;
                continue;
            };
            let next = self.location.checked_add(delta * cie.code_alignment)?;
            if is_sought(self, next) {
                break next;
            }
            self.location = next;
        };
        self.position = cursor.position();
        Some((end, remembered.is_none()))
    }

    /// Runs an instruction that neither ends a row nor names a register's slot.
    #[inline(always)]
    #[expect(non_upper_case_globals, reason = "the names are those of the standard")]
    fn apply(
        &mut self,
        arch: Arch,
        opcode: DwCfa,
        cursor: &mut Cursor<'_>,
        remembered: &mut Option<Columns>,
    ) -> Option<()> {
        match opcode {
            DW_CFA_nop => {}
            DW_CFA_remember_state if remembered.is_none() => *remembered = Some(self.columns),
            DW_CFA_restore_state => self.columns = remembered.take()?,
            DW_CFA_def_cfa_offset => self.set_offset(small(cursor)?),
            DW_CFA_def_cfa | DW_CFA_def_cfa_register => {
                let register = slot_of(arch, cursor.uleb()?.try_into().ok()?)?;
                self.columns.cfa_register = register.into();
                if opcode == DW_CFA_def_cfa {
                    self.columns.cfa_offset = small(cursor)?;
                }
                match register == arch.facts().sp {
                    true => self.set_offset(self.columns.cfa_offset),
                    false => self.deepest = i32::MAX,
                }
            }
            DW_CFA_GNU_args_size => _ = cursor.uleb()?,
            DW_CFA_AARCH64_negate_ra_state if arch == Arch::Aarch64 => {}
            _ => return None,
        }
        Some(())
    }

    #[inline(always)]
    fn set_offset(&mut self, offset: i32) {
        self.columns.cfa_offset = offset;
        (self.deepest, self.shallowest) = (self.deepest.max(offset), self.shallowest.min(offset));
    }

    /// The rule of the row, with the slots that an epilogue has popped [put back](super::program::Machine::column_after_pops).
    #[inline(always)]
    pub fn rule(&self, arch: Arch, cie: &Cie) -> ShortRule {
        let Columns {
            cfa_register: register,
            cfa_offset: offset,
            fp,
            return_address,
        } = self.columns;
        let register = register as u8;
        let popped: Range<i64> = match register == arch.facts().sp {
            true => i64::from(offset) + 1..i64::from(self.deepest) + 1,
            false => 0..0,
        };
        let is_in_place = |slot: i32| slot == 0 || popped.contains(&-i64::from(slot));
        ShortRule {
            cfa: Cfa::Register { register, offset },
            return_address: match slot_of(arch, cie.return_column) {
                Some(link) if is_in_place(return_address) => Recover::in_register(link),
                None if return_address == 0 => Recover::Same,
                _ => Recover::AtCfa(return_address),
            },
            fp: if is_in_place(fp) {
                Recover::Same
            } else {
                Recover::AtCfa(fp)
            },
            sp: Recover::Same,
            entered_by: EnteredBy::Call,
        }
    }
}

/// An operand that is too small to overflow once it is scaled.
#[inline(always)]
fn small(cursor: &mut Cursor<'_>) -> Option<i32> {
    let value = cursor.uleb()?;
    (value < 1 << 24).then_some(value as i32)
}

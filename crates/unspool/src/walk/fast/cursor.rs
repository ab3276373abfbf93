//! One step of a cursor by cached rules. Unlike the loops, it recovers every register.

use super::FastPath;
use super::rules::Rules;
use super::run::{cfa_by_register, is_checked, is_plausible};
use super::stack::{Stack, is_clear_of_wrap};
use super::windows::Context;
use crate::rule::{Kind, Packed, Saved};
use crate::walk::Walk;
use crate::{AddressSpace, Frame, Snapshot};

impl FastPath {
    /// Moves a walk from its `last` frame to the caller, if a packed rule leads there and the caller passes every check.
    /// Otherwise nothing changes, and a full step must decide.
    ///
    /// `rule` is that of the walk's frame, before and after. It is looked up if it is [`Packed::UNCACHED`].
    #[inline(always)]
    pub fn step(
        &mut self,
        walk: &mut Walk<'_, '_>,
        space: &AddressSpace,
        last: &Frame,
        rule: &mut Packed,
    ) -> Option<Frame> {
        match walk.registers.arch().facts().word {
            8 => self.step_by::<8>(walk, space, last, rule),
            _ => self.step_by::<4>(walk, space, last, rule),
        }
    }

    #[inline(always)]
    fn step_by<const WORD: usize>(
        &mut self,
        walk: &mut Walk<'_, '_>,
        space: &AddressSpace,
        last: &Frame,
        kept: &mut Packed,
    ) -> Option<Frame> {
        let (arch, address) = (walk.registers.arch(), walk.address());
        let rules = &mut Rules {
            caches: &mut self.caches,
            memo: walk.memo,
            space,
            arch,
        };
        if *kept == Packed::UNCACHED {
            rules.caches.windows.enter(Context::new(space, arch));
            *kept = rules.at(address, None);
        }
        let (rule, registers) = (*kept, &walk.registers);
        let stack = Stack::<WORD>::new(Snapshot::new(0, &[]), Some(walk.memory), registers);
        let cfa = match rule.is(Kind::Sp) {
            true => rule.cfa(last.sp),
            false => cfa_by_register(&stack, rule, core::slice::from_ref(last))?,
        };
        let saved = rules.saved_at(address);
        let start = rule.slot(cfa).wrapping_sub((WORD * saved.below()) as u64);
        // A slot below sp has been popped or lies in the red zone, which the full step tells apart.
        let fits = start >= last.sp && (WORD == 8 || cfa <= u32::MAX.into());
        (saved != Saved::FULL && fits && is_clear_of_wrap(last.sp)).then_some(())?;

        let mut block = [[0; WORD]; 16];
        let bytes = block[..saved.words()].as_flattened_mut();
        (bytes.is_empty() || walk.memory.read(start, bytes)).then_some(())?;
        let word = |index: usize| {
            let mut bytes = [0; 8];
            bytes[..WORD].copy_from_slice(&block[index]);
            u64::from_le_bytes(bytes)
        };
        let pc = registers.address_bits()
            & match rule.is(Kind::Link) {
                true => registers.slot(arch.facts().lr?)?,
                false => word(saved.below()),
            };
        let is_from_sp = rule.is(Kind::Sp) || rule.is(Kind::Link);
        (is_from_sp || is_plausible(&stack, rule, last, cfa, true)).then_some(())?;
        let next = rules.of_caller(pc, rule);
        let is_doubted = address.is_exact() && rule.pending() != 0;
        if next.is(Kind::Unchecked) || is_doubted && !is_checked(rules, last.address, rule, next) {
            return None;
        }

        rules.memo.counters.fast_frames += 1;
        saved.restore(&mut walk.registers, word);
        walk.registers.move_to(pc, cfa);
        (walk.exact, *kept) = (false, next);
        Some(Frame {
            address: pc & !arch.facts().state_bits,
            sp: cfa,
            via: rule,
        })
    }
}

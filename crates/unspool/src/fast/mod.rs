//! The hot loop: packed rules over a snapshot. It gives exactly what full steps would, and hands
//! over to them whenever it cannot be sure of that.

mod cache;
mod packed;
mod resolve;

use crate::walk::find::Finder;
use crate::{AddressSpace, CodeAddress, End, Frame, Memory, Registers, Snapshot};
use cache::Cache;
use packed::Kind;

/// The last frame that the fast path reached.
#[derive(Clone, Copy)]
pub(crate) struct Handover {
    pub count: usize,
    pc: u64,
    sp: u64,
    fp: Option<u64>,
}

impl Handover {
    /// The registers that the fast path tracked.
    pub fn registers(&self, start: &Registers) -> Registers {
        let mut registers = Registers::new(start.arch(), self.pc, self.sp);
        registers.set_pointer_auth_mask(!start.address_bits());
        registers.set_slot(start.arch().facts().fp, self.fp);
        registers
    }
}

pub(crate) struct FastPath {
    cache: Cache,
}

impl FastPath {
    pub fn new() -> Self {
        Self {
            cache: Cache::new(),
        }
    }

    /// Adds to the `count` frames, the last of which has these registers.
    #[expect(clippy::too_many_arguments)]
    pub fn run(
        &mut self,
        finder: &mut Finder,
        space: &AddressSpace,
        registers: &Registers,
        exact: bool,
        snapshot: Snapshot<'_>,
        frames: &mut [Frame],
        count: usize,
    ) -> Result<(usize, End, u64), Handover> {
        let (arch, facts) = (registers.arch(), registers.arch().facts());
        let read = |address: u64| {
            let mut bytes = [0; 8];
            snapshot
                .read(address, &mut bytes[..facts.word.into()])
                .then_some(u64::from_le_bytes(bytes))
        };
        let pc = if exact {
            registers.pc() & !facts.state_bits
        } else {
            registers.pc()
        };
        let mut at = Handover {
            count,
            pc,
            sp: registers.sp(),
            fp: registers.slot(facts.fp),
        };
        let mut lr = facts.lr.and_then(|lr| registers.slot(lr)).filter(|_| exact);
        let address = if exact {
            CodeAddress::Exact(pc)
        } else {
            CodeAddress::Return(pc)
        };
        let mut rule = self.cache.rule(finder, space, arch, address);
        loop {
            let base = match rule.kind {
                Kind::Sp | Kind::Link => at.sp,
                Kind::Fp => at.fp.ok_or(at)?,
                Kind::Root => return Ok((at.count, End::Root, at.pc & !facts.state_bits)),
                Kind::StackSwitch => {
                    return Ok((at.count, End::StackSwitch, at.pc & !facts.state_bits));
                }
                Kind::Full | Kind::Doubtful => return Err(at),
            };
            let cfa = base
                .checked_add(rule.offset.into())
                .filter(|&cfa| registers.wrap(cfa) == cfa)
                .ok_or(at)?;
            let slot = |offset: i16| {
                cfa.checked_add_signed(offset.into())
                    .filter(|&slot| slot >= at.sp)
                    .ok_or(at)
            };
            let pc = match rule.kind {
                Kind::Link => lr.ok_or(at)?,
                _ => read(slot(rule.slot)?).ok_or(at)?,
            } & registers.address_bits();
            let fp = if rule.fp_slot == 0 {
                at.fp
            } else {
                read(slot(rule.fp_slot)?)
            };
            let next = self
                .cache
                .rule(finder, space, arch, CodeAddress::Return(pc));
            if next.kind == Kind::Doubtful {
                return Err(at);
            }
            let frame = Frame {
                address: pc & !facts.state_bits,
                sp: cfa,
                method: rule.method,
                exact: false,
            };
            *frames.get_mut(at.count).ok_or(at)? = frame;
            (at, rule, lr) = (
                Handover {
                    count: at.count + 1,
                    pc,
                    sp: cfa,
                    fp,
                },
                next,
                None,
            );
        }
    }
}

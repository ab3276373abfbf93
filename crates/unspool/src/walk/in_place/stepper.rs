//! The lookup and the full step, for modules that are read in place.

use core::cell::OnceCell;
use core::fmt;
use core::mem::MaybeUninit;

use super::{Module, PackedRule, Position};
use crate::lookup::{CrossCheck, Evidence, Fit, Outcome, ReturnSite};
use crate::module::{Place, Places, Site, Wanted};
use crate::rule::{EnteredBy, Kind, Packed, ShortRule};
use crate::support::storage::Storage;
use crate::walk::Walk;
use crate::walk::memo::Memo;
use crate::{Arch, CodeAddress, End, Memory, Method, Options, Registers};

/// What a full step asks of the process, beside its [`Memory`].
pub trait Process: Memory {
    /// The binary whose code holds the instruction at an address.
    fn binary(&self, address: CodeAddress) -> Option<Module<'_>>;

    /// Whether a return address lies in code that is no binary's.
    fn returns_to_generated(&self, address: u64) -> bool;

    /// Whether an instruction can lie at an address.
    fn may_be_code(&self, address: u64) -> bool;
}

/// Looks up rules, and takes full steps. It never allocates.
pub struct Stepper {
    memo: Memo,
}

impl Stepper {
    /// The bytes that one needs. It touches few of them until it must analyse code.
    pub const STORAGE: usize = 512 << 10;

    /// A stepper that works in this `storage`.
    pub fn new(storage: &'static mut [MaybeUninit<u8>; Self::STORAGE]) -> Self {
        Self {
            memo: Memo::new(&Options::new(), &mut Storage::Given(storage)),
        }
    }

    /// The packed rule at an address in a module. It depends on nothing else, so it can be kept while the module lasts.
    pub fn packed_rule(&mut self, module: &Module<'_>, address: CodeAddress) -> PackedRule {
        let site = module.site(address);
        if address.is_exact() {
            return PackedRule(self.rule(site));
        }
        PackedRule(match self.memo.lookup.return_site(&site) {
            Ok(ReturnSite::AfterCall) => match self.rule(site) {
                rule if rule.is(Kind::Signal) => Packed::FULL,
                rule => rule.with_called(self.memo.lookup.called_at(&site)),
            },
            Ok(ReturnSite::Trampoline) => {
                match self.rule(module.site(CodeAddress::Exact(address.address()))) {
                    rule if rule.is(Kind::Signal) => rule,
                    rule if rule.is(Kind::Root) => Packed::only(Kind::FiberRoot, Method::Cfi),
                    _ => Packed::UNCHECKED,
                }
            }
            _ => Packed::UNCHECKED,
        })
    }

    /// The packed rule at a return address in a module, made to [admit](PackedRule::admits) the `callee` if its call can have
    /// led there. It can be kept as long.
    pub fn caller(&mut self, module: &Module<'_>, address: u64, callee: PackedRule) -> PackedRule {
        let address = CodeAddress::Return(address);
        let (site, PackedRule(rule)) = (module.site(address), self.packed_rule(module, address));
        PackedRule(self.memo.admitting(&site, rule, callee.0.function()))
    }

    /// The lookup's first answer, packed. At a pc it has been put through both cross-checks.
    fn rule(&mut self, site: Site<'_>) -> Packed {
        let (arch, lookup) = (site.main.arch(), &mut self.memo.lookup);
        let Ok(answer) = lookup.at::<ShortRule>(arch, Place::Module(site), Evidence::FIRST) else {
            return Packed::FULL;
        };
        let rule = match answer.outcome {
            Outcome::Rule(rule) if rule.entered_by == EnteredBy::Signal => {
                Packed::signal(arch.facts(), rule).unwrap_or(Packed::FULL)
            }
            Outcome::Rule(rule) => {
                let method = answer.evidence.method(rule.entered_by);
                Packed::keeping_sp(arch.facts(), rule, method)
                    .unwrap_or_else(|| Packed::new(arch.facts(), rule, method))
            }
            Outcome::End(End::NoUnwindInfo) if !answer.is_damaged => {
                Packed::only(Kind::NoUnwindInfo, Method::Cfi)
            }
            // The full step may find the goroutine.
            Outcome::End(End::StackSwitch) if site.main.image().go_table().is_some() => {
                Packed::FULL
            }
            Outcome::End(end) => Packed::ending(end),
            Outcome::Ask(_) => Packed::FULL,
        };
        let rule = answer.mark(rule, Place::Module(site));
        if rule.pending() == 0
            || !(site.address.is_exact() && (rule.is(Kind::Sp) || rule.is(Kind::Link)))
        {
            return rule.with_pending(0);
        }
        let fails = |&check: &CrossCheck| {
            lookup.cross_check(&site, rule.cfa(0) as i32, 0..0, check) != Fit::Good
        };
        let failed = [CrossCheck::Short, CrossCheck::Long]
            .into_iter()
            .filter(fails);
        rule.with_pending(failed.fold(0, |bits, check| bits | check as u8))
    }

    /// Moves `position` and `registers` to the caller, or says why it cannot and which address that concerns.
    ///
    /// `module` holds the frame's code. Without one, a pc is taken for the target of a wild call, and a return address
    /// for generated code that only a frame pointer can cross. If packed rules have led to the position, `registers` are
    /// those of an earlier frame, and `is_partial` says so. The error is then [`End::RegisterMissing`] if the step needs one
    /// that they skipped: take full steps from that frame up to here.
    pub fn step(
        &mut self,
        process: &dyn Process,
        module: Option<&Module<'_>>,
        position: &mut Position,
        registers: &mut Registers,
        is_partial: bool,
    ) -> Result<(), (End, u64)> {
        let (arch, facts) = (registers.arch(), registers.arch().facts());
        let (frame, mut start) = (position.frame, registers.clone());
        if (registers.pc(), registers.sp()) != (frame.address, frame.sp) {
            start = Registers::new(arch, frame.address, frame.sp);
            start.set_pointer_auth_mask(!registers.address_bits());
            start.set_slot(facts.fp, position.fp);
            facts.lr.inspect(|&lr| start.set_slot(lr, position.link()));
        }
        let places = Surroundings {
            process,
            frame: (frame.code_address(), module),
            callers: Default::default(),
        };
        let mut walk = Walk::over(&places, start, process, &mut self.memo);
        (walk.exact, walk.method) = (frame.is_exact(), frame.method());
        (walk.partial, walk.has_all_memory) = (is_partial, true);
        let method = walk
            .step_across(&[frame])
            .map_err(|stop| (stop.end, stop.address))?;

        let mut caller = *position;
        caller.frame = walk.frame(method);
        caller.fp = walk.registers.slot(facts.fp);
        caller.link = facts.lr.and_then(|lr| walk.registers.slot(lr));
        caller
            .note_step_from(frame.sp)
            .map_err(|end| (end, frame.address))?;
        (*position, *registers) = (caller, walk.registers);
        Ok(())
    }
}

impl fmt::Debug for Stepper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stepper").finish_non_exhaustive()
    }
}

/// The code that one step meets.
struct Surroundings<'a> {
    process: &'a dyn Process,
    frame: (CodeAddress, Option<&'a Module<'a>>),
    /// Each kind of evidence may lead to a caller of its own.
    callers: [OnceCell<Module<'a>>; Evidence::Nothing as usize],
}

impl Places for Surroundings<'_> {
    fn place(&self, _: Arch, address: CodeAddress) -> Result<Place<'_>, Wanted<'_>> {
        let module = match self.frame {
            (own, None) if own == address && address.is_exact() => return Ok(Place::Unmapped),
            (own, None) if own == address => return Ok(Place::Generated),
            (own, module) if own == address => module,
            _ => self.process.binary(address).and_then(|module| {
                let free = self.callers.iter().find(|cell| cell.get().is_none())?;
                Some(free.get_or_init(|| module))
            }),
        };
        Ok(match module {
            Some(module) => Place::Module(module.site(address)),
            None if self.is_generated(address.address()) => Place::Generated,
            None => Place::Unmapped,
        })
    }

    fn is_code(&self, address: u64) -> bool {
        self.process.may_be_code(address)
    }

    fn is_generated(&self, address: u64) -> bool {
        self.process.returns_to_generated(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stepper_fits_its_storage_and_finds_a_rule_by_the_code() {
        let storage = alloc::vec![MaybeUninit::uninit(); Stepper::STORAGE].leak();
        let mut stepper = Stepper::new(storage.try_into().unwrap());
        // push rbx; call rdi; pop rbx; ret
        let module = Module::generated(Arch::X86_64, 0x1000, b"\x53\xff\xd7\x5b\xc3", true);
        assert!(module.is_return_address(0x1003) && !module.is_return_address(0x1004));
        let packed_rule = stepper.packed_rule(&module, CodeAddress::Return(0x1003));
        assert_eq!(
            packed_rule.is_frame_pointer(),
            !cfg!(feature = "analysis-x86")
        );
        assert_eq!(packed_rule.0.cfa(0), 16);
    }

    #[test]
    #[cfg(feature = "analysis-x86")]
    fn a_frame_record_gives_the_rule_however_the_arguments_are_popped() {
        let storage = alloc::vec![MaybeUninit::uninit(); Stepper::STORAGE].leak();
        let mut stepper = Stepper::new(storage.try_into().unwrap());
        // call rbx; leave; pop rcx; lea rsp, [r15 + 8]; push rcx; ret
        let code = b"\xff\xd3\xc9\x59\x49\x8d\x67\x08\x51\xc3";
        let module = Module::generated(Arch::X86_64, 0x1000, code, true);
        let PackedRule(rule) = stepper.packed_rule(&module, CodeAddress::Return(0x1002));
        assert!(rule.is_trusted_fp() && rule.cfa(0) == 16);
    }
}

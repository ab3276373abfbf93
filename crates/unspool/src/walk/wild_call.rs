//! A call through a null or wild pointer.
//!
//! The processor faults when it fetches the first instruction, so the frame is that of a function just entered. But
//! a pc outside all mappings may also be deep in a library that we were not told of, or come from a smashed return
//! address. So the caller is believed only if its call can be shown to have led to the pc. Test: `crashes`.

use super::Walk;
use crate::module::Site;
use crate::rule::FunctionTag;
use crate::sources::code::{CallTarget, call_target};
use crate::{Method, Registers};

/// Linux maps nothing below this by default (`vm.mmap_min_addr`), so no unknown code can run there.
const NULL_PAGES: u64 = 64 << 10;

impl Walk<'_, '_> {
    /// Whether the call before the return address at `site` jumped to this frame's pc. `caller` has the
    /// registers as they were at that call.
    pub(super) fn was_called_from(&mut self, site: &Site<'_>, caller: &Registers) -> bool {
        let (pc, facts) = (self.registers.pc(), caller.arch().facts());
        let is_pc = |value: u64| value & !facts.state_bits == pc;
        let mut at_call = caller.clone();
        at_call.set_pc(pc);
        let (address, bias) = (
            site.address.address(),
            caller.pc().wrapping_sub(site.address.address()),
        );
        let wild = FunctionTag::UNBOUNDED;
        match call_target(site.main.image(), address, bias, &at_call, self.memory) {
            Some(CallTarget::IsPc) => true,
            _ if self
                .memo
                .called(site, wild)
                .is_ok_and(|called| !called.admits(wild)) =>
            {
                false
            }
            // The pointer is still in a register, of the call itself or of a tail call.
            _ if pc < NULL_PAGES || (0..32).filter_map(|slot| caller.slot(slot)).any(is_pc) => true,
            // A snapshot lacks the pointer. Then a signal must have struck here, with sp aligned as after a call.
            Some(CallTarget::Unreadable) => {
                self.method == Method::Signal && caller.sp().is_multiple_of(16)
            }
            Some(CallTarget::Other) | None => false,
        }
    }
}

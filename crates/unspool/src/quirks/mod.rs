//! What is known of particular software: one file for each, behind the hooks below.
//!
//! A quirk needs evidence that ordinary code cannot give by chance. Its file shows the foreign code,
//! says what goes wrong without it, and names the test.

mod assembly;
mod bionic;
mod boost;
mod gcc;
pub(crate) mod ghc;
mod glibc;
pub(crate) mod go;
pub(crate) mod hotspot;
pub(crate) mod julia;
mod libgcc;
mod linux;
mod llvm;
#[cfg(feature = "analysis-x86")]
pub(crate) mod luajit;
pub(crate) mod msvc;
#[cfg(feature = "analysis-x86")]
mod pypy;
pub(crate) mod v8;
mod wine;

use core::ops::Range;

pub(crate) use assembly::has_own_return_column;
pub(crate) use bionic::is_root_at_zero;
pub(crate) use glibc::is_lock_stub;
pub(crate) use linux::signal::trampoline_rule as signal_trampoline;
pub(crate) use linux::without_system_calls;
pub(crate) use llvm::has_lost_link_register;
pub(crate) use wine::follows_system_call as follows_wine_system_call;

use crate::rule::{Cfa, CodeAddress, Columns, End, Memory, Recover, Registers, Rule, ShortRule};
use crate::sources::code::TransferQuirk;
use crate::sources::{Image, Row, Validity};

/// A question that the code leaves open, and that only the thread's registers or stack can settle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Question {
    /// Is there a signal frame at sp?
    SignalFrame,
    /// Is this the new thread of a `clone`, or its parent?
    NewThread,
    /// The pc is in no code. Has a call just jumped there?
    WildCall,
    /// Has libgcc put a handler's return address in this slot of this frame?
    HandlerInstalled { cfa: Cfa, slot: i32 },
}

impl Question {
    /// The question at an address in a module. `row` is the one that a table has for it.
    #[inline(always)]
    pub fn at<R: Columns>(
        image: Image<'_>,
        address: CodeAddress,
        row: Option<&Row<R>>,
    ) -> Option<Self> {
        Self::about_code(image, address, row.is_some())
            .or_else(|| Self::about_row(image, address, row?))
    }

    #[inline]
    fn about_code(image: Image<'_>, address: CodeAddress, is_described: bool) -> Option<Self> {
        let pc = address.address();
        // On x86, C libraries end the FDE of `clone` before its system call.
        if !address.is_exact() || image.arch().is_x86() && is_described {
            None
        } else if linux::signal::is_just_past_trampoline(image, pc) {
            Some(Self::SignalFrame)
        } else {
            linux::clone::is_just_past(image, pc).then_some(Self::NewThread)
        }
    }

    #[inline(always)]
    fn about_row<R: Columns>(image: Image<'_>, address: CodeAddress, row: &Row<R>) -> Option<Self> {
        (row.validity == Validity::UntilHandler).then_some(())?;
        let rule = row.rule.as_ref().ok()?.short(image.arch().facts());
        let (cfa, Recover::AtCfa(slot)) = (rule.cfa, rule.return_address) else {
            return None;
        };
        libgcc::installs_handler(image, &row.function, address)
            .then_some(Self::HandlerInstalled { cfa, slot })
    }

    /// The question where there is no code to read.
    pub fn without_code(arch: crate::Arch) -> Option<Self> {
        linux::signal::is_known_by_contents(arch).then_some(Self::SignalFrame)
    }

    /// The rule or the end, if the answer is yes. `is_exact` says that the pc is no return address.
    pub fn settle(
        self,
        registers: &Registers,
        is_exact: bool,
        memory: &dyn Memory,
    ) -> Option<Result<Rule, End>> {
        match self {
            Self::SignalFrame => linux::signal::frame_rule(registers, is_exact, memory).map(Ok),
            Self::WildCall => is_exact.then(|| Ok(Rule::at_entry(registers.arch().facts()))),
            Self::HandlerInstalled { cfa, slot } => {
                libgcc::is_replaced(registers, memory, cfa, slot)?
                    .then_some(Err(End::BadUnwindInfo))
            }
            Self::NewThread => linux::clone::is_child(registers).then_some(Err(End::Root)),
        }
    }
}

/// The rule or the end that holds whatever the tables say. `function` is their entry for the address.
#[inline(always)]
pub(crate) fn known_function(
    image: Image<'_>,
    address: CodeAddress,
    function: Option<&Range<u64>>,
) -> Option<Result<Rule, End>> {
    let is_frameless = match function {
        Some(function) => glibc::is_called_part_of_start(image, address, function),
        None => wine::follows_system_call(image, address.address()),
    };
    if is_frameless {
        return Some(Ok(Rule::at_entry(image.arch().facts())));
    }
    let is_root = glibc::is_start_context(image, address, function)
        || function.is_none()
            && address.is_exact()
            && boost::is_fiber_end(image, address.address());
    is_root.then_some(Err(End::Root))
}

/// Whether code that neither tables nor analysis can account for is where a thread begins.
pub(crate) fn is_thread_entry(image: Image<'_>, address: CodeAddress) -> bool {
    linux::clone::is_in_thread_entry(image, address)
}

/// What is known of the call or the computed jump that ends at an address in generated code.
#[cfg_attr(not(feature = "analysis-x86"), expect(unused_variables))]
pub(crate) fn at_transfer(image: Image<'_>, end: u64) -> TransferQuirk {
    match image.arch() {
        #[cfg(feature = "analysis-x86")]
        crate::Arch::X86_64 => match pypy::jump_target(image, end) {
            Some(target) => TransferQuirk::JumpsTo(target),
            None if hotspot::is_padded_call(image, end) => TransferQuirk::Unaligned,
            None if pypy::pops_argument(image, end) => TransferQuirk::Pops(8),
            None => TransferQuirk::None,
        },
        _ => TransferQuirk::None,
    }
}

/// Whether sp has `moved` only to build the frame of generated code, which the jump at this address enters. The table's
/// row does not follow that, and is true until then.
#[cfg_attr(not(feature = "analysis-x86"), expect(unused_variables))]
#[inline]
pub(crate) fn hands_over_frame(image: Image<'_>, address: u64, moved: i32) -> bool {
    match image.arch() {
        #[cfg(feature = "analysis-x86")]
        crate::Arch::X86_64 => luajit::enters_trace(image, address, moved),
        _ => false,
    }
}

/// Whether an entry with these rules is surely none that a quirk mends, or asks the thread about. A quirk may still
/// suspect its rows.
pub(crate) fn leaves_alone<'a>(
    image: Image<'_>,
    entry: &Range<u64>,
    mut rules: impl Iterator<Item = &'a ShortRule>,
) -> bool {
    let is_usual = |rule: &ShortRule| {
        matches!(rule.return_address, Recover::AtCfa(..0))
            || Some(rule.return_address) == image.arch().facts().lr.map(Recover::in_register)
    };
    match image.arch() {
        crate::Arch::Arm => false,
        arch => arch.is_x86() || rules.all(is_usual) && !linux::has_system_call(image, entry),
    }
}

/// What is wrong with a row of a table.
pub(crate) enum Flaw {
    /// It may not hold at this instruction, so the code has the last word.
    Suspect,
    /// It is false, and only the code can do better.
    False,
    /// It is false, and this function of it is true.
    Mendable(fn(&ShortRule) -> Rule),
}

/// Looks for a known flaw in `rule`, which is that of the `row` for an address.
#[inline(always)]
pub(crate) fn flaw<R>(
    image: Image<'_>,
    scratch: &mut crate::sources::Scratch,
    address: CodeAddress,
    row: &Row<R>,
    rule: &ShortRule,
) -> Option<Flaw> {
    match row.validity {
        Validity::AtCalls if address.is_exact() => return Some(Flaw::False),
        Validity::Presumed if address.is_exact() => return Some(Flaw::Suspect),
        Validity::UntilHandler if libgcc::installs_handler(image, &row.function, address) => {
            return Some(Flaw::Mendable(libgcc::without_saved_registers));
        }
        _ => {}
    }
    if image.arch().is_x86() {
        return assembly::misses_stack_change(image, address, row, rule).then_some(Flaw::Suspect);
    }
    if gcc::is_millicode(image, address, row) {
        return Some(Flaw::False);
    }
    if glibc::is_lazy_resolver(image, scratch, row, rule) {
        return Some(Flaw::Mendable(glibc::mend_lazy_resolver));
    }
    // With a link register, a false row seldom gives an impossible caller that the walk could refuse:
    // it finds an old return address on the stack, or the right one with the wrong sp.
    let is_suspect = address.is_exact()
        && rule.entered_by == crate::rule::EnteredBy::Call
        && (llvm::describes_only_calls(row)
            || has_own_return_column(image, row)
            || gcc::may_lag(image, address.address(), row));
    is_suspect.then_some(Flaw::Suspect)
}

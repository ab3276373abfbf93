//! Where the CFI of aarch64, ARM and RISC-V code is not to be taken at its word.
//!
//! With a link register, a stale rule seldom gives an impossible caller: it reads an old return address
//! from the stack, or the right one with the wrong sp. So these cases are found before the rule is used.

use core::ops::ControlFlow;

use super::site::Site;
use crate::Arch;
use crate::arch::bits::{word, word_before};
use crate::cfi::{Decoder, Found};
use crate::rule::{Cfa, Outline, Recover, Rule};

/// What is amiss with an FDE at a site.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Doubt {
    /// The rule may not hold at this instruction, and the code has the last word.
    Stale,
    /// glibc's lazy resolver on aarch64, which leaves out the pair that the first PLT entry pushed.
    Resolver,
    /// RISC-V's millicode, which builds its caller's frame. libgcc's CFI for it gives no true sp.
    Millicode,
}

/// The size of that pair, whose second word is the return address.
const PUSHED_BY_PLT: i32 = 16;

/// Looks through an FDE for reasons to doubt it.
#[inline]
pub(crate) fn find(decoder: &mut Decoder, site: &Site<'_>, found: &Found<'_>) -> Option<Doubt> {
    if site.main.arch().facts().lr.is_some() {
        return survey(decoder, site, found);
    }
    let is_stale = decoder.outlines(found, |row, outline| match site.lookup() < row.end {
        true => ControlFlow::Break(super::doubt_x86::is_stale(site, found, &row, outline.cfa)),
        false => ControlFlow::Continue(()),
    });
    is_stale?.then_some(Doubt::Stale)
}

fn survey(decoder: &mut Decoder, site: &Site<'_>, found: &Found<'_>) -> Option<Doubt> {
    let (arch, address) = (site.main.arch(), site.lookup());
    let sp = arch.facts().sp;
    if arch == Arch::Riscv64 && found.cie.return_column == 5 && site.address.is_exact() {
        return Some(Doubt::Millicode);
    }
    // A CFA in another register counts as the largest frame.
    let size = |outline: &Outline| match outline.cfa {
        Cfa::Register { register, offset } if register == sp => offset,
        _ => i32::MAX,
    };
    let (mut largest, mut has_epilogue, mut here) = (0, false, None);
    let resolver = decoder.outlines(found, |range, outline| {
        if arch == Arch::Aarch64
            && size(&outline) != i32::MAX
            && outline.return_address == Recover::AtCfa(8)
        {
            return ControlFlow::Break(true);
        }
        has_epilogue |= size(&outline) < largest;
        largest = largest.max(size(&outline));
        if range.contains(&address) {
            here = Some((range.start, outline));
        }
        match here {
            Some(_) if has_epilogue => ControlFlow::Break(false),
            _ => ControlFlow::Continue(()),
        }
    });
    if resolver == Some(true) {
        return Some(Doubt::Resolver);
    }
    let (start, outline) = here.filter(|_| site.address.is_exact())?;
    if outline.sp != Recover::Same || outline.return_address == Recover::Undefined {
        return None;
    }
    // LLVM long described a function only as it is at its calls, and for ARM it mostly still does.
    // Assembly for ARM and RISC-V often has an FDE with no rows at all.
    let for_calls_only = !has_epilogue && (largest > 0 || arch != Arch::Aarch64);
    // Where GCC takes down a large ARM frame in several steps, it describes only the last.
    let lags = arch == Arch::Arm && start < address && follows_add_to_sp(site, start);
    // A RISC-V function that begins `jal t0` or `auipc t0` leaves by a jump to the code that restores its
    // registers. GCC describes that jump as if it had been there already.
    let first =
        word(site.main_image().code(found.fde.range.start)).filter(|_| arch == Arch::Riscv64);
    let millicode = first.is_some_and(|word| matches!(word & 0xfff, 0x2ef | 0x297));
    (for_calls_only || lags || millicode).then_some(Doubt::Stale)
}

/// Whether what may be an `add sp, sp, #n` lies between `start` and the site, and not far back.
fn follows_add_to_sp(site: &Site<'_>, start: u64) -> bool {
    const REACH: u64 = 32;
    let code = site.main_image().code_before(site.plain());
    let length = (site.plain() - start).min(REACH) as usize;
    let mut words = code[code.len().saturating_sub(length)..]
        .windows(4)
        .step_by(2);
    words.any(|bytes| {
        matches!(
            bytes,
            [_, 0xd0..=0xdf, 0x8d, 0xe2]
                | [
                    0x0d,
                    0xf1 | 0xf2 | 0xf5 | 0xf6,
                    _,
                    0x0d | 0x1d | 0x2d | 0x3d | 0x4d | 0x5d | 0x6d | 0x7d
                ]
        )
    })
}

/// The rule at an aarch64 function's first instruction.
pub(crate) fn frameless() -> Rule {
    let (sp, lr) = (31, 30);
    let mut rule = Rule::new(
        Cfa::Register {
            register: sp,
            offset: 0,
        },
        Recover::Register {
            register: lr,
            offset: 0,
        },
    );
    rule.registers[usize::from(lr)] = Recover::Undefined;
    rule
}

/// The resolver's true rule, from the one that its CFI gives. It saves no register that a call preserves.
pub(crate) fn mend_resolver(rule: &Rule) -> Rule {
    match rule.cfa {
        Cfa::Register {
            register,
            offset: offset @ 0..,
        } => Rule {
            cfa: Cfa::Register {
                register,
                offset: offset.saturating_add(PUSHED_BY_PLT),
            },
            return_address: Recover::AtCfa(-8),
            ..frameless()
        },
        // It has popped the pair.
        _ => frameless(),
    }
}

/// Whether the rule looks for the return address in the link register after what may be a call. LLVM
/// does not save it on ARM in a function that never returns.
pub(crate) fn has_lost_link(site: &Site<'_>, found: &Found<'_>, rule: &Rule) -> bool {
    const REACH: usize = 2048;
    let (image, facts) = (site.main_image(), site.main.arch().facts());
    let mut ends = (found.fde.range.start + 2..=site.plain())
        .rev()
        .step_by(2)
        .take(REACH);
    image.arch() == Arch::Arm
        && matches!(rule.return_address, Recover::Register { register, .. } if Some(register) == facts.lr)
        && !image.code(site.plain()).is_empty()
        && ends.any(|end| {
            (facts.follows_call)(image, end) || (facts.follows_call)(image, end | facts.state_bits)
        })
}

/// Whether the rule from the code shows that the one from the CFI does not hold.
pub(crate) fn overrules(code: &Rule, cfi: &Rule) -> bool {
    let is_saved = |recover| matches!(recover, Recover::AtCfa(_));
    code.cfa != cfi.cfa || (is_saved(code.return_address) && !is_saved(cfi.return_address))
}

/// Whether the site is in the `nop; b main` with which glibc's static `_start` ends on aarch64. That is
/// called like any function, yet lies inside the root's FDE.
#[inline]
pub(crate) fn wraps_main(site: &Site<'_>, found: &Found<'_>) -> bool {
    let (image, range) = (site.main_image(), &found.fde.range);
    let from_end =
        |count: usize| word_before(image.code_before(range.end), 4 * count).map(|word| word >> 26);
    image.arch() == Arch::Aarch64
        && image.entry_point() == Some(range.start)
        && site.address.is_exact()
        && range.end - site.plain() <= 8
        && (from_end(2), from_end(0)) == (Some(0b100101), Some(0b000101))
}

//! The first visit to an address: from the module's tables or code to a packed rule.

use core::ops::ControlFlow;

use super::packed::Packed;
use crate::arch::{follows_trampoline, thread};
use crate::rule::Outline;
use crate::walk::doubt;
use crate::walk::find::{self, Entry, Finder, Finding, Strategy};
use crate::walk::screen::{self, Landing};
use crate::walk::site::{Place, Wanted};
use crate::{Arch, Method};

/// Packs what the plain walk would try first at a place.
pub(super) fn resolve<'a>(
    finder: &mut Finder,
    arch: Arch,
    place: Place<'a>,
) -> Result<Packed, Wanted<'a>> {
    let facts = arch.facts();
    if let Place::Module(site) = &place {
        if !site.address.is_exact() && screen::landing(finder, site)? != Landing::AfterCall {
            return Ok(Packed::DOUBTFUL);
        }
        let needs_registers = || {
            let (image, pc) = (site.main_image(), site.plain());
            thread::follows_clone(image, pc) || follows_trampoline(image, pc)
        };
        if facts.lr.is_some() && site.address.is_exact() && needs_registers() {
            return Ok(Packed::FULL);
        }
        if let Entry::Fde(found) = find::entry(site)?
            && (!site.address.is_exact()
                || doubt::find(&mut finder.decoder, site, &found).is_none())
        {
            let address = site.lookup();
            let packed =
                finder
                    .decoder
                    .outlines(&found, |range, outline| match address < range.end {
                        true => ControlFlow::Break(Packed::new(facts, outline, Method::Cfi)),
                        false => ControlFlow::Continue(()),
                    });
            return Ok(packed.unwrap_or(Packed::FULL));
        }
        if site.address.is_exact() && thread::follows_clone(site.main_image(), site.plain()) {
            return Ok(Packed::FULL);
        }
    }
    // Code with no file may be a signal trampoline, which only the stack can tell.
    if matches!(place, Place::Generated) && facts.signal_frame.is_some() {
        return Ok(Packed::FULL);
    }
    for strategy in Strategy::ORDER {
        match finder.find(arch, place, strategy)? {
            Finding::Nothing => {}
            Finding::End(end) => return Ok(Packed::ending(*end)),
            Finding::Rule(rule) if !rule.signal => {
                let outline = Outline {
                    cfa: rule.cfa,
                    return_address: rule.return_address,
                    fp: rule.registers[usize::from(facts.fp)],
                    sp: rule.registers[usize::from(facts.sp)],
                };
                return Ok(Packed::new(facts, outline, strategy.method(rule)));
            }
            Finding::Rule(_) | Finding::Damaged => break,
        }
    }
    Ok(Packed::FULL)
}

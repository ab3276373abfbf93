//! The first visit to an address: from the module's tables or code to a packed rule.

use super::packed::Packed;
use super::rows::Rows;
use crate::arch::{follows_trampoline, thread};
use crate::cfi::Found;
use crate::rule::Outline;

use crate::walk::find::{self, Entry, Finder, Finding, Strategy};
use crate::walk::screen::{self, Landing};
use crate::walk::site::{Place, Site, Wanted};
use crate::walk::{doubt, doubt_x86};
use crate::{Arch, Method};

/// Packs what the plain walk would try first at a place.
#[inline]
pub(super) fn resolve<'a>(
    finder: &mut Finder,
    rows: &mut Rows,
    arch: Arch,
    place: Place<'a>,
) -> Result<Packed, Wanted<'a>> {
    let Place::Module(site) = &place else {
        return by_strategies(finder, arch, place);
    };
    let (image, address) = (site.main_image(), site.plain());
    // The call is read after the tables, so that the two wait for memory together.
    if !site.address.is_exact()
        && let Some(byte) = image.code_before(address).last()
    {
        crate::prefetch::line(byte);
    }
    let rule = rows
        .get(site.handle.id(), site.lookup())
        .filter(|_| !doubt_x86::is_in_epilogue(site))
        .or_else(|| by_fde(finder, rows, site));
    if !site.address.is_exact() {
        if screen::landing(finder, site)? != Landing::AfterCall {
            return Ok(Packed::DOUBTFUL);
        }
    } else if (rule.is_none() || arch.facts().lr.is_some())
        && (thread::follows_clone(image, address)
            || arch.facts().lr.is_some() && follows_trampoline(image, address))
    {
        // Only the registers tell what these are. On x86 they have no FDE.
        return Ok(Packed::FULL);
    }
    rule.map_or_else(|| by_strategies(finder, arch, place), Ok)
}

/// Decodes three columns of the site's FDE, if that is all that the plain walk would go by.
#[inline]
fn by_fde(finder: &mut Finder, rows: &mut Rows, site: &Site<'_>) -> Option<Packed> {
    match &find::fde(site.main_image(), site.lookup()) {
        Some(found) if find::is_ordinary(site, found) => decode(finder, rows, site, found),
        Some(_) => None,
        None => match &find::entry(site) {
            Ok(Entry::Fde(found)) => decode(finder, rows, site, found),
            _ => None,
        },
    }
}

#[inline(never)]
fn decode(
    finder: &mut Finder,
    rows: &mut Rows,
    site: &Site<'_>,
    found: &Found<'_>,
) -> Option<Packed> {
    let has_link = site.main.arch().facts().lr.is_some();
    if has_link
        && site.address.is_exact()
        && doubt::find(&mut finder.decoder, site, found).is_some()
    {
        return None;
    }
    let (image, address) = (site.main_image(), site.lookup());
    let (row, outline) = finder.decoder.outline(found, address)?;
    if doubt_x86::is_stale(site, found, &row, outline.cfa) {
        return None;
    }
    let rule = Packed::new(image.arch().facts(), outline, Method::Cfi);
    // Doubts, roles and other tables could each give a neighbour another answer.
    if image.arch() == Arch::X86_64 && image.functions().is_empty() && image.is_first(found.table) {
        let addresses = row.start.max(found.sole.start)..row.end.min(found.sole.end);
        rows.insert(site.handle.id(), address, addresses, rule);
    }
    Some(rule)
}

#[cold]
fn by_strategies<'a>(
    finder: &mut Finder,
    arch: Arch,
    place: Place<'a>,
) -> Result<Packed, Wanted<'a>> {
    let facts = arch.facts();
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

//! Whether a value that a rule produced can be a return address.

use super::{Evidence, Lookup, Outcome};
use crate::module::{Place, Site, Wanted};
use crate::quirks;
use crate::rule::{CodeAddress, End, EnteredBy, ShortRule};

/// What lies at an address that a function would return to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReturnSite {
    /// The rest of a function that made a call. Or the inside of a root, whose frame was made by hand:
    /// Go points a new goroutine at the second byte of `goexit`.
    AfterCall,
    /// The first instruction of a trampoline. The kernel or a fiber library put the address on the stack.
    Trampoline,
    /// No function can return there, so the rule that led to it was false.
    Impossible,
}

impl Lookup {
    /// Validates a return address in a module.
    #[inline]
    pub fn return_site<'a>(&mut self, site: &Site<'a>) -> Result<ReturnSite, Wanted<'a>> {
        match site.main.image().follows_call(site.address.address()) {
            true => Ok(ReturnSite::AfterCall),
            false => self.return_site_without_call(site),
        }
    }

    /// The same for an address that no call precedes.
    #[cold]
    pub fn return_site_without_call<'a>(
        &mut self,
        site: &Site<'a>,
    ) -> Result<ReturnSite, Wanted<'a>> {
        // As in a binary that is missing, there is no code to judge by.
        if site.has_changed() {
            return Ok(ReturnSite::AfterCall);
        }
        let (image, pc) = (site.main.image(), CodeAddress::Exact(site.stripped()));
        let rule = image
            .row::<ShortRule>(&mut self.scratch, pc)
            .and_then(|row| row.rule.ok());
        if rule.is_some_and(|rule| rule.entered_by == EnteredBy::Signal)
            || quirks::signal_trampoline(image, site.address).is_some()
        {
            return Ok(ReturnSite::Trampoline);
        }
        if quirks::follows_wine_system_call(image, site.stripped()) {
            return Ok(ReturnSite::AfterCall);
        }
        // Zeros are no evidence. Where no function is known to lie, they are more likely data than blanked code.
        let address = site.instruction();
        if image.is_blank(address, 6) {
            let known = if image.table_entry(address).is_some() {
                image
            } else {
                site.whole_image()?
            };
            if known.table_entry(address).is_some()
                || known.function(address).is_some()
                || image.is_blank(address, 256)
            {
                return Ok(ReturnSite::AfterCall);
            }
        }
        // Nothing returns into a program's entry but from its calls. Its address does lie on the stack, in the
        // auxiliary vector, where a false rule could find it and pass it off as the root.
        let entry = image
            .entry_point()
            .map(|entry| entry & !image.arch().facts().state_bits);
        let is_entry = |at: CodeAddress| {
            let at = image.instruction(at);
            entry == Some(image.table_entry(at).map_or(at, |function| function.start))
        };
        for (address, kind) in [
            (site.address, ReturnSite::AfterCall),
            (pc, ReturnSite::Trampoline),
        ] {
            let place = Place::Module(Site { address, ..*site });
            let answer = self.at::<ShortRule>(image.arch(), place, Evidence::Tables)?;
            if let (Outcome::End(End::Root), Evidence::Tables) = (answer.outcome, answer.evidence)
                && !is_entry(address)
            {
                return Ok(kind);
            }
        }
        // HotSpot's interpreter pushes its return addresses and jumps, and a JIT compiler patches calls.
        Ok(match image.is_generated() {
            true => ReturnSite::AfterCall,
            false => ReturnSite::Impossible,
        })
    }
}

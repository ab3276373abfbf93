//! Whether a value that a rule produced can be a return address.

use super::find::{Finder, Finding, Strategy, fde};
use super::site::{Place, Site, Wanted};
use crate::{CodeAddress, End};

/// What returning to an address would mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Landing {
    /// The call before it, or a root that stands in for one, goes on.
    AfterCall,
    /// A trampoline starts: the kernel or a fiber library planted the address, and no call did.
    Trampoline,
    Impossible,
}

/// Judges a return address in a module.
pub(crate) fn landing<'a>(finder: &mut Finder, site: &Site<'a>) -> Result<Landing, Wanted<'a>> {
    if follows_call(site) {
        return Ok(Landing::AfterCall);
    }
    let (image, arch) = (site.main_image(), site.main.arch());
    if (arch.facts().signal_trampoline)(image, site.address).is_some()
        || fde(image, site.plain()).is_some_and(|found| found.cie.signal)
    {
        return Ok(Landing::Trampoline);
    }
    let start = Site {
        address: CodeAddress::Exact(site.plain()),
        ..*site
    };
    for (site, landing) in [(*site, Landing::AfterCall), (start, Landing::Trampoline)] {
        if let Finding::End(End::Root) = finder.find(arch, Place::Module(site), Strategy::Tables)? {
            return Ok(landing);
        }
    }
    Ok(Landing::Impossible)
}

#[inline]
pub(crate) fn follows_call(site: &Site<'_>) -> bool {
    (site.main.arch().facts().follows_call)(site.main_image(), site.address.address())
}

/// Remembers which calls cannot have entered generated code.
///
/// Generated code that keeps no frame pointer leaves its caller's in place, and that leads to a true
/// return address of a frame further up. Such an address mostly gives itself away by its call.
pub(crate) struct ClosedCalls([(u64, u64, bool); Self::KEPT]);

impl ClosedCalls {
    const KEPT: usize = 128;

    pub fn new() -> Self {
        Self([(0, 0, false); Self::KEPT])
    }

    pub fn contains(&mut self, site: &Site<'_>) -> bool {
        let (id, address) = (site.handle.id(), site.address.address());
        let kept = &mut self.0[crate::slots::index::<{ Self::KEPT }>(address ^ id << 40)];
        #[cfg(feature = "code-analysis")]
        if (kept.0, kept.1) != (id, address) {
            *kept = (
                id,
                address,
                crate::code::call_stays_in_module(site.main_image(), address),
            );
        }
        kept.2
    }
}

//! The strategies: what the tables, the code and the frame pointer each say of a place.
//!
//! An answer depends only on the module and the address, so it is cached, and the fast path packs it.

use alloc::boxed::Box;
use core::ops::Range;

use super::doubt::{self, Doubt};
use super::site::{Place, Site, Wanted};
use crate::cfi::{Decoder, Found, Table};
use crate::module::Image;
use crate::rule::{Cfa, Recover, Rule};
use crate::{Arch, CodeAddress, End, Method, Options, Role};

/// A source of rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Strategy {
    Tables,
    Code,
    FramePointer,
}

impl Strategy {
    /// The order in which they are tried.
    pub const ORDER: [Self; 3] = [Self::Tables, Self::Code, Self::FramePointer];

    /// The label of a frame that this strategy's `rule` leads to.
    pub fn method(self, rule: &Rule) -> Method {
        match self {
            _ if rule.signal => Method::Signal,
            Self::Tables => Method::Cfi,
            Self::Code => Method::Code,
            Self::FramePointer => Method::FramePointer,
        }
    }
}

/// What a strategy says.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a walk may not allocate")]
pub(crate) enum Finding {
    Rule(Rule),
    /// The walk ends here, for certain.
    End(End),
    Damaged,
    Nothing,
}

#[cfg(feature = "code-analysis")]
impl crate::code::Analysis {
    fn finding(self) -> Option<Finding> {
        match self {
            Self::Rule(rule) => Some(Finding::Rule(rule)),
            Self::Root => Some(Finding::End(End::Root)),
            Self::Unknown => None,
        }
    }
}

/// What the tables hold for a site, before any decoding.
pub(crate) enum Entry<'a> {
    Fde(Found<'a>),
    /// A hole in the main part's tables. The debug part has not been consulted.
    Hole,
    Other(Finding),
}

/// How many findings are kept, with a rule for every register.
const KEPT: usize = 512;

#[derive(Clone)]
struct Kept {
    key: Option<(u64, CodeAddress, Strategy)>,
    finding: Finding,
}

/// Runs the strategies, and keeps their latest answers.
pub(crate) struct Finder {
    pub decoder: Decoder,
    pub closed_calls: super::screen::ClosedCalls,
    #[cfg(feature = "code-analysis")]
    scratch: Option<crate::code::Scratch>,
    frame_pointers: bool,
    kept: Box<[Kept; KEPT]>,
    generated: Finding,
}

impl Finder {
    pub fn new(options: &Options) -> Self {
        Self {
            decoder: Decoder::new(),
            closed_calls: super::screen::ClosedCalls::new(),
            #[cfg(feature = "code-analysis")]
            scratch: options.code_analysis.then(crate::code::Scratch::new),
            frame_pointers: options.frame_pointers,
            kept: crate::slots::filled(Kept {
                key: None,
                finding: Finding::Nothing,
            }),
            generated: Finding::Nothing,
        }
    }

    pub fn find<'a>(
        &mut self,
        arch: Arch,
        place: Place<'a>,
        strategy: Strategy,
    ) -> Result<&Finding, Wanted<'a>> {
        let site = match place {
            Place::Module(site) => site,
            Place::Generated if strategy == Strategy::FramePointer => {
                self.generated = self.by_frame_pointer(arch);
                return Ok(&self.generated);
            }
            Place::Generated => return Ok(&Finding::Nothing),
        };
        let key = Some((site.handle.id(), site.address, strategy));
        let mixed = site.address.address() ^ site.handle.id() << 40 ^ (strategy as u64) << 36;
        let index = crate::slots::index::<KEPT>(mixed);
        if self.kept[index].key != key {
            let finding = match strategy {
                Strategy::Tables => self.by_tables(&site)?,
                Strategy::Code => self.by_code(&site)?,
                Strategy::FramePointer if site.whole_image()?.is_generated() => {
                    self.by_frame_pointer(arch)
                }
                Strategy::FramePointer => Finding::Nothing,
            };
            self.kept[index] = Kept { key, finding };
        }
        Ok(&self.kept[index].finding)
    }

    fn by_tables<'a>(&mut self, site: &Site<'a>) -> Result<Finding, Wanted<'a>> {
        let entry = match entry(site)? {
            Entry::Hole if self.at_a_glance(site).is_some() => Entry::Hole,
            Entry::Hole => whole_entry(site)?,
            entry => entry,
        };
        Ok(match entry {
            Entry::Hole => Finding::Nothing,
            Entry::Other(finding) => finding,
            Entry::Fde(found) => match self.decoder.rule(&found, site.lookup()) {
                Some(rule) if rule.return_address == Recover::Undefined => Finding::End(End::Root),
                Some(rule) => match doubt::find(&mut self.decoder, site, &found) {
                    None => Finding::Rule(rule),
                    Some(Doubt::Resolver) => Finding::Rule(doubt::mend_resolver(&rule)),
                    Some(Doubt::Millicode) => Finding::Nothing,
                    Some(Doubt::Stale) => {
                        match self.find(site.main.arch(), Place::Module(*site), Strategy::Code)? {
                            Finding::Rule(code) if doubt::overrules(code, &rule) => {
                                Finding::Nothing
                            }
                            Finding::Nothing if doubt::has_lost_link(site, &found, &rule) => {
                                Finding::Damaged
                            }
                            _ => Finding::Rule(rule),
                        }
                    }
                },
                None => Finding::Damaged,
            },
        })
    }

    fn by_code<'a>(&mut self, site: &Site<'a>) -> Result<Finding, Wanted<'a>> {
        if let Ok(Entry::Hole) = entry(site)
            && let Some(finding) = self.at_a_glance(site)
        {
            return Ok(finding);
        }
        #[cfg(feature = "code-analysis")]
        if let Some(scratch) = &mut self.scratch {
            // On x86-64 an FDE tells as much of a function as its symbol would.
            let main = site.main_image();
            let is_bounded = main.arch() == Arch::X86_64 && fde(main, site.lookup()).is_some();
            let image = if is_bounded {
                main
            } else {
                site.whole_image()?
            };
            let analysis = crate::code::analyze(scratch, image, site.address);
            return Ok(analysis.finding().unwrap_or(Finding::Nothing));
        }
        Ok(Finding::Nothing)
    }

    /// What the code says without symbols. One sample in `frame_dummy` then does not cost a large
    /// binary's whole symbol table.
    #[cfg(feature = "code-analysis")]
    fn at_a_glance(&mut self, site: &Site<'_>) -> Option<Finding> {
        crate::code::glance(self.scratch.as_mut()?, site.main_image(), site.address).finding()
    }

    #[cfg(not(feature = "code-analysis"))]
    fn at_a_glance(&mut self, _: &Site<'_>) -> Option<Finding> {
        None
    }

    fn by_frame_pointer(&self, arch: Arch) -> Finding {
        let facts = arch.facts();
        let Some(record) = facts.frame_record.filter(|_| self.frame_pointers) else {
            return Finding::Nothing;
        };
        let cfa = Cfa::Register {
            register: record.register,
            offset: record.cfa,
        };
        let mut rule = Rule::new(cfa, Recover::AtCfa(record.return_address));
        // Nothing says where the other registers were saved.
        rule.registers.fill(Recover::Undefined);
        rule.registers[usize::from(facts.sp)] = Recover::Same;
        rule.registers[usize::from(record.register)] = Recover::AtCfa(record.fp);
        Finding::Rule(rule)
    }
}

/// Searches the tables. The debug part is asked for only where the main part has no FDE.
#[inline(never)]
pub(crate) fn entry<'a>(site: &Site<'a>) -> Result<Entry<'a>, Wanted<'a>> {
    let image = site.main_image();
    let found = fde(image, site.lookup());
    // Kernels give their trampolines no CFI, or CFI that leaves out the saved registers.
    if found.as_ref().is_none_or(|found| found.cie.signal)
        && let Some(rule) = (image.arch().facts().signal_trampoline)(image, site.address)
    {
        return Ok(Entry::Other(Finding::Rule(rule)));
    }
    match found {
        Some(_) => Ok(judged(site, image, found)),
        None if image.is_in_hole(site.lookup()) => Ok(Entry::Hole),
        None => whole_entry(site),
    }
}

/// Searches the tables of both parts.
fn whole_entry<'a>(site: &Site<'a>) -> Result<Entry<'a>, Wanted<'a>> {
    let image = site.whole_image()?;
    Ok(judged(site, image, fde(image, site.lookup())))
}

/// Weighs an FDE, or the lack of one, against what else is known of the function.
fn judged<'a>(site: &Site<'a>, image: Image<'a>, found: Option<Found<'a>>) -> Entry<'a> {
    Entry::Other(match (special(site, image, found.as_ref()), found) {
        (Some(Special::End(end)), _) => Finding::End(end),
        (Some(Special::Frameless), _) => Finding::Rule(doubt::frameless()),
        (None, Some(found)) => return Entry::Fde(found),
        // `.ARM.exidx` describes a function's body, so it holds only at calls.
        (None, None) if site.address.is_exact() => Finding::Nothing,
        (None, None) => {
            crate::exidx::rule(image, site.lookup()).map_or(Finding::Nothing, Finding::Rule)
        }
    })
}

/// What overrides the tables.
enum Special {
    End(End),
    Frameless,
}

#[inline(always)]
fn special(site: &Site<'_>, image: Image<'_>, found: Option<&Found<'_>>) -> Option<Special> {
    let is_root = match (
        image.function(site.lookup()).map(|function| function.role),
        found,
    ) {
        (Some(Role::Root), _) => true,
        (Some(Role::StackSwitch), _) => return Some(Special::End(End::StackSwitch)),
        (_, Some(found)) if doubt::wraps_main(site, found) => return Some(Special::Frameless),
        (_, Some(found)) => starts_at_entry(image, found) || ends_fiber(image, &found.fde.range),
        (_, None) => site.address.is_exact() && ends_fiber(image, &(site.plain()..site.plain())),
    };
    is_root.then_some(Special::End(End::Root))
}

/// Whether [`entry`] would give this FDE of the main part, which covers the site.
#[inline(always)]
pub(crate) fn is_ordinary(site: &Site<'_>, found: &Found<'_>) -> bool {
    !found.cie.signal && special(site, site.main_image(), Some(found)).is_none()
}

/// The table that a site's rule, and so its expressions, came from.
pub(crate) fn table<'a>(site: &Site<'a>) -> Option<&'a Table> {
    let found = fde(site.main_image(), site.lookup());
    Some(
        found
            .or_else(|| fde(site.whole_image().ok()?, site.lookup()))?
            .table,
    )
}

#[inline]
pub(crate) fn fde(image: Image<'_>, address: u64) -> Option<Found<'_>> {
    image.tables().find_map(|table| table.find(address))
}

#[inline]
fn starts_at_entry(image: Image<'_>, found: &Found<'_>) -> bool {
    let address_bits = !image.arch().facts().state_bits;
    image
        .entry_point()
        .is_some_and(|entry| entry & address_bits == found.fde.range.start)
}

/// Whether this is the code that `makecontext` has a fiber return to. On x86 its CFI does not say
/// so, but it begins as no function can: by taking sp from the register in which that left it.
#[inline]
fn ends_fiber(image: Image<'_>, range: &Range<u64>) -> bool {
    const MAX_SIZE: u64 = 96;
    let first: &[u8] = match image.arch() {
        _ if range.end - range.start > MAX_SIZE => return false,
        Arch::X86_64 => &[0x48, 0x89, 0xdc], // mov %rbx, %rsp
        Arch::X86 => &[0x8d, 0x24, 0x9c],    // lea (%esp,%ebx,4), %esp
        _ => return false,
    };
    match image.code(range.start) {
        [0xf3, 0x0f, 0x1e, _, code @ ..] | code => code.starts_with(first),
    }
}

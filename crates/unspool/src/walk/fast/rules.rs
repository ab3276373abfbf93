//! The packed rule at a runtime address: from a cache, or else from the lookup.

use core::ops::Range;

use super::cache::{Cache, Rows, key_after_jumps, key_of_saved};
use super::windows::{Window, Windows};
use crate::lookup::{Answer, CrossCheck, Evidence, Fit, Outcome, ReturnSite};
use crate::module::{Place, Site};
use crate::rule::{FunctionTag, Packed, Rule, Saved, ShortRule};
use crate::walk::memo::Memo;
use crate::{AddressSpace, Arch, CodeAddress, Part};

/// The granularity of the cache of return addresses, in bytes of code. Two hot call sites are seldom closer.
pub(super) const CALL_STEP: usize = 16;

pub(super) struct Caches {
    /// The rule at a return address is not that at a sampled pc, and is needed far more often.
    pub calls: Cache<CALL_STEP>,
    leaves: Cache<2>,
    rows: Rows,
    pub windows: Windows,
    /// The rule in generated code without bytes, by architecture.
    pub generated: [Option<Packed>; Arch::ALL.len()],
}

impl Caches {
    /// Takes nine tenths of `bytes`.
    pub fn new(bytes: usize) -> Self {
        Self {
            calls: Cache::new(bytes / 2),
            leaves: Cache::new(bytes / 4),
            rows: Rows::new(bytes / 8),
            windows: Windows::new(bytes / 64),
            generated: [None; Arch::ALL.len()],
        }
    }

    /// What is cached under a `key` for this kind of address.
    #[inline(always)]
    fn get(&self, address: CodeAddress, key: u64) -> Option<Packed> {
        match address {
            CodeAddress::Exact(_) => self.leaves.table().get(key),
            CodeAddress::Return(_) => self.calls.table().get(key),
        }
    }

    #[inline(always)]
    fn insert(&mut self, address: CodeAddress, key: u64, rule: Packed) {
        match address {
            CodeAddress::Exact(_) => self.leaves.insert(key, rule),
            CodeAddress::Return(_) => self.calls.insert(key, rule),
        }
    }
}

/// All that is needed to look up rules during one walk.
pub(super) struct Rules<'a> {
    pub caches: &'a mut Caches,
    pub memo: &'a mut Memo,
    pub space: &'a AddressSpace,
    pub arch: Arch,
}

impl<'a> Rules<'a> {
    /// The rule at the return address that the `callee`'s rule has given. It is [`UNCHECKED`](Packed::UNCHECKED) unless
    /// the call there can have led to the callee.
    #[inline(always)]
    pub fn of_caller(&mut self, address: u64, callee: Packed) -> Packed {
        match self.at(CodeAddress::Return(address), Some(callee.function())) {
            rule if rule.admits(callee) => rule,
            rule => self
                .after_jumps(address, rule, callee.function())
                .unwrap_or(Packed::UNCHECKED),
        }
    }

    #[cold]
    #[inline(never)]
    fn after_jumps(&mut self, address: u64, rule: Packed, callee: FunctionTag) -> Option<Packed> {
        let key = self.window(address)?.key(address);
        let cached = self.caches.calls.table().after_jumps(key, callee);
        cached.or_else(|| {
            let site = self.site(CodeAddress::Return(address))?;
            let rule = self.memo.admitting(&site, rule, callee);
            let key = match rule.called() {
                FunctionTag::OPEN => key,
                called if called == callee => key_after_jumps(key, callee),
                _ => return None,
            };
            self.caches.calls.insert(key, rule);
            Some(rule)
        })
    }

    /// A new return address is cached as leading to its first `callee`, which is likely to be the usual one.
    #[inline(always)]
    pub fn at(&mut self, address: CodeAddress, callee: Option<FunctionTag>) -> Packed {
        let window = match self.window(address.address()) {
            Some(window) if window.is_generated() => return self.in_generated_code(),
            Some(window) => window,
            None => return self.first_visit(address, None, callee),
        };
        let key = window.key(address.address());
        (self.caches.get(address, key))
            .unwrap_or_else(|| self.first_visit(address, Some(key), callee))
    }

    /// Where the rule at an address has the caller's other registers.
    #[inline(always)]
    pub fn saved_at(&mut self, address: CodeAddress) -> Saved {
        let key = match self.window(address.address()) {
            // Generated code without bytes has one rule, so it needs one key.
            Some(window) if window.is_generated() => self.arch as u64,
            Some(window) => window.key(address.address()),
            None => return Saved::FULL,
        };
        let cached = self.caches.get(address, key_of_saved(key));
        let found = cached.or_else(|| self.look_up_saved(address, key));
        found.map_or(Saved::FULL, |word| Saved::from_bits(word.bits()))
    }

    #[cold]
    #[inline(never)]
    fn look_up_saved(&mut self, address: CodeAddress, key: u64) -> Option<Packed> {
        let place = Place::of(self.space, self.arch, address).ok()?;
        let running = place.site().map(|_| self.running(address, key));
        let cached = running.and_then(|key| self.caches.rows.get(key_of_saved(key)));
        let word = cached.or_else(|| {
            let lookup = &mut self.memo.lookup;
            let answer = &lookup.at::<Rule>(self.arch, place, Evidence::FIRST);
            let answer = answer.as_ref().ok()?;
            let saved = match &answer.outcome {
                Outcome::Rule(rule) => Saved::new(self.arch, rule),
                _ => Saved::FULL,
            };
            let word = Packed::from_bits(saved.bits());
            if let Some(key) = running
                && let Some(keys) = keys_of(&answer.range, place, key)
            {
                let keys = key_of_saved(keys.start)..key_of_saved(keys.end);
                self.caches.rows.insert(key_of_saved(key), keys, word);
            }
            Some(word)
        })?;
        self.caches.insert(address, key_of_saved(key), word);
        Some(word)
    }

    /// The key of a byte in the instruction that is running at an address with this `key`.
    #[inline(always)]
    fn running(&self, address: CodeAddress, key: u64) -> u64 {
        let state_bits = self.arch.facts().state_bits;
        address.at(key).without(state_bits).lookup_address()
    }

    #[inline(always)]
    fn window(&mut self, address: u64) -> Option<Window> {
        self.caches.windows.find(self.space, self.arch, address)
    }

    #[inline(always)]
    fn in_generated_code(&mut self) -> Packed {
        self.caches.generated[self.arch as usize].unwrap_or_else(|| self.first_in_generated_code())
    }

    #[cold]
    fn first_in_generated_code(&mut self) -> Packed {
        let rule = self.look_up(Place::Generated, None).unwrap_or(Packed::FULL);
        *self.caches.generated[self.arch as usize].insert(rule)
    }

    /// Whether the `rule` at a pc passes a cross-check. The cache then remembers that it has.
    #[cold]
    #[inline(never)]
    pub fn passes(&mut self, pc: u64, rule: Packed, check: CrossCheck) -> bool {
        self.memo.counters.cross_checks += 1;
        let key = self.window(pc).map(|window| window.key(pc));
        let (before, after) = key.map_or((0, 0), |key| self.caches.rows.around(key));
        let passed = rule.with_pending(rule.pending() & !(check as u8));
        let site = self.site(CodeAddress::Exact(pc)).filter(|site| {
            let row = site.stripped().wrapping_sub(before)..site.stripped().wrapping_add(after);
            self.memo
                .lookup
                .cross_check(site, rule.cfa(0) as i32, row, check)
                == Fit::Good
        });
        if let Some(key) = key {
            let kept = site.map_or(Packed::FULL, |_| passed);
            self.caches.leaves.insert(key, kept);
        }
        site.and_then(|site| site.handle?.learnt(self.memo.learner, site.address))
            .inspect(|slot| slot.set(passed));
        site.is_some()
    }

    #[inline(always)]
    fn site(&self, address: CodeAddress) -> Option<Site<'a>> {
        Place::of(self.space, self.arch, address).ok()?.site()
    }

    #[cold]
    #[inline(never)]
    fn first_visit(
        &mut self,
        address: CodeAddress,
        key: Option<u64>,
        callee: Option<FunctionTag>,
    ) -> Packed {
        let counters = &mut self.memo.counters;
        match address {
            CodeAddress::Exact(_) => counters.leaf_misses += 1,
            CodeAddress::Return(_) => counters.call_misses += 1,
        }
        let running = key.map(|key| self.running(address, key));
        let row = running.and_then(|key| self.caches.rows.get(key));
        // At a sampled pc the row is the whole answer. A return address also needs its call checked.
        let rule = row.filter(|_| address.is_exact()).or_else(|| {
            let site = self.site(address)?;
            let slot = site.handle?.learnt(self.memo.learner, site.address);
            slot.as_ref().and_then(|slot| slot.get()).or_else(|| {
                let rule = self.at_site(site, running, row, callee)?;
                slot.inspect(|slot| slot.set(rule));
                Some(rule)
            })
        });
        if let Some((rule, key)) = rule.zip(key) {
            self.caches.insert(address, key, rule);
        }
        rule.unwrap_or(Packed::UNCHECKED)
    }

    /// `None` if there is no answer that can be kept, as when a part of the binary is not loaded.
    #[inline(always)]
    fn at_site(
        &mut self,
        site: Site<'a>,
        running: Option<u64>,
        row: Option<Packed>,
        callee: Option<FunctionTag>,
    ) -> Option<Packed> {
        // Prefetch the call instruction, so that its cache miss overlaps those in the tables.
        if let Some(byte) = site.main.image().code_before(site.stripped()).last() {
            crate::support::prefetch::line(byte);
        }
        let rule = match row {
            Some(rule) => rule,
            None => match self.memo.lookup.ordinary(&site) {
                Some(answer) => self.pack(answer, Place::Module(site), running),
                None => self.look_up(Place::Module(site), running)?,
            },
        };
        if site.address.is_exact() {
            return Some(rule);
        }
        let rule = match self.memo.lookup.return_site(&site).ok()? {
            ReturnSite::AfterCall => rule.with_called(self.memo.lookup.called_at(&site)),
            _ => return Some(Packed::UNCHECKED),
        };
        Some(callee.map_or(rule, |callee| self.memo.admitting(&site, rule, callee)))
    }

    #[inline(never)]
    fn look_up(&mut self, place: Place<'a>, key: Option<u64>) -> Option<Packed> {
        let answer = self
            .memo
            .lookup
            .at::<ShortRule>(self.arch, place, Evidence::FIRST)
            .ok()?;
        Some(self.pack(answer, place, key))
    }

    /// Packs the lookup's first answer, and keeps it for its range. `key` is that of the running instruction.
    #[inline(always)]
    fn pack(&mut self, answer: Answer<ShortRule>, place: Place<'a>, key: Option<u64>) -> Packed {
        self.memo.counters.lookups += 1;
        self.memo.counters.code_lookups += u64::from(answer.evidence == Evidence::Code);
        let rule = match answer.outcome {
            Outcome::Rule(rule) => Packed::new(
                self.arch.facts(),
                rule,
                answer.evidence.method(rule.entered_by),
            ),
            Outcome::End(end) => Packed::ending(end),
            Outcome::Ask(_) => Packed::FULL,
        };
        let rule = answer.mark(rule, place);
        if let Some(key) = key
            && let Some(keys) = keys_of(&answer.range, place, key)
        {
            self.caches.rows.insert(key, keys, rule);
        }
        rule
    }
}

/// The keys of a `range` of module addresses around a place, whose running instruction has this `key`.
#[inline(always)]
fn keys_of(range: &Range<u64>, place: Place<'_>, key: u64) -> Option<Range<u64>> {
    let site = place.site()?;
    let (address, offset) = (site.instruction(), Window::file_offset(key));
    range.contains(&address).then_some(())?;
    // Keys go by file offsets, which follow module addresses only within a segment.
    let segment = site.handle?.get(Part::Main)??.segment_around(offset);
    let before = (address - range.start).min(offset - segment.start);
    let after = (range.end - address)
        .min(segment.end - offset)
        .min(Window::keys_after(key));
    Some(key - before..key + after)
}

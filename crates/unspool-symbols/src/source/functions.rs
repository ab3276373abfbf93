//! A unit's functions, and the calls that were inlined into them.
//!
//! One pass over the unit notes where their DIEs lie. A function's calls are read when an address first falls in it,
//! and a name when it is first asked for.

use std::cell::OnceCell;
use std::sync::Arc;

use gimli::{AttributeValue, Range, UnitOffset, constants as dw};
use smallvec::SmallVec;

use super::lines::{Location, narrow};
use super::ranges::{MAX_RIVALS, Ranges};
use super::units::{Die, UnitRef};

/// Functions at one address, with the inlined ones. Iterator chains in Rust reach about a hundred.
const MAX_FUNCTIONS: usize = 512;

/// A function, or an inlined call of one.
pub(super) struct Scope {
    pub die: UnitOffset,
    pub name: OnceCell<Option<Arc<str>>>,
    /// Where an inlined call was made.
    pub call: Location,
}

/// Outermost first.
pub(super) type Scopes<'a> = SmallVec<[&'a Scope; 8]>;

struct Function {
    scope: Scope,
    /// Each `DW_TAG_inlined_subroutine` in it, with the number of those that enclose it.
    sites: Vec<(UnitOffset, u32)>,
    inlined: OnceCell<Option<Inlined>>,
}

struct Inlined {
    /// A call's depth, and its index in `scopes`.
    ranges: Ranges<(u32, u32)>,
    scopes: Vec<Scope>,
}

pub(super) struct Functions {
    /// An index in `all`.
    ranges: Ranges<usize>,
    all: Vec<Function>,
    has_code_at_zero: bool,
}

impl Functions {
    /// The functions that end before any damage are kept.
    pub fn new(unit: UnitRef<'_, '_>, has_code_at_zero: bool) -> Self {
        let (mut all, mut open) = (Vec::new(), Vec::new());
        if scan(unit, &mut all, &mut open).is_err() {
            all.truncate(open.iter().find_map(|it| it.function).unwrap_or(all.len()));
        }
        let mut die = Die::null();
        let ranges = all.iter().enumerate().flat_map(|(index, function)| {
            let ranges = read(unit, function.scope.die, &mut die)
                .into_iter()
                .flatten();
            ranges.map(move |range| (range, index))
        });
        Self {
            ranges: Ranges::new(ranges, has_code_at_zero),
            all,
            has_code_at_zero,
        }
    }

    /// The range and the index of the real function that holds an address. Of several, it is that of the lowest `rank`.
    pub fn holding(
        &self,
        address: u64,
        is_real: impl Fn(Range) -> bool,
        rank: impl Fn(UnitOffset) -> u64,
    ) -> Option<(Range, usize)> {
        let rivals = self.ranges.holding(address).take(MAX_RIVALS);
        let mut rivals = rivals.filter(|it| is_real(it.0)).peekable();
        let first = rivals.next()?;
        if rivals.peek().is_none() {
            return Some(first);
        }
        let rivals = [first].into_iter().chain(rivals);
        rivals.min_by_key(|&(_, index)| rank(self.all[index].scope.die))
    }

    /// A function, and then the calls that were inlined at an address in it. `None` if those are damaged.
    pub fn scopes(&self, unit: UnitRef<'_, '_>, index: usize, address: u64) -> Option<Scopes<'_>> {
        let function = &self.all[index];
        let mut scopes = Scopes::from_elem(&function.scope, 1);
        if function.sites.is_empty() {
            return Some(scopes);
        }
        let read = || Inlined::new(unit, &function.sites, self.has_code_at_zero);
        let inlined = function.inlined.get_or_init(read).as_ref()?;
        let calls = inlined.ranges.holding(address).map(|(_, call)| call);
        let mut calls: SmallVec<[_; 16]> = calls.collect();
        calls.sort_unstable();
        calls.dedup_by_key(|&mut (depth, _)| depth);
        // GCC sometimes gives a call addresses that the enclosing call does not have. The chain ends above it.
        let chain =
            (calls.iter().zip(0..)).take_while(|&(&(depth, _), expected)| depth == expected);
        scopes.extend(chain.map(|(&(_, index), _)| &inlined.scopes[index as usize]));
        scopes.drain(1..1 + scopes.len().saturating_sub(MAX_FUNCTIONS));
        Some(scopes)
    }
}

impl Inlined {
    fn new(
        unit: UnitRef<'_, '_>,
        sites: &[(UnitOffset, u32)],
        has_code_at_zero: bool,
    ) -> Option<Self> {
        let (mut die, mut scopes) = (Die::null(), Vec::with_capacity(sites.len()));
        let ranges = sites
            .iter()
            .zip(0..)
            .map_while(|(&(offset, depth), index)| {
                let ranges = read(unit, offset, &mut die)?;
                let file = match die.attr_value(dw::DW_AT_call_file) {
                    Some(AttributeValue::FileIndex(file)) => Some(narrow(file)),
                    _ => None,
                };
                let line = die
                    .attr(dw::DW_AT_call_line)
                    .and_then(|it| it.udata_value());
                let line = line.unwrap_or(0) as u32;
                scopes.push(Scope::new(offset, Location { file, line }));
                Some(ranges.map(move |range| (range, (depth, index))))
            });
        let ranges = Ranges::new(ranges.flatten(), has_code_at_zero);
        // With a call missing, its lines would be charged to the function that it was inlined into.
        (scopes.len() == sites.len()).then_some(Self { ranges, scopes })
    }
}

impl Scope {
    fn new(die: UnitOffset, call: Location) -> Self {
        let name = OnceCell::new();
        Self { die, name, call }
    }
}

/// A function or an inlined call whose children are being scanned.
struct Open {
    depth: isize,
    /// The index of the function, unless it has no code, as an abstract instance has not.
    function: Option<usize>,
    calls: u32,
}

/// Functions may lie at any depth: in namespaces, in classes and in other functions.
fn scan(unit: UnitRef<'_, '_>, all: &mut Vec<Function>, open: &mut Vec<Open>) -> gimli::Result<()> {
    let mut entries = unit.entries_raw(None)?;
    while !entries.is_empty() {
        let (offset, depth) = (entries.next_offset(), entries.next_depth());
        while open.pop_if(|it| it.depth >= depth).is_some() {}
        let Some(abbreviation) = entries.read_abbreviation()? else {
            continue;
        };
        let attributes = abbreviation.attributes();
        match (abbreviation.tag(), open.last()) {
            (dw::DW_TAG_subprogram, _) => {
                let has_code = (attributes.iter())
                    .any(|it| matches!(it.name(), dw::DW_AT_low_pc | dw::DW_AT_ranges));
                let function = has_code.then_some(all.len());
                all.extend(has_code.then(|| Function {
                    scope: Scope::new(offset, Location::default()),
                    sites: Vec::new(),
                    inlined: OnceCell::new(),
                }));
                open.push(Open {
                    depth,
                    function,
                    calls: 0,
                });
            }
            (
                dw::DW_TAG_inlined_subroutine,
                Some(&Open {
                    function: Some(index),
                    calls,
                    ..
                }),
            ) => {
                all[index].sites.push((offset, calls));
                open.push(Open {
                    depth,
                    function: Some(index),
                    calls: calls + 1,
                });
            }
            _ => {}
        }
        entries.skip_attributes(attributes)?;
    }
    Ok(())
}

/// Where the function at an offset is entered. Compilers list that range before those of its cold parts.
pub(super) fn entry(unit: UnitRef<'_, '_>, offset: UnitOffset) -> Option<u64> {
    Some(read(unit, offset, &mut Die::null())?.next()?.begin)
}

/// Reads the DIE at an offset into `die`, and gives its addresses.
fn read<'a>(
    unit: UnitRef<'_, 'a>,
    offset: UnitOffset,
    die: &mut Die<'a>,
) -> Option<impl Iterator<Item = Range> + use<'a>> {
    unit.entries_raw(Some(offset)).ok()?.read_entry(die).ok()?;
    Some(unit.die_ranges(die).ok()?.map_while(Result::ok))
}

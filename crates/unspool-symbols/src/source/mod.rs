//! Inlined calls and source lines, from DWARF. gimli decodes it, and this module indexes only what a lookup touches.

mod files;
mod functions;
mod lines;
mod ranges;
mod units;

use std::cell::OnceCell;
use std::collections::HashSet;
use std::sync::Arc;

use gimli::Range;
use unspool_elf::{Binary, Symbol};

use self::files::{Dwarf, Files};
use self::functions::{Functions, Scopes};
use self::lines::{Lines, Location};
use self::ranges::Ranges;
use self::units::{UnitRef, Units};
use crate::names::{Function, Lookup, Sources, Strings};

struct Index<'a> {
    units: Units<'a>,
    tables: Vec<OnceCell<Option<Box<UnitTables<'a>>>>>,
    /// The index of the unit at each address, by `.debug_aranges`.
    listed: Ranges<usize>,
    /// The same by the units' own attributes, which takes a pass over all of them. It is for the addresses that
    /// `.debug_aranges` lacks: clang writes that section only on request.
    declared: OnceCell<Ranges<usize>>,
    has_code_at_zero: bool,
    /// The names of the functions that the units define. `None` if some units cannot tell.
    defined: OnceCell<Option<HashSet<&'a [u8]>>>,
}

struct UnitTables<'a> {
    lines: Option<Lines>,
    /// With `-gsplit-dwarf` the functions are in another file, and the lines stay with the skeleton unit.
    split: Option<Units<'a>>,
    functions: Functions,
}

/// What one unit says of an address.
struct Found<'t, 'a> {
    skeleton: UnitRef<'t, 'a>,
    lines: Option<&'t Lines>,
    /// The unit that has the functions, and those beside it.
    unit: UnitRef<'t, 'a>,
    units: &'t Units<'a>,
    location: Location,
    /// Outermost first. It is empty if only the line table covers the address.
    scopes: Scopes<'t>,
    /// The start of the part of the function that holds the address.
    start: u64,
}

self_cell::self_cell! {
    struct Parsed {
        owner: Files,
        #[not_covariant]
        dependent: Index,
    }
}

/// The inlined calls and source lines of a binary. Each unit of its DWARF is parsed when an
/// address first falls in it, so threads cannot share a table.
///
/// DWARF that `dwz` or `-gsplit-dwarf` has put in other files is read from there.
pub struct SourceTable(Parsed);

impl SourceTable {
    /// Reads the DWARF in a binary's file, or else in its debug file.
    pub fn of_binary(binary: &Binary) -> Option<Self> {
        let contents = binary.contents()?;
        let debug_file = || Files::new(binary.debug_file()?.clone().into(), binary);
        let files = Files::new(contents.clone(), binary).or_else(debug_file)?;
        let has_code_at_zero = contents.module_address_of(0) != Some(0);
        Some(Self(Parsed::new(files, |files| {
            Index::new(files.dwarf(), has_code_at_zero)
        })))
    }
}

impl Sources for SourceTable {
    fn functions(
        &self,
        lookup: &Lookup<'_>,
        strings: &mut Strings,
        functions: &mut Vec<Function>,
    ) -> Option<Symbol<'_>> {
        self.0.with_dependent(|files, index| {
            let found = index.find(files, lookup)?;
            let function = |name, at: Location, strings: &mut Strings| Function {
                name,
                file: (at.file).and_then(|file| found.lines?.path(found.skeleton, file, strings)),
                line: Some(at.line).filter(|&line| line != 0),
            };
            let mut location = found.location;
            for scope in found
                .scopes
                .iter()
                .skip(1)
                .rev()
                .filter(|_| lookup.with_inlined)
            {
                let read = || Some(strings.name(cut(found.units.name(found.unit, scope.die)?)));
                let name = scope.name.get_or_init(read).clone();
                functions.push(function(name, location, strings));
                location = scope.call;
            }
            functions.push(function(None, location, strings));
            let owner = found.scopes.first().filter(|_| lookup.with_owner)?;
            let name = found.units.name(found.unit, owner.die)?;
            Some(Symbol::new(name, lookup.module_address - found.start))
        })
    }

    fn has_linked_changed(&self) -> bool {
        self.0.borrow_owner().has_linked_changed()
    }

    /// The first call reads every unit.
    fn may_define(&self, name: &[u8]) -> bool {
        self.0.with_dependent(|_, index| {
            let defined = index.defined.get_or_init(|| defined_names(&index.units));
            defined.as_ref().is_none_or(|names| names.contains(name))
        })
    }
}

impl<'a> Index<'a> {
    fn new(dwarf: Dwarf<'a>, has_code_at_zero: bool) -> Self {
        let units = Units::new(Arc::new(dwarf));
        let sets = units.dwarf.debug_aranges.headers().map_while(Result::ok);
        let sets = sets.filter_map(|set| Some((units.index_at(set.debug_info_offset().0)?, set)));
        let listed = sets
            .flat_map(|(index, set)| set.entries().flatten().map(move |it| (it.range(), index)));
        Self {
            tables: (0..units.len()).map(|_| OnceCell::new()).collect(),
            listed: Ranges::new(listed, has_code_at_zero),
            declared: OnceCell::new(),
            has_code_at_zero,
            defined: OnceCell::new(),
            units,
        }
    }

    /// Several units may claim an address, as for a C++ inline function. The first that describes it answers.
    fn find(&self, files: &'a Files, lookup: &Lookup<'_>) -> Option<Found<'_, 'a>> {
        let among = |units: &Ranges<usize>| {
            let mut units = units.holding(lookup.module_address);
            units.find_map(|(_, index)| self.find_in(files, index, lookup))
        };
        among(&self.listed).or_else(|| among(self.declared.get_or_init(|| self.declared())))
    }

    fn declared(&self) -> Ranges<usize> {
        let of_unit = |index| {
            let unit = self.units.parse(index)?;
            let unit = unit.unit_ref(&self.units.dwarf);
            let mut ranges = unit.unit_ranges().ok()?.map_while(Result::ok).peekable();
            // The unit that `perf inject --jit` writes has only its line table.
            let sequences = ranges.peek().is_none().then(|| lines::sequences(unit));
            let ranges = ranges.chain(sequences.into_iter().flatten());
            Some(ranges.map(move |range| (range, index)))
        };
        Ranges::new(
            (0..self.units.len()).filter_map(of_unit).flatten(),
            self.has_code_at_zero,
        )
    }

    /// `None` if the unit has neither a function nor a line at the address.
    fn find_in(
        &self,
        files: &'a Files,
        index: usize,
        lookup: &Lookup<'_>,
    ) -> Option<Found<'_, 'a>> {
        let skeleton = self.units.get(index)?;
        let read = || {
            let split = files
                .split_unit(skeleton)
                .and_then(|(dwarf, offset)| Units::of_split(dwarf, offset, &skeleton));
            let unit = split.as_ref().map_or(Some(skeleton), |it| it.get(0))?;
            Some(Box::new(UnitTables {
                lines: Lines::new(skeleton, self.has_code_at_zero),
                functions: Functions::new(unit, self.has_code_at_zero),
                split,
            }))
        };
        let UnitTables {
            lines,
            split,
            functions,
        } = &**self.tables[index].get_or_init(read).as_ref()?;
        let (units, unit) = match split {
            Some(split) => (split, split.get(0)?),
            None => (&self.units, skeleton),
        };
        let (lines, address) = (lines.as_ref(), lookup.module_address);
        let is_suspect = lines.is_some_and(|it| it.may_be_discarded(address));
        let is_real = |range| !is_suspect || fits_symbols(range, lookup);
        let location = lines.and_then(|it| it.at(address, is_real));
        if is_suspect && location.is_none() {
            return None;
        }
        // gold gives folded functions one address, and GCC orders their DIEs and their lines differently. The lines that
        // were found are those of the function that is defined nearest to them.
        let distance = |die| {
            let opening = lines?.opening(functions::entry(unit, die)?)?;
            Some(units.line(unit, die)?.abs_diff(opening.into()))
        };
        let rank = |die| distance(die).unwrap_or(u64::MAX);
        let (start, scopes) = match functions.holding(address, is_real, rank) {
            Some((range, index)) => (range.begin, functions.scopes(unit, index, address)?),
            None => (address, Scopes::new()),
        };
        (location.is_some() || !scopes.is_empty()).then(|| Found {
            skeleton,
            lines,
            unit,
            units,
            location: location.unwrap_or_default(),
            scopes,
            start,
        })
    }
}

/// Whether a range starts with a symbol and does not end inside one, as a function or a sequence of lines does unless it
/// was discarded. It is true if the address has no symbol to judge by.
fn fits_symbols(Range { begin, end }: Range, lookup: &Lookup<'_>) -> bool {
    let start = lookup.symbol_start;
    start(begin) == Some(begin) && start(end).is_none_or(|start| start == end)
        || start(lookup.module_address).is_none()
}

fn cut(text: &[u8]) -> &[u8] {
    &text[..text.len().min(Symbol::MAX_NAME)]
}

/// The functions at the top level of each unit that are more than declared.
fn defined_names<'a>(units: &Units<'a>) -> Option<HashSet<&'a [u8]>> {
    let mut names = HashSet::new();
    for index in 0..units.len() {
        let unit = units.parse(index).filter(|unit| unit.dwo_id.is_none())?;
        let mut tree = unit.entries_tree(None).ok()?;
        let mut children = tree.root().ok()?.children();
        while let Some(child) = children.next().ok()? {
            let entry = child.entry();
            let has = |attribute| entry.attr_value(attribute);
            if entry.tag() == gimli::DW_TAG_subprogram && has(gimli::DW_AT_declaration).is_none() {
                let name = has(gimli::DW_AT_linkage_name).or(has(gimli::DW_AT_name));
                let name = name.and_then(|name| units.dwarf.attr_string(&unit, name).ok());
                names.extend(name.map(|name| name.slice()));
            }
        }
    }
    Some(names)
}

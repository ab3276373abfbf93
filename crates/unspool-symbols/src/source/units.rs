//! The units of one `.debug_info`, each parsed when it is first needed, and the references between them.

use std::cell::{OnceCell, RefCell};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use gimli::{
    Abbreviations, Attribute, AttributeValue, DebugInfoOffset, UnitHeader, UnitOffset, UnitType,
    constants as dw,
};

use super::files::{Dwarf, Slice};

pub(super) type UnitRef<'u, 'a> = gimli::UnitRef<'u, Slice<'a>>;
pub(super) type Die<'a> = gimli::DebuggingInformationEntry<Slice<'a>>;
type Unit<'a> = gimli::Unit<Slice<'a>>;

/// The references that are followed to an attribute. A compiler needs two: to the abstract instance, then to the declaration.
const MAX_REFERENCES: usize = 16;

pub(super) struct Units<'a> {
    pub dwarf: Arc<Dwarf<'a>>,
    /// By rising offset, without the type units.
    headers: Vec<UnitHeader<Slice<'a>>>,
    parsed: Vec<OnceCell<Option<Box<Unit<'a>>>>>,
    /// The tables that parsed units hold, by offset. After LLVM's LTO, thousands of units have the same large one.
    abbreviations: RefCell<HashMap<usize, Weak<Abbreviations>>>,
    /// Those of the file that `dwz` shares among binaries.
    shared: OnceCell<Box<Self>>,
}

impl<'a> Units<'a> {
    /// The units before any damaged header are kept.
    pub fn new(dwarf: Arc<Dwarf<'a>>) -> Self {
        let headers = dwarf.units().map_while(Result::ok);
        let is_of_type = |it: &UnitHeader<_>| {
            matches!(
                it.type_(),
                UnitType::Type { .. } | UnitType::SplitType { .. }
            )
        };
        let headers = headers.filter(|it| !is_of_type(it)).collect();
        Self::of_headers(dwarf, headers)
    }

    fn of_headers(dwarf: Arc<Dwarf<'a>>, headers: Vec<UnitHeader<Slice<'a>>>) -> Self {
        Self {
            dwarf,
            parsed: headers.iter().map(|_| OnceCell::new()).collect(),
            headers,
            abbreviations: RefCell::default(),
            shared: OnceCell::new(),
        }
    }

    /// Only the unit at this offset of a `.dwo` or `.dwp` file, which continues the `skeleton`.
    pub fn of_split(
        dwarf: Dwarf<'a>,
        offset: DebugInfoOffset,
        skeleton: &Unit<'a>,
    ) -> Option<Self> {
        let header = dwarf.unit_header(offset).ok()?;
        let mut units = Self::of_headers(Arc::new(dwarf), vec![header]);
        let mut unit = units.parse(0)?;
        unit.copy_relocated_attributes(skeleton);
        units.parsed[0] = Some(Box::new(unit)).into();
        Some(units)
    }

    pub fn len(&self) -> usize {
        self.headers.len()
    }

    /// The index of the unit that holds this offset of the section.
    pub fn index_at(&self, offset: usize) -> Option<usize> {
        let count = self.headers.partition_point(|it| it.offset().0 <= offset);
        count.checked_sub(1)
    }

    pub fn get(&self, index: usize) -> Option<UnitRef<'_, 'a>> {
        let unit = self
            .parsed
            .get(index)?
            .get_or_init(|| self.parse(index).map(Box::new));
        Some(UnitRef::new(&self.dwarf, unit.as_ref()?))
    }

    /// Parses a unit without keeping it, for a pass over all of them.
    pub fn parse(&self, index: usize) -> Option<Unit<'a>> {
        let header = *self.headers.get(index)?;
        let mut tables = self.abbreviations.borrow_mut();
        let known = tables.entry(header.debug_abbrev_offset().0).or_default();
        let table = (known.upgrade()).or_else(|| self.dwarf.abbreviations(&header).ok())?;
        *known = Arc::downgrade(&table);
        Unit::new_with_abbreviations(&self.dwarf, header, table).ok()
    }

    /// The id and the offset of each split unit.
    pub fn ids(&self) -> impl Iterator<Item = (gimli::DwoId, DebugInfoOffset)> {
        (0..self.len()).filter_map(|index| {
            let offset = DebugInfoOffset(self.headers[index].offset().0);
            Some((self.get(index)?.dwo_id?, offset))
        })
    }

    /// The name of the function or inlined call at an offset in a unit: its linkage name, if it has one.
    pub fn name(&self, unit: UnitRef<'_, 'a>, offset: UnitOffset) -> Option<&'a [u8]> {
        self.inherited(unit, offset, |unit, attribute, name| {
            let text = || Some(unit.attr_string(attribute.value()).ok()?.slice());
            match attribute.name() {
                dw::DW_AT_linkage_name | dw::DW_AT_MIPS_linkage_name => text().or(name),
                dw::DW_AT_name => name.or_else(text),
                _ => name,
            }
        })
    }

    /// The line on which the function at an offset in a unit is defined.
    pub fn line(&self, unit: UnitRef<'_, 'a>, offset: UnitOffset) -> Option<u64> {
        self.inherited(unit, offset, |_, attribute, line| match attribute.name() {
            dw::DW_AT_decl_line => attribute.udata_value(),
            _ => line,
        })
    }

    /// Folds the attributes of a DIE. If that gives nothing, it goes on to the DIE's abstract origin or specification.
    fn inherited<T>(
        &self,
        unit: UnitRef<'_, 'a>,
        mut offset: UnitOffset,
        fold: impl Fn(UnitRef<'_, 'a>, Attribute<Slice<'a>>, Option<T>) -> Option<T>,
    ) -> Option<T> {
        let (mut units, mut unit) = (self, unit);
        for _ in 0..MAX_REFERENCES {
            let mut entries = unit.entries_raw(Some(offset)).ok()?;
            let (mut found, mut origin) = (None, None);
            for &spec in entries.read_abbreviation().ok()??.attributes() {
                let attribute = entries.read_attribute(spec).ok()?;
                match spec.name() {
                    dw::DW_AT_abstract_origin | dw::DW_AT_specification => {
                        origin = Some(attribute.value())
                    }
                    _ => found = fold(unit, attribute, found),
                }
            }
            let target = match origin.filter(|_| found.is_none()) {
                Some(AttributeValue::UnitRef(target)) => {
                    offset = target;
                    continue;
                }
                Some(AttributeValue::DebugInfoRef(target)) => target,
                Some(AttributeValue::DebugInfoRefSup(target)) => {
                    let dwarf = units.dwarf.sup.as_ref()?;
                    units = units
                        .shared
                        .get_or_init(|| Box::new(Self::new(dwarf.clone())));
                    target
                }
                _ => return found,
            };
            unit = units.get(units.index_at(target.0)?)?;
            offset = target.to_unit_offset(&unit.header)?;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use gimli::{RunTimeEndian, SectionId};

    use super::*;

    #[test]
    fn units_share_a_table_of_abbreviations() {
        let abbreviations = [1, dw::DW_TAG_compile_unit.0 as u8, 0, 0, 0, 0];
        let (length, version, table, address_size, root) = ([8, 0, 0, 0], [4, 0], [0; 4], [8], [1]);
        let info = [&length[..], &version, &table, &address_size, &root]
            .concat()
            .repeat(2);
        let dwarf = Dwarf::load(|id| {
            let bytes = match id {
                SectionId::DebugAbbrev => &abbreviations[..],
                SectionId::DebugInfo => &info,
                _ => &[],
            };
            Ok::<_, ()>(Slice::new(bytes, RunTimeEndian::Little))
        });
        let units = Units::new(Arc::new(dwarf.unwrap()));
        let [first, second] = [0, 1].map(|index| units.get(index).unwrap());
        assert!(Arc::ptr_eq(&first.abbreviations, &second.abbreviations));
    }
}

//! The files that hold a binary's DWARF: its own, the one that `dwz` shares among several, and the
//! `.dwo` or `.dwp` files of `-gsplit-dwarf`.

use std::cell::{Cell, OnceCell, RefCell};
use std::convert::Infallible;
use std::ffi::CStr;
use std::sync::Arc;

use foldhash::HashMap;
use gimli::{
    DebugInfoOffset, DwarfPackageSections, DwarfSections, DwoId, EndianSlice, Reader,
    RunTimeEndian, SectionId,
};
use unspool::Bytes;
use unspool::internal::Check;
use unspool_elf::internal::CHANGED;
use unspool_elf::{Binary, BinaryFile, BuildId, ElfFile, Link};

use super::units::{UnitRef, Units};

pub(super) type Slice<'a> = EndianSlice<'a, RunTimeEndian>;
pub(super) type Dwarf<'a> = gimli::Dwarf<Slice<'a>>;
type Sections = DwarfSections<Option<Bytes>>;
/// The DWARF that holds a split unit, and the unit's offset in it.
type SplitUnit<'a> = (Dwarf<'a>, DebugInfoOffset);
type Package = DwarfPackageSections<Option<Bytes>>;

pub(super) struct Files {
    /// Only an ELF file's DWARF refers to other files.
    file: Option<ElfFile>,
    /// It knows where to look for those.
    binary: Binary,
    own: Sections,
    shared: Option<Sections>,
    package: OnceCell<Package>,
    /// The files that those two are in.
    linked: [OnceCell<ElfFile>; 2],
    /// A place for each unit's `.dwo`, so that one can be added while the others are borrowed.
    split: OnceCell<Vec<OnceCell<Box<Sections>>>>,
    split_count: Cell<usize>,
    /// The place and the offset of each unit in those files. LLVM's LTO writes a whole program's units to one.
    split_units: RefCell<HashMap<DwoId, (usize, DebugInfoOffset)>>,
}

impl Files {
    /// `None` if the file has no DWARF.
    pub fn new(file: BinaryFile, binary: &Binary) -> Option<Self> {
        let mut info = Some(file.section(SectionId::DebugInfo.name())?);
        let Ok(own) = Sections::load(|id| {
            Ok::<_, Infallible>(match id {
                SectionId::DebugInfo => info.take(),
                _ if is_unused(id) => None,
                _ => file.section(id.name()),
            })
        });
        let mut files = Self {
            file: file.as_elf().cloned(),
            binary: binary.clone(),
            own,
            shared: None,
            package: OnceCell::new(),
            linked: Default::default(),
            split: OnceCell::new(),
            split_count: Cell::new(0),
            split_units: RefCell::default(),
        };
        let shared = files.shared_file();
        files.shared = shared
            .map(|shared| sections(files.linked[0].get_or_init(|| shared), |id| Some(id.name())));
        Some(files)
    }

    pub fn dwarf(&self) -> Dwarf<'_> {
        let shared = self.shared.as_ref();
        self.own.borrow_with_sup(shared, |bytes| self.slice(bytes))
    }

    /// Whether the shared file or the package has been overwritten. If so, the file gets a warning.
    pub fn has_linked_changed(&self) -> bool {
        let mut linked = self.linked.iter().filter_map(OnceCell::get);
        let changed = linked.find(|file| file.data().has_changed(Check::Recent));
        if let Some((file, path)) = self.file.as_ref().zip(changed.and_then(ElfFile::path)) {
            file.warn(format_args!(
                "names are missing: {}: {CHANGED}",
                path.display()
            ));
        }
        changed.is_some()
    }

    /// The split part of a unit, if it is a skeleton. If that cannot be had, the file gets a warning.
    pub fn split_unit<'a>(&'a self, unit: UnitRef<'_, 'a>) -> Option<SplitUnit<'a>> {
        let id = unit.dwo_id?;
        let name = unit.dwo_name().ok().flatten();
        let name = name.and_then(|name| unit.attr_string(name).ok());
        let name = name.map_or(&[][..], |name| name.slice());
        let found = (self.in_package(unit, id)).or_else(|| self.in_dwo(unit, id, name));
        if found.is_none() {
            self.file.as_ref()?.warn(format_args!(
                "inlined calls are missing: no {} and no .dwp of this build was found",
                String::from_utf8_lossy(name)
            ));
        }
        found
    }

    fn in_package<'a>(&'a self, unit: UnitRef<'_, 'a>, id: DwoId) -> Option<SplitUnit<'a>> {
        if self.package.get().is_none() {
            let has_unit = |file: &ElfFile| {
                let index = file.section(SectionId::DebugCuIndex.name());
                let index = gimli::DebugCuIndex::from(self.slice(&index)).index();
                index.is_ok_and(|index| index.find(id.0).is_some())
            };
            // A package is named after the binary, which a cached copy is not.
            let recorded = Some(self.binary.identity().path());
            let opened = self
                .file
                .as_ref()?
                .path()
                .map(|path| path.as_os_str().as_encoded_bytes());
            let file = [recorded, opened].into_iter().flatten().find_map(|path| {
                let name = path.rsplit(|&byte| byte == b'/').next()?;
                let name = name.strip_suffix(b" (deleted)").unwrap_or(name);
                self.follow(&[name, b".dwp"].concat(), None, &has_unit)
            })?;
            let package =
                Package::load(|id| Ok::<_, gimli::Error>(section(&file, id, SectionId::dwo_name)));
            self.package.set(package.ok()?).ok();
            self.linked[1].set(file).ok();
        }
        let package = self
            .package
            .get()?
            .borrow(|bytes| self.slice(bytes), self.slice(&None));
        let dwarf = package.ok()?.find_cu(id, unit.dwarf).ok()??;
        Some((dwarf, DebugInfoOffset(0)))
    }

    fn in_dwo<'a>(
        &'a self,
        unit: UnitRef<'_, 'a>,
        id: DwoId,
        name: &[u8],
    ) -> Option<SplitUnit<'a>> {
        if !self.split_units.borrow().contains_key(&id) {
            self.read_dwo(unit, id, name)?;
        }
        let (place, offset) = *self.split_units.borrow().get(&id)?;
        let mut dwarf = self.split.get()?[place]
            .get()?
            .borrow(|bytes| self.slice(bytes));
        dwarf.make_dwo(unit.dwarf);
        Some((dwarf, offset))
    }

    /// Finds the `.dwo` that has this id, and adds it to `split`.
    fn read_dwo(&self, unit: UnitRef<'_, '_>, id: DwoId, name: &[u8]) -> Option<()> {
        // A rebuild leaves a file of the same name, with another id.
        let has_unit = |file: &ElfFile| {
            let sections = sections(file, SectionId::dwo_name);
            self.units_of(&sections).ids().any(|it| it.0 == id)
        };
        let folder = unit.comp_dir.filter(|_| !name.starts_with(b"/"));
        let as_built = folder.map(|folder| [folder.slice(), name].join(&b'/'));
        let mut paths = as_built.as_deref().into_iter().chain([name]);
        let file = paths.find_map(|path| self.follow(path, None, &has_unit))?;

        let places = self.split.get_or_init(|| {
            let mut units = unit.dwarf.units();
            let units = std::iter::from_fn(|| units.next().ok().flatten());
            units.map(|_| OnceCell::new()).collect()
        });
        // There may be thousands, which a rebuild overwrites. A copy needs no watching.
        let copy = |id| section(&file, id, SectionId::dwo_name).map(|it| it.to_vec().into());
        let Ok(copy) = Sections::load(|id| Ok::<_, Infallible>(copy(id)));
        if file.data().has_changed(Check::Now) {
            return None;
        }
        let place = self.split_count.replace(self.split_count.get() + 1);
        let units = self.units_of(places.get(place)?.get_or_init(|| Box::new(copy)));
        let ids = units.ids().map(|(id, offset)| (id, (place, offset)));
        self.split_units.borrow_mut().extend(ids);
        Some(())
    }

    fn units_of<'a>(&self, split: &'a Sections) -> Units<'a> {
        let mut dwarf = split.borrow(|bytes| self.slice(bytes));
        dwarf.file_type = gimli::DwarfFileType::Dwo;
        Units::new(Arc::new(dwarf))
    }

    /// `.gnu_debugaltlink` holds the shared file's path and its build id. DWARF 5's `.debug_sup`
    /// holds the path and a checksum, which the shared file repeats in its own `.debug_sup`.
    fn shared_file(&self) -> Option<ElfFile> {
        let (path, id) = match self.file.as_ref()?.section(".gnu_debugaltlink") {
            Some(link) => {
                let path = CStr::from_bytes_until_nul(&link).ok()?.to_bytes();
                (path.to_vec(), BuildId::new(&link[path.len() + 1..]))
            }
            None => supplement(self.file.as_ref()?)?,
        };
        let has_id = |file: &ElfFile| {
            let own = supplement(file).filter(|(path, _)| path.is_empty());
            let own = own
                .map(|(_, checksum)| checksum)
                .or(file.build_id().cloned());
            own.is_some_and(|own| own.matches(&id))
        };
        let shared = self.follow(&path, Some(&id), &has_id);
        if shared.is_none() {
            self.file.as_ref()?.warn(format_args!(
                "names of inlined calls are missing: no {} with the id {id} was found",
                String::from_utf8_lossy(&path)
            ));
        }
        shared
    }

    fn follow(
        &self,
        path: &[u8],
        build_id: Option<&BuildId>,
        accepts: &dyn Fn(&ElfFile) -> bool,
    ) -> Option<ElfFile> {
        let link = Link {
            holder: self.file.as_ref()?,
            path,
            build_id,
            accepts,
        };
        self.binary.linked_file(&link)
    }

    fn slice<'a>(&self, bytes: &'a Option<Bytes>) -> Slice<'a> {
        let endian = if self.file.as_ref().is_some_and(ElfFile::is_big_endian) {
            RunTimeEndian::Big
        } else {
            RunTimeEndian::Little
        };
        Slice::new(bytes.as_deref().unwrap_or_default(), endian)
    }
}

/// The path and the checksum in `.debug_sup`, which follow a version and a flag (DWARF 5, 7.3.6).
fn supplement(file: &ElfFile) -> Option<(Vec<u8>, BuildId)> {
    let section = file.section(".debug_sup")?;
    let mut rest = Slice::new(section.get(3..)?, RunTimeEndian::Little);
    let path = rest.read_null_terminated_slice().ok()?;
    let length = usize::try_from(rest.read_uleb128().ok()?).ok()?;
    Some((path.to_vec(), BuildId::new(rest.get(..length)?)))
}

/// What a section is called in one kind of file, if that kind has it.
type Naming = fn(SectionId) -> Option<&'static str>;

fn sections(file: &ElfFile, naming: Naming) -> Sections {
    let Ok(sections) = Sections::load(|id| Ok::<_, Infallible>(section(file, id, naming)));
    sections
}

/// Whether a section only describes variables. Those may be costly to decompress, and are left out.
fn is_unused(id: SectionId) -> bool {
    use SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes};
    matches!(
        id,
        DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes
    )
}

fn section(file: &ElfFile, id: SectionId, naming: Naming) -> Option<Bytes> {
    // A package's index points into all of its sections.
    let is_package =
        naming(id) != Some(id.name()) && file.section_range(".debug_cu_index").is_some();
    file.section(naming(id).filter(|_| is_package || !is_unused(id))?)
}

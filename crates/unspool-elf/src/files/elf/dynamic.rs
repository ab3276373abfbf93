//! What `PT_DYNAMIC` leads to, which needs no section headers.

use std::fmt;

use object::elf;
use object::read::elf::{GnuHashTable, HashTable};

use super::ElfFile;
use super::layout::{Elf32, Elf64};
use super::symbols::{Table, name_at};

/// A dynamic loader's string table is about 1 KiB, and musl's, which is also its libc, 16 KiB.
const MAX_LOADER_STRINGS: usize = 1 << 20;

/// A slot of the global offset table, which the dynamic loader fills with an address.
#[derive(Clone, Copy)]
pub struct Import<'a> {
    slot: u64,
    /// From the name to the end of the string table.
    pub(super) strings: &'a [u8],
    resolver: Option<u64>,
    is_plt: bool,
}

impl<'a> Import<'a> {
    /// The module address of the slot.
    pub fn slot(&self) -> u64 {
        self.slot
    }

    /// The symbol that it is bound to. Empty for an indirect function of the same file.
    pub fn name(&self) -> &'a [u8] {
        name_at(self.strings)
    }

    /// For an indirect function of the same file, the module address of its resolver.
    pub fn resolver(&self) -> Option<u64> {
        self.resolver
    }

    /// Whether the slot is among the PLT's relocations, whose order is that of its stubs.
    pub fn is_plt(&self) -> bool {
        self.is_plt
    }
}

impl fmt::Debug for Import<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Import({:?} at {:#x})",
            String::from_utf8_lossy(self.name()),
            self.slot
        )
    }
}

#[derive(Clone, Copy)]
pub(super) struct Dynamic<'a> {
    file: &'a ElfFile,
    entries: &'a [u8],
}

#[derive(Clone, Copy)]
struct Relocation {
    address: u64,
    kind: elf::RelocationType,
    symbol: usize,
    addend: Option<u64>,
}

impl ElfFile {
    /// The slots through which the file calls functions, or reaches variables, by name.
    pub fn imports(&self) -> impl Iterator<Item = Import<'_>> {
        let dynamic = self.dynamic();
        let symbols = dynamic.symbols();
        // The types of relocation that give a slot a symbol's address, or a resolver's result.
        let (by_name, by_resolver) = match self.layout().machine {
            elf::EM_X86_64 => Some((elf::R_X86_64_GLOB_DAT, elf::R_X86_64_IRELATIVE)),
            elf::EM_386 => Some((elf::R_386_GLOB_DAT, elf::R_386_IRELATIVE)),
            elf::EM_AARCH64 => Some((elf::R_AARCH64_GLOB_DAT, elf::R_AARCH64_IRELATIVE)),
            elf::EM_ARM => Some((elf::R_ARM_GLOB_DAT, elf::R_ARM_IRELATIVE)),
            elf::EM_RISCV => Some((elf::R_RISCV_64, elf::R_RISCV_IRELATIVE)),
            _ => None,
        }
        .unzip();
        let plt = dynamic
            .plt_relocations()
            .map(|relocation| (relocation, true));
        let others = dynamic
            .relocations(true)
            .chain(dynamic.static_relocations())
            .filter(move |relocation| [by_name, by_resolver].contains(&Some(relocation.kind)));
        plt.chain(others.map(|relocation| (relocation, false)))
            .map(move |(relocation, is_plt)| {
                let symbol = symbols.and_then(|table| table.get(relocation.symbol));
                Import {
                    slot: relocation.address,
                    strings: symbol.map_or(&[], |symbol| symbol.strings),
                    resolver: (relocation.symbol == 0)
                        .then(|| dynamic.addend(relocation))
                        .flatten(),
                    is_plt,
                }
            })
    }

    pub(super) fn dynamic(&self) -> Dynamic<'_> {
        let segment = self.layout().segments_of(elf::PT_DYNAMIC).next();
        let entries = segment.map_or(&[][..], |segment| {
            self.span(segment.offset, segment.file_size)
        });
        Dynamic {
            file: self,
            entries,
        }
    }
}

impl<'a> Dynamic<'a> {
    pub fn get(self, wanted: elf::DynamicTag) -> Option<u64> {
        let mut words = self.file.layout().words(self.entries);
        let entries = std::iter::from_fn(|| Some((words.next()?, words.next()?)));
        let mut entries = entries.take_while(|&(tag, _)| tag != 0);
        entries
            .find(|&(tag, _)| tag == wanted.0 as u64)
            .map(|(_, value)| value)
    }

    /// The bytes that one entry points at and another gives the size of.
    fn table(self, address: elf::DynamicTag, size: elf::DynamicTag) -> &'a [u8] {
        let bytes = self
            .get(address)
            .map_or(&[][..], |address| self.file.bytes_at(address));
        &bytes[..self.get(size).unwrap_or(0).min(bytes.len() as u64) as usize]
    }

    /// The symbol table, which runs on past its last entry, as nothing gives its size.
    fn symbols(self) -> Option<Table<'a>> {
        let entries = self.file.bytes_at(self.get(elf::DT_SYMTAB)?);
        Some(Table {
            file: self.file,
            entries,
            strings: self.table(elf::DT_STRTAB, elf::DT_STRSZ),
        })
    }

    /// The symbol table, cut to the length that a hash table implies.
    pub fn counted_symbols(self) -> Option<Table<'a>> {
        let layout = self.file.layout();
        let endian = layout.endian;
        let count = if let Some(address) = self.get(elf::DT_HASH) {
            HashTable::<Elf32>::parse(endian, self.file.bytes_at(address))
                .ok()?
                .symbol_table_length()
        } else {
            let hash = self.file.bytes_at(self.get(elf::DT_GNU_HASH)?);
            if layout.is_64 {
                GnuHashTable::<Elf64>::parse(endian, hash)
                    .ok()?
                    .symbol_table_length(endian)?
            } else {
                GnuHashTable::<Elf32>::parse(endian, hash)
                    .ok()?
                    .symbol_table_length(endian)?
            }
        };
        let entry_size = if layout.is_64 { 24 } else { 16 };
        let table = self.symbols()?;
        Some(Table {
            entries: table
                .entries
                .get(..(count as usize).checked_mul(entry_size)?)?,
            ..table
        })
    }

    fn plt_relocations(self) -> impl Iterator<Item = Relocation> + use<'a> {
        let has_addends = self.get(elf::DT_PLTREL) == Some(elf::DT_RELA.0 as u64);
        self.decode(self.table(elf::DT_JMPREL, elf::DT_PLTRELSZ), has_addends, 0)
    }

    /// Linkers put the relative relocations first and count them. A large library has hundreds of
    /// thousands, and skipping them leaves their pages unread.
    fn relocations(self, skip_relative: bool) -> impl Iterator<Item = Relocation> + use<'a> {
        let skipped = |count| self.get(count).filter(|_| skip_relative).unwrap_or(0);
        let with = self.decode(
            self.table(elf::DT_RELA, elf::DT_RELASZ),
            true,
            skipped(elf::DT_RELACOUNT),
        );
        with.chain(self.decode(
            self.table(elf::DT_REL, elf::DT_RELSZ),
            false,
            skipped(elf::DT_RELCOUNT),
        ))
    }

    /// A static program has no `PT_DYNAMIC`. Its start-up code applies the relocations of its
    /// indirect functions, which only the section headers lead to.
    fn static_relocations(self) -> impl Iterator<Item = Relocation> + use<'a> {
        let sections = self.file.layout().sections.iter().filter(move |section| {
            self.entries.is_empty()
                && section.flags.contains(elf::SHF_ALLOC)
                && matches!(section.kind, elf::SHT_REL | elf::SHT_RELA)
        });
        // Linkers make one such section, or two.
        sections.take(2).flat_map(move |section| {
            self.decode(
                self.file.section_bytes(section),
                section.kind == elf::SHT_RELA,
                0,
            )
        })
    }

    fn decode(
        self,
        table: &'a [u8],
        has_addends: bool,
        skip: u64,
    ) -> impl Iterator<Item = Relocation> + use<'a> {
        let layout = self.file.layout();
        let entry_size = layout.word_size() * (2 + usize::from(has_addends));
        let type_bits = if layout.is_64 { 32 } else { 8 };
        let entries = table
            .chunks_exact(entry_size)
            .skip(usize::try_from(skip).unwrap_or(usize::MAX));
        entries.filter_map(move |entry| {
            let mut words = layout.words(entry);
            let (address, info) = (words.next()?, words.next()?);
            Some(Relocation {
                address,
                kind: elf::RelocationType((info & ((1 << type_bits) - 1)) as u32),
                symbol: (info >> type_bits) as usize,
                addend: words.next(),
            })
        })
    }

    fn addend(self, relocation: Relocation) -> Option<u64> {
        relocation.addend.or_else(|| {
            self.file
                .layout()
                .words(self.file.bytes_at(relocation.address))
                .next()
        })
    }

    /// The places that the loader fills with the load bias plus a constant, and those constants.
    pub fn relative_addends(self) -> impl Iterator<Item = (u64, u64)> + use<'a> {
        let relative = self.relocations(false).filter(|it| it.symbol == 0);
        relative.filter_map(|relocation| Some((relocation.address, relocation.addend?)))
    }

    /// The functions that the loader calls before `main` and at exit.
    pub fn initializers(self) -> Vec<u64> {
        const ARRAYS: [(elf::DynamicTag, elf::DynamicTag, &str); 3] = [
            (
                elf::DT_PREINIT_ARRAY,
                elf::DT_PREINIT_ARRAYSZ,
                ".preinit_array",
            ),
            (elf::DT_INIT_ARRAY, elf::DT_INIT_ARRAYSZ, ".init_array"),
            (elf::DT_FINI_ARRAY, elf::DT_FINI_ARRAYSZ, ".fini_array"),
        ];
        let mut found: Vec<_> = [elf::DT_INIT, elf::DT_FINI]
            .into_iter()
            .filter_map(|tag| self.get(tag))
            .collect();
        let mut unfilled = Vec::new();
        for (address, size, name) in ARRAYS {
            let (start, array) = match (self.get(address), self.file.section_header(name)) {
                (Some(start), _) => (start, self.table(address, size)),
                (None, Some(section)) => (section.address, self.file.section_bytes(section)),
                (None, None) => continue,
            };
            found.extend(self.file.layout().words(array).filter(|&word| word != 0));
            if self.file.layout().words(array).any(|word| word == 0) {
                unfilled.push(start..start.saturating_add(array.len() as u64));
            }
        }
        // lld leaves the arrays of a position-independent file zero: the addresses are addends.
        if !unfilled.is_empty() {
            let relocations = self.relocations(false).filter(|relocation| {
                relocation.symbol == 0
                    && unfilled
                        .iter()
                        .any(|array| array.contains(&relocation.address))
            });
            found.extend(relocations.filter_map(|relocation| relocation.addend));
        }
        found
    }

    /// Whether the file is a dynamic loader: it needs no library, and has the hook for debuggers
    /// that both glibc's and musl's export.
    pub fn is_loader(self) -> bool {
        let strings = self.table(elf::DT_STRTAB, elf::DT_STRSZ);
        self.get(elf::DT_NEEDED).is_none()
            && strings.len() <= MAX_LOADER_STRINGS
            && strings
                .split(|&byte| byte == 0)
                .any(|name| name == b"_dl_debug_state")
    }
}

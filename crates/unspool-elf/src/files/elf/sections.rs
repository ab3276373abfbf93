//! Sections by name, decompressed where they need it.

use std::ffi::CStr;
use std::ops::{Range, RangeInclusive};

use object::read::elf::{CompressionHeader, FileHeader};
use object::{CompressedData, CompressionFormat, Endian, Endianness, elf, pod};
use unspool::Bytes;

use super::ElfFile;
use super::layout::{Elf32, Elf64, Section};

/// The size of one decompressed section. A browser's `.debug_info` reaches 3 GiB.
const MAX_DECOMPRESSED: u64 = 4 << 30;
/// How many times its stored size a section may expand to. Debug information expands up to about
/// twenty times; a small file that expands much further is made to exhaust memory.
const MAX_EXPANSION: u64 = 32;
/// Sections as regular as `.debug_abbrev` expand further, but are small: any section may expand
/// 200 times, within this range.
const SMALL_EXPANSION: (u64, RangeInclusive<u64>) = (200, 16 << 20..=64 << 20);

fn expansion_limit(stored: usize) -> u64 {
    let times = |factor| (stored as u64).saturating_mul(factor);
    let (factor, sizes) = SMALL_EXPANSION;
    let small = times(factor).clamp(*sizes.start(), *sizes.end());
    times(MAX_EXPANSION).clamp(small, MAX_DECOMPRESSED)
}

/// Why a section was not read.
type Refusal = &'static str;
const TOO_LARGE: Refusal = "it expands beyond the limit";
const UNREADABLE: Refusal = "it is damaged, or too large for memory";

impl ElfFile {
    /// The contents of a section, decompressed if it is stored with zlib or zstd or as `.zdebug_*`.
    /// `None` if it is absent, empty, `NOBITS` or cannot be decompressed.
    pub fn section(&self, name: &str) -> Option<Bytes> {
        let Some(section) = self.section_header(name) else {
            let section =
                self.section_header(&format!(".zdebug_{}", name.strip_prefix(".debug_")?))?;
            return self.noted(name, decompress(gnu_compressed(&self.stored(section)?)));
        };
        let stored = self.stored(section)?;
        if !section.flags.contains(elf::SHF_COMPRESSED) {
            return Some(stored);
        }
        let read = if self.layout().is_64 {
            compressed::<Elf64>
        } else {
            compressed::<Elf32>
        };
        self.noted(name, decompress(read(self.layout().endian, &stored)))
    }

    /// The length that [`section`](Self::section) would give, without decompressing it.
    pub(super) fn unpacked_size(&self, name: &str) -> usize {
        let gnu_name = name.replacen(".debug_", ".zdebug_", 1);
        let (stored, packed) = match (self.section_header(name), self.section_header(&gnu_name)) {
            (Some(section), _) => {
                let (stored, endian) = (self.section_bytes(section), self.layout().endian);
                let packed = match self.layout().is_64 {
                    _ if !section.flags.contains(elf::SHF_COMPRESSED) => return stored.len(),
                    true => compressed::<Elf64>(endian, stored),
                    false => compressed::<Elf32>(endian, stored),
                };
                (stored, packed)
            }
            (None, Some(section)) => (
                self.section_bytes(section),
                gnu_compressed(self.section_bytes(section)),
            ),
            (None, None) => return 0,
        };
        let size = packed.map(|packed| packed.uncompressed_size);
        let size = size.filter(|&size| size <= expansion_limit(stored.len()));
        size.and_then(|size| size.try_into().ok()).unwrap_or(0)
    }

    fn noted(&self, name: &str, contents: Result<Bytes, Refusal>) -> Option<Bytes> {
        contents
            .map_err(|why| self.warn(format_args!("cannot decompress {name}: {why}")))
            .ok()
    }

    /// The module addresses of a section.
    pub fn section_range(&self, name: &str) -> Option<Range<u64>> {
        self.section_header(name).map(Section::range)
    }

    /// The file inside `.gnu_debugdata`, which holds the symbols that stripping removed. Always
    /// `None` without the `debugdata` feature.
    pub fn mini_debug_file(&self) -> Option<&Self> {
        const NAME: &str = ".gnu_debugdata";
        let unpack = || Self::from_bytes(self.noted(NAME, unxz(&self.section(NAME)?))?).ok();
        self.0.mini_debug_file.get_or_init(unpack).as_ref()
    }

    /// The file name and the CRC-32 in `.gnu_debuglink`.
    pub(crate) fn debug_link(&self) -> Option<(Vec<u8>, u32)> {
        let link = self.section(".gnu_debuglink")?;
        let name = CStr::from_bytes_until_nul(&link).ok()?.to_bytes();
        let checksum = link
            .get((name.len() + 1).next_multiple_of(4)..)?
            .first_chunk()?;
        Some((name.to_vec(), self.layout().endian.read_u32(*checksum)))
    }

    pub(super) fn section_header(&self, name: &str) -> Option<&Section> {
        let layout = self.layout();
        let names = self.section_bytes(layout.sections.get(layout.names)?);
        let mut named = layout.sections.iter().filter(|section| {
            let after = names
                .get(section.name as usize..)
                .and_then(|at| at.strip_prefix(name.as_bytes()));
            after.is_some_and(|after| after.starts_with(&[0]))
        });
        match name {
            // GCC writes one of these for each type unit, and then the compilation unit's.
            ".debug_info.dwo" => named.next_back(),
            _ => named.next(),
        }
    }

    pub(super) fn section_bytes(&self, section: &Section) -> &[u8] {
        match section.kind {
            elf::SHT_NOBITS => &[],
            _ => self.span(section.offset, section.size),
        }
    }

    /// A section's bytes as they are in the file.
    pub(super) fn stored(&self, section: &Section) -> Option<Bytes> {
        self.share(section.offset, self.section_bytes(section).len() as u64)
    }
}

fn compressed<Elf: FileHeader<Endian = Endianness>>(
    endian: Endianness,
    stored: &[u8],
) -> Option<CompressedData<'_>> {
    let (header, data) = pod::from_bytes::<Elf::CompressionHeader>(stored).ok()?;
    let format = match header.ch_type(endian) {
        elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
        elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
        _ => return None,
    };
    Some(CompressedData {
        format,
        data,
        uncompressed_size: header.ch_size(endian).into(),
    })
}

/// A `.zdebug_*` section is `ZLIB`, the size as 8 big-endian bytes, and the stream.
fn gnu_compressed(stored: &[u8]) -> Option<CompressedData<'_>> {
    let (size, data) = stored.strip_prefix(b"ZLIB")?.split_first_chunk()?;
    Some(CompressedData {
        format: CompressionFormat::Zlib,
        data,
        uncompressed_size: u64::from_be_bytes(*size),
    })
}

fn decompress(section: Option<CompressedData<'_>>) -> Result<Bytes, Refusal> {
    let section = section.ok_or(UNREADABLE)?;
    if section.uncompressed_size > expansion_limit(section.data.len()) {
        return Err(TOO_LARGE);
    }
    Ok(section
        .decompress()
        .or(Err(UNREADABLE))?
        .into_owned()
        .into())
}

#[cfg(feature = "debugdata")]
fn unxz(stored: &[u8]) -> Result<Bytes, Refusal> {
    use std::io::Read;

    /// `xz -9` needs 65 MiB to decode.
    const MAX_DECODER_KIB: u32 = 128 << 10;

    let mut reader = lzma_rust2::XzReader::new_mem_limit(stored, false, MAX_DECODER_KIB)
        .take(expansion_limit(stored.len()) + 1);
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).or(Err(UNREADABLE))?;
    (reader.limit() > 0).then(|| bytes.into()).ok_or(TOO_LARGE)
}

#[cfg(not(feature = "debugdata"))]
fn unxz(_stored: &[u8]) -> Result<Bytes, Refusal> {
    Err("the feature `debugdata` is off")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_larger_section_may_expand_fewer_times_and_none_past_4_gib() {
        let limits =
            [1, 128, 1024, 4096, 1 << 20].map(|kib| super::expansion_limit(kib << 10) >> 20);
        assert_eq!(limits, [16, 25, 64, 128, 4096]);
    }
}

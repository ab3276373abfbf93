//! Sections by name, decompressed where they need it.

use std::ffi::CStr;
use std::ops::Range;

use object::read::elf::{CompressionHeader, FileHeader};
use object::{CompressedData, CompressionFormat, Endian, Endianness, elf, pod};
use unspool::Bytes;

use super::ElfFile;
use super::layout::{Elf32, Elf64, Section};

/// The size of one decompressed section. A browser's `.debug_info` reaches 3 GiB.
const MAX_DECOMPRESSED: u64 = 4 << 30;
/// How many times its stored size a section may expand to. Debug information expands up to about
/// twenty times; a small file that expands much further is made to exhaust memory.
const MAX_EXPANSION: u64 = 200;
/// Any section may expand to this size.
const FREE_EXPANSION: u64 = 16 << 20;

fn expansion_limit(stored: &[u8]) -> u64 {
    (stored.len() as u64)
        .saturating_mul(MAX_EXPANSION)
        .clamp(FREE_EXPANSION, MAX_DECOMPRESSED)
}

impl ElfFile {
    /// The contents of a section, decompressed if it is stored with zlib or zstd or as `.zdebug_*`.
    /// `None` if it is absent, empty, `NOBITS` or cannot be decompressed.
    pub fn section(&self, name: &str) -> Option<Bytes> {
        let Some(section) = self.section_header(name) else {
            let section =
                self.section_header(&format!(".zdebug_{}", name.strip_prefix(".debug_")?))?;
            return decompress(gnu_compressed(&self.stored(section)?)?);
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
        decompress(read(self.layout().endian, &stored)?)
    }

    /// The module addresses of a section.
    pub fn section_range(&self, name: &str) -> Option<Range<u64>> {
        self.section_header(name).map(Section::range)
    }

    /// The file inside `.gnu_debugdata`, which holds the symbols that stripping removed. Always
    /// `None` without the `debugdata` feature.
    #[doc(hidden)]
    pub fn mini_debug_file(&self) -> Option<&Self> {
        let unpack = || Self::from_bytes(unxz(&self.section(".gnu_debugdata")?)?).ok();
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
        layout.sections.iter().find(|section| {
            let after = names
                .get(section.name as usize..)
                .and_then(|at| at.strip_prefix(name.as_bytes()));
            after.is_some_and(|after| after.starts_with(&[0]))
        })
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

fn decompress(section: CompressedData<'_>) -> Option<Bytes> {
    if section.uncompressed_size > expansion_limit(section.data) {
        return None;
    }
    Some(section.decompress().ok()?.into_owned().into())
}

#[cfg(feature = "debugdata")]
fn unxz(stored: &[u8]) -> Option<Vec<u8>> {
    use std::io::Read;

    /// `xz -9` needs 65 MiB to decode.
    const MAX_DECODER_KIB: u32 = 128 << 10;

    let mut reader = lzma_rust2::XzReader::new_mem_limit(stored, false, MAX_DECODER_KIB)
        .take(expansion_limit(stored) + 1);
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).ok()?;
    (reader.limit() > 0).then_some(bytes)
}

#[cfg(not(feature = "debugdata"))]
fn unxz(_stored: &[u8]) -> Option<Vec<u8>> {
    None
}

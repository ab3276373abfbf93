//! The headers of CIEs and FDEs (DWARF 5, 6.4.1; LSB Core, "Exception Frames").

use core::ops::Range;

use super::cursor::{Bases, Cursor, OMITTED};
use super::short::State;
use crate::Arch;

/// The two sections differ in how an FDE names its CIE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    EhFrame,
    DebugFrame,
}

/// An entry of either kind, read as far as its id.
pub(super) struct Entry<'a> {
    /// For an FDE, the offset of its CIE.
    pub cie: Option<usize>,
    /// The rest of the entry.
    pub body: Cursor<'a>,
}

impl<'a> Entry<'a> {
    #[inline(always)]
    pub fn read(section: &'a [u8], offset: usize, dialect: Dialect) -> Option<Self> {
        let mut cursor = Cursor::new(section, offset);
        let (length, long) = match cursor.u32()? {
            u32::MAX => (cursor.u64()?, true),
            length => (length.into(), false),
        };
        let mut body = cursor.take(length)?;
        let id_offset = body.position();
        let cie = match dialect {
            Dialect::EhFrame => match body.u32()? {
                0 => None,
                back => Some(id_offset.wrapping_sub(back as usize)),
            },
            Dialect::DebugFrame if long => {
                let id = body.u64()?;
                (id != u64::MAX).then(|| id.try_into().unwrap_or(usize::MAX))
            }
            Dialect::DebugFrame => body
                .u32()
                .map(|id| (id != u32::MAX).then_some(id as usize))?,
        };
        Some(Self { cie, body })
    }
}

/// What the FDEs of one CIE share.
#[derive(Clone, Debug)]
pub(super) struct Cie {
    pub code_alignment: u64,
    pub data_alignment: i64,
    pub return_column: u16,
    pub pointer_encoding: u8,
    pub word: u8,
    has_augmentation_data: bool,
    pub signal: bool,
    /// Where the initial instructions lie in the section.
    pub program: Range<usize>,
    /// What they leave, if the short way of decoding serves.
    pub initial: Option<State>,
}

impl Cie {
    pub(super) fn read(
        section: &[u8],
        offset: usize,
        dialect: Dialect,
        arch: Arch,
    ) -> Option<Self> {
        let Entry {
            cie: None,
            mut body,
        } = Entry::read(section, offset, dialect)?
        else {
            return None;
        };
        let version = body.u8()?;
        // The longest in use has seven letters; the bound keeps a damaged one from costing more.
        let length = body
            .rest()
            .iter()
            .take(16)
            .position(|&letter| letter == 0)?;
        let augmentation = &body.take(length as u64 + 1)?.rest()[..length];
        let word = match version {
            1 | 3 => arch.facts().word,
            4 => match (body.u8()?, body.u8()?) {
                (address_size @ (4 | 8), 0) => address_size,
                _ => return None,
            },
            _ => return None,
        };
        let mut cie = Self {
            code_alignment: body.uleb()?,
            data_alignment: body.sleb()?,
            return_column: match version {
                1 => body.u8()?.into(),
                _ => body.uleb()?.try_into().ok()?,
            },
            pointer_encoding: 0,
            word,
            has_augmentation_data: augmentation.starts_with(b"z"),
            signal: false,
            program: 0..0,
            initial: None,
        };
        let mut data = if cie.has_augmentation_data {
            body.block()?
        } else {
            body.take(0)?
        };
        for letter in &augmentation[usize::from(cie.has_augmentation_data)..] {
            match letter {
                b'R' => cie.pointer_encoding = data.u8()?,
                b'S' => cie.signal = true,
                b'L' => _ = data.u8()?,
                b'P' => match data.u8()? {
                    OMITTED => {}
                    encoding => _ = data.number(encoding, word)?,
                },
                // aarch64: signed with the B key; tagged stack memory. Neither moves a slot.
                b'B' | b'G' => {}
                _ => return None,
            }
        }
        cie.program = body.position()..body.end();
        cie.initial = State::initial(arch, section, &cie);
        Some(cie)
    }
}

/// Reads the rest of an FDE's header, and gives the module addresses that it covers and where its
/// instructions lie in the section.
#[inline(always)]
pub(super) fn read_fde(
    mut body: Cursor<'_>,
    cie: &Cie,
    section_address: u64,
) -> Option<(Range<u64>, Range<usize>)> {
    let bases = Bases {
        section: section_address,
        word: cie.word,
    };
    let start = body.pointer(cie.pointer_encoding, bases)?;
    let end = start.checked_add(body.number(cie.pointer_encoding, cie.word)?)?;
    if cie.has_augmentation_data {
        body.block()?;
    }
    Some((start..end, body.position()..body.end()))
}

//! Finding and describing an FDE in a process's memory.

use std::ffi::c_int;

use gimli::{BaseAddresses, EhFrame, EhFrameOffset, LittleEndian, Pointer, UnwindSection};
use unspool::Memory;

use crate::abi::{ENOINFO, FORMAT_TABLE, ProcInfo};

/// The bytes of a CIE or an FDE that come before its instructions are fewer than this.
const HEAD: usize = 64;
/// The largest CIE or FDE that is read.
const MAX_ENTRY: u32 = 16 << 20;

pub fn read<const N: usize>(memory: &dyn Memory, address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    memory.read(address, &mut bytes).then_some(bytes)
}

/// A sorted table of pairs of 32-bit offsets: that of a function, and that of its FDE.
pub struct Table {
    pub address: u64,
    pub count: u64,
    pub function_base: u64,
    pub fde_base: u64,
}

impl Table {
    /// That of the `.eh_frame_hdr` at an address.
    pub fn of_header(memory: &dyn Memory, address: u64) -> Option<Self> {
        /// Version 1, then `DW_EH_PE_pcrel | sdata4`, `udata4` and `datarel | sdata4`, which is all that linkers write.
        const BEGINNING: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
        let header: [u8; 12] = read(memory, address)?;
        (header[..4] == BEGINNING).then_some(Self {
            address: address.wrapping_add(12),
            count: u32::from_le_bytes(*header.last_chunk()?).into(),
            function_base: address,
            fde_base: address,
        })
    }

    /// The FDE of the last function that starts at or before an address.
    pub fn search(&self, memory: &dyn Memory, address: u64) -> Option<u64> {
        let (mut low, mut high, mut found) = (0, self.count, None);
        while low < high {
            let middle = low + (high - low) / 2;
            let pair = i64::from_le_bytes(read(
                memory,
                self.address.wrapping_add(middle.wrapping_mul(8)),
            )?);
            if self.function_base.wrapping_add_signed((pair as i32).into()) <= address {
                (low, found) = (
                    middle + 1,
                    Some(self.fde_base.wrapping_add_signed(pair >> 32)),
                );
            } else {
                high = middle;
            }
        }
        found
    }
}

/// Where a CIE or an FDE lies.
#[derive(Clone, Copy)]
struct Entry {
    address: u64,
    size: usize,
}

impl Entry {
    /// The FDE at an address, and its CIE.
    fn pair(memory: &dyn Memory, address: u64) -> Option<[Self; 2]> {
        let at = |address| {
            let length = u32::from_le_bytes(read(memory, address)?);
            (4..MAX_ENTRY).contains(&length).then_some(Self {
                address,
                size: length as usize + 4,
            })
        };
        let pointer = address.checked_add(4)?;
        let back = u32::from_le_bytes(read(memory, pointer)?);
        Some([at(address)?, at(pointer.checked_sub(back.into())?)?])
    }

    /// Fills a buffer with the entry, cut to that size. An FDE's CIE is said to lie `cie_distance` before it.
    fn copy(
        self,
        memory: &dyn Memory,
        bytes: &mut [u8],
        cie_distance: Option<usize>,
    ) -> Option<()> {
        memory.read(self.address, bytes).then_some(())?;
        let [length, pointer] =
            [bytes.len() - 4, cie_distance.map_or(0, |it| it + 4)].map(|it| it as u64);
        bytes[..8].copy_from_slice(&(length | pointer << 32).to_le_bytes());
        Some(())
    }
}

/// Answers `find_proc_info` for an address, given the FDE that may cover it.
///
/// # Safety
///
/// `out` has room for the struct.
pub unsafe fn answer(
    memory: &dyn Memory,
    fde: Option<u64>,
    address: u64,
    out: *mut ProcInfo,
) -> c_int {
    match fde.and_then(|fde| describe(memory, fde)) {
        Some(info) if (info.start_ip..info.end_ip).contains(&address) => {
            // SAFETY: the caller's promise.
            unsafe { out.write(info) };
            0
        }
        _ => ENOINFO,
    }
}

fn describe(memory: &dyn Memory, address: u64) -> Option<ProcInfo> {
    let [fde, cie] = Entry::pair(memory, address)?;
    let (mut fde_head, mut cie_head) = ([0; HEAD], [0; HEAD]);
    let (fde_head, cie_head) = (
        &mut fde_head[..fde.size.min(HEAD)],
        &mut cie_head[..cie.size.min(HEAD)],
    );
    fde.copy(memory, fde_head, Some(0))?;
    cie.copy(memory, cie_head, None)?;
    // gimli refuses aarch64's augmentations `B` and `G`. Like `S`, they have no data.
    let augmentation = cie_head
        .iter_mut()
        .skip(9)
        .take_while(|letter| **letter != 0);
    augmentation
        .filter(|letter| matches!(**letter, b'B' | b'G'))
        .for_each(|letter| *letter = b'S');

    let bases = |entry: Entry| BaseAddresses::default().set_eh_frame(entry.address);
    let (start, cie_section) = (EhFrameOffset(0), EhFrame::new(cie_head, LittleEndian));
    let cie_of = |_: &_, _: &_, _| cie_section.cie_from_offset(&bases(cie), start);
    let parsed = EhFrame::new(fde_head, LittleEndian)
        .fde_from_offset(&bases(fde), start, cie_of)
        .ok()?;
    let target = |pointer| match pointer {
        Some(Pointer::Direct(target)) => target,
        Some(Pointer::Indirect(slot)) => read(memory, slot).map_or(0, u64::from_le_bytes),
        None => 0,
    };
    // An offset of zero means none, and gimli gives the place of that zero.
    let lsda =
        Some(target(parsed.lsda())).filter(|lsda| lsda.wrapping_sub(address) >= fde.size as u64);
    Some(ProcInfo {
        start_ip: parsed.initial_address(),
        end_ip: parsed.end_address(),
        lsda: lsda.unwrap_or(0),
        handler: target(parsed.personality()),
        format: FORMAT_TABLE,
        unwind_info_size: fde.size as c_int,
        unwind_info: address,
        ..ProcInfo::default()
    })
}

/// An `.eh_frame` of the FDE at an address and its CIE, and where that lies if the FDE keeps its place.
pub fn section(memory: &dyn Memory, address: u64) -> Option<(u64, Vec<u8>)> {
    let [fde, cie] = Entry::pair(memory, address)?;
    let mut bytes = vec![0; cie.size + fde.size];
    cie.copy(memory, &mut bytes[..cie.size], None)?;
    fde.copy(memory, &mut bytes[cie.size..], Some(cie.size))?;
    Some((address.checked_sub(cie.size as u64)?, bytes))
}

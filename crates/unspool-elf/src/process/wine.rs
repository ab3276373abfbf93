//! Finds the PE file that a piece of anonymous executable memory was read from.
//!
//! Wine maps a section from its file only if the section's offset is a multiple of the page size,
//! which most linkers do not see to. Otherwise it reads the section into anonymous memory. The header
//! is always mapped, and the sections lie at fixed distances from it:
//!
//! ```text
//! 140000000-140001000 r--p 00000000 work.exe
//! 140001000-140003000 r-xp 00000000              .text, from offset 0x600
//! ```

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::{Binary, Identity};

/// Windows puts every image at a multiple of this, and no page is larger.
const GRANULE: u64 = 64 << 10;
const SMALLEST_PAGE: u64 = 4096;
/// The most that are remembered for a process. A large game loads a few hundred libraries.
const MAX_HEADERS: usize = 4096;

/// The mappings of one process that may be headers of PE images, by which the code that Wine reads into
/// anonymous memory is known. Clones share them until one changes.
#[derive(Clone, Debug, Default)]
pub struct ImageHeaders(Option<Arc<BTreeMap<u64, Header>>>);

/// Where a mapping ends, and its file.
type Header = (u64, Arc<Identity>);

impl ImageHeaders {
    /// Whether a mapping of a file has the place and the size of a header.
    #[inline]
    pub fn may_be_header(range: &Range<u64>, file_offset: u64) -> bool {
        file_offset == 0
            && range.start.is_multiple_of(GRANULE)
            && range.end.wrapping_sub(range.start) <= GRANULE
    }

    /// How many are remembered.
    pub fn count(&self) -> usize {
        self.0.as_ref().map_or(0, |headers| headers.len())
    }

    /// Whether a new mapping would cover a header.
    #[inline]
    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        let covers = |headers: &Arc<BTreeMap<_, _>>| headers.range(range.clone()).next().is_some();
        !range.is_empty() && self.0.as_ref().is_some_and(covers)
    }

    /// Takes in a mapping of any kind. It matters only if it [may be a header](Self::may_be_header)
    /// or [covers one](Self::overlaps).
    pub fn note(&mut self, range: Range<u64>, file_offset: u64, identity: &Identity) {
        if self.overlaps(&range) {
            Arc::make_mut(self.0.get_or_insert_default()).retain(|start, _| !range.contains(start));
        }
        if Self::may_be_header(&range, file_offset)
            && identity.backing().is_file()
            && !identity.is_vdso()
        {
            let headers = Arc::make_mut(self.0.get_or_insert_default());
            if headers.len() < MAX_HEADERS {
                headers.insert(range.start, (range.end, Arc::new(identity.clone())));
            }
        }
    }

    /// The code that an executable mapping holds, if it is anonymous and lies within the code of the image whose
    /// header is next below it: each run's runtime addresses, the file offset of the first, and the file.
    /// This opens that one file.
    pub fn code_in(
        &self,
        range: &Range<u64>,
        mapped: &Identity,
        get: impl FnOnce(Identity) -> Binary,
    ) -> Vec<(Range<u64>, u64, Identity)> {
        let below = self
            .0
            .as_ref()
            .and_then(|it| it.range(..range.start).next_back());
        let Some((&load_address, (header_end, identity))) =
            below.filter(|_| !mapped.backing().is_file())
        else {
            return Vec::new();
        };
        let identity = &**identity;
        // A PE image is smaller than 4 GiB.
        if range.is_empty() || range.end - load_address > u32::MAX.into() {
            return Vec::new();
        }
        let binary = get(identity.clone());
        let Some(file) = binary.is_found().then(|| binary.contents()).flatten() else {
            // With the file missing, its stacks should end by saying so, and not be taken for a JIT's.
            let is_image = *header_end == range.start && has_windows_suffix(identity.path());
            let code = (range.clone(), range.start - load_address, identity.clone());
            return is_image.then_some(code).into_iter().collect();
        };
        let sections = file.copied_code(load_address);
        // The pages that a section has are no larger than the header's.
        let page = header_end.saturating_sub(load_address).max(SMALLEST_PAGE);
        let is_code = |address: u64| {
            let pages = |code: &Range<u64>| {
                code.start.saturating_sub(page - 1)..code.end.saturating_add(page - 1)
            };
            sections
                .iter()
                .any(|(code, _)| pages(code).contains(&address))
        };
        if !is_code(range.start) || !is_code(range.end - 1) {
            return Vec::new();
        }
        let parts = sections.iter().filter_map(|(code, file_offset)| {
            let part = code.start.max(range.start)..code.end.min(range.end);
            let file_offset = file_offset.wrapping_add(part.start - code.start);
            (!part.is_empty()).then(|| (part, file_offset, identity.clone()))
        });
        parts.collect()
    }
}

fn has_windows_suffix(path: &[u8]) -> bool {
    let suffix = path
        .last_chunk::<4>()
        .map(|suffix| suffix.map(|byte| byte.to_ascii_lowercase()));
    matches!(suffix.as_ref(), Some(b".exe" | b".dll"))
}

//! What this process had mapped at one moment, and how to tell whether a walk could rely on that.
//!
//! Nothing tells a library of a `dlopen` or a `dlclose`, and asking the loader takes its lock. So a
//! walk uses the last layout, and afterwards each object that it passed through is checked.

use std::fs;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use unspool::{AddressSpace, End, Frame, Method, ModuleHandle, Part};

use super::loader::{self, Counts};
use super::machine::find_object;
use super::memory::PAGE;
use super::object::{self, Object, start_of_object};

/// Code may appear without the loader, and only `/proc/self/maps` shows it. That is read again for
/// each new page at which a walk ends, up to so many pages in so long.
const MAX_UNEXPLAINED: usize = 64;
const UNEXPLAINED_FOR: Duration = Duration::from_secs(1);

pub(super) struct Layout {
    pub space: AddressSpace,
    /// By rising address.
    objects: Vec<Arc<Object>>,
    /// The code that can go away, by rising address: an object, or else generated code.
    passing: Vec<(Range<usize>, Option<Arc<Object>>)>,
    pub counts: Counts,
    /// The pages for which the mappings have been read again, and since when.
    unexplained: (Vec<usize>, Instant),
}

/// Whether a check may take the loader's lock, which is faster than comparing unwind tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Locking {
    Allowed,
    Never,
}

impl Layout {
    /// Reads the layout, and keeps the objects of `old` that are still there, with their modules.
    /// Call it [exclusively](loader::exclusively).
    pub fn read(old: Option<&Self>, unexplained: Option<usize>) -> Self {
        let objects = list_objects(old);
        let (mut space, mut passing) = (AddressSpace::new(), Vec::new());
        for object in &objects {
            object.map_into(&mut space);
            if !object.is_permanent {
                passing.push((object.range.clone(), Some(object.clone())));
            }
        }
        let maps = fs::read("/proc/self/maps").unwrap_or_default();
        for entry in unspool_elf::parse_maps(&maps).filter(|entry| entry.is_executable()) {
            let range = entry.range().start as usize..entry.range().end as usize;
            let next = objects.partition_point(|object| object.range.end <= range.start);
            if objects
                .get(next)
                .is_some_and(|object| object.range.start < range.end)
            {
                continue;
            }
            if entry.identity().backing().is_file() {
                let absent = ModuleHandle::new();
                absent.fill(Part::Main, None);
                space.map(entry.range(), entry.file_offset(), absent);
            } else {
                space.map_generated(entry.range());
                // x86-64's `[vsyscall]` page lies in the kernel's half, and stays.
                passing.extend((range.start as isize > 0).then_some((range, None)));
            }
        }
        passing.sort_unstable_by_key(|(range, _)| range.start);
        let recent = old
            .map(|old| &old.unexplained)
            .filter(|(_, since)| since.elapsed() < UNEXPLAINED_FOR);
        let (mut pages, since) = recent.cloned().unwrap_or((Vec::new(), Instant::now()));
        pages.extend(unexplained);
        Self {
            space,
            objects,
            passing,
            counts: loader::counts(),
            unexplained: (pages, since),
        }
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.objects.iter().map(Arc::as_ref)
    }

    pub fn object_at(&self, address: usize) -> Option<&Arc<Object>> {
        let next = self
            .objects
            .partition_point(|object| object.range.end <= address);
        self.objects
            .get(next)
            .filter(|object| object.range.contains(&address))
    }

    /// The page at which a walk ended, if code that is newer than this layout could be the cause.
    pub fn unexplained(&self, end: End, address: u64) -> Option<usize> {
        // In generated code, a frame pointer that leads to unknown memory counts as none.
        let is_generated = || {
            self.space
                .lookup(address)
                .is_some_and(|mapping| mapping.module().is_none())
        };
        let (page, (pages, since)) = (address as usize & !(PAGE - 1), &self.unexplained);
        let is_new = || pages.len() < MAX_UNEXPLAINED && !pages.contains(&page);
        let is_suspect = end == End::Unmapped || end == End::NoUnwindInfo && is_generated();
        (is_suspect && (is_new() || since.elapsed() >= UNEXPLAINED_FOR)).then_some(page)
    }

    /// The first frame whose code is not what this layout has there. That frame is true, as its
    /// callee's rule was, but those after it are not.
    pub fn first_stale(&self, frames: &[Frame], locking: Locking) -> Option<usize> {
        // A frame pointer may give an address that is no caller's.
        let (mut is_sure, mut checked) = (true, 0..0);
        frames.iter().position(|frame| {
            let address = frame.lookup_address() as usize;
            let is_new = !checked.contains(&address);
            let Some((range, object)) = is_new.then(|| self.passing_at(address)).flatten() else {
                return false;
            };
            is_sure &= frame.method() != Method::FramePointer;
            let is_stale = !self.is_current(object.as_deref(), address, is_sure, locking);
            is_sure &= object.is_some();
            // An object may have been loaded into any part of what was generated code.
            checked = object.as_ref().map_or(0..0, |_| range.clone());
            is_stale
        })
    }

    /// Whether the objects that a walk entered at these addresses, one after the other, are what this layout has there.
    #[inline(always)]
    pub fn are_current(&self, entered: &[u64]) -> bool {
        entered.iter().all(|&address| {
            self.passing_at(address as usize).is_none_or(|(_, object)| {
                self.is_current(object.as_deref(), address as usize, true, Locking::Allowed)
            })
        })
    }

    #[inline(always)]
    fn passing_at(&self, address: usize) -> Option<&(Range<usize>, Option<Arc<Object>>)> {
        // Most frames are in the program and the libraries that came with it, which lie apart from all the rest.
        (self.passing.first()?.0.start..self.passing.last()?.0.end)
            .contains(&address)
            .then_some(())?;
        let next = self
            .passing
            .partition_point(|(range, _)| range.end <= address);
        self.passing
            .get(next)
            .filter(|(range, _)| range.start <= address)
    }

    /// `is_sure` says that this thread has a frame at `address`, so that its code stays loaded.
    #[inline(always)]
    fn is_current(
        &self,
        object: Option<&Object>,
        address: usize,
        is_sure: bool,
        locking: Locking,
    ) -> bool {
        let may_lock = locking == Locking::Allowed;
        match (object, find_object()) {
            (None, Some(find)) => start_of_object(address, find).is_none(),
            (Some(object), Some(find)) if is_sure && (object.has_build_id || !may_lock) => {
                // SAFETY: the code of a frame stays loaded.
                unsafe { object.is_at(address, find) }
            }
            _ if may_lock && loader::counts() == self.counts => true,
            (object, _) => !may_lock && object.is_some_and(Object::is_there),
        }
    }
}

fn list_objects(old: Option<&Layout>) -> Vec<Arc<Object>> {
    // SAFETY: this has no precondition.
    let loader_base = unsafe { libc::getauxval(libc::AT_BASE) } as usize;
    // `dlopen` appends to the list, so the loader itself and all before it came with the program.
    let (mut count, mut permanent) = (0, 1);
    loader::each_object(|info| {
        count += 1;
        if loader_base != 0 && info.dlpi_addr as usize == loader_base {
            permanent = count;
        }
        ControlFlow::Continue(())
    });
    let mut objects = Vec::with_capacity(count);
    loader::each_object(|info| {
        let (bias, is_permanent) = (info.dlpi_addr as usize, objects.len() < permanent);
        objects.extend(object::parts(info).and_then(|(name, headers)| {
            let first = headers
                .iter()
                .find(|header| header.p_type == libc::PT_LOAD)?;
            let known =
                old.and_then(|old| old.object_at(bias.wrapping_add(first.p_vaddr as usize)));
            // SAFETY: the object stays while the loader is visited.
            let new = || unsafe { Object::new(name, bias, headers, is_permanent) }.map(Arc::new);
            known
                .filter(|known| known.is(name, bias))
                .cloned()
                .or_else(new)
        }));
        ControlFlow::Continue(())
    });
    objects.sort_unstable_by_key(|object| object.range.start);
    objects
}

//! A place for a module that may not have been loaded yet.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::fmt;

use once_cell::race::OnceBox;

use super::Module;
use super::learnt::{Learner, Learnt, Slot};
use crate::CodeAddress;
use crate::support::id::Counter;

static IDS: Counter = Counter::new();

/// What a mapping holds: a module, or the place for one that is loaded when a walk first needs it.
///
/// A walk never loads anything. When it meets an empty handle it stops and names the handle in
/// [`Trace::wanted`](crate::Trace::wanted). Fill it and walk again.
///
/// Cached rules belong to the handle, and unwinders share them through it. Make one for each binary, and map clones
/// of it everywhere.
#[derive(Clone)]
pub struct ModuleHandle(Arc<Parts>);

struct Parts {
    id: u64,
    main: OnceBox<(Option<Module>, Learnt)>,
    debug: OnceBox<Option<Module>>,
}

/// The parts of a binary, which are loaded separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Part {
    /// What every walk through the binary needs: segments, code, `.eh_frame` and the entry point.
    Main,
    /// What is slow to load, and wanted only where the main part has no good rule: `.debug_frame`
    /// and the functions, from the binary or its debug file.
    Debug,
}

impl ModuleHandle {
    /// An empty handle.
    pub fn new() -> Self {
        Self(Arc::new(Parts {
            id: IDS.next(),
            main: OnceBox::new(),
            debug: OnceBox::new(),
        }))
    }

    /// A number that this handle's clones share, and no other handle ever has.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Gives a part, or with `None` says that it cannot be had. Only the first call for each part
    /// has an effect.
    pub fn fill(&self, part: Part, module: Option<Module>) {
        match part {
            Part::Main => {
                _ = self.0.main.get_or_init(|| {
                    let code = module.iter().flat_map(|module| &module.0.binary.code);
                    let learnt = Learnt::new(code.map(|section| section.bytes.len()).sum());
                    Box::new((module, learnt))
                });
            }
            Part::Debug => _ = self.0.debug.get_or_init(|| Box::new(module)),
        }
    }

    /// Whether [`fill`](Self::fill) has been called for this part.
    pub fn is_filled(&self, part: Part) -> bool {
        self.get(part).is_some()
    }

    /// The module address at which the function starts that holds the byte at this file offset, by the
    /// unwind tables of the parts that are filled. It tells apart functions that have no symbol.
    pub fn function_start(&self, file_offset: u64) -> Option<u64> {
        let main = self.get(Part::Main)??;
        let address = main.module_address_of(file_offset)?;
        let image = main.with_debug(self.get(Part::Debug).flatten());
        Some(image.table_entry(address)?.start)
    }

    /// The outer `None` means not looked for yet; the inner, absent.
    #[inline]
    pub(crate) fn get(&self, part: Part) -> Option<Option<&Module>> {
        match part {
            Part::Main => self.0.main.get().map(|(module, _)| module.as_ref()),
            Part::Debug => self.0.debug.get().map(Option::as_ref),
        }
    }

    /// Where unwinders keep for each other the rule at a module address.
    #[inline]
    pub(crate) fn learnt(&self, learner: Learner, address: CodeAddress) -> Option<Slot<'_>> {
        self.0.main.get()?.1.slot(learner, address)
    }
}

impl Default for ModuleHandle {
    fn default() -> Self {
        Self::new()
    }
}

impl From<Module> for ModuleHandle {
    /// A handle whose module is all that there is of the binary.
    fn from(module: Module) -> Self {
        let handle = Self::new();
        handle.fill(Part::Main, Some(module));
        handle.fill(Part::Debug, None);
        handle
    }
}

impl fmt::Debug for ModuleHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ModuleHandle({})", self.id())
    }
}

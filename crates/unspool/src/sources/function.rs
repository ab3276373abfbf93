//! What symbols say about functions.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt;
use core::panic::{RefUnwindSafe, UnwindSafe};

use once_cell::race::OnceBox;

/// A function's place in a module. It bounds code analysis, and can mark a root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function {
    /// The module address, with the Thumb bit on ARM.
    pub(crate) address: u64,
    /// Zero if unknown.
    pub(crate) size: u64,
    pub(crate) role: Role,
}

impl Function {
    /// A function at this module address. Its `size` is 0 if unknown. On ARM, bit 0 of the address
    /// says that the code is Thumb, as in a symbol table.
    pub fn new(module_address: u64, size: u64) -> Self {
        Self {
            address: module_address,
            size,
            role: Role::Ordinary,
        }
    }

    /// Where it starts, as [`new`](Self::new) was told.
    pub fn module_address(&self) -> u64 {
        self.address
    }

    /// Gives the function a special meaning for the walk.
    #[must_use]
    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// The one of two functions that starts later. Aliases are merged.
    #[doc(hidden)]
    #[must_use]
    #[inline]
    pub fn later(self, other: Self) -> Self {
        match self.address.cmp(&other.address) {
            core::cmp::Ordering::Less => other,
            core::cmp::Ordering::Greater => self,
            core::cmp::Ordering::Equal => Self {
                address: self.address,
                size: self.size.max(other.size),
                role: self.role.max(other.role),
            },
        }
    }
}

/// Functions that stay in a large symbol table until a walk asks for one. A lookup may not allocate or lock.
/// Addresses have their state bits.
pub trait FunctionIndex: fmt::Debug + Send + Sync + UnwindSafe + RefUnwindSafe {
    /// The [last](Function::later) function to start at or before a module address.
    fn last_up_to(&self, address: u64) -> Option<Function>;

    /// The first module address after this one at which a function starts.
    fn start_after(&self, address: u64) -> Option<u64>;
}

/// The functions of one part of a binary.
#[derive(Debug, Default)]
pub(crate) struct Functions {
    /// By rising address, once they are [sorted](Self::sort).
    pub listed: Vec<Function>,
    pub index: Option<Box<dyn FunctionIndex>>,
    /// Those of both, once they have been [listed](Self::list_all).
    all: OnceBox<Vec<Function>>,
}

type Halves<'a> = (&'a [Function], &'a [Function]);

impl Functions {
    pub fn sort(&mut self) {
        self.listed
            .sort_unstable_by_key(|function| function.address);
        self.listed.dedup_by(|alias, kept| {
            let same = alias.address == kept.address;
            if same {
                *kept = kept.later(*alias);
            }
            same
        });
        self.listed.shrink_to_fit();
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.index.is_none()
    }

    /// The function, if there is just one.
    pub fn only(&self) -> Option<Function> {
        match (&self.listed[..], &self.index) {
            (&[function], None) => Some(function),
            _ => None,
        }
    }

    /// Copies the index's functions into a list, which is several times as quick to search. It changes no answer.
    pub fn list_all(&self) {
        if self.index.is_some() {
            let starts = core::iter::successors(Some(0), |&start| self.start_after(start));
            self.all
                .get_or_init(|| Box::new(starts.filter_map(|it| self.last_up_to(it)).collect()));
        }
    }

    #[inline(never)]
    pub fn last_up_to(&self, address: u64) -> Option<Function> {
        let ((before, _), index) = self.split_at(address);
        let listed = before.last().copied();
        let indexed = index.and_then(|it| it.last_up_to(address));
        listed.into_iter().chain(indexed).reduce(Function::later)
    }

    #[inline(never)]
    pub fn start_after(&self, address: u64) -> Option<u64> {
        let ((_, after), index) = self.split_at(address);
        let listed = after.first();
        let indexed = index.and_then(|it| it.start_after(address));
        listed.map(|it| it.address).into_iter().chain(indexed).min()
    }

    /// The listed functions up to an address and after it, and the index if it has others.
    fn split_at(&self, address: u64) -> (Halves<'_>, Option<&dyn FunctionIndex>) {
        let (listed, index) = match self.all.get() {
            Some(all) => (all, None),
            None => (&self.listed, self.index.as_deref()),
        };
        (
            listed.split_at(listed.partition_point(|it| it.address <= address)),
            index,
        )
    }
}

/// What a function means for a walk that reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Role {
    /// It has a caller on the same stack.
    Ordinary,
    /// It is a part of another function, such as a `.cold` part, and is entered by a jump.
    Fragment,
    /// It never returns. The slot of an import that never returns can be marked so too.
    NoReturn,
    /// Nothing calls it: a program, thread or fiber begins here.
    Root,
    /// It runs its callees on another stack, so its own caller is not above them.
    StackSwitch,
}

/// What a module's functions keep for their callers. It matters only where the code is analysed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CallingConvention {
    /// That of Linux, Android, the BSDs and Apple's systems.
    #[default]
    SystemV,
    /// On x86-64, calls also preserve rsi and rdi. On 32-bit x86, sp is aligned to four bytes only,
    /// and a function may pop its own arguments.
    Windows,
}

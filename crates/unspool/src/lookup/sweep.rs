//! Shortcuts for a table, which asks about a whole module by rising address.

use core::ops::Range;

use super::by_code::of_code;
use super::by_tables::known_function;
use super::{Answer, Lookup};
use crate::rule::{CodeAddress, ShortRule};
use crate::sources::{Image, Role, Scratch, code};
use crate::support::storage::Storage;
use crate::{Options, quirks};

impl Lookup {
    /// For one pass by rising address through a module that has so many bytes of code. Its answers from the code come
    /// with ranges, and may depend on what it was asked before.
    pub fn for_sweep(options: &Options, size: u64) -> Self {
        let mut scratch = Scratch::new(&options.clone().code_analysis(false));
        let reads_code = options.code_analysis && cfg!(feature = "analysis");
        scratch.code = reads_code.then(|| code::Scratch::for_sweep(size));
        Self::with(scratch, options, &mut Storage::Heap)
    }

    /// Whether a sweep has failed so often lately that it no longer searches the code for each address.
    pub fn is_throttled(&self) -> bool {
        self.scratch
            .code
            .as_ref()
            .is_some_and(code::Scratch::is_throttled)
    }

    /// For a sweep that is still in the function of its last answer: the next row that the code gave that function.
    pub fn following_row(&self, image: Image<'_>, address: u64) -> Option<Answer<ShortRule>> {
        let row = code::following_row(self.scratch.code.as_ref()?, image, address)?;
        Some(of_code(image, CodeAddress::Exact(address), row))
            .filter(|it| it.range.contains(&address))
    }

    /// Whether an FDE of the main part that has these rules is the answer at all its addresses, if the rules are true.
    pub fn takes_as_written<'a>(
        main: Image<'_>,
        entry: &Range<u64>,
        rules: impl Iterator<Item = &'a ShortRule>,
    ) -> bool {
        let next = |&at: &u64| Some(main.next_function(at)).filter(|&at| at < entry.end);
        let starts = core::iter::successors(next(&entry.start), next);
        let mut inside = starts.filter_map(|start| main.function(start));
        known_function::<ShortRule>(main, CodeAddress::Exact(entry.start), Some(entry)).is_none()
            && !inside.any(|it| matches!(it.role, Role::Root | Role::StackSwitch))
            && quirks::leaves_alone(main, entry, rules)
    }
}

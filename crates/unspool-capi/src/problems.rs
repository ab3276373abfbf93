//! The text of the calls that tell what has gone wrong since the last one.

use std::collections::BTreeSet;
use std::ffi::{CString, c_char};

#[derive(Debug, Default)]
pub(crate) struct Problems {
    text: CString,
    told: BTreeSet<String>,
}

impl Problems {
    /// A line for each of the `new` problems, and for each of the `standing` warnings that has not been told.
    pub fn text(&mut self, new: Vec<String>, standing: Vec<String>) -> *const c_char {
        let told = std::mem::replace(&mut self.told, standing.into_iter().collect());
        let lines = new.iter().chain(self.told.difference(&told));
        let text: String = lines.flat_map(|line| [line, "\n"]).collect();
        self.text = CString::new(text).unwrap_or_default();
        self.text.as_ptr()
    }
}

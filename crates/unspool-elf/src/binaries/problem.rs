//! The report of a binary that could not be used.

use std::fmt;

use crate::{Attempt, Identity, printable};

/// A binary that could not be used. It prints as one line, then one for each place tried.
#[derive(Clone, Debug)]
pub struct Problem {
    pub(crate) identity: Identity,
    pub(crate) attempts: Vec<Attempt>,
}

impl Problem {
    /// Which binary.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Each place that was tried, and why it was refused.
    pub fn attempts(&self) -> &[Attempt] {
        &self.attempts
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot use {}", printable(self.identity.path()))?;
        match self.identity.build_id() {
            Some(id) => write!(f, " (build id {id})")?,
            None => write!(f, " (no build id recorded)")?,
        }
        self.attempts
            .iter()
            .try_for_each(|attempt| write!(f, "\n  {}", printable(attempt.to_string().as_bytes())))
    }
}

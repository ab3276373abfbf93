//! What can keep a recording from starting or going on.

use std::{fmt, io};

/// Why recording failed. Its text says what to change, where something can be.
#[derive(Debug)]
pub struct Error {
    message: String,
    command: Option<io::ErrorKind>,
}

impl Error {
    pub(super) fn new(message: impl fmt::Display) -> Self {
        Self {
            message: message.to_string(),
            command: None,
        }
    }

    pub(super) fn of_command(program: impl fmt::Display, error: &io::Error) -> Self {
        Self {
            message: format!("cannot run {program}: {error}"),
            command: Some(error.kind()),
        }
    }

    /// If it was the command that could not be started, why not.
    pub fn command_error(&self) -> Option<io::ErrorKind> {
        self.command
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

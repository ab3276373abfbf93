//! The bound on the memory that a session's generated code takes.
//!
//! A piece lives for as long as any process or waiting sample has it, so it is counted by its name:
//! the bytes of that give their share back when they are dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use unspool::Bytes;

/// Half a million pieces of ordinary size. The largest code caches hold some 100,000.
const MAX_BYTES: usize = 1 << 30;

#[derive(Debug)]
pub struct Budget {
    left: Arc<AtomicUsize>,
}

struct Counted {
    bytes: Vec<u8>,
    share: usize,
    left: Arc<AtomicUsize>,
}

impl Budget {
    fn new(bytes: usize) -> Self {
        Self {
            left: Arc::new(bytes.into()),
        }
    }

    /// Joins `parts`, and counts them and `others` more bytes for as long as the result lives.
    pub fn keep(&self, parts: &[&[u8]], others: usize) -> Option<Bytes> {
        let share = parts.iter().map(|part| part.len()).sum::<usize>() + others;
        // Other threads only ever add to what is left.
        if self.left.load(Ordering::Relaxed) < share {
            return None;
        }
        self.left.fetch_sub(share, Ordering::Relaxed);
        Some(Bytes::new(Counted {
            bytes: parts.concat(),
            share,
            left: self.left.clone(),
        }))
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(MAX_BYTES)
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.left.fetch_add(self.share, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_comes_back_with_the_last_view_of_its_bytes() {
        let budget = Budget::new(100);
        let name = budget.keep(&[b"name", b"code"], 92).unwrap().slice(0..4);
        assert!(budget.keep(&[b"x"], 0).is_none());
        drop(name);
        assert!(budget.keep(&[b"x"], 100).is_none());
        assert!(budget.keep(&[b"x"], 99).is_some());
    }
}

//! The hash by which a linker names one build of a binary.

use std::fmt;
use std::sync::Arc;

/// perf and the kernel keep this many bytes of a build id: `BUILD_ID_SIZE_MAX`.
const RECORDED_LENGTH: usize = 20;
/// The lengths of ids that linkers make besides SHA-1's: lld's fast hash, and MD5 or UUID.
const SHORTER_LENGTHS: [usize; 2] = [8, 16];

/// A GNU build id. It prints as lower-case hex.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BuildId(Arc<[u8]>);

impl BuildId {
    /// A build id of these bytes.
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    /// The bytes, as they were given.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Whether both name the same build. A recording pads a short id with zeros to 20 bytes and
    /// cuts a longer one, so this is wider than `==`.
    pub fn matches(&self, other: &Self) -> bool {
        let (short, long) = if self.0.len() <= other.0.len() {
            (self, other)
        } else {
            (other, self)
        };
        long.0.strip_prefix(&*short.0).is_some_and(|rest| {
            let padded = long.0.len() == RECORDED_LENGTH && rest.iter().all(|&byte| byte == 0);
            rest.is_empty() || padded || short.0.len() == RECORDED_LENGTH
        })
    }

    /// The id without the zeros that an old recording pads it with.
    pub(crate) fn unpadded(&self) -> Self {
        let shorter = SHORTER_LENGTHS
            .iter()
            .filter_map(|&length| self.0.get(..length))
            .map(Self::new);
        let mut shorter = shorter.filter(|_| self.0.len() == RECORDED_LENGTH);
        shorter
            .find(|id| id.matches(self))
            .unwrap_or_else(|| self.clone())
    }

    /// The hex names under which a cache may hold this build: as given, without padding, and as
    /// perf would pad or cut it.
    pub(crate) fn spellings(&self) -> [String; 3] {
        let mut recorded = self.0.to_vec();
        recorded.resize(RECORDED_LENGTH, 0);
        [
            self.to_string(),
            self.unpadded().to_string(),
            hex::encode(recorded),
        ]
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(&self.0))
    }
}

impl fmt::Debug for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BuildId({self})")
    }
}
